"""Boil a registry's records down to one history for each workload and target, in one pass."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from registry.store import Record
from registry.store.events import Event
from registry.store.outcomes import Outcomes, noted_defaults
from tuner.report.causes import Failures


@dataclass
class History:
    newest: Record
    outcomes: Outcomes
    best: Record | None = None
    failures: Failures = field(default_factory=Failures)
    sources: set[str | None] = field(default_factory=set)  # The runs and commits that stored it

    @property
    def task(self) -> tuple[str, str]:
        return self.newest.workload_hash, self.newest.target_name

    def add(self, record: Record) -> None:
        self.outcomes.add(record)
        self.sources.update((record.run, record.source))
        if record.created > self.newest.created:
            self.newest = record
        if record.retired:
            return
        if record.status != "ok":
            self.failures.add(record)
        elif (record.pinned or record.score) and _rank(record) < _rank(self.best):
            self.best = record


def histories(records: Iterable[Record], inventories: Iterable[Event]) -> list[History]:
    """Each task's `records` come in the order of arrival, the retired ones too.

    Those that were reverted or deleted are left out."""
    noted = noted_defaults(inventories)
    found: dict[tuple[str, str, str], History] = {}
    for record in (x for x in records if not x.withdrawn):
        key = record.dialect, record.workload_hash, record.target_name
        if key not in found:
            found[key] = History(record, Outcomes(noted[key[1:]]))
        found[key].add(record)
    return list(found.values())


def _rank(record: Record | None) -> float:
    if record is None:
        return math.inf
    return -1 if record.pinned else record.score or math.inf
