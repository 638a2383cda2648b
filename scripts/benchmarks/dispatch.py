"""What dispatch costs beside compiling, and a manual schedule beside NumPy.

    python -m scripts.benchmarks.dispatch [--sizes 1000] [--requests 15] [--layers dense]

Every request is for a size that this process has not resolved or compiled before, and the cache of
compiled code starts empty. The stored schedules are the rules' defaults, with stand-in times.
"""

from __future__ import annotations

import argparse
import os
import random
import statistics
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from unittest import mock

import numpy as np

import tuner
from examples.manual_schedule import DENSE, FUSED, by_hand
from registry import Registry, Workload, dispatch, resolve
from registry.errors import TuningError
from registry.rules import default_schedule
from registry.schedule import replay
from scripts.benchmarks.race import describe_machine, race, speedup
from scripts.benchmarks.sharing import LAYERS
from tuner.cli.output import duration, print_table


def populate(path: Path, family: Workload, sizes: Sequence[int]) -> None:
    """Neighbouring sizes get different schedules, as they would from tuning."""
    models = [default_schedule(family.bind(n=n)) for n in (6, 64, 700)]
    with Registry(path) as db:
        for start in range(0, len(sizes), 100):
            schedules = [
                replay(family.bind(n=n), "cpu", model.trace, model.decisions)
                for place, n in enumerate(sizes[start : start + 100])
                for model in [models[place % len(models)]]
            ]
            db.commit_many((schedule, schedule.workload.flops / 1e11) for schedule in schedules)


def request(workload: Workload) -> tuple[str, float, float]:
    """The answer's kind, and the seconds to resolve it and then to compile it."""
    constants = {t.name: np.ones(t.shape, t.dtype) for t in workload.inputs if t.constant}
    start = time.perf_counter()
    answer = resolve(workload)
    resolved = time.perf_counter()
    tuner.compile(workload, constants=constants, schedule=answer.schedule)
    return answer.kind, resolved - start, time.perf_counter() - resolved


def costs(folder: Path, layers: Sequence[str], count: int, requests: int) -> None:
    rows = []
    for layer in layers:
        family, path = Workload.parse(LAYERS[layer]), folder / f"{layer}.db"
        sizes = range(2, 2 * count + 1, 2)
        populate(path, family, sizes)
        # The first request of each kind loads code, and is left out.
        chosen = random.Random(0).sample(sizes, requests + 1)
        with dispatch(path):
            for offset in (0, 1):
                _, *results = (request(family.bind(n=n + offset)) for n in chosen)
                kinds, resolving, compiling = zip(*results, strict=True)
                rows.append(
                    (
                        layer,
                        "/".join(sorted(set(kinds))),
                        duration(statistics.median(resolving)),
                        duration(statistics.median(compiling)),
                        f"{speedup(compiling, resolving):.2f}",
                    )
                )
    print(f"\nAmong {count:,} stored sizes, medians of {requests} requests")
    headers = ("layer", "answer", "resolve", "compile", "resolve/compile")
    print_table(headers, rows, right=headers[2:])


def manual(rounds: int) -> None:
    rng = np.random.default_rng(0)
    x, weights, bias = (
        rng.standard_normal(t.shape, np.float32) for t in Workload.parse(FUSED).inputs
    )
    with dispatch(by_hand):
        dense = tuner.compile(DENSE, constants={"x1": weights})
        fused = tuner.compile(FUSED, constants={"x1": weights, "x2": bias})
    rows = []
    for spec, ours, theirs in (
        (DENSE, lambda: dense(x), lambda: x @ weights.T),
        (FUSED, lambda: fused(x), lambda: np.maximum(x @ weights.T + bias, 0)),
    ):
        if not np.allclose(ours(), theirs(), atol=1e-3):
            raise TuningError(f"by_hand and NumPy disagree on {spec}")
        times = race({"by_hand": ours, "NumPy": theirs}, rounds=rounds)
        medians = (duration(statistics.median(each)) for each in times.values())
        rows.append((spec, *medians, f"{speedup(times['by_hand'], times['NumPy']):.2f}"))
    print("\nThe manual schedule of examples/manual_schedule.py")
    headers = ("workload", "by_hand", "NumPy", "speed/NumPy")
    print_table(headers, rows, right=headers[1:])


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--layers", nargs="+", choices=LAYERS, default=list(LAYERS))
    parser.add_argument("--sizes", type=int, default=1000, help="how many sizes are stored")
    parser.add_argument("--requests", type=int, default=15)
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args(argv)
    if options.rounds < 1 or not 1 <= options.requests < options.sizes:
        parser.error("rounds and requests must be 1 or more, and requests fewer than sizes")

    print(describe_machine())
    with (
        tempfile.TemporaryDirectory(prefix="tunebook-bench-") as folder,
        mock.patch.dict(os.environ, TUNEBOOK_CACHE_DIR=str(Path(folder, "cache"))),
    ):
        costs(Path(folder), options.layers, options.sizes, options.requests)
        manual(options.rounds)
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
