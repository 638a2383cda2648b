"""Which records a revert or a deletion has taken out of service."""

from __future__ import annotations

from collections.abc import Iterable
from datetime import datetime
from typing import Any, NamedTuple

import sqlalchemy as sa

from registry.store import events
from registry.store.events import Event
from registry.store.tables import events as table, records, workloads

FIRST = sa.func.coalesce(records.c.original_id, records.c.id)


class Withdrawals(NamedTuple):
    """A commit is known by its time. `deleted` has when each workload last was, by its row."""

    runs: frozenset[str]
    commits: frozenset[datetime]
    deleted: dict[int, datetime]

    @staticmethod
    def read(connection: sa.Connection) -> Withdrawals:
        gone = events.reverted(connection)
        commits = sa.select(table.c.created).where(table.c.kind == "commit", table.c.id.in_(gone))
        deleted = {
            number: event.created
            for event in events.standing(connection, "delete")
            for number in connection.scalars(_numbers(event.subject))
        }
        times = frozenset(connection.scalars(commits) if gone else ())
        return Withdrawals(frozenset(gone), times, deleted)

    def __bool__(self) -> bool:
        return bool(self.runs or self.deleted)

    def covers(self, row: Any) -> bool:
        if row.run_id in self.runs or (row.run_id is None and row.created in self.commits):
            return True
        return row.workload_id in self.deleted and row.created <= self.deleted[row.workload_id]


def reached_by(connection: sa.Connection, given: Iterable[Event]) -> set[str]:
    """The first versions of the records whose standing these events may change."""
    found, gone = set[str](), events.reverted(connection)
    for event in given:
        if event.kind in ("revert", "restore"):
            row = connection.execute(events.ALL.where(table.c.id == event.subject)).first()
            own = Event(*row) if row else None
        elif event.kind == "delete" or event.id in gone:
            own = event
        else:
            continue
        if own is None:
            condition = records.c.run_id == event.subject
        elif own.kind == "delete":
            condition = records.c.workload_id.in_(_numbers(own.subject))
        elif own.kind == "commit":
            condition = sa.and_(records.c.run_id.is_(None), records.c.created == own.created)
        else:
            continue
        found.update(connection.scalars(sa.select(FIRST).where(condition)))
    return found


def _numbers(workload_hash: str) -> sa.Select[Any]:
    return sa.select(workloads.c.id).where(workloads.c.hash == workload_hash)
