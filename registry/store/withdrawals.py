"""Which records a revert or a deletion has taken out of service."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from datetime import datetime
from typing import Any, NamedTuple

import sqlalchemy as sa

from registry.store import events
from registry.store.events import Event
from registry.store.lookups import FIRST
from registry.store.tables import events as table, records, workloads


class Version(NamedTuple):
    """The columns of `records` that say whether a row is live."""

    id: str
    original_id: str | None
    workload_id: int
    target_id: int
    run_id: str | None
    source_id: str | None
    status: str
    created: datetime
    turn: int | None
    seen: str | None
    retired: bool
    withdrawn: bool | None


class Withdrawals:
    """The reverts and deletions that stand."""

    def __init__(self, connection: sa.Connection) -> None:
        self._connection = connection
        self._reverted = events.reverted(connection)
        self._deletions: dict[int, list[Event]] = {}
        self._deleted: dict[int, set[str]] = {}
        for event in events.read(connection, "delete"):
            if event.id not in self._reverted:
                for number in connection.scalars(_numbers(event.subject)):
                    self._deletions.setdefault(number, []).append(event)

    def __bool__(self) -> bool:
        return bool(self._reverted or self._deletions)

    def takes_version(self, row: Version) -> bool:
        """Whether this version is withdrawn. An old deletion lists no records, and goes by time."""
        deletions = self._deletions.get(row.workload_id, ()) if row.turn is None else ()
        by_time = any(x.turn is None and row.created <= x.created for x in deletions)
        return by_time or row.run_id in self._reverted

    def takes_record(self, row: Version) -> bool:
        """Whether this version shows that all the versions of its record are withdrawn."""
        return (
            (row.original_id is None and self.takes_version(row))
            or (row.original_id or row.id) in self._seen_by_deletions(row.workload_id)
            or self.source(row) in self._reverted
        )

    def source(self, row: Version) -> str | None:
        """The run or commit that stored the record's first version, if this version tells."""
        if row.source_id or row.original_id:
            return row.source_id
        return row.run_id or self._commits_without_turns.get(row.created)

    @functools.cached_property
    def _commits_without_turns(self) -> dict[datetime, str]:
        """Old commits' ids by their time, which is all that links their records to them."""
        found = events.matching(self._connection, table.c.kind == "commit", table.c.turn.is_(None))
        return {event.created: event.id for event in found}

    def _seen_by_deletions(self, workload: int) -> set[str]:
        if workload not in self._deleted:
            self._deleted[workload] = {
                first
                for deletion in self._deletions.get(workload, ())
                for inventory in events.inventories(self._connection, deletion.subject)
                if inventory.id in events.ids(deletion.seen)
                for first in events.ids(inventory.seen)
            }
        return self._deleted[workload]


def reached_by(connection: sa.Connection, given: Iterable[Event]) -> set[str]:
    """The first versions of the records whose standing these events may change."""
    gone, subjects, hashes = events.reverted(connection), set[str](), set[str]()
    for event in given:
        if event.kind in ("revert", "restore"):
            subjects.add(event.subject)
        elif event.kind == "delete":
            hashes.add(event.subject)
        elif event.id in gone:
            subjects.add(event.id)
    conditions = []
    for subject in subjects:
        own = next(iter(events.matching(connection, table.c.id == subject)), None)
        if own is None or own.kind == "commit":
            named = [records.c.run_id == subject, records.c.source_id == subject]
            conditions.append(sa.or_(*named, *([records.c.created == own.created] if own else [])))
        elif own.kind == "delete":
            hashes.add(own.subject)
    conditions += [records.c.workload_id.in_(_numbers(digest)) for digest in hashes]
    return {first for x in conditions for first in connection.scalars(sa.select(FIRST).where(x))}


def _numbers(workload_hash: str) -> sa.Select[Any]:
    return sa.select(workloads.c.id).where(workloads.c.hash == workload_hash)
