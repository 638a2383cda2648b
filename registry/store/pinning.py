"""Pin and unpin records. The table `pins` follows from the log alone, so every merge agrees.

A pinning stands until an entry that has seen it ends it. A later pinning ends all that led up to
it. An unpinning ends only what it names. An entry whose run or commit is reverted ends nothing.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

import sqlalchemy as sa

from registry.errors import RegistryError
from registry.store import bare_pins, events, writes
from registry.store.events import Event
from registry.store.lookups import FIRST, LIVE
from registry.store.record import Record
from registry.store.tables import events as table, pins, records, workloads
from registry.store.withdrawals import Version

KINDS = ("pin", "unpin")
Task = tuple[int, int]  # A workload's id and a target's


def pin(
    connection: sa.Connection, record: Record, note: str | None = None, causes: Iterable[str] = ()
) -> str:
    """Pin the live version of `record`, in place of its task's pin, and return its id.

    Reverting any of the commits in `causes` takes that back."""
    live = _live_version(connection, record)
    if live.status != "ok":
        raise RegistryError(
            f"record {record.id} failed ({live.status}), so it cannot be pinned: choose another"
        )
    rivals = _rivals(connection, [record.workload_hash]).get((live.workload_id, live.target_id), [])
    if {id for _, id in rivals} != {live.id}:
        _log(connection, "pin", record, note, causes, [pinning for pinning, _ in rivals])
    return live.id


def unpin(connection: sa.Connection, released: Iterable[Record], note: str | None) -> None:
    """Remove these records' pins, and the rivals that would take their place."""
    for record in released:
        for rivals in _rivals(connection, [record.workload_hash]).values():
            if any(pinning.subject == record.first for pinning, _ in rivals):
                _log(connection, "unpin", record, note, (), [pinning for pinning, _ in rivals])


def drop(connection: sa.Connection, record: Record, error: str | None, run: str | None) -> None:
    """Remove the pin of a record that has failed in `run`."""
    standing = _standing(connection, [record.workload_hash])
    if own := [pinning for pinning in standing if pinning.subject == record.first]:
        _log(connection, "unpin", record, error, [run] if run else [], own)


def settle(connection: sa.Connection, hashes: Collection[str] | None = None) -> None:
    """Give each task of these workloads, or of all, the latest of its pins that can serve."""
    for chunk in [None] if hashes is None else writes.chunks(hashes):
        wanted = {(*task, rivals[-1][1]) for task, rivals in _rivals(connection, chunk).items()}
        stored = pins.select().join(workloads, workloads.c.id == pins.c.workload_id)
        present = {tuple(row) for row in connection.execute(stored.where(_among(chunk)))}
        for stale in writes.chunks(id for *_, id in present - wanted):
            connection.execute(pins.delete().where(pins.c.record_id.in_(stale)))
        new = [dict(zip(pins.c.keys(), row, strict=True)) for row in wanted - present]
        writes.insert(connection, pins, new)


def count_unpinned(connection: sa.Connection, firsts: Collection[str]) -> int:
    pinned = sa.select(FIRST).join(pins, pins.c.record_id == records.c.id)
    return len(set(firsts).difference(connection.scalars(pinned))) if firsts else 0


def _log(
    connection: sa.Connection,
    kind: str,
    record: Record,
    note: str | None,
    causes: Iterable[str],
    ended: Iterable[Event],
) -> None:
    detail, seen = events.id_list(causes), (pinning.id for pinning in ended)
    writes.log(connection, events.new(kind, record.first, note, detail, record.workload_hash, seen))
    settle(connection, [record.workload_hash])


def _standing(connection: sa.Connection, hashes: list[str] | None) -> list[Event]:
    """The pinnings that nothing has ended, oldest first. Their records may be withdrawn."""
    gone = events.reverted(connection)
    own = table.c.turn.is_not(None) if hashes is None else table.c.workload_hash.in_(hashes)
    entries = {x.id: x for x in events.matching(connection, table.c.kind.in_(KINDS), own)}
    in_force = [x for x in entries.values() if gone.keys().isdisjoint(events.ids(x.detail))]
    pinnings = [x for x in in_force if x.kind == "pin"]
    ended, trail = set[str](), list(pinnings)
    while trail:
        earlier = events.ids(trail.pop().seen) - ended
        ended |= earlier
        trail += [entries[id] for id in earlier if id in entries]
    ended.update(*(events.ids(x.seen) for x in in_force))
    pinnings += bare_pins.standing(connection, hashes, gone)
    return sorted((x for x in pinnings if x.id not in ended), key=events.order)


def _rivals(
    connection: sa.Connection, hashes: list[str] | None
) -> dict[Task, list[tuple[Event, str]]]:
    """Each task's standing pinnings that can serve, oldest first, with the ids of the versions."""
    standing = _standing(connection, hashes)
    query = sa.select(FIRST, *records.c["id", "workload_id", "target_id"])
    servable: dict[str, list[Any]] = {}
    for chunk in writes.chunks({x.subject for x in standing}):
        found = query.where(writes.of_records(chunk), LIVE, records.c.status == "ok")
        found = found.join(workloads, workloads.c.id == records.c.workload_id).where(_among(hashes))
        for first, *row in connection.execute(found):
            servable.setdefault(first, []).append(row)
    rivals: dict[Task, list[tuple[Event, str]]] = {}
    for pinning in standing:
        for id, workload, target in servable.get(pinning.subject, ()):
            rivals.setdefault((workload, target), []).append((pinning, id))
    return rivals


def _among(hashes: list[str] | None) -> sa.ColumnElement[bool]:
    return sa.true() if hashes is None else workloads.c.hash.in_(hashes)


def _live_version(connection: sa.Connection, record: Record) -> Version:
    found = writes.versions(connection, record.first)
    own = next((row for row in found if row.id == record.id), None)
    if own is None:
        raise RegistryError(f"record {record.id} is not in this registry: import it first")
    same = (x for x in found if (x.workload_id, x.target_id) == (own.workload_id, own.target_id))
    if (live := next((row for row in same if not row.retired), None)) is None:
        raise RegistryError(f"record {record.id} was reverted or deleted: undo that first")
    return live
