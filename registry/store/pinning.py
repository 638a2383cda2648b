"""Pin and unpin records. Each change is kept, so that no merge undoes a later one."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

import sqlalchemy as sa

from registry.errors import RegistryError
from registry.store import events, writes
from registry.store.record import PinChange, Record
from registry.store.tables import pin_changes, pins, records
from registry.store.withdrawals import FIRST

CHANGES = pin_changes.select().order_by(pin_changes.c.created)
PINNED = sa.select(records.c.id, FIRST).join(pins, pins.c.record_id == records.c.id)


def pin(
    connection: sa.Connection, record: Record, note: str | None = None, cause: str | None = None
) -> str:
    """Pin the live version of `record`, in place of its task's pin, and return its id.

    `cause` is the commit that does so."""
    live, task = _live_version(connection, record)
    if live.status != "ok":
        raise RegistryError(
            f"record {record.id} failed ({live.status}), so it cannot be pinned: choose another"
        )
    present = connection.scalars(sa.select(pins.c.record_id).filter_by(**task)).all()
    if live.id not in present:
        unpin(connection, present, note, cause)
        writes.insert(connection, pins, [{**task, "record_id": live.id}])
        _note(connection, record.original or record.id, True, note)
    return str(live.id)


def unpin(
    connection: sa.Connection, ids: Sequence[str], note: str | None = None, cause: str | None = None
) -> None:
    """Remove the pins of the records that have these ids, in any of their versions."""
    firsts = sa.select(FIRST).where(records.c.id.in_(ids)).correlate(None)
    for live, first in connection.execute(PINNED.where(FIRST.in_(firsts))).all():
        connection.execute(pins.delete().where(pins.c.record_id == live))
        _note(connection, first, False, note, cause)


def merge(connection: sa.Connection, changes: Sequence[PinChange], pinned: Iterable[Record]) -> int:
    """Take in another registry's changes and pins. Returns how many of those pins gave way, to a
    pin of the same task or to their own later removal."""
    writes.insert(connection, pin_changes, [change._asdict() for change in changes])
    for chunk in writes.chunks({change.record_id for change in changes}):
        for live, first in connection.execute(PINNED.where(FIRST.in_(chunk))).all():
            if _was_removed(connection, first):
                connection.execute(pins.delete().where(pins.c.record_id == live))
    declined = 0
    for record in pinned:
        try:
            live, task = _live_version(connection, record)
        except RegistryError:  # It is withdrawn, or its id is that of some other record here.
            declined += 1
            continue
        if live.status == "ok" and not _was_removed(connection, record.original or record.id):
            writes.insert(connection, pins, [{**task, "record_id": live.id}])
        declined += connection.scalar(sa.select(pins.c.record_id).filter_by(**task)) != live.id
    return declined


def _live_version(connection: sa.Connection, record: Record) -> tuple[Any, dict[str, int]]:
    found = writes.versions(connection, record.original or record.id)
    own = next((row for row in found if row.id == record.id), None)
    if own is None:
        raise RegistryError(f"record {record.id} is not in this registry: import it first")
    task = {"workload_id": own.workload_id, "target_id": own.target_id}
    same = [row for row in found if (row.workload_id, row.target_id) == tuple(task.values())]
    if (live := next((row for row in same if not row.retired), None)) is None:
        raise RegistryError(f"record {record.id} was reverted or deleted: undo that first")
    return live, task


def _latest(connection: sa.Connection, first: str) -> PinChange | None:
    rows = connection.execute(CHANGES.where(pin_changes.c.record_id == first)).all()
    return PinChange(*rows[-1]) if rows else None


def _was_removed(connection: sa.Connection, first: str) -> bool:
    latest = _latest(connection, first)
    return latest is not None and not latest.pinned


def _note(
    connection: sa.Connection, first: str, pinned: bool, note: str | None, cause: str | None = None
) -> None:
    created = datetime.now(UTC)
    if latest := _latest(connection, first):  # It may come from a clock that runs ahead.
        created = max(created, latest.created + timedelta(microseconds=1))
    writes.insert(connection, pin_changes, [PinChange(first, created, pinned)._asdict()])
    event = events.new("pin" if pinned else "unpin", first, note, cause, created)
    writes.add_events(connection, [event])
