"""The registry's log as the report shows it: the latest entries, and who stands behind a record."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from registry.store import Record, Registry
from registry.store.events import Event, ids
from tuner.report.history import History
from tuner.report.text import clipped, described

MOST_ENTRIES = 500


class Log:
    def __init__(self, db: Registry) -> None:
        self._db, self._events = db, db.log()
        self._by_id = {x.id: x for x in self._events}
        oldest_first = self._events[::-1]
        last = {x.subject: x.kind for x in oldest_first if x.kind in ("revert", "restore")}
        reverted = {subject for subject, kind in last.items() if kind == "revert"}
        pinnings = (x for x in oldest_first if x.kind == "pin" and not reverted & ids(x.detail))
        self._pinnings = {x.subject: x for x in pinnings}

    def provenance(self, record: Record) -> dict[str, Any]:
        """Its ids, the run or commit that it comes from, and the entry that pinned it."""
        source = self._by_id.get(record.run or record.source or "")
        pinning = self._pinnings.get(record.first) if record.pinned else None
        return {
            "record": clipped(record.id),
            "first": record.original and clipped(record.original),
            "origin": clipped(record.origin),
            "source": source and _signed(source),
            "pinned": record.pinned or None,
            "pinning": pinning and _signed(pinning),
        }

    def entries(self, found: Sequence[History], everything: bool) -> list[dict[str, Any]]:
        """The latest ones. `places` are those in `found` that an entry bears on."""
        subjects = {x.subject for x in self._events}
        places = defaultdict[object, list[int]](list)
        for place, history in enumerate(found):
            named = history.outcomes.by_first.keys() & subjects
            for key in (history.newest.workload_hash, *history.sources, *named):
                places[key].append(place)
        for x in reversed(self._events):
            # A pin's record may have been pruned, and then only its workload is left.
            places[x.id] = places[x.id] or places[x.subject] or places[x.workload_hash or ""]
        shown = (x for x in self._events if everything or places[x.id] or x.kind == "tag")
        return [
            {
                **_signed(x),
                "subject": clipped(x.subject),
                "what": clipped(f"{x.kind} {described(x, self._db)}"),
                "places": places[x.id],
            }
            for x in itertools.islice(shown, MOST_ENTRIES)
        ]


def _signed(event: Event) -> dict[str, str]:
    return {
        "id": clipped(event.id),
        "kind": clipped(event.kind),
        "when": f"{event.created:%Y-%m-%d %H:%M}",
        "who": clipped(f"{event.user}@{event.host}") if event.user else "",
        "note": clipped(event.note or ""),
    }
