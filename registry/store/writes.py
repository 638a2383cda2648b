"""Append records, and keep retirement and pins consistent with them.

Every function is one idempotent step of a transaction: ids are chosen before it begins, so work
whose acknowledgement was lost can run again.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from registry.store import events, tables
from registry.store.record import NATIVE, OWN, Record, Run, StoredWorkload, machine_of, parse_target
from registry.store.tables import pins, records, runs, targets, tasks, workloads
from registry.store.withdrawals import Withdrawals

T = TypeVar("T")
# A dialect, and a workload's hash or a target's name.
Key = tuple[str, str]
# Under every database's limit on the parameters of one statement.
CHUNK = 500
_NAMED_ALIKE = ("id", "compiler", "origin", "status", "seconds", "score", "created", "error")

_WORKLOADS = sa.select(workloads.c.dialect, workloads.c.hash, workloads.c.id).where(
    workloads.c.hash.in_(sa.bindparam("keys", expanding=True))
)
_TARGETS = sa.select(targets.c.dialect, targets.c.name, targets.c.id).where(
    targets.c.name.in_(sa.bindparam("keys", expanding=True))
)


def chunks(items: Iterable[T], size: int = CHUNK) -> Iterator[list[T]]:
    iterator = iter(items)
    while chunk := list(itertools.islice(iterator, size)):
        yield chunk


def add_workloads(connection: sa.Connection, rows: Iterable[StoredWorkload]) -> None:
    """Store those that are new. The first definition stays, and so does the first name given."""
    by_key = {(row.dialect, row.hash): row for row in rows}
    known = _ids(connection, _WORKLOADS, by_key)
    insert(connection, workloads, [vars(row) for key, row in by_key.items() if key not in known])
    for key, row in by_key.items():
        if row.dialect != NATIVE and row.name and key in known:
            nameless = workloads.update().where(
                workloads.c.id == known[key], workloads.c.name == ""
            )
            connection.execute(nameless.values(name=row.name))


def add_runs(connection: sa.Connection, rows: Sequence[Run]) -> None:
    ids = _add_targets(connection, {(run.dialect, run.target) for run in rows})
    values = [dataclasses.asdict(run) for run in rows]
    for value in values:
        value["target_id"] = ids[value.pop("dialect"), value.pop("target")]
        value["user_name"] = value.pop("user")
    insert(connection, runs, values)


def add_events(connection: sa.Connection, rows: Sequence[events.Event]) -> None:
    insert(connection, tables.events, events.rows_of(rows))


def apply_names(connection: sa.Connection) -> None:
    """The latest renaming of a workload stands, whichever of the two arrived first."""
    for digest, name in {x.subject: x.detail for x in events.read(connection, "rename")}.items():
        stale = workloads.update().where(workloads.c.hash == digest, workloads.c.name != name)
        connection.execute(stale.values(name=name))


def append(connection: sa.Connection, rows: Sequence[Record]) -> None:
    """Store records of stored workloads and runs, as live and unpinned."""
    workload_ids = _ids(connection, _WORKLOADS, {(r.dialect, r.workload_hash) for r in rows})
    target_ids = _add_targets(connection, {(r.dialect, r.target_name) for r in rows})
    values: list[dict[str, Any]] = [
        {
            **{name: getattr(row, name) for name in _NAMED_ALIKE},
            "original_id": row.original,
            "workload_id": workload_ids[row.dialect, row.workload_hash],
            "target_id": target_ids[row.dialect, row.target_name],
            "run_id": row.run,
            "retired": False,
            "trace": row.trace_json,
            "decisions": row.decisions_json,
            "tolerance": row.check and row.check.tolerance,
            "user_inputs": row.check and row.check.user_inputs,
        }
        for row in rows
    ]
    pairs = sorted({(value["workload_id"], value["target_id"]) for value in values})
    insert(connection, tasks, [{"workload_id": w, "target_id": t} for w, t in pairs])
    insert(connection, records, values)


def stored_ids(connection: sa.Connection, ids: Iterable[str]) -> set[str]:
    query = sa.select(records.c.id)
    return {i for c in chunks(ids) for i in connection.scalars(query.where(records.c.id.in_(c)))}


def versions(connection: sa.Connection, original: str) -> Sequence[Any]:
    """A record and its retimings and demotions, oldest first."""
    columns = records.c[
        "id", "workload_id", "target_id", "status", "retired", "created", "run_id", "withdrawn"
    ]
    query = sa.select(*columns).where(
        sa.or_(records.c.id == original, records.c.original_id == original)
    )
    return connection.execute(query.order_by(records.c.created, records.c.id)).all()


def settle(
    connection: sa.Connection, originals: Collection[str], all_of_them: bool = False
) -> None:
    """Retire all but the newest version of each record that is not withdrawn, and move its pin or
    drop it. With its first version, all are withdrawn.

    The outcome depends only on which rows exist, so merging in any order gives the same registry.
    """
    gone = Withdrawals.read(connection) if originals else None
    for chunk in chunks(originals):
        revised = sa.select(records.c.original_id).where(records.c.original_id.in_(chunk))
        doubtful = set(chunk if all_of_them else connection.scalars(revised))
        if gone:
            own = records.select().with_only_columns(
                *records.c["id", "run_id", "workload_id", "created"]
            )
            rows = connection.execute(own.where(records.c.id.in_(chunk)))
            doubtful.update(row.id for row in rows if gone.covers(row))
        for original in doubtful:
            # By task, so that an imported line cannot retire a record of another workload.
            by_task: dict[tuple[int, int], list[Any]] = {}
            for row in versions(connection, original):
                by_task.setdefault((row.workload_id, row.target_id), []).append(row)
            for each in by_task.values():
                void = [bool(gone and gone.covers(row)) for row in each]
                whole = any(x for x, row in zip(void, each, strict=True) if row.id == original)
                _settle_versions(connection, each, [whole or x for x in void])


def _settle_versions(connection: sa.Connection, rows: Sequence[Any], void: Sequence[bool]) -> None:
    live = next((row for row, x in zip(rows[::-1], void[::-1], strict=True) if not x), None)
    for row, withdrawn in zip(rows, void, strict=True):
        if (row.retired, bool(row.withdrawn)) != (row is not live, withdrawn):
            change = records.update().where(records.c.id == row.id)
            connection.execute(change.values(retired=row is not live, withdrawn=withdrawn or None))
    pinned = pins.c.record_id.in_([row.id for row in rows])
    if live is None or live.status != "ok":
        connection.execute(pins.delete().where(pinned))
    else:
        connection.execute(pins.update().where(pinned).values(record_id=live.id))


def _add_targets(connection: sa.Connection, keys: set[Key]) -> dict[Key, int]:
    ids = _ids(connection, _TARGETS, keys)
    missing = [
        {
            "dialect": dialect,
            "name": name,
            "machine": machine_of(parse_target(name) if dialect == NATIVE else name)
            if dialect in OWN
            else name,
        }
        for dialect, name in sorted(keys - ids.keys())
    ]
    if not missing:
        return ids
    insert(connection, targets, missing)
    return _ids(connection, _TARGETS, keys)


def _ids(connection: sa.Connection, query: sa.Executable, keys: Iterable[Key]) -> dict[Key, int]:
    return {
        (dialect, key): number
        for chunk in chunks(key for _, key in keys)
        for dialect, key, number in connection.execute(query, {"keys": chunk})
    }


def insert(connection: sa.Connection, table: sa.Table, values: list[dict[str, Any]]) -> None:
    """Insert the rows that are not there yet; unique constraints settle races."""
    if values:
        connection.execute(_insert_new(connection.dialect.name, table), values)


@functools.cache
def _insert_new(dialect: str, table: sa.Table) -> sa.Executable:
    new = postgresql.insert(table) if dialect == "postgresql" else sqlite.insert(table)
    return new.inline().on_conflict_do_nothing()
