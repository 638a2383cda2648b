"""Recurrent layers, and operators that sort, select and scatter, against ONNX Runtime.

Recurrent layers have dynamic lengths and batches, as exporters write them.
"""

from __future__ import annotations

import functools
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import numpy_helper, parser

import tuner
from scripts.benchmarks import harness
from scripts.benchmarks.harness import Count, Names
from scripts.benchmarks.peers import onnx_runtime

_GATES = {"LSTM": 4, "GRU": 3}


class Case(NamedTuple):
    text: str
    weights: Mapping[str, Any]
    feeds: dict[str, np.ndarray]


def save_graph(text: str, weights: Mapping[str, Any], path: Path) -> None:
    """`text` is in ONNX's own syntax, from the graph's inputs on."""
    model = parser.parse_model(f'<ir_version: 9, opset_import: ["" : 18]> net {text}')
    for name, x in weights.items():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(x), name))
    onnx.save(model, path)


def _floats(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def _recurrent(op: str, batch: int, hidden: int, sides: int = 1) -> Case:
    direction = "bidirectional" if sides == 2 else "forward"
    more = ", linear_before_reset = 1" * (op == "GRU")
    text = f"""(float[length, batch, {hidden}] x) => (float[length, {sides}, batch, {hidden}] y) {{
        y = {op} <hidden_size = {hidden}, direction = "{direction}"{more}> (x, w, r, b)
    }}"""
    width, scale = _GATES[op] * hidden, np.float32(hidden**-0.5)
    both, bias = _floats(2, sides, width, hidden) * scale, _floats(sides, 2 * width) * scale
    return Case(text, {"w": both[0], "r": both[1], "b": bias}, {"x": _floats(100, batch, hidden)})


def _top(count: int, size: int) -> Case:
    text = f"(float[1, {size}] x) => (float[1, k] y, int64[1, k] at) {{ y, at = TopK (x, k) }}"
    return Case(text, {"k": [count]}, {"x": _floats(1, size)})


def _suppression(size: int) -> Case:
    text = f"""(float[1, {size}, 4] boxes, float[1, 1, {size}] scores) => (int64[kept, 3] y) {{
        y = NonMaxSuppression (boxes, scores, most, overlap)
    }}"""
    rng = np.random.default_rng(0)
    corners, sides = rng.uniform(0, 700, (1, size, 2)), rng.uniform(30, 200, (1, size, 2))
    boxes = np.concatenate([corners, corners + sides], 2).astype("float32")
    limits = {"most": [size], "overlap": np.float32([0.7])}
    return Case(text, limits, {"boxes": boxes, "scores": _floats(1, 1, size)})


def _nonzero(size: int) -> Case:
    text = f"(bool[{size}] x) => (int64[1, kept] y) {{ y = NonZero (x) }}"
    return Case(text, {}, {"x": _floats(size) > 0})


def _cumulative(rows: int, size: int) -> Case:
    text = f"(float[{rows}, {size}] x) => (float[{rows}, {size}] y) {{ y = CumSum (x, axis) }}"
    return Case(text, {"axis": 1}, {"x": _floats(rows, size)})


CASES: dict[str, Callable[[], Case]] = {
    **{
        f"lstm-{hidden}-batch-{batch}": functools.partial(_recurrent, "LSTM", batch, hidden)
        for hidden in (128, 256, 512)
        for batch in (1, 8, 32)
    },
    "bilstm-256-batch-1": functools.partial(_recurrent, "LSTM", 1, 256, sides=2),
    "gru-256-batch-1": functools.partial(_recurrent, "GRU", 1, 256),
    "top-5-of-50000": functools.partial(_top, 5, 50_000),
    "top-1000-of-200000": functools.partial(_top, 1000, 200_000),
    "nms-5000": functools.partial(_suppression, 5000),
    "nonzero-100000": functools.partial(_nonzero, 100_000),
    "cumsum-64-by-4096": functools.partial(_cumulative, 64, 4096),
}


def main(only: Names = tuple(CASES), rounds: Count = 7) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for name, make in harness.chosen(only, CASES).items():
            text, weights, feeds = make()
            save_graph(text, weights, path := Path(folder, f"{name}.onnx"))
            run, peer = tuner.compile(tuner.load_onnx(path)), onnx_runtime.engine(path)
            harness.compare(name, {"tunebook": run, "ONNX Runtime": peer}, [feeds], rounds, 0.1)
