"""Trains the cost model on the trials that the registry holds of other tasks."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import TypeVar

from registry.schedule import Task
from registry.store import Record, Registry
from registry.store.record import Relative
from tuner.backends.choice import backend_for
from tuner.measure.standards import is_current
from tuner.search.learning.cost_model import Examples, Experience
from tuner.search.learning.features import features

T = TypeVar("T")

_RECORDS_READ = 512  # Of one workload. Reading a record costs far less than making its features.


def study_relatives(
    db: Registry, experience: Experience, task: Task, relatives: Sequence[Relative], rows: int
) -> None:
    """Learn from about `rows` trials of the nearest relatives that are not yet known."""
    same_target = [relative for relative in relatives if relative.target == task.target][:2]
    for relative in same_target:
        if relative.workload_hash not in experience:
            records = db.records(relative.workload_hash, task.target, limit=_RECORDS_READ)
            _learn(experience, records, rows // len(same_target))


def study_recent(db: Registry, experience: Experience, task: Task, rows: int) -> None:
    """Learn from about `rows` of the target's newest trials, however large the registry is."""
    groups: defaultdict[str, list[Record]] = defaultdict(list)
    for record in db.recent(task.target, backend_for(task.target).compiler, 8 * rows):
        if record.workload_hash != task.workload.hash and record.workload_hash not in experience:
            groups[record.workload_hash].append(record)
    share = rows / max(sum(map(len, groups.values())), 1)
    for records in reversed(groups.values()):
        _learn(experience, records, math.ceil(len(records) * share))


def spread(ranked: Sequence[T], count: int) -> list[T]:
    """Up to `count` items from the first to the last, evenly spaced."""
    if len(ranked) <= count:
        return list(ranked)
    return [ranked[n * (len(ranked) - 1) // max(count - 1, 1)] for n in range(count)]


def _learn(experience: Experience, records: Sequence[Record], count: int) -> None:
    trusted = [record for record in records if is_current(record) and record.score]
    trusted.sort(key=lambda record: record.score or 0)
    chosen = [record for record in spread(trusted, count) if record.damage() is None]
    if len(chosen) > 1:
        rows = [features(record.schedule) for record in chosen]
        experience.add(chosen[0].workload_hash, Examples.of(rows, [r.score for r in chosen]))
