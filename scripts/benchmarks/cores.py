"""Clients that share one model, against the best fixed split of the cores among processes.

With --count nothing is timed: it prints how evenly the schedules divide the work among --threads,
which may be more than the machine has. All schedules are the default ones.
"""

from __future__ import annotations

import functools
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import tuner
from registry import Target
from registry.analysis.estimate import work_cycles
from registry.analysis.summarize import summarize
from registry.rules.space import default_schedule
from scripts.benchmarks import harness
from scripts.benchmarks.catalogue import BERT_BASE, files
from scripts.benchmarks.harness import Count, Feeds, Names, Sizes
from tuner.graph.model import Model
from tuner.measure.race import take_turns

# The file and its sizes. The decoder's are those of one step, and it is only counted.
NETWORKS = {
    "resnet18": (files.resnet18, {"batch": 1}),
    "bert": (BERT_BASE.file, {}),
    "decoder": (files.smollm2, {"batch": 1, "length": 1, "past": 128, "total": 129}),
}
_CORES = Target.host().threads
_THREADS = tuple(sorted({1, -(-_CORES // 2), _CORES}))


def main(
    only: Names = tuple(NETWORKS),
    threads: Sizes = _THREADS,
    count: bool = False,
    clients: Count = 8,
    turn_seconds: float = 2,
    rounds: Count = 5,
) -> None:
    for name, (file, sizes) in harness.chosen(only, NETWORKS).items():
        if count:
            model = tuner.load_onnx(file(), sizes)
            shares = (f"{evenness(model, n):.0%} on {n} threads" for n in threads)
            print(f"{name}: of the work's ideal, {', '.join(shares)}")
        elif name != "decoder":
            _clients(name, tuner.load_onnx(file(), sizes), threads, clients, turn_seconds, rounds)


def evenness(model: Model, threads: int) -> float:
    """The time of all work evenly divided, over that of the busiest thread of each nest."""
    target, ideal, longest = Target.parse(f"cpu -threads={threads}"), 0.0, 0.0
    for task in model.tasks:
        stages = summarize(default_schedule(task.workload, target).plan, target)
        for stage in (x for x in stages if x.outputs and not x.constant):
            cycles = task.weight * work_cycles(stage, target, model.footprint)
            ideal, longest = ideal + cycles / threads, longest + cycles / stage.parallelism.busy
    return ideal / longest


def _feeds(model: Model) -> Feeds:
    rng = np.random.default_rng(0)
    return {
        name: rng.standard_normal(x.shape, np.float32)
        if x.dtype == "float32"
        else rng.integers(1000, 30000, x.shape)
        for name, x in model.inputs.items()
    }


def _clients(
    name: str, model: Model, sizes: Sequence[int], clients: int, seconds: float, rounds: int
) -> None:
    """Threads on one model, against a pinned process for each part of each fixed split."""
    runs, feeds = {n: tuner.compile(model, f"cpu -threads={n}") for n in sizes}, _feeds(model)
    results = {f"{n} threads": run(feeds) for n, run in runs.items()}
    harness.require_same(results, f"{min(runs)} threads")
    cores = sorted(os.sched_getaffinity(0))[: max(runs)]
    call = functools.partial(_busy, functools.partial(runs[max(runs)], feeds))
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(clients) as pool:
        turns = {"shared": lambda: _rate(pool.map(call, [seconds] * clients))}
        for threads in (n for n in runs if len(cores) // n <= clients):
            runs[threads].save(saved := Path(folder, f"{threads}.tunebook"))
            parts = [cores[n : n + threads] for n in range(0, len(cores) - threads + 1, threads)]
            split = functools.partial(_split, saved, parts, feeds, seconds)
            turns[f"{len(parts)} × {threads}"] = split
        rates = {who: statistics.median(x) for who, x in take_turns(turns, rounds).items()}
    ours = rates.pop("shared")
    print(
        f"{name}, {clients} clients: {ours:.1f} a second, {ours / max(rates.values()):.2f}× the "
        f"best fixed split ({', '.join(f'{who}: {rate:.1f}' for who, rate in rates.items())})"
    )


def _busy(call: Callable[[], object], seconds: float) -> tuple[int, float, float]:
    """How many calls it makes, and when it starts and ends."""
    start, count = time.monotonic(), 0
    while (now := time.monotonic()) < start + seconds:
        call()
        count += 1
    return count, start, now


def _rate(clients: Iterable[tuple[int, float, float]]) -> float:
    counts, starts, ends = zip(*clients, strict=True)
    return sum(counts) / (max(ends) - min(starts))


def _split(saved: Path, parts: Sequence[Sequence[int]], feeds: Feeds, seconds: float) -> float:
    context = multiprocessing.get_context("fork")
    ready, rates = context.Barrier(len(parts)), context.SimpleQueue()

    def serve(cores: Sequence[int]) -> None:
        os.sched_setaffinity(0, cores)
        call = functools.partial(tuner.load(saved), feeds)
        call()
        ready.wait()
        rates.put(_busy(call, seconds))

    for cores in parts:
        context.Process(target=serve, args=(cores,), daemon=True).start()
    return _rate(rates.get() for _ in parts)
