"""Turn trials, retimings and merged rows into transactions."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

import sqlalchemy as sa

from registry.errors import ArgumentError, RegistryError
from registry.schedule import Schedule
from registry.store import bare_pins, events, lookups, pinning, queries, reverting, tables, writes
from registry.store.connection.database import Database, Work
from registry.store.events import Event, new_id
from registry.store.record import (
    CUSTOM,
    MODEL,
    NATIVE,
    OWN,
    STATUSES,
    Check,
    Definition,
    PinChange,
    Record,
    Run,
    StoredWorkload,
    Trial,
    checked_time,
    compact_json,
    storable,
)
from registry.store.tables import records, workloads
from registry.target import Target
from registry.workload import Workload

MAX_ERROR_LENGTH = 4000
UNMEASURED = {"status": "ok", "seconds": None, "score": None}


class Merged(NamedTuple):
    """How many records were new, and how many incoming pins gave way to what is stored."""

    added: int
    pins_declined: int


def start_run(
    database: Database,
    target: Target | str,
    compiler: str,
    seed: object,
    note: str | None = None,
    roofline: str | None = None,
    dialect: str = NATIVE,
) -> str:
    facts = str(target), storable(compiler), None if seed is None else storable(str(seed))
    by = (*events.author(), events.checked_note(note))
    run = Run(new_id(), *facts, datetime.now(UTC), *by, roofline, dialect)

    def work(connection: sa.Connection) -> None:
        writes.add_runs(connection, [dataclasses.replace(run, turn=events.next_turn(connection))])

    database.write(work)
    return run.id


def commit(
    database: Database,
    trials: Iterable[Trial],
    origin: str,
    run: str | None = None,
    note: str | None = None,
) -> list[Record]:
    """Store all the trials or none. Manual ones are pinned, and alone may lack a time."""
    database.require_writable()
    definitions: dict[str, Workload] = {}
    fields: list[dict[str, Any]] = []
    for trial in trials:
        schedule = trial.schedule
        if not isinstance(schedule, Schedule):
            raise ArgumentError(f"expected a Schedule to commit, not a {type(schedule).__name__}")
        digest, facts = schedule.workload.hash, (trial.seconds, trial.score, trial.error)
        definitions.setdefault(digest, schedule.workload)
        own = {
            "workload_hash": digest,
            "target_name": str(schedule.target),
            "trace_json": compact_json(schedule.steps.trace),  # Skips the defensive copy.
            "decisions_json": compact_json(schedule.decisions),
            "check": trial.check,
        }
        result = UNMEASURED if origin == "manual" else outcome(trial.status, *facts)
        fields.append({**own, **result})
    return store(database, definitions, fields, origin, run, note)


def store(
    database: Database,
    definitions: Mapping[str, Definition],
    fields: Sequence[Mapping[str, Any]],
    origin: str,
    run: str | None,
    note: str | None,
    beforehand: Work[object] | None = None,
) -> list[Record]:
    """Records with these fields, of one dialect. `beforehand` is part of the transaction."""
    if not fields:
        return []
    compiler, manual = None if run is None else _compiler_of(database, run), origin == "manual"
    event = events.new("commit", fields[0]["workload_hash"], note, str(len(fields)))
    shared: dict[str, Any] = {"origin": origin, "created": event.created, "run": run}
    shared |= {"compiler": compiler, "pinned": manual, "source": run or event.id}
    fields = [{"id": new_id(), **own} for own in fields]

    def work(connection: sa.Connection) -> list[Record]:
        if beforehand:
            beforehand(connection)
        stored = _store_definitions(connection, definitions)
        turn = events.next_turn(connection, len(fields))
        rows = [
            Record(**shared, **own, **stored[own["workload_hash"]], turn=own_turn)
            for own_turn, own in enumerate(fields, turn)
        ]
        if manual:
            rows = [_pinned_once(connection, row, event) for row in rows]
        else:
            writes.append(connection, rows)
        if run is None and any(row.source == event.id for row in rows):
            writes.add_events(connection, [dataclasses.replace(event, turn=turn)])
        if run is not None and run in events.reverted(connection):  # While it was still going on
            writes.settle(connection, [row.id for row in rows])
        return rows

    return database.write(work, exclusive=manual or beforehand is not None)


def _pinned_once(connection: sa.Connection, new: Record, event: Event) -> Record:
    """Pin a manual schedule. If it is stored already, that record serves, with any time it has."""
    twins = [twin for twin in _twins(connection, new) if twin.origin == new.origin]
    if not twins:
        writes.append(connection, [new])
    record = max(twins, key=lambda twin: twin.pinned, default=new)
    pinning.pin(connection, record, event.note, [event.id, record.source or event.id])
    return dataclasses.replace(record, pinned=True)


def _twins(connection: sa.Connection, record: Record) -> list[Record]:
    """The live, working records with the same task and trace."""
    query = lookups.HISTORY.where(records.c.trace == record.trace_json, records.c.status == "ok")
    task = lookups.task_key(record.workload_hash, record.target_name, record.dialect)
    return lookups.fetch(connection, query, task)


def outcome(
    status: str, seconds: float | None, score: float | None, error: str | None
) -> dict[str, Any]:
    """A record's result. A failure keeps no time, however fast it was."""
    cause = None if error is None else storable(str(error))[:MAX_ERROR_LENGTH]
    if queries.checked_choice(status, "status", STATUSES) != "ok":
        return {"status": status, "seconds": None, "score": None, "error": cause}
    seconds = checked_time(seconds)
    score = seconds if score is None else checked_time(score, "score")
    return {"status": status, "seconds": seconds, "score": score, "error": cause}


