"""What a task's stored records say: its result, and whether anything is left to measure."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Sequence

from registry.schedule import Task
from registry.store import Record
from registry.store.record import compact_json
from tuner.measure.standards import is_current
from tuner.search.resources import Resources
from tuner.search.result import Stop, TuneResult


def is_spent(task: Task, resources: Resources) -> bool:
    """Whether the registry already holds the task's trials, and nothing waits to be measured."""
    limit = resources.settings.trials
    if limit is None or resources.trial_count(task) < limit:
        return False
    return not needs_race(_history(task, resources), trials_left=0)


def is_unmeasured(record: Record) -> bool:
    return record.status == "ok" and record.seconds is None


def needs_race(records: Sequence[Record], trials_left: int) -> bool:
    """Whether a record has no time, or a run's final was cut short or held on a busy machine."""
    if any(is_unmeasured(record) and _replays(record) for record in records):
        return True
    timed = [record for record in records if record.score and is_current(record)]
    if trials_left or len(timed) < 2:
        return False
    leader = min(timed, key=lambda record: record.score or 0)
    return is_unconfirmed(leader) and _replays(leader)


def is_unconfirmed(record: Record) -> bool:
    """Whether its time comes from a single trial, or from a busy machine."""
    return record.original is None or bool(record.error)


def _history(task: Task, resources: Resources) -> list[Record]:
    records = resources.db.history(task.workload, task.target)
    return [record for record in records if not resources.settings.strict or record.is_strict]


def _replays(record: Record) -> bool:
    """Asks a copy, since a record keeps its schedule and a long run keeps many records."""
    return dataclasses.replace(record).damage() is None


def stored_result(task: Task, resources: Resources, stop: Stop) -> TuneResult:
    """The result as the registry has it, found without replaying the task's history."""
    records = _history(task, resources)
    if not records:
        return summary(task, [], None, 0, stop)
    trials = resources.trial_count(task)
    trace = compact_json(resources.space(task).default().schedule.trace)
    timed = [record for record in records if record.score and is_current(record)]
    default = next((record for record in timed if record.trace_json == trace), None)
    return summary(task, records, default, trials, stop, check=True)


def summary(
    task: Task,
    records: Sequence[Record],
    default: Record | None,
    trials: int,
    stop: Stop | None,
    check: bool = False,
) -> TuneResult:
    current = [record for record in records if is_current(record)]
    timed = sorted((record for record in current if record.score), key=lambda r: r.score or 0)
    best = next((record for record in timed if not check or _replays(record)), None)
    failures = [record for record in current if record.status != "ok"]
    default_seconds = error = None
    if best and best.seconds and best.score and default and default.score:
        default_seconds = best.seconds * (default.score / best.score)
    if best is None and stop is not None:
        error = _why_none(failures, stop)
    pinned = next((record for record in records if record.pinned), None)
    return TuneResult(task, best, default_seconds, trials, 0, len(failures), pinned, stop, error)


def _why_none(failures: Sequence[Record], stop: Stop) -> str:
    if not failures:
        late = "the time ran out before its first trial: allow more seconds"
        return late if stop == "seconds" else "no record of it works here: allow more trials"
    ((status, count),) = Counter(record.status for record in failures).most_common(1)
    example = next(record.error for record in failures if record.status == status)
    return f"no candidate worked: {count} of {len(failures)} ended as '{status}' ({example})"
