"""ONNX models with branches, loops and sizes from data, against ONNX Runtime.

Each is compiled whole and saved. The results that are checked come from the saved file, in a
process that can import neither PyTorch nor ONNX Runtime. mask_rcnn_export.py makes the first file.
"""

from __future__ import annotations

import argparse
import functools
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from onnx import helper, numpy_helper, parser

import tuner
from registry import Registry, Target, dispatch
from scripts.benchmarks import detection
from scripts.benchmarks.models_networks import CACHE, cached
from scripts.benchmarks.options import add_model_options, registry_in_scratch
from scripts.benchmarks.race import describe_machine, race, speedup
from tuner.cli.commands.bench_model import TOLERANCE, layer_rows, onnx_runtime, print_layers
from tuner.cli.output import duration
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


def _mask_rcnn() -> Case:
    if not (path := CACHE / "mask_rcnn" / "mask_rcnn.onnx").exists():
        raise SystemExit(f"error: write {path} with scripts/benchmarks/mask_rcnn_export.py first")
    return Case(path, {"image": np.load(path.with_suffix(".npy"))}, detection.difference)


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
        judge = onnx_runtime(
            cached("kokoro-given-source", with_source_given), Target.host().threads
        )
        return _difference(ours[:1], judge.run(None, feeds | {_SOURCE: ours[2]}))

    tokenizer = json.loads(Path(hf_hub_download(_KOKORO, "tokenizer.json")).read_text("utf-8"))
    ids = np.array([[0, *map(tokenizer["model"]["vocab"].get, _PHONEMES), 0]])
    styles = np.fromfile(voice, "float32").reshape(-1, 1, 256) if voice else None
    style = _floats(1, 256) / 10 if styles is None else styles[len(_PHONEMES)]
    feeds = {"input_ids": ids, "style": style, "speed": np.ones(1, "float32")}
    return Case(cached("kokoro-inner-values", with_inner_values), feeds, difference)


def _written(name: str, text: str, weights: Mapping[str, Any], **feeds: np.ndarray) -> Case:
    model = parser.parse_model(f'<ir_version: 9, opset_import: ["" : 18]> {name} {text}')
    for key, x in weights.items():
        array = _floats(*x) / np.float32(x[-1] ** 0.5) if isinstance(x, tuple) else np.array(x)
        model.graph.initializer.append(numpy_helper.from_array(array, key))
    return Case(cached(name, functools.partial(onnx.save, model)), feeds)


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


def main() -> None:
    cases: dict[str, Callable[[], Case]] = {
        "mask_rcnn": _mask_rcnn,
        "piper": _piper,
        "kokoro": lambda: _kokoro(args.voice),
        "nonzero": _routing,
        "loop": _refinement,
    }
    options = argparse.ArgumentParser("scripts/bench programs", description=__doc__)
    options.add_argument("--model", dest="models", action="append", choices=cases)
    options.add_argument("--voice", type=Path, help="one of Kokoro's; by default it is made up")
    add_model_options(options, seconds=0, rounds=3)
    args = options.parse_args()
    print(describe_machine("onnxruntime"))
    with registry_in_scratch(args) as (db, folder):
        for name in args.models or cases:
            _race(name, cases[name](), db, folder, args)


def _race(name: str, case: Case, db: Registry, folder: Path, args: argparse.Namespace) -> None:
    start, feeds = time.monotonic(), case.feeds
    model = tuner.load_onnx(case.path)
    with dispatch(db) as block:
        run = tuner.compile(model)
        run(feeds)
    ready = time.monotonic() - start
    if args.seconds:
        tuner.tune(block, db, seconds=args.seconds, seed=0)
        with dispatch(db):
            run = tuner.compile(model)
    peer = functools.partial(onnx_runtime(case.path, Target.host().threads).run, None, feeds)
    if fault := case.difference(_from_saved_file(run, feeds, folder), peer()):
        raise SystemExit(f"error: {name} differs from ONNX Runtime: {fault}")
    times = race({"ours": lambda: run(feeds), "theirs": peer}, rounds=args.rounds, turn=0.2)
    print(
        f"{name}: {duration(statistics.median(times['ours']))}, "
        f"{speedup(times['ours'], times['theirs']):.2f}× ONNX Runtime; "
        f"{len(model.layers)} layers, ready after {ready:.0f} s",
        flush=True,
    )
    if args.layers:
        print_layers(layer_rows(run, feeds, 3))


def _from_saved_file(run: Any, feeds: Mapping[str, np.ndarray], folder: Path) -> list[np.ndarray]:
    saved, given, results = (folder / name for name in ("m.tunebook", "feeds.npz", "results.npz"))
    run.save(saved)
    np.savez(given, **feeds)
    child = Path(__file__).with_name("programs_child.py")
    subprocess.run([sys.executable, "-P", child, saved, given, results], check=True)
    return list(np.load(results).values())


if __name__ == "__main__":
    main()
