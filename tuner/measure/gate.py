"""Whether tasks are served as a build requires: by which records, and still as fast."""

from __future__ import annotations

import contextlib
import math
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from registry.dispatch import Resolution, dispatch, resolve
from registry.dispatch.plans import PlanResolution
from registry.errors import TuningError
from registry.rules import default_schedule
from registry.schedule import Task
from registry.store import Record, Registry
from registry.store.record import compact_json
from tuner.measure.measurer import Measurer
from tuner.measure.standards import is_current

_RACES = 3  # A slowdown must show in each.
_LEAST_LOSS = 2e-6  # Seconds. Where a tiny kernel's data happens to lie moves its time by as much.


class Finding(NamedTuple):
    """`slowdown` is its time beside the default's, over what that was when it was recorded."""

    answer: Resolution
    fault: str | None
    slowdown: float | None = None


def check(
    tasks: Sequence[Task],
    served: Registry,
    whole: Registry,
    require: str,
    most_slowdown: float,
    strict: bool,
) -> Iterator[Finding]:
    """`whole` is the registry that `served` is a tag of, or the same. It has the defaults."""
    with dispatch(served, strict=strict), contextlib.ExitStack() as stack:
        measurer: Measurer | None = None
        for answer in map(resolve, tasks):
            record = answer.record
            if answer.kind == "default" or (answer.kind == "shared" and require == "exact"):
                how = "a shared schedule" if answer.kind == "shared" else "the default schedule"
                yield Finding(answer, f"it gets {how}: tune it")
            elif record and _is_stale(record):
                why = f"its record is from compiler version {record.compiler}"
                yield Finding(answer, f"{why}: tune or verify it again")
            elif record and answer.kind != "shared" and most_slowdown < math.inf:
                measurer = measurer or stack.enter_context(Measurer(answer.task.target))
                yield _timed(answer, record, whole, measurer, most_slowdown)
            else:
                yield Finding(answer, None)


def plan_fault(answer: PlanResolution, require: str) -> str | None:
    """A model without `max_error` needs no plan. Errors are not measured: no samples are stored."""
    if answer.missed:
        return f"it has no plan for max_error={answer.max_error:g}: tune it with samples"
    if answer.kind == "shared" and require == "exact":
        return "it gets a plan of another target: tune it"
    if answer.record and _is_stale(answer.record):
        return f"its plan is from compiler version {answer.record.compiler}: tune it again"
    if answer.max_error is not None and answer.error is None:
        return "its pinned plan's error was never measured: commit it again with samples"
    return None


def _is_stale(record: Record) -> bool:
    return record.compiler is not None and not is_current(record)


def _timed(
    answer: Resolution, record: Record, db: Registry, measurer: Measurer, most: float
) -> Finding:
    task, default = answer.task, default_schedule(answer.task.workload, answer.task.target)
    trace = compact_json(default.steps.trace)
    scores = (x.score for x in db.history(task) if x.trace_json == trace and x.score)
    # Without the default's score, it was at least recorded as no slower.
    recorded = record.score / own if record.score and (own := min(scores, default=None)) else 1.0
    tolerance = record.check.tolerance if record.check else None
    quiet: list[float] = []
    disturbed: list[float] = []
    for _ in range(_RACES):
        plain, ours = measurer.race(
            [default, answer.schedule], tolerance=tolerance, footprint=task.footprint
        )
        if ours.status != "ok" or plain.status != "ok" or not ours.ratio or not ours.seconds:
            excused = plain.status != "ok" and record.check is not None and record.check.user_inputs
            return Finding(answer, None if excused or not ours.error else f"it fails: {ours.error}")
        (disturbed if ours.disturbed else quiet).append(slowdown := ours.ratio / recorded)
        # Disturbed races can clear a record if most agree, but never condemn it.
        if not ours.disturbed or len(disturbed) == _RACES:
            slowdown = min(quiet) if quiet else statistics.median(disturbed)
            if slowdown <= most or ours.seconds * (1 - 1 / slowdown) < _LEAST_LOSS:
                return Finding(answer, None, slowdown)
    if not quiet:
        raise TuningError(
            "the machine is too busy to time kernels: check on a quiet one, or leave timing out "
            "with --max-slowdown inf"
        )
    slowdown = min(quiet)
    now, then = 1 / (slowdown * recorded), 1 / recorded
    fault = f"it runs at {now:.2f}× the default's speed, and was recorded at {then:.2f}×"
    return Finding(answer, fault, slowdown)
