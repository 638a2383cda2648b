"""Takes a run, a commit or a deletion out of effect, and puts it back."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from datetime import datetime, timedelta

import sqlalchemy as sa

from registry.store import events, lookups, pinning, tables, withdrawals, writes
from registry.store.events import Event
from registry.store.tables import records, workloads
from registry.store.withdrawals import FIRST


def revert(connection: sa.Connection, event: Event) -> None:
    """`event` is a revert or a restoring. The pins go back to where they were, too."""
    standing = events.reverted(connection).get(event.subject)
    if (standing is None) == (event.kind == "restore"):
        return
    earlier = events.read(connection, "revert", "restore")
    event = _after(event, [x.created for x in earlier if x.subject == event.subject])
    withdraw(connection, event)
    undone = [x for x in events.read(connection, "delete") if x.id == event.subject]
    if standing:
        _pin_again(connection, (standing.detail or "").split(), event.note, displacing=True)
    elif undone:
        _pin_again(connection, (undone[0].detail or "").split(), event.note, displacing=False)
    else:
        unpins = (x for x in events.read(connection, "unpin") if x.detail == event.subject)
        _pin_again(connection, [x.subject for x in unpins], event.note, displacing=False)


def delete(connection: sa.Connection, event: Event) -> None:
    own = sa.select(sa.func.max(records.c.created)).join(
        workloads, workloads.c.id == records.c.workload_id
    )
    newest = connection.scalar(own.where(workloads.c.hash == event.subject))
    withdraw(connection, _after(event, [newest] if newest else []))


def rename(connection: sa.Connection, event: Event) -> None:
    earlier = [x.created for x in events.read(connection, "rename") if x.subject == event.subject]
    writes.add_events(connection, [_after(event, earlier)])
    writes.apply_names(connection)


def withdraw(connection: sa.Connection, event: Event) -> None:
    """Store the event, with the pins that it takes away as its detail."""
    before = {first for _, first in connection.execute(pinning.PINNED)}
    writes.add_events(connection, [event])
    writes.settle(connection, withdrawals.reached_by(connection, [event]), all_of_them=True)
    if lost := before - {first for _, first in connection.execute(pinning.PINNED)}:
        own = tables.events.update().where(tables.events.c.id == event.id)
        connection.execute(own.values(detail=" ".join(sorted(lost))))


def _after(event: Event, earlier: Sequence[datetime]) -> Event:
    """Those may come from a clock that runs ahead."""
    times = (moment + timedelta(microseconds=1) for moment in earlier)
    return dataclasses.replace(event, created=max([event.created, *times]))


def _pin_again(
    connection: sa.Connection, firsts: Sequence[str], note: str | None, displacing: bool
) -> None:
    for chunk in writes.chunks(firsts):
        query = lookups.RECORDS.where(FIRST.in_(chunk), lookups.LIVE, records.c.status == "ok")
        for record in lookups.fetch(connection, query):
            task = lookups.task_key(record.workload_hash, record.target_name, record.dialect)
            if displacing or not lookups.fetch(connection, lookups.PIN_OF_TASK, task):
                pinning.pin(connection, record, note)
