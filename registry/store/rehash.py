"""Recompute hashes from the stored definitions, when a revision changes the canonical form."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import sqlalchemy as sa

from registry.errors import RegistryError, TunebookError
from registry.store.compatibility import shut_out_older_clients
from registry.store.record import NATIVE, StoredWorkload
from registry.workload import Workload

_DERIVED = ("hash", "family_hash", "anchor_hash", "sizes", "anchor_sizes", "flops", "definition")
# Only the columns used here, since this runs on the schemas of past revisions.
_workloads = sa.table("workloads", *map(sa.column, ("id", "dialect", *_DERIVED)))
_tasks, _records, _pins = (
    sa.table(name, sa.column("workload_id"), sa.column("target_id"))
    for name in ("tasks", "records", "pins")
)
_events = sa.table("events", sa.column("id"), sa.column("subject"), sa.column("workload_hash"))


def rehash(connection: sa.Connection, read: Callable[[str], Workload] = Workload.from_json) -> None:
    """Key every workload by today's canonical form. Workloads that become equal are merged.

    `read` turns a stored definition into a workload; pass one if that format changes too.
    """
    if not isinstance(connection, sa.Connection):
        raise RegistryError("this revision reads the stored workloads, so it cannot run with --sql")
    shut_out_older_clients(connection.execute)
    query = sa.select(*_workloads.c["id", "hash", "definition"]).order_by(_workloads.c.id)
    groups: dict[str, list[tuple[int, StoredWorkload]]] = defaultdict(list)
    renamed: dict[str, str] = {}
    native = _workloads.c.dialect == NATIVE
    for number, old_hash, definition in connection.execute(query.where(native)).all():
        try:
            fresh = StoredWorkload.of(read(definition))
        except TunebookError as error:
            raise RegistryError(
                f"cannot upgrade: workload {old_hash} is damaged ({error}). Mend or delete its "
                "rows, then upgrade again; nothing was changed"
            ) from None
        groups[fresh.hash].append((number, fresh))
        renamed[old_hash] = fresh.hash
    for id, *cited in connection.execute(_events.select()).all():
        if renamed.keys() & cited:
            subject, workload_hash = (renamed.get(old, old) for old in cited)
            own = _events.update().where(_events.c.id == id)
            connection.execute(own.values(subject=subject, workload_hash=workload_hash))
    # A new hash may be another row's old one, so all the old ones go first.
    connection.execute(
        _workloads.update().where(native).values(hash=sa.cast(_workloads.c.id, sa.Text))
    )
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
        connection.execute(
            table.update().where(table.c.workload_id == number).values(workload_id=into)
        )
    connection.execute(_tasks.delete().where(_tasks.c.workload_id == number))
    connection.execute(_workloads.delete().where(_workloads.c.id == number))
