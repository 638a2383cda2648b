"""Tune each line of a workload file, then race it against NumPy, PyTorch and ONNX Runtime.

Ratios are speeds against the fastest library on that line. The last column is the larger of two
shares: of the FMA peak, and of the read bandwidth for that many bytes. Winograd can pass 100%.
With --trials 0 it races what --db already holds. The libraries get as many threads as --target.
"""

from __future__ import annotations

import contextlib
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
import typer
from threadpoolctl import threadpool_limits

import tuner
from registry import Registry, Task, TunebookError, dispatch
from scripts.benchmarks import harness
from scripts.benchmarks.harness import Count, Db, Names
from scripts.benchmarks.peers import onnx_specs, pytorch
from tuner.backends.cpu import peaks
from tuner.cli.commands.bench import ready_to_call
from tuner.cli.inputs import read_tasks
from tuner.cli.numpy_peer import numpy_equivalent, read_calls
from tuner.cli.output import duration, plain
from tuner.measure.race import race, speedup
from tuner.reference.compare import mismatch, tolerance_for
from tuner.reference.samples import sample_inputs

PEERS = ("NumPy", "PyTorch", "ORT")
COLUMNS = ("tuning", "tuned", *PEERS, "tuned ×", "default ×", "GFLOP/s", "of the roof")
_SUITE = str(Path(__file__).parents[1] / "suite.txt")


def main(
    files: Annotated[list[str] | None, typer.Argument(metavar="[SPEC|FILE]...")] = None,
    only: Names = (),
    trials: int = 256,
    target: str = "cpu",
    dim: Annotated[list[str] | None, typer.Option(metavar="NAME=SIZES")] = None,
    db: Db = ":memory:",
    rounds: Count = 9,
    seed: int = 0,
) -> None:
    tasks = read_tasks(files or [_SUITE], dim, target)
    if tasks[0].target.kind != "cpu":
        sys.exit("the libraries here run on the CPU: use `tunebook bench` for other targets")
    if only:
        harness.chosen(only, {task.name: task for task in tasks})
        tasks = [task for task in tasks if task.name in only]
    threads = tasks[0].target.threads
    width = max(len(name) for name in ("geometric mean", *(task.name for task in tasks)))

    def show(name: str, cells: Any) -> None:
        print(plain(name).ljust(width), *(cell.rjust(10) for cell in cells), flush=True)

    torch.set_num_threads(threads)
    threadpool_limits(threads, user_api="blas")
    peak = peaks.fma_peak(threads) / 1e9
    print(f"FMA peak {peak:.0f} GFLOP/s, {trials} trials a line\n")
    show("", COLUMNS)
    ratios: list[tuple[float, float]] = []
    with Registry(db) as records:
        for task in tasks:
            try:
                cells, pair = _line(task, records, trials, seed, rounds)
            except TunebookError as error:
                show(task.name, [f"FAILED: {error}"])
            else:
                show(task.name, cells)
                ratios.append(pair)
    for name, summary in (("geometric mean", statistics.geometric_mean), ("worst line", min)):
        show(name, [""] * 5 + [f"{summary(column):.2f}" for column in zip(*ratios, strict=True)])
    if len(ratios) < len(tasks):
        sys.exit(1)


def _line(
    task: Task, db: Registry, trials: int, seed: int, rounds: int
) -> tuple[list[str], tuple[float, float]]:
    tree = read_calls(task.workload)
    if tree is None:
        raise TunebookError("it is not a spec, so the libraries cannot run it")
    started = time.monotonic()
    for result in tuner.tune(task, db, trials=trials, seed=seed) if trials else ():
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
            onnx_specs.variants(tree, arrays, task.target.threads),
        )
        for name, variants in zip(PEERS, offers, strict=True):
            if right := [call for call in variants if _is_right(call, expected, usual)]:
                contestants[name] = _fastest(right)
        times = race(contestants, rounds=rounds)

    seconds = {name: statistics.median(turns) for name, turns in times.items()}
    if not (peers := [name for name in PEERS if name in times]):
        raise TunebookError("no library computes it correctly")
    tuned, default = (min(speedup(times[name], times[peer]) for peer in peers) for name in ours)
    size = sum(array.nbytes for array in (*arrays, *harness.arrays(contestants["tuned"]())))
    return [
        f"{tuning:.1f} s",
        *(duration(seconds.get(name)) for name in ("tuned", *PEERS)),
        f"{tuned:.2f}",
        f"{default:.2f}",
        f"{flops / seconds['tuned'] / 1e9:.0f}" if flops else "-",
        _share_of_roof(seconds["tuned"], flops, size, task.target.threads),
    ], (tuned, default)


def _is_right(call: Callable[[], Any], expected: list[np.ndarray], tolerance: float) -> bool:
    with contextlib.suppress(RuntimeError, ValueError, TypeError):
        return mismatch(harness.arrays(call()), expected, tolerance) is None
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
