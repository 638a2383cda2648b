"""ONNX models with branches, loops and sizes from data, against ONNX Runtime.

Each is compiled whole and saved. The results that are checked come from the saved file, in a
process that can import neither PyTorch nor ONNX Runtime. catalogue/mask_rcnn.py makes the first
file. --voice is a file of one of Kokoro's voices, without which the style is made up.
"""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from onnx import helper

import tuner
from scripts.benchmarks import harness
from scripts.benchmarks.cache import CACHE, cached
from scripts.benchmarks.harness import Count, Names
from scripts.benchmarks.peers import onnx_runtime
from scripts.benchmarks.sequences import save_graph
from tuner.cli.commands.bench_model import TOLERANCE
from tuner.reference.compare import mismatch

Results = Sequence[np.ndarray]

_PHONEMES = "ðə kwˈɪk bɹˈaʊn fˈɑːks dʒˈʌmps ˌoʊvɚ ðə lˈeɪzi dˈɑːɡ."
_KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX"
# Values inside it: the pitch, and the magnitudes and then the phases of the sines at that pitch.
_PITCH, _SOURCE = "/encoder/F0_proj/Conv_output_0", "/decoder/decoder/generator/Concat_3_output_0"


def _difference(ours: Results, theirs: Results) -> str | None:
    return mismatch(list(ours), list(theirs), TOLERANCE)


class Case(NamedTuple):
    """`difference` says how our results are not ONNX Runtime's, if they are not."""

    path: Path
    feeds: dict[str, np.ndarray]
    difference: Callable[[Any, Any], str | None] = _difference


def _floats(*shape: int) -> np.ndarray:
    return np.random.default_rng(len(shape)).standard_normal(shape, np.float32)


def _detections_differ(ours: list[Any], theirs: list[Any]) -> str | None:
    """Scores that differ only by rounding come in either order, so detections are paired by box and
    label. Random weights give a mask logits in the hundreds, and its sigmoid their rounding.
    A mask is pasted at whole pixels, so a few of them may lie one pixel apart."""
    if len(ours[0]) != len(theirs[0]):
        return f"{len(ours[0])} instead of {len(theirs[0])}"
    distances = abs(theirs[0][:, None] - ours[0]).sum(-1) + abs(theirs[1][:, None] - ours[1])
    order = [row.argmin() for row in distances]
    paired = [array[order] for array in ours]
    covered = [[(x > 0).any(axis) for axis in (2, 3)] for x in (paired[3], theirs[3])]
    rows, columns = ((a == b).all((1, 2)) for a, b in zip(*covered, strict=True))
    if (~(placed := rows & columns)).sum() > len(placed) / 10:
        return f"only {placed.sum()} of {len(placed)} masks lie in the same place"
    return (
        mismatch(ours[2:3], theirs[2:3], 1e-3)
        or mismatch(paired[:3], theirs[:3], 1e-3)
        or mismatch(paired[3][placed], theirs[3][placed], 2e-2)
    )


def _mask_rcnn() -> Case:
    if not (path := CACHE / "mask_rcnn" / "mask_rcnn.onnx").exists():
        raise SystemExit(f"error: write {path} with catalogue/mask_rcnn.py first")
    return Case(path, {"image": np.load(path.with_suffix(".npy"))}, _detections_differ)


def _piper() -> Case:
    """Its noise is drawn, and scaled by 0."""
    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    path, settings = (
        Path(hf_hub_download("rhasspy/piper-voices", name + x)) for x in ("", ".json")
    )
    codes = json.loads(settings.read_text("utf-8"))["phoneme_id_map"]
    ids = np.array([[n for x in f"^{_PHONEMES}" for n in codes[x] + codes["_"]] + codes["$"]])
    scales = np.array([0, 1, 0], "float32")
    return Case(path, {"input": ids, "input_lengths": np.array([ids.size]), "scales": scales})


