"""Pins that do not say what they had seen: other tuners', and those from before revision 0004.

One counts once a registry or a file has held it as its task's pin. The log knows it by the id of
its record, and it gives way to any pinning that has a turn.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime

import sqlalchemy as sa

from registry.store import events, writes
from registry.store.events import Event
from registry.store.lookups import FIRST, typed_rows
from registry.store.record import PinChange
from registry.store.tables import events as table, pin_changes, records, workloads

_LONG_AGO = datetime(1970, 1, 1, tzinfo=UTC)
_AT_LAST = datetime.max.replace(tzinfo=UTC)
_CHANGES = sa.select(
    *pin_changes.c["record_id", "created", "pinned"], pin_changes.c.held.is_(sa.true())
).order_by(pin_changes.c.created, pin_changes.c.record_id)


def changes(connection: sa.Connection, *conditions: sa.ColumnElement[bool]) -> list[PinChange]:
    """Oldest first."""
    return [PinChange(*row) for row in typed_rows(connection, _CHANGES.where(*conditions))]


def merge(connection: sa.Connection, given: Sequence[PinChange], held: Iterable[str]) -> None:
    """Take in a source's changes, and the records that it held as pins."""
    latest = {x.record_id: x for x in sorted(given, key=lambda x: x.created) if x.pinned}
    stated = (latest.get(first, PinChange(first, _LONG_AGO, True)) for first in held)
    rows = [*given, *(change._replace(held=True) for change in stated)]
    writes.keep_greatest(connection, pin_changes.c.held, [row._asdict() for row in rows])


def standing(
    connection: sa.Connection,
    hashes: list[str] | None,
    reverted: Mapping[str, Sequence[Event]],
) -> Iterator[Event]:
    """The bare pins of these workloads, or of all, that no later bare unpinning has removed."""
    own = sa.select(FIRST).join(workloads, workloads.c.id == records.c.workload_id)
    among = pin_changes.c.record_id.in_(own.where(workloads.c.hash.in_(hashes or ())))
    found = changes(connection) if hashes is None else changes(connection, among)
    latest = {x.record_id: x for x in found if x.held or not x.pinned}
    yield from (_pinning(x.record_id, x.created) for x in latest.values() if x.pinned)
    yield from _restored_pins(connection, reverted)


def _restored_pins(
    connection: sa.Connection, reverted: Mapping[str, Sequence[Event]]
) -> Iterator[Event]:
    """Old log entries list the pins that they removed. Reverting the entry restores those."""
    taken_back = {id for id, reverts in reverted.items() if reverts[0].turn is not None}
    kinds = table.c.kind.in_(("unpin", "delete", "revert", "restore"))
    found = events.matching(connection, kinds, table.c.turn.is_(None))
    for event in found:
        if event.kind == "unpin" and event.detail in taken_back:
            yield _pinning(event.subject, event.created)
        elif event.kind == "delete" and event.id in taken_back:
            yield from (_pinning(first, event.created) for first in events.ids(event.detail))
    for event in {x.subject: x for x in found if x.kind in ("revert", "restore")}.values():
        if event.subject not in reverted:  # Ahead of the pins that this revert had put back.
            yield from (_pinning(first, _AT_LAST) for first in events.ids(event.detail))


def _pinning(first: str, created: datetime) -> Event:
    return Event(first, "pin", first, created)
