"""Append records, and keep retirement consistent with them.

Every function is one idempotent step of a transaction: ids are chosen before it begins, so work
whose acknowledgement was lost can run again.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from registry.errors import ScheduleError
from registry.store import events, tables
from registry.store.model_plan import Outline
from registry.store.record import (
    MODEL,
    NATIVE,
    OWN,
    Record,
    Run,
    StoredWorkload,
    machine_of,
    parse_target,
)
from registry.store.tables import records, runs, targets, tasks, workloads
from registry.store.withdrawals import Version, Withdrawals

T = TypeVar("T")
# A dialect, and a workload's hash or a target's name.
Key = tuple[str, str]
# Under every database's limit on the parameters of one statement.
CHUNK = 500
# Columns of `records` that have the names of `Record`'s fields
_NAMED_ALIKE = ("id", "compiler", "origin", "status", "seconds", "score", "created", "error")
_VERSIONS = sa.select(*records.c[Version._fields])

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
            nameless = workloads.update().filter_by(id=known[key], name="")
            connection.execute(nameless.values(name=row.name))


def add_runs(connection: sa.Connection, rows: Sequence[Run]) -> None:
    ids = _add_targets(connection, {(run.dialect, run.target) for run in rows})
    values = [dataclasses.asdict(run) for run in rows]
    for value in values:
        value["target_id"] = ids[value.pop("dialect"), value.pop("target")]
        value["user_name"] = value.pop("user")
    insert(connection, runs, values)


def add_events(connection: sa.Connection, rows: Sequence[events.Event]) -> None:
    names = tables.events.c.keys()
    values = [dict(zip(names, vars(row).values(), strict=True)) for row in rows]
    insert(connection, tables.events, values)


def log(connection: sa.Connection, event: events.Event) -> events.Event:
    """Store a new event, after everything that is here."""
    event = dataclasses.replace(event, turn=events.next_turn(connection))
    add_events(connection, [event])
    return event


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
            **{name: getattr(row, name) for name in (*_NAMED_ALIKE, "turn", "seen")},
            "original_id": row.original,
            "workload_id": workload_ids[row.dialect, row.workload_hash],
            "target_id": target_ids[row.dialect, row.target_name],
            "run_id": row.run,
            "source_id": row.source,
            "tie": f"{row.turn:014x}{row.id[:12]}" if row.turn else "",
            "retired": False,
            "trace": row.trace_json,
            "decisions": row.decisions_json,
            "tolerance": row.check and row.check.tolerance,
            "user_inputs": row.check and row.check.user_inputs,
            "plan_error": outline and outline.error,
            "calibration_digest": outline and outline.calibration,
        }
        for row, outline in zip(rows, map(outline_of, rows), strict=True)
    ]
    pairs = sorted({(value["workload_id"], value["target_id"]) for value in values})
    insert(connection, tasks, [{"workload_id": w, "target_id": t} for w, t in pairs])
    insert(connection, records, values)


def outline_of(record: Record) -> Outline | None:
    """None unless it is a model's plan, and can be read."""
    with contextlib.suppress(ScheduleError):
        return record.outline if record.dialect == MODEL else None
    return None


def stored_ids(
    connection: sa.Connection, ids: Iterable[str], table: sa.Table = records
) -> set[str]:
    query = sa.select(table.c.id)
    return {i for c in chunks(ids) for i in connection.scalars(query.where(table.c.id.in_(c)))}


def of_records(firsts: Sequence[str]) -> sa.ColumnElement[bool]:
    """Matches every version of these records, on indexes."""
    return sa.or_(records.c.id.in_(firsts), records.c.original_id.in_(firsts))


def versions(connection: sa.Connection, *firsts: str) -> list[Version]:
    """These records with their retimings and demotions, oldest first."""
    rows = map(Version._make, connection.execute(_VERSIONS.where(of_records(firsts))))
    # A line of a file may give a later version's id as its original.
    wanted = set(firsts)
    own = (row for row in rows if (row.original_id or row.id) in wanted)
    return sorted(own, key=lambda x: (x.turn or 0, x.id if x.turn else "", x.created, x.id))


