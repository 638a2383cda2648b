"""How whole networks use many cores: one request, several clients, or a count from the schedules.

All schedules are the default ones. The first run downloads 750 MB and exports the networks.
"""

from __future__ import annotations

import argparse
import functools
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import tuner
from registry import Target
from registry.analysis.estimate import work_cycles
from registry.analysis.summarize import summarize
from registry.rules.space import default_schedule
from scripts.benchmarks import models_networks
from scripts.benchmarks.decoding import with_cache
from scripts.benchmarks.race import describe_machine, race, require_same, speedup
from scripts.benchmarks.unseen_networks import exported_network, transformers_module
from tuner.cli.commands.bench_model import layer_rows, onnx_runtime, print_layers
from tuner.cli.output import duration
from tuner.graph.model import Model
from tuner.measure.race import take_turns

Feeds = dict[str, np.ndarray]
_PAST = 128


class Network(NamedTuple):
    """A decoder's `sizes` are those of one step. Its session fixes only the batch."""

    file: Callable[[], Path]
    sizes: dict[str, int]


def _bert() -> Path:
    module = functools.partial(transformers_module, "BertModel", "google-bert/bert-base-uncased")
    stream = [{"x": np.ones((1, 128), np.int64)}]
    return exported_network("bert_base", module, lambda: stream).single()


NETWORKS = {
    "resnet18": Network(models_networks.resnet18_file, {"batch": 1}),
    "bert": Network(_bert, {}),
    "decoder": Network(
        models_networks.smollm2_file, {"batch": 1, "length": 1, "past": _PAST, "total": _PAST + 1}
    ),
}


def main() -> None:
    args = _arguments()
    print(describe_machine("onnxruntime"))
    for name in args.networks or NETWORKS:
        path, sizes = NETWORKS[name].file(), NETWORKS[name].sizes
        if args.count:
            model = tuner.load_onnx(path, sizes)
            shares = (f"{evenness(model, n):.0%} on {n} threads" for n in args.threads)
            print(f"{name}: of the work's ideal, {', '.join(shares)}")
            continue
        model = tuner.load_onnx(path, {"batch": 1} if name == "decoder" else sizes)
        runs = {n: tuner.compile(model, f"cpu -threads={n}") for n in args.threads}
        for threads, run in runs.items():
            _one_request(name, run, onnx_runtime(path, threads), threads, args)
        if name != "decoder" and args.clients:
            _clients(runs, _feeds(model), args)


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


def _one_request(name: str, run: Any, peer: Any, threads: int, args: argparse.Namespace) -> None:
    if name == "decoder":
        calls = {"ours": _stepping(run.session()), "theirs": _stepping(with_cache(peer))}
        turn = 1e-3  # A few tokens, so that both stay at about the same length
    else:
        feeds, turn = _feeds(run.model), 0.1
        calls = {"ours": lambda: [*run(feeds).values()], "theirs": lambda: peer.run(None, feeds)}
    require_same({who: call() for who, call in calls.items()}, "theirs")
    ours, theirs = race(calls, rounds=args.rounds, turn=turn).values()
    times = " against ".join(duration(statistics.median(x)) for x in (ours, theirs))
    print(f"{name}, {threads} threads: {speedup(ours, theirs):.2f}× ONNX Runtime ({times})")
    if args.layers and name != "decoder":
        print_layers(layer_rows(run, feeds, 20))


def _stepping(session: Callable[[Feeds], Feeds]) -> Callable[[], list[np.ndarray]]:
    total = 0

    def step(length: int = 1) -> list[np.ndarray]:
        nonlocal total
        positions, total = np.arange(total, total + length)[None], total + length
        feeds = {"input_ids": positions + 1000, "position_ids": positions}
        return [session({**feeds, "attention_mask": np.ones((1, total), np.int64)})["logits"]]

    step(_PAST)
    return step


def _clients(runs: dict[int, Any], feeds: Feeds, args: argparse.Namespace) -> None:
    """Threads on one model, against a pinned process for each part of each fixed split."""
    cores = sorted(os.sched_getaffinity(0))[: max(runs)]
    call = functools.partial(_busy, functools.partial(runs[max(runs)], feeds))
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(args.clients) as clients:
        turns = {"shared": lambda: _rate(clients.map(call, [args.seconds] * args.clients))}
        for threads in (n for n in runs if len(cores) // n <= args.clients):
            runs[threads].save(saved := Path(folder, f"{threads}.tunebook"))
            parts = [cores[n : n + threads] for n in range(0, len(cores) - threads + 1, threads)]
            split = functools.partial(_split, saved, parts, feeds, args.seconds)
            turns[f"{len(parts)} × {threads}"] = split
        rates = {name: statistics.median(x) for name, x in take_turns(turns, args.rounds).items()}
    ours = rates.pop("shared")
    print(
        f"  {args.clients} clients: {ours:.1f} a second, {ours / max(rates.values()):.2f}× the "
        f"best fixed split ({', '.join(f'{name}: {rate:.1f}' for name, rate in rates.items())})"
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


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("scripts/bench cores", description=__doc__)
    most = Target.host().threads
    parser.add_argument("networks", nargs="*", metavar="|".join(NETWORKS))
    parser.add_argument("--threads", type=int, nargs="+", default=sorted({1, -(-most // 2), most}))
    parser.add_argument("--count", action="store_true", help="time nothing; any threads will do")
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--seconds", type=float, default=2, help="of the clients' each turn")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--layers", action="store_true", help="print each layer's time")
    return parser.parse_args()


if __name__ == "__main__":
    main()
