"""Give stored workloads new hashes, when a revision changes the canonical form or an operator."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import sqlalchemy as sa

from registry.errors import RegistryError, TunebookError
from registry.store.carrying import FAILED, Change
from registry.store.compatibility import shut_out_older_clients
from registry.store.record import NATIVE, StoredWorkload
from registry.workload import Workload
from registry.workload.outdated import MARKS

_DERIVED = ("hash", "family_hash", "anchor_hash", "sizes", "anchor_sizes", "flops", "definition")
# Only the columns used here, since this runs on the schemas of past revisions.
_workloads = sa.table("workloads", *map(sa.column, ("id", "dialect", *_DERIVED)))
_TASK = ("workload_id", "target_id")
_tasks = sa.table("tasks", *map(sa.column, _TASK))
_pins = sa.table("pins", *map(sa.column, (*_TASK, "record_id")))
_records = sa.table("records", *map(sa.column, (*_TASK, "id", "trace", "decisions", *FAILED)))
_targets = sa.table("targets", sa.column("id"), sa.column("name"))
_DEFINITIONS = (
    sa.select(*_workloads.c["id", "hash", "definition"])
    .where(_workloads.c.dialect == NATIVE)
    .order_by(_workloads.c.id)
)
_events = sa.table("events", sa.column("id"), sa.column("subject"), sa.column("workload_hash"))


def rehash(connection: sa.Connection, read: Callable[[str], Workload] = Workload.from_json) -> None:
    """Key every workload by today's canonical form. Workloads that become equal are merged.

    `read` turns a stored definition into a workload; pass one if that format changes too.
    """
    if not isinstance(connection, sa.Connection):
        raise RegistryError("this revision reads the stored workloads, so it cannot run with --sql")
    shut_out_older_clients(connection.execute)
    rows = []
    for number, old_hash, definition in connection.execute(_DEFINITIONS).all():
        try:
            rows.append((number, old_hash, StoredWorkload.of(read(definition))))
        except TunebookError as error:
            raise RegistryError(
                f"cannot upgrade: workload {old_hash} is damaged ({error}). Mend or delete its "
                "rows, then upgrade again; nothing was changed"
            ) from None
    _store(connection, rows)


def carry_outdated(connection: sa.Connection) -> bool:
    """Give outdated workloads today's form, and their records too. Says whether there were any."""
    marked = sa.or_(*(_workloads.c.definition.contains(mark) for mark in MARKS))
    rows = []
    for number, old_hash, definition in connection.execute(_DEFINITIONS.where(marked)).all():
        if change := Change.of(definition):
            _carry_records(connection, number, change)
            rows.append((number, old_hash, StoredWorkload.of(change.new)))
    # A model's equal layer comes first, so that it keeps its name and its pins.
    equal = _DEFINITIONS.where(_workloads.c.hash.in_([fresh.hash for _, _, fresh in rows]))
    layers = [
        (number, digest, StoredWorkload.of(Workload.from_json(definition)))
        for number, digest, definition in connection.execute(equal)
    ]
    _store(connection, [*layers, *rows])
    return bool(rows)


def _carry_records(connection: sa.Connection, number: int, change: Change) -> None:
    query = sa.select(_records.c.id, _targets.c.name, _records.c.trace, _records.c.decisions).where(
        _records.c.workload_id == number, _records.c.target_id == _targets.c.id
    )
    for id, *stored in connection.execute(query).all():
        steps = change.carried(*stored)
        values = {"trace": steps[0], "decisions": steps[1]} if steps else FAILED
        connection.execute(_records.update().where(_records.c.id == id).values(values))
        if not steps:
            connection.execute(_pins.delete().where(_pins.c.record_id == id))


def _store(connection: sa.Connection, rows: Sequence[tuple[int, str, StoredWorkload]]) -> None:
    """Each is a row's id, its old hash and its new content. Equal ones merge into the first."""
    groups: dict[str, list[tuple[int, StoredWorkload]]] = defaultdict(list)
    renamed = {old_hash: fresh.hash for _, old_hash, fresh in rows}
    for number, _, fresh in rows:
        groups[fresh.hash].append((number, fresh))
        # A new hash may be another row's old one, so all the old ones go first.
        own = _workloads.update().where(_workloads.c.id == number)
        connection.execute(own.values(hash=str(number)))
    for id, *cited in connection.execute(_events.select()).all():
        if renamed.keys() & cited:
            subject, workload_hash = (renamed.get(old, old) for old in cited)
            own = _events.update().where(_events.c.id == id)
            connection.execute(own.values(subject=subject, workload_hash=workload_hash))
    for (number, fresh), *duplicates in groups.values():
        for duplicate, _ in duplicates:
            _fold(connection, duplicate, into=number)
        values = {column: getattr(fresh, column) for column in _DERIVED}
        connection.execute(_workloads.update().where(_workloads.c.id == number).values(values))


def _fold(connection: sa.Connection, number: int, into: int) -> None:
    """Move one workload's records and pins to another, whose own pins win."""

    def targets_of(table: sa.TableClause, workload: int) -> Any:
        rows = table.alias()
        return sa.select(rows.c.target_id).where(rows.c.workload_id == workload)

    new_tasks = sa.select(sa.literal(into), _tasks.c.target_id).where(
        _tasks.c.workload_id == number, _tasks.c.target_id.not_in(targets_of(_tasks, into))
    )
    connection.execute(_tasks.insert().from_select(["workload_id", "target_id"], new_tasks))
    beaten = _pins.c.workload_id == number, _pins.c.target_id.in_(targets_of(_pins, into))
    connection.execute(_pins.delete().where(*beaten))
    for table in (_records, _pins):
        connection.execute(table.update().filter_by(workload_id=number).values(workload_id=into))
    connection.execute(_tasks.delete().where(_tasks.c.workload_id == number))
    connection.execute(_workloads.delete().where(_workloads.c.id == number))
