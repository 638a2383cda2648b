"""Tune each line of a workload file, then race it against NumPy, PyTorch and ONNX Runtime.

Ratios are speeds against the fastest library on that line. The last column is the larger of two
shares: of the FMA peak, and of the read bandwidth for that many bytes. Winograd can pass 100%.
"""

from __future__ import annotations

import argparse
import contextlib
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from threadpoolctl import threadpool_limits

import tuner
from registry import Registry, Task, TunebookError, dispatch
from scripts.benchmarks.peers import onnx_runtime, pytorch
from scripts.benchmarks.race import describe_machine, race, speedup
from tuner.backends.cpu import peaks
from tuner.cli.commands.bench import ready_to_call
from tuner.cli.inputs import read_tasks
from tuner.cli.numpy_peer import numpy_equivalent, read_calls
from tuner.cli.output import duration, plain
from tuner.reference.compare import mismatch, tolerance_for
from tuner.reference.samples import sample_inputs

PEERS = ("NumPy", "PyTorch", "ORT")
COLUMNS = ("tuning", "tuned", *PEERS, "tuned ×", "default ×", "GFLOP/s", "of the roof")


def main() -> int:
    args = _arguments()
    tasks = read_tasks(args.files, args.dim, args.target)
    target = tasks[0].target
    if target.kind != "cpu":
        sys.exit("the libraries here run on the CPU: use `tunebook bench` for other targets")
    if unknown := set(args.only) - {task.name for task in tasks}:
        sys.exit(f"no line is named {', '.join(sorted(unknown))}")
    tasks = [task for task in tasks if not args.only or task.name in args.only]
    width = max(len(name) for name in ("geometric mean", *(task.name for task in tasks)))

    def show(name: str, cells: Any) -> None:
        print(plain(name).ljust(width), *(cell.rjust(10) for cell in cells), flush=True)

    torch.set_num_threads(target.threads)
    threadpool_limits(target.threads, user_api="blas")
    print(describe_machine("torch", "onnxruntime"))
    peak = peaks.fma_peak(target.threads) / 1e9
    print(f"{target}: FMA peak {peak:.0f} GFLOP/s, {args.trials} trials a line\n")
    show("", COLUMNS)
    ratios: list[tuple[float, float]] = []
    with Registry(args.db) as db:
        for task in tasks:
            try:
                cells, pair = _line(task, db, args)
            except TunebookError as error:
                show(task.name, [f"FAILED: {error}"])
            else:
                show(task.name, cells)
                ratios.append(pair)
    for name, summary in (("geometric mean", statistics.geometric_mean), ("worst line", min)):
        show(name, [""] * 5 + [f"{summary(column):.2f}" for column in zip(*ratios, strict=True)])
    return int(len(ratios) < len(tasks))


def _line(
    task: Task, db: Registry, args: argparse.Namespace
) -> tuple[list[str], tuple[float, float]]:
    tree = read_calls(task.workload)
    if tree is None:
        raise TunebookError("it is not a spec, so the libraries cannot run it")
    started = time.monotonic()
    for result in tuner.tune(task, db, trials=args.trials, seed=args.seed) if args.trials else ():
        if result.error:
            raise TunebookError(result.error)
    tuning = time.monotonic() - started

    arrays, usual = sample_inputs(task.workload, seed=1), tolerance_for(task.workload)
    expected, flops = pytorch.reference(tree, arrays)
    with dispatch(db):
        ours = {"tuned": ready_to_call(task, arrays)}
    ours["default"] = ready_to_call(task, arrays)
    contestants = {}
    for name, (kernel, call) in ours.items():
        if fault := mismatch(call(), expected, max(usual, kernel.schedule.tolerance or 0)):
            raise TunebookError(f"the {name} kernel is wrong: {fault}")
        contestants[name] = call
    with torch.inference_mode():
        offers = (
            [numpy_equivalent(task.workload, arrays)],
            pytorch.variants(tree, arrays),
            onnx_runtime.variants(tree, arrays, task.target.threads),
        )
        for name, variants in zip(PEERS, offers, strict=True):
            if right := [call for call in variants if _is_right(call, expected, usual)]:
                contestants[name] = _fastest(right)
        times = race(contestants, rounds=args.rounds)

    seconds = {name: statistics.median(turns) for name, turns in times.items()}
    if not (peers := [name for name in PEERS if name in times]):
        raise TunebookError("no library computes it correctly")
    tuned, default = (min(speedup(times[name], times[peer]) for peer in peers) for name in ours)
    size = sum(array.nbytes for array in (*arrays, *_outputs(contestants["tuned"]())))
    return [
        f"{tuning:.1f} s",
        *(duration(seconds.get(name)) for name in ("tuned", *PEERS)),
        f"{tuned:.2f}",
        f"{default:.2f}",
        f"{flops / seconds['tuned'] / 1e9:.0f}" if flops else "-",
        _share_of_roof(seconds["tuned"], flops, size, task.target.threads),
    ], (tuned, default)


def _outputs(result: Any) -> list[np.ndarray]:
    return [np.asarray(x) for x in (result if isinstance(result, list | tuple) else [result])]


def _is_right(call: Callable[[], Any], expected: list[np.ndarray], tolerance: float) -> bool:
    with contextlib.suppress(RuntimeError, ValueError, TypeError):
        return mismatch(_outputs(call()), expected, tolerance) is None
    return False


def _fastest(variants: list[Callable[[], Any]]) -> Callable[[], Any]:
    if len(variants) == 1:
        return variants[0]
    times = race({str(n): call for n, call in enumerate(variants)}, rounds=3, turn=0.02)
    return variants[int(min(times, key=lambda n: statistics.median(times[n])))]


def _share_of_roof(seconds: float, flops: int, size: int, threads: int) -> str:
    # Measured now, since the machine's speed drifts.
    least = {
        "FMA": flops / peaks.fma_peak(threads),
        "mem": size / peaks.bandwidth(size, threads),
    }
    limit = max(least, key=least.__getitem__)
    return f"{least[limit] / seconds:.0%} {limit}"


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("scripts/bench suite", description=__doc__)
    suite = str(Path(__file__).parents[1] / "suite.txt")
    parser.add_argument("files", nargs="*", default=[suite], metavar="SPEC|FILE")
    parser.add_argument("--trials", type=int, default=256, help="0 races what --db already holds")
    parser.add_argument("--only", type=lambda text: text.split(","), action="extend", default=[])
    parser.add_argument("--db", default=":memory:", help="keep the records here, and reuse them")
    parser.add_argument("--target", default="cpu", help="the libraries get as many threads")
    parser.add_argument("--dim", action="append", metavar="NAME=SIZES")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args()


if __name__ == "__main__":
    try:
        sys.exit(main())
    except TunebookError as error:
        sys.exit(f"error: {error}")
