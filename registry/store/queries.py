"""Search the records by any mix of conditions, a page at a time."""

from __future__ import annotations

import re
from collections.abc import Container, Iterator
from datetime import UTC, date, datetime, time
from functools import partial
from typing import Any, NamedTuple, TypedDict

import sqlalchemy as sa

from registry.errors import ArgumentError, RegistryError, TargetError
from registry.schedule import Task
from registry.store import lookups, plan_lookups, writes
from registry.store.connection.database import Database
from registry.store.lookups import typed_rows
from registry.store.record import (
    DIALECTS,
    MODEL,
    NATIVE,
    ORIGINS,
    OWN,
    STATUSES,
    Record,
    Run,
    StoredWorkload,
    machine_of,
    storable,
)
from registry.store.tables import records, runs, targets, workloads
from registry.target import Target
from registry.workload import Workload

PAGE = 1000
Condition = sa.ColumnElement[bool]
WorkloadLike = Workload | Task | str
_HASH_LENGTH = 32
_HEX = re.compile(r"[0-9a-f]{1,64}")


class Filters(TypedDict, total=False):
    """Conditions on records. One that is missing or None matches everything."""

    workload: WorkloadLike | None  # Or the start of a hash.
    name: str | None  # `*` and `?` are wildcards.
    family: WorkloadLike | None  # A member, or the start of a family hash or of a member's hash.
    target: Target | str | None  # Text without `-threads` matches every thread count.
    dialect: str | None
    origin: str | None
    status: str | None
    run: str | None  # The start of an id.
    since: date | None
    until: date | None  # A date includes its whole day. Times without a zone are UTC.


class Failure(NamedTuple):
    """How many live records failed for one cause."""

    status: str
    error: str
    records: int


def is_hash(value: object) -> bool:
    return isinstance(value, str) and _HEX.fullmatch(value) is not None


def as_workload(value: WorkloadLike) -> Workload:
    if isinstance(value, Task):
        return value.workload
    if isinstance(value, str):
        if "[" not in value:  # Every spec has a shape.
            raise ArgumentError(
                f"{value!r} is not a spec. To look a workload up by its name, use "
                f"find(name={value!r}) or --name"
            )
        return Workload.parse(value)
    if not isinstance(value, Workload):
        raise ArgumentError(f"expected a Workload, a Task or a spec, not a {type(value).__name__}")
    return value


def hash_of(value: WorkloadLike) -> str:
    return str(value) if is_hash(value) else as_workload(value).hash


def whole_hash(database: Database, value: WorkloadLike) -> str:
    """The hash of a workload. The start of one is completed, if it is stored."""
    start = hash_of(value)
    if len(start) >= _HASH_LENGTH:
        return start
    query = sa.select(workloads.c.hash).where(*_on_workload({"workload": start, "dialect": NATIVE}))
    found = database.read(lambda c: c.scalars(query.limit(2)).all())
    if len(found) > 1:
        raise RegistryError(f"several workloads' hashes start with {start!r}: give more of it")
    return str(found[0]) if found else start


def checked_count(value: int, what: str, least: int = 0) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise ArgumentError(f"{what} must be a whole number, {least} or more, not {value!r}")
    return min(int(value), lookups.NO_LIMIT)


def checked_choice(value: str, what: str, choices: tuple[str, ...]) -> str:
    if value not in choices:
        raise ArgumentError(f"unknown {what} {value!r}: use one of {', '.join(choices)}")
    return value


def top(database: Database, limit: int | None, filters: Filters) -> Iterator[Record]:
    """The matching records that can be served, task by task and best first. Of a model, whatever
    the limit, they are its pin and its frontier."""
    _, on_record = _where(filters)
    pinned, ranked = lookups.PIN_OF_TASK.where(*on_record), lookups.RANKED.where(*on_record)

    def leaders(connection: sa.Connection, task: dict[str, Any]) -> list[Record]:
        return _behind(lookups.fetch(connection, pinned, task), connection, task, ranked, limit)

    for task in matching_tasks(database, filters):
        yield from database.read(partial(leaders, task=task))


def best_first(connection: sa.Connection, task: dict[str, Any], limit: int | None) -> list[Record]:
    """As `top`, for one task. Dispatch calls it, so it builds no statement."""
    pin = lookups.fetch(connection, lookups.PIN_OF_TASK, task)
    return _behind(pin, connection, task, lookups.RANKED, limit)


