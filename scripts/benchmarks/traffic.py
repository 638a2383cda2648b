"""MiniLM with batch and length both dynamic, on shapes that it was not tuned for.

A stream of random shapes races ONNX Runtime and OpenVINO. Each shape is run once, so first calls
count. Then single shapes race the model compiled for that shape alone.
"""

from __future__ import annotations

import argparse
import functools
import statistics
import time
from pathlib import Path
from typing import Any

import numpy as np

import tuner
from registry import Target, dispatch
from scripts.benchmarks.models_networks import minilm_file, minilm_inputs
from scripts.benchmarks.options import add_tuning_options, registry_in_scratch
from scripts.benchmarks.peers import openvino
from scripts.benchmarks.race import describe_machine, race, require_same, speedup
from tuner.backends.cpu.peaks import fma_peak
from tuner.cli.commands.bench_model import onnx_runtime
from tuner.cli.output import duration
from tuner.measure.race import alternate, wait_for_idle_threads

SAMPLES = {"batch_size": [1, 8], "sequence_length": [24, 160]}
MOST_BATCH, LENGTHS = 16, (5, 256)
_TURN = 5  # Calls: short enough that the machine's speed is the same for all.


def main() -> None:
    args = _arguments()
    print(describe_machine("onnxruntime", "openvino"))
    path, rng = minilm_file(), np.random.default_rng(args.seed)
    batches, lengths = (
        rng.integers(1, MOST_BATCH + 1, args.shapes),
        rng.integers(LENGTHS[0], LENGTHS[1] + 1, args.shapes),
    )
    stream = [minilm_inputs(*shape) for shape in zip(batches, lengths, strict=True)]
    with registry_in_scratch(args) as (db, _):
        model = tuner.load_onnx(path)
        if args.seconds:
            results = tuner.tune(model, db, seconds=args.seconds, dims=SAMPLES, seed=args.seed)
            print(f"Tuned at {SAMPLES}: {sum(each.new_trials for each in results)} trials")
        with dispatch(db):
            dynamic, ratios = tuner.compile(model), []
            _stream(path, dynamic, stream)
            # Small shapes, where a tail weighs most, are as likely here as large ones.
            spread = np.exp(
                rng.uniform(*np.log([(1, LENGTHS[0]), (MOST_BATCH, LENGTHS[1])]), (args.singles, 2))
            )
            for batch, length in sorted(spread.round().astype(int).tolist()):
                fixed = tuner.compile(
                    tuner.load_onnx(path, dict(zip(SAMPLES, (batch, length), strict=True)))
                )
                ratios.append(_single(dynamic, fixed, batch, length, args.rounds))
    if ratios:
        print(f"Against fixed shapes: {min(ratios):.2f}× to {max(ratios):.2f}×")


def _stream(path: Path, run: Any, stream: list[Any]) -> None:
    threads = Target.host().threads
    engines = {
        "tunebook": lambda feeds: list(run(feeds).values()),
        "ONNX Runtime": functools.partial(onnx_runtime(path, threads).run, None),
        "OpenVINO": openvino.compiled(path, threads),
    }
    times: dict[str, list[float]] = {name: [] for name in engines}

    def serve(name: str) -> list[np.ndarray]:
        start = _TURN * len(times[name])
        wait_for_idle_threads()
        began = time.perf_counter()
        results = [engines[name](x)[0] for x in stream[start : start + _TURN]]
        times[name].append(time.perf_counter() - began)
        return results

    rounds = alternate([functools.partial(serve, name) for name in engines])
    for _ in range(0, len(stream), _TURN):
        require_same(dict(zip(engines, next(rounds), strict=True)), "ONNX Runtime")
    ours = times.pop("tunebook")
    flops = sum(
        task.weight
        * task.workload.bind(**dict(zip(SAMPLES, x["input_ids"].shape, strict=True))).flops
        for x in stream
        for task in run.model.tasks
    )
    rates = f"{flops / sum(ours) / 1e9:.0f} GFLOP/s, where the peak is {fma_peak() / 1e9:.0f}"
    print(f"{len(stream)} shapes in {sum(ours):.1f} s: {rates}")
    for name, theirs in times.items():
        total, turn = sum(theirs) / sum(ours), speedup(ours, theirs)
        print(f"  {total:.2f}× {name} in all, and {turn:.2f}× in the median turn", flush=True)


def _single(dynamic: Any, fixed: Any, batch: int, length: int, rounds: int) -> float:
    feeds = minilm_inputs(batch, length)
    calls = {"dynamic": lambda: dynamic(feeds), "fixed": lambda: fixed(feeds)}
    require_same({name: list(call().values()) for name, call in calls.items()}, "fixed")
    times = race(calls, rounds=rounds, turn=0.1)
    ratio, seconds = speedup(times["dynamic"], times["fixed"]), statistics.median(times["dynamic"])
    print(f"  {batch:2} × {length:3}: {duration(seconds):>8}, {ratio:.2f}× fixed", flush=True)
    return ratio


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("scripts/bench traffic", description=__doc__)
    add_tuning_options(parser, seconds=180, rounds=9)
    parser.add_argument("--shapes", type=int, default=300, help="in the stream")
    parser.add_argument("--singles", type=int, default=10, help="shapes to compile alone")
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args()


if __name__ == "__main__":
    main()
