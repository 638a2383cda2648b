"""Pin and unpin records. Each change is kept, so that no merge undoes a later one."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

import sqlalchemy as sa

from registry.errors import RegistryError
from registry.store import writes
from registry.store.record import PinChange, Record
from registry.store.tables import pin_changes, pins, records

CHANGES = pin_changes.select().order_by(pin_changes.c.created)
_FIRST = sa.func.coalesce(records.c.original_id, records.c.id)
_PINNED = sa.select(records.c.id, _FIRST).join(pins, pins.c.record_id == records.c.id)


def pin(connection: sa.Connection, record: Record) -> str:
    """Pin the live version of `record`, in place of its task's pin, and return its id."""
    live, task = _live_version(connection, record)
    if live.status != "ok":
        raise RegistryError(
            f"record {record.id} failed ({live.status}), so it cannot be pinned: choose another"
        )
    present = connection.scalars(sa.select(pins.c.record_id).filter_by(**task)).all()
    if live.id not in present:
        unpin(connection, present)
        writes.insert(connection, pins, [{**task, "record_id": live.id}])
        _note(connection, record.original or record.id, True)
    return str(live.id)


def unpin(connection: sa.Connection, ids: Sequence[str]) -> None:
    """Remove the pins of the records that have these ids, in any of their versions."""
    firsts = sa.select(_FIRST).where(records.c.id.in_(ids)).correlate(None)
    for live, first in connection.execute(_PINNED.where(_FIRST.in_(firsts))).all():
        connection.execute(pins.delete().where(pins.c.record_id == live))
        _note(connection, first, False)


def merge(connection: sa.Connection, changes: Sequence[PinChange], pinned: Iterable[Record]) -> int:
    """Take in another registry's changes and pins. Returns how many of those pins gave way, to a
    pin of the same task or to their own later removal."""
    writes.insert(connection, pin_changes, [change._asdict() for change in changes])
    for chunk in writes.chunks({change.record_id for change in changes}):
        for live, first in connection.execute(_PINNED.where(_FIRST.in_(chunk))).all():
            if _was_removed(connection, first):
                connection.execute(pins.delete().where(pins.c.record_id == live))
    declined = 0
    for record in pinned:
        try:
            live, task = _live_version(connection, record)
        except RegistryError:  # Its id is that of some other record here.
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
    return same[-1], task


def _latest(connection: sa.Connection, first: str) -> PinChange | None:
    rows = connection.execute(CHANGES.where(pin_changes.c.record_id == first)).all()
    return PinChange(*rows[-1]) if rows else None


def _was_removed(connection: sa.Connection, first: str) -> bool:
    latest = _latest(connection, first)
    return latest is not None and not latest.pinned


def _note(connection: sa.Connection, first: str, pinned: bool) -> None:
    created = datetime.now(UTC)
    if latest := _latest(connection, first):  # It may come from a clock that runs ahead.
        created = max(created, latest.created + timedelta(microseconds=1))
    writes.insert(connection, pin_changes, [PinChange(first, created, pinned)._asdict()])