def settle(connection: sa.Connection, firsts: Collection[str], all_of_them: bool = False) -> None:
    """Retire all but one version of each record, and all of one that is withdrawn. Unless it is
    for `all_of_them`, a record with one version is taken to be new.

    The outcome depends only on which rows exist, so merging in any order gives the same registry.
    """
    if not firsts:
        return
    gone = Withdrawals(connection)
    for chunk in chunks(firsts):
        if not gone and not all_of_them:
            revised = sa.select(records.c.original_id).where(records.c.original_id.in_(chunk))
            chunk = list(set(connection.scalars(revised)))
        # By task, so that an imported line cannot retire a record of another workload.
        by_record: dict[tuple[str, int, int], list[Version]] = {}
        for row in versions(connection, *chunk):
            key = row.original_id or row.id, row.workload_id, row.target_id
            by_record.setdefault(key, []).append(row)
        for rows in by_record.values():
            if len(rows) > 1 or all_of_them or gone.takes_record(rows[0]) or rows[0].original_id:
                _settle_versions(connection, rows, gone)


def _settle_versions(connection: sa.Connection, rows: Sequence[Version], gone: Withdrawals) -> None:
    whole = any(map(gone.takes_record, rows))
    counting = [row for row in rows if not whole and not gone.takes_version(row)]
    live = _live(counting) if counting else None
    # Later versions learn what stored the first, since a prune may remove that.
    source = next(filter(None, map(gone.source, rows)), None)
    for row in rows:
        now: dict[str, Any] = {"retired": row is not live, "withdrawn": row not in counting or None}
        now |= {"source_id": row.source_id or source} if row.original_id else {}
        if any(getattr(row, name) != value for name, value in now.items()):
            connection.execute(records.update().where(records.c.id == row.id).values(now))


def _live(rows: Sequence[Version]) -> Version:
    """The latest version. But a failure stands against every version that had not seen it."""
    answered = set[str]().union(*(events.ids(row.seen) for row in rows))
    answered.update([row.id for row in rows if not row.turn][:-1])
    failures = [x for x in rows if x.original_id and x.status != "ok" and x.id not in answered]
    return (failures or rows)[-1]


def _add_targets(connection: sa.Connection, keys: set[Key]) -> dict[Key, int]:
    ids = _ids(connection, _TARGETS, keys)
    missing = []
    for dialect, name in sorted(keys - ids.keys()):
        target = parse_target(name) if dialect == NATIVE else name
        machine = machine_of(target) if dialect in OWN else name
        missing.append({"dialect": dialect, "name": name, "machine": machine})
    insert(connection, targets, missing)
    return _ids(connection, _TARGETS, keys) if missing else ids


def _ids(connection: sa.Connection, query: sa.Executable, keys: Iterable[Key]) -> dict[Key, int]:
    return {
        (dialect, key): number
        for chunk in chunks(key for _, key in keys)
        for dialect, key, number in connection.execute(query, {"keys": chunk})
    }


def keep_greatest(
    connection: sa.Connection, column: sa.Column[Any], values: Iterable[dict[str, Any]]
) -> None:
    """Insert rows. Where one is there already, it keeps the greater value of `column`."""
    table, new = column.table, upsert(connection.dialect.name, column.table)
    given = new.excluded[column.name]
    statement = new.on_conflict_do_update(
        index_elements=list(table.primary_key), set_={column.name: given}, where=column < given
    )
    ascending = sorted(values, key=lambda row: row[column.name])
    if rows := {tuple(row[key.name] for key in table.primary_key): row for row in ascending}:
        connection.execute(statement, [rows[key] for key in sorted(rows)])


def upsert(dialect: str, table: sa.Table) -> Any:
    """An insertion that can be told what to do on a conflict."""
    return postgresql.insert(table) if dialect == "postgresql" else sqlite.insert(table)


def insert(connection: sa.Connection, table: sa.Table, values: list[dict[str, Any]]) -> None:
    """Insert the rows that are not there yet; unique constraints settle races."""
    if values:
        connection.execute(_insert_new(connection.dialect.name, table), values)


@functools.cache
def _insert_new(dialect: str, table: sa.Table) -> sa.Executable:
    statement: sa.Executable = upsert(dialect, table).inline().on_conflict_do_nothing()
    return statement
