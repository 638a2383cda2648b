"""The reads of dispatch and the tuner. Each statement is built once and runs on an index."""

from __future__ import annotations

import contextlib
import functools
import json
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from types import NoneType
from typing import Any

import sqlalchemy as sa

from registry.errors import TargetError
from registry.store.record import (
    NATIVE,
    TRANSIENT,
    Check,
    Record,
    Relative,
    machine_of,
    parse_target,
)
from registry.store.tables import events, pins, records, targets, tasks, workloads
from registry.target import Target

NO_LIMIT = 2**62
# Damage to these costs only their record, when it is replayed.
_PARSED_LATER = ("trace", "decisions", "definition")

# In the order of `Record`'s fields. A foreign definition can be megabytes, and is left out.
RECORDS = sa.select(
    records.c.id,
    workloads.c.dialect,
    workloads.c.hash,
    workloads.c.name,
    targets.c.name,
    *records.c["origin", "status", "seconds", "score", "created", "trace", "decisions", "error"],
    *records.c["run_id", "compiler", "original_id", "retired"],
    pins.c.record_id.is_not(None),
    sa.case((workloads.c.family_hash.is_not(None), workloads.c.definition)),
    *records.c["tolerance", "user_inputs", "withdrawn", "turn", "source_id", "seen", "seq"],
).select_from(
    records.join(workloads, workloads.c.id == records.c.workload_id)
    .join(targets, targets.c.id == records.c.target_id)
    .outerjoin(pins, pins.c.record_id == records.c.id)
)
LIVE = records.c.retired == sa.false()
MEASURED = records.c.score.is_not(None)
FIRST = sa.func.coalesce(records.c.original_id, records.c.id)
BY_SCORE = records.c["score", "tie", "created", "seq"]

_LIMIT = sa.bindparam("limit", type_=sa.BigInteger)


def _id_of(table: sa.Table, column: str, parameter: str) -> sa.ScalarSelect[int]:
    inner = table.alias()
    match = inner.c[column] == sa.bindparam(parameter), inner.c.dialect == sa.bindparam("dialect")
    return sa.select(inner.c.id).where(*match).scalar_subquery()


# Subqueries rather than joins, so that every planner reads the ranking straight off the index.
WORKLOAD_ID = _id_of(workloads, "hash", "workload")
TARGET_ID = _id_of(targets, "name", "target")
OF_TASK = sa.and_(records.c.workload_id == WORKLOAD_ID, records.c.target_id == TARGET_ID)

_pins = pins.alias()
_PINNED_IDS = sa.select(_pins.c.record_id).where(_pins.c.workload_id == WORKLOAD_ID)
PIN_OF_TASK = RECORDS.where(
    records.c.id == _PINNED_IDS.where(_pins.c.target_id == TARGET_ID).scalar_subquery()
)
RANKED = RECORDS.where(OF_TASK, LIVE, MEASURED).order_by(*BY_SCORE).limit(_LIMIT)
HISTORY = RECORDS.where(OF_TASK, LIVE).order_by(records.c.seq)
_NEWEST = (
    sa.select(records.c.seq)
    .where(records.c.target_id == TARGET_ID, records.c.compiler == sa.bindparam("compiler"))
    .where(LIVE, MEASURED)
    .order_by(records.c.seq.desc())
    .limit(_LIMIT)
    .correlate(None)
)
RECENT = RECORDS.where(records.c.seq.in_(_NEWEST)).order_by(records.c.seq.desc())
_TRIAL_COUNT = sa.select(sa.func.count(records.c.trace.distinct())).where(
    OF_TASK,
    # As an expression, or SQLite would walk ix_records_recent over the whole target.
    records.c.compiler.concat("") == sa.bindparam("compiler"),
    records.c.origin == "tuned",
    records.c.original_id.is_(None),
    records.c.withdrawn.is_(None),
    *(records.c.status != status for status in TRANSIENT),
)
_PINS = RECORDS.where(records.c.id.in_(_PINNED_IDS))
_NEWEST_ID = sa.select(records.c.id).order_by(records.c.seq.desc()).limit(1)

TASKS = tasks.join(workloads).join(targets)
# Not EXISTS, for which PostgreSQL bets on finding a match early in a scan of the whole table.
_BEST_SCORE = (
    sa.select(records.c.score)
    .where(records.c.workload_id == tasks.c.workload_id, records.c.target_id == tasks.c.target_id)
    .where(LIVE, MEASURED)
    .order_by(records.c.score)
    .limit(1)
    .scalar_subquery()
)
_SERVABLE = sa.or_(
    _BEST_SCORE.is_not(None),
    sa.exists().where(
        pins.c.workload_id == tasks.c.workload_id, pins.c.target_id == tasks.c.target_id
    ),
)
_RELATIVES = {
    by: sa.select(*workloads.c["hash", "name", "sizes", "anchor_sizes"], targets.c.name)
    .select_from(TASKS)
    .where(workloads.c[f"{by}_hash"] == sa.bindparam("key"), _SERVABLE)
    .where(workloads.c.sizes.is_not(None))
    for by in ("family", "anchor")
}