def _behind(
    pin: list[Record],
    connection: sa.Connection,
    task: dict[str, Any],
    ranked: sa.Select[Any],
    limit: int | None,
) -> list[Record]:
    """The pin, if there is one, and then the task's other leaders."""
    if task["dialect"] == MODEL:
        found, limit = plan_lookups.leaders(connection, task, ranked), None
    else:
        most = lookups.NO_LIMIT if limit is None else limit
        found = lookups.fetch(connection, ranked, {**task, "limit": most})
    return [*pin, *(record for record in found if record not in pin)][:limit]


def served(database: Database, limit: int, filters: Filters, plans: bool) -> Iterator[Record]:
    """As `top`, but a pin leads wherever it applies. No record comes twice."""
    (_, on_record), target = _where(filters), _target_filter(filters)
    ranked = lookups.RANKED.where(*on_record)
    tasks = matching_tasks(database, filters)
    if isinstance(target, Target):  # Pins apply here even where nothing is stored for it.
        nearby = matching_tasks(database, {**filters, "target": machine_of(target)})
        hashes = {task["workload"]: task["dialect"] for task in nearby if task["dialect"] in OWN}
        tasks = [lookups.task_key(digest, target, dialect) for digest, dialect in hashes.items()]
    seen: set[str] = set()

    def leaders(connection: sa.Connection, task: dict[str, Any]) -> list[Record]:
        wanted = []
        for pin in lookups.pins_for(connection, task)[:1]:
            query = lookups.RECORDS.where(records.c.id == pin.id, *on_record)
            wanted = lookups.fetch(connection, query)
        return _behind(wanted, connection, task, ranked, limit)

    for task in (x for x in tasks if plans or x["dialect"] != MODEL):
        for record in database.read(partial(leaders, task=task)):
            if record.id not in seen:
                yield record
            if record.pinned:
                seen.add(record.id)


def matching_tasks(database: Database, filters: Filters) -> list[dict[str, Any]]:
    on_task, _ = _where(filters)
    query = sa.select(workloads.c.hash, targets.c.name, workloads.c.dialect).where(*on_task)
    query = query.select_from(lookups.TASKS).order_by(workloads.c.id, targets.c.name)
    return [lookups.task_key(*row) for row in database.read(partial(typed_rows, query=query))]


def stream(database: Database, retired: bool, filters: Filters, plans: bool) -> Iterator[Record]:
    """Every matching record in the order of arrival. No lock is held between pages."""
    on_task, on_record = _where(filters)
    conditions = [*on_task, *on_record, *([] if retired else [lookups.LIVE])]
    conditions += [] if plans else [workloads.c.dialect != MODEL]
    # Bounded, so that a reader ends even while writers outpace it.
    end = database.read(lambda c: c.scalar(sa.select(sa.func.max(records.c.seq)))) or 0
    query = lookups.RECORDS.where(*conditions, records.c.seq > sa.bindparam("after"))
    query = query.where(records.c.seq <= end).order_by(records.c.seq).limit(PAGE)
    cursor = {"after": 0}
    while rows := database.read(lambda c: typed_rows(c, query, cursor)):
        if rows[-1].seq <= cursor["after"]:
            raise RegistryError(f"{database.location} has records out of order: use a backup")
        cursor["after"] = rows[-1].seq
        yield from lookups.to_records(rows)


def failures(database: Database, filters: Filters) -> list[Failure]:
    on_task, on_record = _where(filters)
    count = sa.func.count()
    query = (
        lookups.RECORDS.with_only_columns(records.c.status, records.c.error, count)
        .where(*on_task, *on_record, lookups.LIVE, records.c.status != "ok")
        .group_by(records.c.status, records.c.error)
    )
    rows = database.read(partial(typed_rows, query=query))
    found = [Failure(status, error or "", number) for status, error, number in rows]
    return sorted(found, key=lambda failure: (-failure.records, failure))


def record(database: Database, prefix: str) -> Record:
    query = lookups.RECORDS.where(_starts(records.c.id, prefix, "record id")).limit(2)
    found = database.read(lambda c: lookups.fetch(c, query))
    if not found:
        raise RegistryError(f"no record's id starts with {prefix!r}: `tunebook list` shows the ids")
    if len(found) > 1:
        raise RegistryError(f"several records' ids start with {prefix!r}: give more of the id")
    return found[0]


def stored_workloads(
    database: Database, filters: Filters, known: Container[str] = ()
) -> Iterator[StoredWorkload]:
    """The rows of `workloads` that match `workload`, `name`, `family` and `dialect`."""
    keys = sa.select(*workloads.c["id", "hash"]).where(*_on_workload(filters))
    listed = database.read(lambda c: typed_rows(c, keys))
    query = sa.select(*workloads.c[tuple(StoredWorkload.__dataclass_fields__)])
    # A few at a time, since a definition can be megabytes.
    for ids in writes.chunks(sorted(row.id for row in listed if row.hash not in known), 16):
        page = query.where(workloads.c.id.in_(ids)).order_by(workloads.c.id)
        yield from (StoredWorkload(*row) for row in database.read(partial(typed_rows, query=page)))