def revise(
    database: Database, record: Record, result: dict[str, Any], run: str | None, check: Check | None
) -> Record:
    """Append a new version of `record`, which keeps its check unless given another.

    A failure is a fact about the trace, so it also reaches the other live records of that trace,
    but for those that were held to another standard.
    """
    compiler = record.compiler if run is None else _compiler_of(database, run)
    change = {**result, "run": run, "compiler": compiler} | ({"check": check} if check else {})
    record_id = new_id()
    fetch = lookups.RECORDS.where(records.c.id == record_id)

    def work(connection: sa.Connection) -> Record:
        if not writes.stored_ids(connection, [record_id]):
            # The record may come from another registry, or have been pruned since it was read.
            if record.dialect not in (CUSTOM, MODEL):
                _store_definitions(connection, {record.workload_hash: record.workload})
            _supersede(connection, record, {**change, "id": record_id})
            if result["status"] != "ok":
                for twin in _twins(connection, record):
                    if result["status"] != "wrong" or twin.check in (None, check or record.check):
                        _supersede(connection, twin, {**change, "id": new_id()})
        return lookups.fetch(connection, fetch)[0]

    return database.write(work, exclusive=True)


def unrank(connection: sa.Connection, record: Record, run: str | None) -> None:
    """Append a version without a time. It is not served, and is no failure either."""
    _supersede(connection, record, {**UNMEASURED, "run": run, "id": new_id()})


def merge(
    database: Database,
    definitions: Sequence[StoredWorkload],
    runs: Sequence[Run],
    rows: Sequence[Record],
    changes: Sequence[PinChange],
    happened: Sequence[Event],
) -> Merged:
    """Add what is new in one transaction. Each record's workload and run is given or stored."""
    by_id = {row.id: row for row in rows}
    pinned = {row.first for row in rows if row.pinned and row.dialect in OWN}
    explained = {x.subject for x in happened if x.kind == "pin" and x.turn is not None}

    def work(connection: sa.Connection) -> Merged:
        writes.add_workloads(connection, definitions)
        writes.add_runs(connection, runs)
        known = writes.stored_ids(connection, by_id)
        new = [row for row in by_id.values() if row.id not in known]
        writes.append(connection, new)
        logged = writes.stored_ids(connection, (x.id for x in happened), tables.events)
        writes.add_events(connection, news := [x for x in happened if x.id not in logged])
        sourced = _learn_sources(connection, [by_id[id] for id in known])
        writes.settle(connection, {row.first for row in new} | sourced)
        bare_pins.merge(connection, changes, bare := pinned - explained)
        if news or changes or bare:
            reverting.apply(connection, news)
        else:
            pinning.settle(connection, {row.workload_hash for row in rows if row.dialect in OWN})
        if news or definitions:
            writes.apply_names(connection)
        return Merged(len(new), pinning.count_unpinned(connection, pinned))

    return database.write(work, exclusive=True)


def _learn_sources(connection: sa.Connection, stored: Iterable[Record]) -> set[str]:
    """A version that came from an old export may lack its source, which another copy has."""
    given = {row.id: row for row in stored if row.original and row.source}
    lacking = sa.select(records.c.id).where(records.c.source_id.is_(None))
    firsts = set()
    for chunk in writes.chunks(given):
        for id in connection.scalars(lacking.where(records.c.id.in_(chunk))).all():
            own = records.update().where(records.c.id == id)
            connection.execute(own.values(source_id=given[id].source))
            firsts.add(given[id].first)
    return firsts


def _supersede(connection: sa.Connection, record: Record, change: dict[str, Any]) -> None:
    if change["status"] != "ok":
        pinning.drop(connection, record, change["error"], change["run"])
        writes.log(connection, events.new("demote", record.first, change["error"]))
    failed = [x.id for x in writes.versions(connection, record.first) if x.status != "ok"]
    # `record` itself may come from another registry, and has been seen too.
    version = dataclasses.replace(
        record,
        original=record.first,
        created=datetime.now(UTC),
        turn=max(events.next_turn(connection), min((record.turn or 0) + 1, events.LAST_TURN)),
        source=record.source or (None if record.original else record.run),
        seen=events.id_list(failed + [record.id] * (record.status != "ok")),
        **change,
    )
    writes.append(connection, [version])
    writes.settle(connection, [record.first])
    pinning.settle(connection, [record.workload_hash])


def _compiler_of(database: Database, run: str) -> str:
    found = queries.stored_runs(database, storable(str(run)))
    if not found:
        raise RegistryError(f"there is no run {run!r} in this registry: call start_run first")
    return found[0].compiler


_DEFINITIONS = sa.select(*workloads.c["hash", "dialect", "name", "definition"]).where(
    workloads.c.dialect.in_(OWN), workloads.c.hash.in_(sa.bindparam("hashes", expanding=True))
)


def _store_definitions(
    connection: sa.Connection, wanted: Mapping[str, Definition]
) -> dict[str, dict[str, Any]]:
    """Store the new workloads, and return each one's dialect, name and definition as stored."""

    def stored() -> dict[str, dict[str, Any]]:
        return {
            digest: dict(zip(("dialect", "workload_name", "definition"), rest, strict=True))
            for chunk in writes.chunks(wanted)
            for digest, *rest in connection.execute(_DEFINITIONS, {"hashes": chunk})
        }

    found = stored()
    if not (missing := [x for digest, x in wanted.items() if digest not in found]):
        return found
    writes.add_workloads(connection, map(StoredWorkload.of, missing))
    return stored()
