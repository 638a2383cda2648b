"""Tune whole networks, then race them against ONNX Runtime and PyTorch.

resnet18 is tuned at batch 1 and also run at batch 8, from the same records.
minilm is compiled once, with a dynamic sequence length.
The first run downloads about 230 MB of weights from Hugging Face.
"""

from __future__ import annotations

import argparse
import functools
import os
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

import tuner
from registry import Registry, Target, TunebookError, dispatch
from scripts.benchmarks import models_networks as networks
from scripts.benchmarks.options import add_model_options
from scripts.benchmarks.race import describe_machine, race, require_same, speedup
from tuner.build.compiled import CompiledModel
from tuner.cli.commands.bench_model import layer_rows, onnx_runtime, print_layers
from tuner.cli.output import duration
from tuner.graph.model import Model

Feeds = dict[str, np.ndarray]


def main() -> int:
    args = _arguments()
    torch.set_num_threads(Target.host().threads)
    print(describe_machine("torch", "onnxruntime"))
    with tempfile.TemporaryDirectory(prefix="tunebook-models-") as folder, torch.inference_mode():
        args.db = args.db or os.path.join(folder, "models.db")
        Registry(args.db).close()
        for name in args.models or MODELS:
            print(f"\n{name}")
            MODELS[name](args)
    return 0


def _resnet18(args: argparse.Namespace) -> None:
    with torch.inference_mode(False):
        path, functions = networks.resnet18_file(), networks.resnet18_functions()
    _tune(tuner.load_onnx(path, {"batch": 1}), None, args)
    rng = np.random.default_rng(0)
    for batch in args.batches:
        with dispatch(args.db):
            run = tuner.compile(tuner.load_onnx(path, {"batch": batch}))
        feeds = {"image": rng.standard_normal((batch, 3, 224, 224), np.float32)}
        _race(f"batch {batch}", run, path, functions, feeds, args)


def _minilm(args: argparse.Namespace) -> None:
    path, functions = networks.minilm_file(), networks.minilm_functions()
    model = tuner.load_onnx(path, {"batch_size": 1})
    _tune(model, {"sequence_length": args.samples or args.lengths}, args)
    with dispatch(args.db):
        run = tuner.compile(model)
    for length in args.lengths:
        _race(f"length {length}", run, path, functions, networks.minilm_inputs(1, length), args)


MODELS = {"resnet18": _resnet18, "minilm": _minilm}


def _tune(model: Model, dims: Mapping[str, Sequence[int]] | None, args: argparse.Namespace) -> None:
    print(f"  {len(model.layers)} kernels, {len(model.tasks)} tasks", flush=True)
    if not args.seconds:
        return
    started = time.monotonic()
    results = tuner.tune(model, args.db, seconds=args.seconds, dims=dims, seed=args.seed)
    trials = sum(result.new_trials for result in results)
    print(f"  tuned for {time.monotonic() - started:.0f} s: {trials} trials", flush=True)
    for result in results:
        if result.error:
            print(f"  {result.task.name}: {result.error}")


def _race(
    label: str,
    run: CompiledModel,
    path: Path,
    functions: Sequence[Callable[..., torch.Tensor]],
    feeds: Feeds,
    args: argparse.Namespace,
) -> None:
    tensors = {name: torch.from_numpy(array) for name, array in feeds.items()}
    session = onnx_runtime(path, Target.host().threads)
    contestants: dict[str, Callable[[], Any]] = {
        "tunebook": lambda: next(iter(run(feeds).values())),
        "ONNX Runtime": lambda: session.run(None, feeds)[0],
        **{f"PyTorch {n}": functools.partial(f, **tensors) for n, f in enumerate(functions)},
    }
    expected = contestants["ONNX Runtime"]()
    require_same({name: [np.asarray(call())] for name, call in contestants.items()}, "ONNX Runtime")
    error = np.abs(contestants["tunebook"]() - expected).max() / np.abs(expected).max()

    times = race(contestants, rounds=args.rounds, turn=args.turn)
    ours = times.pop("tunebook")
    peers = {"ONNX Runtime": times.pop("ONNX Runtime")}
    peers["PyTorch"] = min(times.values(), key=statistics.median)
    layers = layer_rows(run, feeds, args.rounds)
    cells = [
        duration(statistics.median(ours)),
        *(
            f"{speedup(ours, turns):.2f}× {name} ({duration(statistics.median(turns))})"
            for name, turns in peers.items()
        ),
        f"error {error:.0e}",
        *(f"{n} {kind}" for kind, n in Counter(layer["kind"] for layer in layers).items()),
    ]
    print(f"  {label}: {', '.join(cells)}", flush=True)
    if args.layers:
        print_layers(layers)


def _arguments() -> argparse.Namespace:
    def sizes(text: str) -> list[int]:
        return [int(size) for size in text.split(",")]

    parser = argparse.ArgumentParser("scripts/bench models", description=__doc__)
    parser.add_argument("models", nargs="*", metavar="|".join(MODELS), help="default: both")
    add_model_options(parser, seconds=300, rounds=9)
    parser.add_argument("--batches", type=sizes, default=[1, 8], help="resnet18's")
    parser.add_argument("--lengths", type=sizes, default=[16, 77, 128], help="minilm's")
    parser.add_argument("--samples", type=sizes, help="lengths to tune at; default: --lengths")
    parser.add_argument("--turn", type=float, default=0.3, help="seconds of timing a round")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if unknown := set(args.models) - MODELS.keys():
        parser.error(f"there is no model {min(unknown)!r}: choose from {', '.join(MODELS)}")
    return args


if __name__ == "__main__":
    try:
        sys.exit(main())
    except TunebookError as error:
        sys.exit(f"error: {error}")
