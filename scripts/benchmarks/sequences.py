"""Recurrent layers, and operators that sort, select and scatter, against ONNX Runtime.

Recurrent layers have dynamic lengths and batches, as exporters write them.
"""

from __future__ import annotations

import argparse
import functools
import statistics
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import numpy_helper, parser

import tuner
from registry import Registry, Target, dispatch
from scripts.benchmarks.options import add_tuning_options, registry_in_scratch
from scripts.benchmarks.race import describe_machine, race, require_same, speedup
from tuner.cli.commands.bench_model import onnx_runtime
from tuner.cli.output import duration

_GATES = {"LSTM": 4, "GRU": 3}


class Case(NamedTuple):
    text: str
    weights: Mapping[str, Any]
    feeds: dict[str, np.ndarray]

    def saved(self, path: Path) -> Path:
        model = parser.parse_model(f'<ir_version: 9, opset_import: ["" : 18]> net {self.text}')
        for name, x in self.weights.items():
            model.graph.initializer.append(numpy_helper.from_array(np.asarray(x), name))
        onnx.save(model, path)
        return path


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


def main() -> None:
    args = _arguments()
    print(describe_machine("onnxruntime"))
    with registry_in_scratch(args) as (db, folder):
        for name in args.cases or CASES:
            case = CASES[name]()
            _race(name, case.saved(folder / f"{name}.onnx"), case.feeds, db, args)


def _race(
    name: str, path: Path, feeds: dict[str, np.ndarray], db: Registry, args: argparse.Namespace
) -> None:
    model = tuner.load_onnx(path)
    if args.seconds:
        tuner.tune(model, db, samples=[feeds], seconds=args.seconds, seed=0)
    with dispatch(db):
        run = tuner.compile(model)
    peer = functools.partial(onnx_runtime(path, Target.host().threads).run, None, feeds)
    require_same({name: list(run(feeds).values()), "ONNX Runtime": peer()}, "ONNX Runtime")
    times = race({"ours": lambda: run(feeds), "theirs": peer}, rounds=args.rounds, turn=0.1)
    ratio = speedup(times["ours"], times["theirs"])
    print(
        f"{name}: {duration(statistics.median(times['ours']))}, {ratio:.2f}× ONNX Runtime",
        flush=True,
    )


def _arguments() -> argparse.Namespace:
    options = argparse.ArgumentParser("scripts/bench sequences", description=__doc__)
    options.add_argument("--case", dest="cases", action="append", choices=CASES)
    add_tuning_options(options, seconds=0)
    return options.parse_args()


if __name__ == "__main__":
    main()