def _kokoro(voice: Path | None) -> Case:
    """It takes the phases of a spectrum, and in many bins rounding decides between π and -π. So no
    two runtimes give one waveform. Ours is held to what ONNX Runtime makes of our phases."""

    def with_inner_values(path: Path) -> None:
        model = onnx.load(hf_hub_download(_KOKORO, "onnx/model.onnx"))
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in (_PITCH, _SOURCE))
        onnx.save(model, path)

    def with_source_given(path: Path) -> None:
        model = onnx.load(hf_hub_download(_KOKORO, "onnx/model.onnx"))
        model.graph.node.remove(next(x for x in model.graph.node if _SOURCE in x.output))
        model.graph.input.append(helper.make_tensor_value_info(_SOURCE, 1, [1, 22, "frames"]))
        onnx.save(model, path)

    def difference(ours: Results, theirs: Results) -> str | None:
        if fault := _difference(ours[1:2], theirs[1:2]):
            return f"its pitch: {fault}"
        # A sine's angle is a sum in float32 that reaches tens of thousands.
        if fault := mismatch([ours[2][:, :11]], [theirs[2][:, :11]], 0.05):
            return f"the spectrum of its sines: {fault}"
        judge = onnx_runtime.engine(cached("kokoro-given-source", with_source_given))
        return _difference(ours[:1], judge(feeds | {_SOURCE: ours[2]}))

    tokenizer = json.loads(Path(hf_hub_download(_KOKORO, "tokenizer.json")).read_text("utf-8"))
    ids = np.array([[0, *map(tokenizer["model"]["vocab"].get, _PHONEMES), 0]])
    styles = np.fromfile(voice, "float32").reshape(-1, 1, 256) if voice else None
    style = _floats(1, 256) / 10 if styles is None else styles[len(_PHONEMES)]
    feeds = {"input_ids": ids, "style": style, "speed": np.ones(1, "float32")}
    return Case(cached("kokoro-inner-values", with_inner_values), feeds, difference)


def _written(name: str, text: str, weights: Mapping[str, Any], **feeds: np.ndarray) -> Case:
    """A weight that is given as a shape is random."""
    arrays = {
        key: _floats(*x) / np.float32(x[-1] ** 0.5) if isinstance(x, tuple) else x
        for key, x in weights.items()
    }
    return Case(cached(name, lambda path: save_graph(text, arrays, path)), feeds)


def _routing() -> Case:
    text = """(float[n, 256] x) => (float[kept, 256] y) {
        gate = MatMul (x, router)
        chosen = Greater (gate, zero)
        places = NonZero (chosen)
        rows = Gather (places, first)
        picked = Gather (x, rows)
        wide = MatMul (picked, up)
        active = Relu (wide)
        y = MatMul (active, down)
    }"""
    weights = {"router": (256, 1), "up": (256, 1024), "down": (1024, 256)}
    numbers = {"zero": np.float32(0), "first": 0}
    return _written("nonzero", text, weights | numbers, x=_floats(256, 256))


def _refinement() -> Case:
    text = """(float[n, 512] x) => (float[n, 1000] y) {
        start = MatMul (x, before)
        last = Loop (steps, "", start) <body = step (int64 i, bool on, float[n, 256] h)
            => (bool more, float[n, 256] next) {
            more = Identity (on)
            mixed = MatMul (h, inside)
            next = Tanh (mixed)
        }>
        y = MatMul (last, after)
    }"""
    weights = {"before": (512, 256), "inside": (256, 256), "after": (256, 1000), "steps": 8}
    return _written("loop", text, weights, x=_floats(32, 512))


def main(
    only: Names = ("mask_rcnn", "piper", "kokoro", "nonzero", "loop"),
    voice: Path | None = None,
    rounds: Count = 3,
) -> None:
    cases = {"mask_rcnn": _mask_rcnn, "piper": _piper, "kokoro": lambda: _kokoro(voice)}
    cases |= {"nonzero": _routing, "loop": _refinement}
    for name, make in harness.chosen(only, cases).items():
        (path, feeds, difference), start = make(), time.monotonic()
        run = tuner.compile(tuner.load_onnx(path))
        run(feeds)
        ready, peer = time.monotonic() - start, onnx_runtime.engine(path)
        if fault := difference(_from_saved_file(run, feeds), peer(feeds)):
            raise SystemExit(f"error: {name} differs from ONNX Runtime: {fault}")
        times = harness.timed({"tunebook": run, "ONNX Runtime": peer}, [feeds], rounds, 0.2)
        harness.report(f"{name}, ready after {ready:.0f} s", times)


def _from_saved_file(run: Any, feeds: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    with tempfile.TemporaryDirectory() as folder:
        saved, given, results = (Path(folder, x) for x in ("m.tunebook", "in.npz", "out.npz"))
        run.save(saved)
        np.savez(given, **feeds)
        child = Path(__file__).with_name("children") / "saved_model.py"
        subprocess.run([sys.executable, "-P", child, saved, given, results], check=True)
        return list(np.load(results).values())
