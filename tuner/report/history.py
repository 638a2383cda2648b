"""Boil a registry's records down to one history for each workload and target, in one pass."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from registry.errors import TunebookError
from registry.rules import default_schedule
from registry.store import Record
from registry.store.record import compact_json


class Outcome(NamedTuple):
    """One candidate's latest result, however often it was retimed."""

    score: float | None
    failed: bool
    compiler: str | None
    trace: int  # A hash: the traces of a large registry would not fit in memory.


@dataclass
class History:
    """`outcomes` is keyed by each candidate's first record, in the order of arrival."""

    newest: Record
    best: Record | None = None
    outcomes: dict[str, Outcome | None] = field(default_factory=dict)
    failures: Counter[tuple[str, str]] = field(default_factory=Counter)
    defaults: dict[str | None, str] = field(default_factory=dict)
    runs: set[str | None] = field(default_factory=set)
    touched: set[str | None] = field(default_factory=set)  # Ids by which the log may name it

    def add(self, record: Record) -> None:
        first = record.first
        self.outcomes.setdefault(first, None)
        self.touched.add(record.run)
        if record.pinned or record.origin == "manual" or (record.original and record.error):
            self.touched.add(first)
        if record.created > self.newest.created:
            self.newest = record
        if record.origin == "tuned" and record.original is None and record.run not in self.runs:
            self.runs.add(record.run)
            # A search opens with the default, and only then has no incumbent to scale the score.
            # Asking the rules instead is slow, and their answer depends on this machine's caches.
            if record.score == record.seconds:
                self.defaults.setdefault(record.compiler, first)
        if record.retired:
            return
        failed = record.status != "ok"
        trace = hash(record.trace_json)
        self.outcomes[first] = Outcome(record.score, failed, record.compiler, trace)
        if failed:
            self.failures[record.status, record.error or ""] += 1
        elif (record.pinned or record.score) and _rank(record) < _rank(self.best):
            self.best = record

    @property
    def trials(self) -> list[Outcome]:
        """The candidates that were run. A manual schedule that was never timed is none."""
        return [o for o in self.outcomes.values() if o and (o.score or o.failed)]

    def default_score(self, best: Record) -> float | None:
        """The default schedule's score, if it was measured under the same compiler as `best`."""
        if first := self.defaults.get(best.compiler):
            found = self.outcomes[first]
        elif best.compiler is not None:
            found = self._by_rules(best)
        else:
            return None
        return found.score if found and found.compiler == best.compiler else None

    def _by_rules(self, best: Record) -> Outcome | None:
        """Pruning removes a search's opening, though a retiming of it may stay."""
        try:
            trace = hash(compact_json(default_schedule(best.workload, best.target).trace))
        except TunebookError:
            return None
        return next((o for o in reversed(self.trials) if o.trace == trace), None)


def histories(records: Iterable[Record]) -> list[History]:
    """`records` come in the order of arrival, the retired ones too."""
    found: dict[tuple[str, str, str], History] = {}
    for record in records:
        key = record.dialect, record.workload_hash, record.target_name
        if key not in found:
            found[key] = History(record)
        found[key].add(record)
    return list(found.values())


def _rank(record: Record | None) -> float:
    if record is None:
        return math.inf
    return -1 if record.pinned else record.score or math.inf