def task_key(workload_hash: str, target: Target | str, dialect: str = NATIVE) -> dict[str, Any]:
    return {"dialect": dialect, "workload": workload_hash, "target": str(target)}


@functools.lru_cache(maxsize=8)
def trial_count(check: Check | None) -> sa.Select[Any]:
    if check is None:
        return _TRIAL_COUNT
    alike = sa.and_(
        records.c.tolerance.is_not_distinct_from(check.tolerance),
        records.c.user_inputs == check.user_inputs,
    )
    return _TRIAL_COUNT.where(
        sa.or_(records.c.status != "wrong", records.c.user_inputs.is_(None), alike)
    )


def typed_rows(
    connection: sa.Connection,
    query: sa.Select[*tuple[Any, ...]],
    values: Mapping[str, Any] | None = None,
) -> Sequence[Any]:
    """Rows whose values have their columns' types, which SQLite does not see to.

    Raises TypeError, which `Database` reports as damage.
    """
    rows = connection.execute(query, values).all()
    for kinds in {tuple(map(type, row)) for row in rows}:
        for column, kind in zip(query.selected_columns, kinds, strict=True):
            if isinstance(column, sa.Column) and not _may_hold(column, kind):
                raise TypeError(f"{column} holds a value of the wrong type ({kind.__name__})")
    return rows


@functools.cache
def _may_hold(column: sa.Column[Any], kind: type) -> bool:
    if column.name in _PARSED_LATER:
        return True
    if kind is NoneType:
        return bool(column.nullable)
    plain = isinstance(column.type, sa.String | sa.Float | sa.Integer)
    return not plain or kind is column.type.python_type


def to_records(rows: Iterable[Any]) -> list[Record]:
    found = []
    for *fields, definition, tolerance, user_inputs, withdrawn, turn, source, seen, _ in rows:
        # Interned, so that a workload's many records share one copy of its definition.
        shared = sys.intern(definition) if isinstance(definition, str) else None
        check = None if user_inputs is None else Check(tolerance, user_inputs)
        fields += shared, check, bool(withdrawn), turn, source, seen
        found.append(Record(*fields))
    return found


def fetch(
    connection: sa.Connection, query: sa.Select[Any], values: Mapping[str, Any] | None = None
) -> list[Record]:
    return to_records(typed_rows(connection, query, values))


def pins_for(connection: sa.Connection, task: Mapping[str, Any]) -> list[Record]:
    """The pins on the task's machine at any thread count, the nearest count first and then the
    lower. A GPU's own come before those of its bare architecture."""
    machine, found = machine_of(task["target"]), fetch(connection, _PINS, task)
    names = dict.fromkeys((machine, machine.partition(" -model=")[0]))
    usable = [x for name in names for x in found if machine_of(x.target_name) == name]
    wanted = _threads(task["target"])
    return sorted(usable, key=lambda r: (abs((own := _threads(r.target_name)) - wanted), own))


def _threads(target: str) -> int:
    """From its text, since the target of a user's own kernel can have any name."""
    found = re.search(r" -threads=(\d{1,9})", target)
    return int(found[1]) if found else 1


def last_change(connection: sa.Connection) -> object:
    reverts = sa.select(sa.func.count()).where(events.c.kind.in_(("revert", "restore", "delete")))
    pinned = sorted(connection.scalars(sa.select(pins.c.record_id)))
    return connection.scalar(_NEWEST_ID), connection.scalar(reverts), pinned


def relatives(connection: sa.Connection, by: str, key: str) -> list[Relative]:
    found = []
    rows: Iterable[Any] = connection.execute(_RELATIVES[by], {"key": key}).all()
    for digest, name, sizes, anchor, target in rows:
        # A damaged row must not end sharing for its family; `check` reports it.
        with contextlib.suppress(TargetError, ValueError, TypeError):
            extents = _sizes(sizes), _sizes(anchor)
            found.append(Relative(digest, name, parse_target(target), *extents))
    return found


@functools.lru_cache(maxsize=16384)
def _sizes(text: str) -> tuple[int, ...]:
    return tuple(json.loads(text))
