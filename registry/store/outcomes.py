"""What came of each candidate of one task, and which of them is the default schedule.

Gains are measured against the default's score, and a prune removes that record with the other
losers. So it first notes the score in the `detail` of an inventory.
"""

from __future__ import annotations

import contextlib
import json
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from registry.errors import TunebookError
from registry.store import events
from registry.store.events import Event
from registry.store.record import Record, compact_json, is_time


class Outcome(NamedTuple):
    """One candidate's latest result, however often it was retimed."""

    first: str
    score: float | None
    failed: bool
    compiler: str | None
    trace: int  # A hash: the traces of a large registry would not fit in memory.


class Default(NamedTuple):
    """The default's first record and its score, as far as they are known. `turn` is its note's."""

    first: str | None = None
    score: float | None = None
    turn: int = 0


class Outcomes:
    """It is given a task's records in the order of arrival, the retired ones too."""

    def __init__(self, noted: Mapping[str, Default]) -> None:
        """`noted` is what prunes have noted of this task, by compiler."""
        self.by_first: dict[str, Outcome | None] = {}
        self._noted = noted
        self._openings: dict[str | None, str] = {}
        self._runs: set[str | None] = set()
        self._earliest = math.inf

    def add(self, record: Record) -> None:
        first = record.first
        self.by_first.setdefault(first, None)
        self._earliest = min(self._earliest, record.turn or 0)
        if record.origin == "tuned" and record.original is None and record.run not in self._runs:
            self._runs.add(record.run)
            # A search opens with the default, and only then has no incumbent to scale the score.
            # Asking the rules instead is slow, and their answer depends on this machine's caches.
            if record.score == record.seconds:
                self._openings.setdefault(record.compiler, first)
        if not record.retired:
            facts = record.score, record.status != "ok", record.compiler, hash(record.trace_json)
            self.by_first[first] = Outcome(first, *facts)

    @property
    def trials(self) -> list[Outcome]:
        """The candidates that were run. A manual schedule that was never timed is none."""
        return [x for x in self.by_first.values() if x and (x.score or x.failed)]

    def default(self, rival: Record) -> Default:
        """It has a score if it was measured under the same compiler as `rival`."""
        if rival.compiler is None:
            return Default()
        known = self._noted.get(rival.compiler)
        # If all that the prune left has been withdrawn since, tuning began again on another scale.
        if known is None or known.turn < self._earliest:
            known = Default(self._openings.get(rival.compiler))
        found = self.by_first.get(known.first or "") or self._by_rules(rival)
        if found is None or found.compiler != rival.compiler:
            return known
        return Default(found.first, found.score)

    def _by_rules(self, rival: Record) -> Outcome | None:
        """A later search may have retimed the default, or tried it again after a prune."""
        from registry.rules import default_schedule  # Opening a registry need not load the rules.

        try:
            trace = hash(compact_json(default_schedule(rival.workload, rival.target).trace))
        except TunebookError:
            return None
        return next((x for x in reversed(self.trials) if x.trace == trace), None)


def note_defaults(
    records: Iterable[Record], staying: Iterable[Record], inventories: Iterable[Event]
) -> Event | None:
    """The inventory that keeps the gains of those of a task's `records` that are `staying`."""
    rivals = {x.compiler: x for x in staying if x.compiler is not None and x.score}
    if not rivals:
        return None
    digest, target = next((x.workload_hash, x.target_name) for x in rivals.values())
    outcomes = Outcomes(noted_defaults(inventories)[digest, target])
    for record in records:
        outcomes.add(record)
    defaults = {compiler: outcomes.default(x)[:2] for compiler, x in rivals.items()}
    detail = compact_json({"target": target, "defaults": defaults})
    return events.new(events.INVENTORY, digest, None, detail, digest)


def noted_defaults(
    inventories: Iterable[Event],
) -> defaultdict[tuple[str, str], dict[str, Default]]:
    """By workload and target, and then by compiler. The latest stands, unless it is damaged."""
    found = defaultdict[tuple[str, str], dict[str, Default]](dict)
    for event in inventories:
        with contextlib.suppress(ValueError, TypeError, KeyError, AttributeError, RecursionError):
            note = json.loads(event.detail or "")
            for compiler, (first, score) in note["defaults"].items():
                if isinstance(first, str | None) and (score is None or is_time(score)):
                    own = found[event.subject, note["target"]]
                    own[compiler] = Default(first, score, event.turn or 0)
    return found
