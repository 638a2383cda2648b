"""How near shared schedules come to tuning each batch size itself.

Each layer is tuned at a few batch sizes and asked for at others: once with only the first of them
stored, and once with all. The yardstick is tuned in a registry of its own, with as many trials.
"""

from __future__ import annotations

import functools
import statistics
from collections import defaultdict
from collections.abc import Sequence

import tuner
from registry import Registry, Schedule, Workload, dispatch, resolve
from registry.errors import TuningError
from registry.rules import default_schedule
from scripts.benchmarks import harness
from scripts.benchmarks.harness import Count, Names, Sizes, Times
from tuner.measure.race import race
from tuner.reference.compare import mismatch
from tuner.reference.interpreter import evaluate
from tuner.reference.samples import sample_inputs

LAYERS = {
    "dense": "dense(f32[n,768], const.f32[768,768])",
    "conv2d": "conv2d(f32[n,32,14,14], const.f32[64,32,3,3], padding=1)",
    "transposed": "conv2d_transpose(f32[n,64,7,7], const.f32[64,32,4,4], stride=2, padding=1)",
}


def main(
    only: Names = tuple(LAYERS),
    tuned: Sizes = (1, 2, 3, 5, 7, 64),
    asked: Sizes = (4, 6, 11, 14, 35, 100, 128),
    trials: Count = 48,
    rounds: Count = 7,
) -> None:
    gains = defaultdict(list)
    for layer, spec in harness.chosen(only, LAYERS).items():
        stored, wanted = ([Workload.parse(spec).bind(n=n) for n in x] for x in (tuned, asked))
        with Registry(":memory:") as db, Registry(":memory:") as own:
            answers = {
                "from the first size": _answers(db, stored[:1], wanted, trials),
                "from all sizes": _answers(db, stored, wanted, trials),
                "tuned": _answers(own, wanted, wanted, trials),
                "default": list(map(default_schedule, wanted)),
            }
        for n, workload in enumerate(wanted):
            times = _timed(workload, {who: x[n] for who, x in answers.items()}, rounds)
            for origin in list(answers)[:2]:
                three = {who: times[who] for who in (origin, "tuned", "default")}
                gains[origin].append(harness.report(f"{layer}, batch {asked[n]}, {origin}", three))
    for origin, rows in gains.items():
        of_tuned, of_default = zip(*(row.values() for row in rows), strict=True)
        print(
            f"In geometric mean, {origin}: {statistics.geometric_mean(of_tuned):.2f}× tuned, "
            f"{statistics.geometric_mean(of_default):.2f}× default; at worst {min(of_default):.2f}×"
        )


def _answers(
    db: Registry, stored: Sequence[Workload], wanted: Sequence[Workload], trials: int
) -> list[Schedule]:
    for result in tuner.tune(stored, db, trials=trials, seed=0, progress=False):
        if result.best is None:
            raise TuningError(f"cannot tune {result.task.name}: {result.error}")
    with dispatch(db):
        return [resolve(workload).schedule for workload in wanted]


def _timed(workload: Workload, schedules: dict[str, Schedule], rounds: int) -> Times:
    """Check each schedule, then race them. Equal schedules run once, and so tie exactly."""
    inputs, calls = sample_inputs(workload), {}
    expected, arrays = evaluate(workload, inputs), dict(zip(workload.inputs, inputs, strict=True))
    constants = {tensor.name: array for tensor, array in arrays.items() if tensor.constant}
    arguments = [array for tensor, array in arrays.items() if not tensor.constant]
    for name, schedule in schedules.items():
        kernel = tuner.compile(workload, constants=constants, schedule=schedule)
        result = kernel(*arguments)
        if fault := mismatch([result], expected, schedule.tolerance):
            raise TuningError(f"the kernel of {workload.name} ({name}) is wrong: {fault}")
        calls[str(schedule.trace)] = functools.partial(kernel, *arguments, out=result)
    times = race(calls, rounds=rounds, turn=0.025)
    return {name: times[str(schedule.trace)] for name, schedule in schedules.items()}
