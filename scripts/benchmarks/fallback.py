"""ONNX models with parts that we cannot compile, under `fallback=True`, against ONNX Runtime.

Piper's noise is set to 0, and Kokoro's is taken out of its file, so that results can be compared.
Kokoro's phases are chaotic: its sound is held to how far ONNX Runtime is from itself without
optimisations, and its pitch, which is made an output, to the usual bound.
"""

from __future__ import annotations

import argparse
import functools
import statistics
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from onnx import numpy_helper, parser

import tuner
from registry import Registry, Target, dispatch
from scripts.benchmarks.models_networks import cached
from scripts.benchmarks.options import add_model_options, registry_in_scratch
from scripts.benchmarks.race import describe_machine, race, speedup
from tuner.cli.commands.bench_model import TOLERANCE, layer_rows, onnx_runtime, print_layers
from tuner.cli.output import duration
from tuner.reference.compare import relative_error

Case = tuple[Path, dict[str, np.ndarray]]


def _floats(*shape: int) -> np.ndarray:
    return np.random.default_rng(len(shape)).standard_normal(shape, np.float32)


def _piper() -> Case:
    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    ids = np.random.default_rng(0).integers(3, 60, (1, 101))
    scales = np.array([0, 1, 0], "float32")
    feeds = {"input": ids, "input_lengths": np.array([ids.size]), "scales": scales}
    return Path(hf_hub_download("rhasspy/piper-voices", name)), feeds


def _kokoro() -> Case:
    def quiet(path: Path) -> None:
        model = onnx.load(hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"))
        for node in model.graph.node:
            if node.op_type.startswith("Random"):
                del node.attribute[:]
                spread = "scale" if "Normal" in node.op_type else "high"
                node.attribute.append(onnx.helper.make_attribute(spread, 1e-30))
        model.graph.output.append(onnx.ValueInfoProto(name="/encoder/F0_proj/Conv_output_0"))
        onnx.save(model, path)

    ids = np.random.default_rng(0).integers(43, 120, (1, 40))
    feeds = {"input_ids": ids, "style": _floats(1, 256) / 10, "speed": np.ones(1, "float32")}
    return cached("kokoro", quiet), feeds


def _written(name: str, text: str, weights: Mapping[str, Any], **feeds: np.ndarray) -> Case:
    model = parser.parse_model(f'<ir_version: 9, opset_import: ["" : 18]> {name} {text}')
    for key, x in weights.items():
        array = _floats(*x) / np.float32(x[-1] ** 0.5) if isinstance(x, tuple) else np.array(x)
        model.graph.initializer.append(numpy_helper.from_array(array, key))
    return cached(name, functools.partial(onnx.save, model)), feeds


def _tagger() -> Case:
    text = """(int64[length, 1] ids) => (float[length, 1, 2000] y) {
        x = Gather (table, ids)
        states = LSTM <hidden_size = 256> (x, w, r)
        flat = Squeeze (states, one)
        scores = MatMul (flat, head)
        y = Softmax (scores)
    }"""
    weights = {"table": (5000, 256), "w": (1, 1024, 256), "r": (1, 1024, 256), "head": (256, 2000)}
    return _written("lstm", text, weights | {"one": [1]}, ids=np.arange(64)[:, None])


def _retrieval() -> Case:
    text = """(float[n, 384] x) => (float[n, 10] y, int64[n, 10] found) {
        scores = MatMul (x, corpus)
        best, found = TopK (scores, ten)
        y = Softmax (best)
    }"""
    return _written("topk", text, {"corpus": (384, 20000), "ten": [10]}, x=_floats(16, 384))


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


MODELS: dict[str, Callable[[], Case]] = {
    "lstm": _tagger,
    "topk": _retrieval,
    "nonzero": _routing,
    "loop": _refinement,
    "piper": _piper,
    "kokoro": _kokoro,
}


def main() -> None:
    args = _arguments()
    print(describe_machine("onnxruntime"))
    with registry_in_scratch(args) as (db, _):
        for name in args.models or MODELS:
            _race(name, db, args)


def _race(name: str, db: Registry, args: argparse.Namespace) -> None:
    path, feeds = MODELS[name]()
    model = tuner.load_onnx(path, fallback=True)
    with dispatch(db) as block:
        run = tuner.compile(model)
        run(feeds)
    if args.seconds:
        tuner.tune(block, db, seconds=args.seconds, seed=0)
        with dispatch(db):
            run = tuner.compile(model)
    peer = functools.partial(onnx_runtime(path, Target.host().threads).run, None, feeds)
    for ours, theirs, plain in zip(run(feeds).values(), peer(), _plainly(path, feeds), strict=True):
        error, spread = (relative_error([x], [theirs]) for x in (ours, plain))
        if not error <= max(TOLERANCE, 1.5 * spread):
            raise SystemExit(f"error: {name} is {error:.1%} from ONNX Runtime's results")
    times = race({"ours": lambda: run(feeds), "theirs": peer}, rounds=args.rounds, turn=0.2)
    layers = layer_rows(run, feeds, 3)
    outside = sum(x["seconds"] for x in layers if x["kind"] == "external")
    print(
        f"{name}: {duration(statistics.median(times['ours']))}, "
        f"{speedup(times['ours'], times['theirs']):.2f}× ONNX Runtime, "
        f"{outside / sum(x['seconds'] for x in layers):.0%} of the time in external steps",
        flush=True,
    )
    if args.layers:
        print_layers(layers)


def _plainly(path: Path, feeds: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    settings.intra_op_num_threads, settings.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(path, settings).run(None, feeds)


def _arguments() -> argparse.Namespace:
    options = argparse.ArgumentParser("scripts/bench fallback", description=__doc__)
    options.add_argument("--model", dest="models", action="append", choices=MODELS)
    add_model_options(options, seconds=0)
    return options.parse_args()


if __name__ == "__main__":
    main()
