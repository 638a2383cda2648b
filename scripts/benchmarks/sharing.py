"""How near shared kernels come to tuning each batch size itself.

    python -m scripts.benchmarks.sharing [--trials 48] [--layers dense conv2d] [--asked 4 100]

Each layer is tuned at a few batch sizes and asked for at others: once with only the first of them
stored, and once with all. The yardstick is tuned in a registry of its own, with the same budget.
"""

from __future__ import annotations

import argparse
import functools
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

import tuner
from registry import Registry, Resolution, Schedule, Workload, dispatch, resolve
from registry.errors import TuningError
from registry.rules import default_schedule
from scripts.benchmarks.race import describe_machine, race, speedup
from tuner.cli.output import duration, print_table
from tuner.reference.compare import mismatch
from tuner.reference.interpreter import evaluate
from tuner.reference.samples import sample_inputs

LAYERS = {
    "dense": "dense(f32[n,768], const.f32[768,768])",
    "conv2d": "conv2d(f32[n,32,14,14], const.f32[64,32,3,3], padding=1)",
    "conv2d_transpose": (
        "conv2d_transpose(f32[n,64,7,7], const.f32[64,32,4,4], stride=2, padding=1)"
    ),
}
TUNED = (1, 2, 3, 5, 7, 64)
ASKED = (4, 6, 11, 14, 35, 100, 128)


class Outcome(NamedTuple):
    """An answer's speed as a multiple of the tuned kernel's, and of the default's."""

    origin: str
    of_tuned: float
    of_default: float


class Row(NamedTuple):
    layer: str
    batch: int
    tuned_seconds: float
    from_all: Outcome
    from_first: Outcome


def answers(db: Registry, workloads: Sequence[Workload]) -> list[Resolution]:
    with dispatch(db):
        return [resolve(workload) for workload in workloads]


def timed(
    workload: Workload, schedules: dict[str, Schedule], rounds: int
) -> dict[str, list[float]]:
    """Check each schedule, then race them. Equal schedules run once, and so tie exactly."""
    inputs = sample_inputs(workload)
    expected = evaluate(workload, inputs)
    arrays = dict(zip(workload.inputs, inputs, strict=True))
    constants = {tensor.name: array for tensor, array in arrays.items() if tensor.constant}
    arguments = [array for tensor, array in arrays.items() if not tensor.constant]
    calls: dict[str, Callable[[], object]] = {}
    for name, schedule in schedules.items():
        kernel = tuner.compile(workload, constants=constants, schedule=schedule)
        result = kernel(*arguments)
        if fault := mismatch([result], expected, schedule.tolerance):
            raise TuningError(f"the {name} kernel of {workload.name} is wrong: {fault}")
        calls[str(schedule.trace)] = functools.partial(kernel, *arguments, out=result)
    times = race(calls, rounds=rounds, turn=0.025)
    return {name: times[str(schedule.trace)] for name, schedule in schedules.items()}


def measure(layer: str, options: argparse.Namespace) -> list[Row]:
    family = Workload.parse(LAYERS[layer])
    tuned, asked = ([family.bind(n=n) for n in sizes] for sizes in (options.tuned, options.asked))
    batch_of = {w.hash: n for w, n in zip(tuned, options.tuned, strict=True)}

    def tune(workloads: Sequence[Workload], db: Registry) -> None:
        for result in tuner.tune(workloads, db, trials=options.trials, seed=0, progress=False):
            if result.best is None:
                raise TuningError(f"cannot tune {result.task.name}: {result.error}")

    with Registry(":memory:") as db, Registry(":memory:") as own:
        tune(tuned[:1], db)
        from_first = answers(db, asked)
        tune(tuned, db)
        from_all = answers(db, asked)
        tune(asked, own)
        yardsticks = answers(own, asked)

    def outcome(answer: Resolution, ours: list[float], times: dict[str, list[float]]) -> Outcome:
        origin = answer.kind
        if answer.record is not None and answer.candidates:
            origin = f"{batch_of[answer.record.workload_hash]}, {answer.candidates[0].adaptation}"
        return Outcome(origin, speedup(ours, times["tuned"]), speedup(ours, times["default"]))

    rows = []
    for batch, best, many, one in zip(options.asked, yardsticks, from_all, from_first, strict=True):
        workload = best.task.workload
        schedules = {"tuned": best.schedule, "all": many.schedule, "first": one.schedule}
        times = timed(workload, schedules | {"default": default_schedule(workload)}, options.rounds)
        outcomes = outcome(many, times["all"], times), outcome(one, times["first"], times)
        rows.append(Row(layer, batch, statistics.median(times["tuned"]), *outcomes))
    return rows


def report(title: str, rows: Sequence[Row], outcomes: Sequence[Outcome]) -> None:
    print(f"\n{title}")
    print_table(
        ("layer", "batch", "tuned itself", "answer from", "speed/tuned", "speed/default"),
        (
            (
                row.layer,
                str(row.batch),
                duration(row.tuned_seconds),
                outcome.origin,
                f"{outcome.of_tuned:.2f}",
                f"{outcome.of_default:.2f}",
            )
            for row, outcome in zip(rows, outcomes, strict=True)
        ),
        right=("batch", "tuned itself", "speed/tuned", "speed/default"),
    )
    _, of_tuned, of_default = zip(*outcomes, strict=True)
    print(
        f"Geometric mean: {statistics.geometric_mean(of_tuned):.2f} of tuned, "
        f"{statistics.geometric_mean(of_default):.2f} of the default. "
        f"Least: {min(of_default):.2f} of the default."
    )


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--layers", nargs="+", choices=LAYERS, default=list(LAYERS))
    parser.add_argument("--tuned", type=int, nargs="+", default=TUNED, metavar="BATCH")
    parser.add_argument("--asked", type=int, nargs="+", default=ASKED, metavar="BATCH")
    parser.add_argument("--trials", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args(argv)
    if min(options.trials, options.rounds, *options.tuned, *options.asked) < 1:
        parser.error("batch sizes, trials and rounds must be 1 or more")

    print(describe_machine(), f"{options.trials} trials for each size", sep="\n")
    rows = []
    for layer in options.layers:
        print(f"{layer}: {LAYERS[layer]}", flush=True)
        rows += measure(layer, options)
    sizes = ", ".join(map(str, options.tuned))
    report(f"Tuned at batches {sizes}", rows, [row.from_all for row in rows])
    report(f"Tuned at batch {options.tuned[0]} alone", rows, [row.from_first for row in rows])
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