def stored_runs(database: Database, run_id: str | None = None) -> list[Run]:
    facts = runs.c["compiler", "seed", "created", "user_name", "host", "note", "roofline"]
    query = sa.select(runs.c.id, targets.c.name, *facts, targets.c.dialect, runs.c.turn)
    order = sa.func.coalesce(runs.c.turn, 0), runs.c.created, runs.c.id
    query = query.join_from(runs, targets).order_by(*order)
    if run_id is not None:
        query = query.where(runs.c.id == run_id)
    return [Run(*row) for row in database.read(partial(typed_rows, query=query))]


def check_filters(filters: Filters) -> None:
    for unknown in filters.keys() - Filters.__annotations__.keys():
        checked_choice(unknown, "filter", tuple(Filters.__annotations__))


def _where(filters: Filters) -> tuple[list[Condition], list[Condition]]:
    """The conditions on a record's task, and those on the record itself."""
    check_filters(filters)
    on_task, on_record = _on_workload(filters), []
    if (target := _target_filter(filters)) is not None:
        on_task.append(_on_target(target))
    if (origin := filters.get("origin")) is not None:
        on_record.append(records.c.origin == checked_choice(origin, "origin", ORIGINS))
    if (status := filters.get("status")) is not None:
        on_record.append(records.c.status == checked_choice(status, "status", STATUSES))
    if (run := filters.get("run")) is not None:
        on_record.append(_starts(records.c.run_id, run, "run id"))
    if (since := filters.get("since")) is not None:
        on_record.append(records.c.created >= _instant(since, time.min))
    if (until := filters.get("until")) is not None:
        on_record.append(records.c.created <= _instant(until, time.max))
    return on_task, on_record


def _target_filter(filters: Filters) -> Target | str | None:
    """A `Target` if it names exactly one of ours."""
    workload, target = filters.get("workload"), filters.get("target")
    if target is None and isinstance(workload, Task):
        return workload.target
    exact = isinstance(target, str) and target.split()[:1] == ["cpu"] and "threads=" in target
    return Target.parse(str(target)) if exact else target


def _on_workload(filters: Filters) -> list[Condition]:
    conditions = []
    if (workload := filters.get("workload")) is not None:
        conditions.append(_starts(workloads.c.hash, hash_of(workload), "hash"))
    if (name := filters.get("name")) is not None:
        literal = re.sub(r"[\\%_]", r"\\\g<0>", storable(name))
        pattern = literal.replace("*", "%").replace("?", "_")
        conditions.append(workloads.c.name.ilike(pattern, escape="\\"))
    if (family := filters.get("family")) is not None:
        conditions.append(_in_family(family))
    if (dialect := filters.get("dialect")) is not None:
        conditions.append(workloads.c.dialect == checked_choice(dialect, "dialect", DIALECTS))
    return conditions


def _in_family(family: WorkloadLike) -> Condition:
    if not is_hash(family):
        return workloads.c.family_hash == as_workload(family).family_hash
    member = workloads.alias()
    families = sa.select(member.c.family_hash).where(_starts(member.c.hash, str(family), "hash"))
    named = _starts(workloads.c.family_hash, str(family), "hash")
    return sa.or_(named, workloads.c.family_hash.in_(families))


def _on_target(target: Target | str) -> Condition:
    """Match one of our targets, or a foreign one by its first words."""
    if isinstance(target, Target):
        return sa.and_(targets.c.dialect.in_(OWN), targets.c.name == str(target))
    text = storable(" ".join(str(target).split()))
    by_words = (targets.c.name == text) | targets.c.name.startswith(f"{text} ", autoescape=True)
    foreign = sa.and_(targets.c.dialect != NATIVE, by_words)
    try:
        parsed = Target.parse(text)
    except TargetError:
        if text.startswith("cpu"):
            raise
        return by_words
    return sa.or_(targets.c.machine == machine_of(parsed), foreign)


def _starts(column: sa.ColumnElement[Any], prefix: str, what: str) -> Condition:
    if not isinstance(prefix, str) or not is_hash(prefix.lower()):
        raise ArgumentError(f"a {what} is made of the digits 0-9 and a-f, not {prefix!r}")
    return sa.and_(column >= prefix.lower(), column < prefix.lower() + "g")


def _instant(value: date, clock: time) -> datetime:
    if not isinstance(value, date):
        raise ArgumentError(f"since and until take a date or a datetime, not {value!r}")
    moment = value if isinstance(value, datetime) else datetime.combine(value, clock)
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
