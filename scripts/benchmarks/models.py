"""Tune whole networks, then race them against ONNX Runtime and PyTorch.

resnet18 is tuned at batch 1 and also run at batch 8, from the same records. Its start with a warm
cache is timed in a new process. minilm is compiled once, with a dynamic sequence length.
The first run downloads about 230 MB of weights from Hugging Face.
"""

from __future__ import annotations

import argparse
import functools
import os
import statistics
import subprocess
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
from scripts.benchmarks.race import describe_machine, race, speedup
from tuner.cli.commands.bench_model import TOLERANCE, layer_rows, onnx_runtime, print_layers
from tuner.cli.output import duration
from tuner.graph.executor import CompiledModel
from tuner.graph.model import Model
from tuner.reference.compare import mismatch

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
    _starts(path, args.db)


def _minilm(args: argparse.Namespace) -> None:
    path, functions = networks.minilm_file(), networks.minilm_functions()
    model = tuner.load_onnx(path, {"batch_size": 1})
    _tune(model, {"sequence_length": args.samples or args.lengths}, args)
    with dispatch(args.db):
        run = tuner.compile(model)
    rng = np.random.default_rng(0)
    for length in args.lengths:
        ids = rng.integers(1000, 30000, (1, length))
        feeds = {
            "input_ids": ids,
            "attention_mask": np.ones_like(ids),
            "token_type_ids": np.zeros_like(ids),
        }
        _race(f"length {length}", run, path, functions, feeds, args)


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
    for name, call in contestants.items():
        if fault := mismatch(np.asarray(call()), [expected], TOLERANCE):
            raise TunebookError(f"at {label}, {name} differs from ONNX Runtime: {fault}")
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


def _starts(path: Path, db: str) -> None:
    """The first process fills the caches, Python's bytecode among them."""
    with tempfile.TemporaryDirectory() as bytecode:
        settings = {**os.environ, "PYTHONPYCACHEPREFIX": bytecode, "PYTHONDONTWRITEBYTECODE": ""}

        def start(engine: str) -> list[float]:
            script = Path(__file__).with_name("models_start.py")
            command = [sys.executable, "-P", script, engine, path, db, str(Target.host().threads)]
            runs = [subprocess.check_output(command, env=settings).split() for _ in range(4)]
            return [statistics.median(map(float, each)) for each in zip(*runs[1:], strict=True)]

        (seconds, peak), (their_seconds, their_peak) = start("tunebook"), start("onnxruntime")
    print(f"  warm start, imports included: {seconds:.2f} s (ONNX Runtime {their_seconds:.2f} s)")
    print(
        f"  peak memory: {peak:.0f} MB, {peak / their_peak:.2f} of ONNX Runtime's {their_peak:.0f}"
    )


def _arguments() -> argparse.Namespace:
    def sizes(text: str) -> list[int]:
        return [int(size) for size in text.split(",")]

    parser = argparse.ArgumentParser("scripts/bench models", description=__doc__)
    parser.add_argument("models", nargs="*", metavar="|".join(MODELS), help="default: both")
    parser.add_argument("--seconds", type=float, default=300, help="a model's; 0 only reads --db")
    parser.add_argument("--db", help="keep the records in this file, and reuse them")
    parser.add_argument("--layers", action="store_true", help="print each layer's time")
    parser.add_argument("--batches", type=sizes, default=[1, 8], help="resnet18's")
    parser.add_argument("--lengths", type=sizes, default=[16, 77, 128], help="minilm's")
    parser.add_argument("--samples", type=sizes, help="lengths to tune at; default: --lengths")
    parser.add_argument("--rounds", type=int, default=9)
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
