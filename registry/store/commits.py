"""Turn trials, retimings and merged rows into transactions."""

from __future__ import annotations

import dataclasses
import secrets
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

import sqlalchemy as sa

from registry.errors import ArgumentError, RegistryError
from registry.schedule import Schedule
from registry.store import lookups, pinning, queries, writes
from registry.store.connection.database import Database
from registry.store.record import (
    NATIVE,
    STATUSES,
    Check,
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


class Merged(NamedTuple):
    """How many records were new, and how many incoming pins gave way to what is stored."""

    added: int
    pins_declined: int


def new_id() -> str:
    return secrets.token_hex(16)


def start_run(database: Database, target: Target, compiler: str, seed: object) -> str:
    seed_text = None if seed is None else storable(str(seed))
    run = Run(new_id(), str(target), storable(compiler), seed_text, datetime.now(UTC))
    database.write(lambda connection: writes.add_runs(connection, [run]))
    return run.id


def commit(
    database: Database, trials: Iterable[Trial], origin: str, run: str | None = None
) -> list[Record]:
    """Store all the trials or none. Manual ones are pinned, and alone may lack a time."""
    database.require_writable()
    compiler = None if run is None else _compiler_of(database, run)
    manual = origin == "manual"
    now = datetime.now(UTC)
    definitions: dict[str, Workload] = {}
    fields: list[dict[str, Any]] = []
    for trial in trials:
        schedule = trial.schedule
        if not isinstance(schedule, Schedule):
            raise ArgumentError(f"expected a Schedule to commit, not a {type(schedule).__name__}")
        digest, facts = schedule.workload.hash, (trial.seconds, trial.score, trial.error)
        definitions.setdefault(digest, schedule.workload)
        fields.append(
            {
                "id": new_id(),
                "workload_hash": digest,
                "target_name": str(schedule.target),
                "trace_json": compact_json(schedule.steps.trace),  # Skips the defensive copy.
                "decisions_json": compact_json(schedule.decisions),
                "check": trial.check,
                **(_UNMEASURED if manual else outcome(trial.status, *facts)),
            }
        )
    if not fields:
        return []
    shared: dict[str, Any] = {"dialect": NATIVE, "origin": origin, "created": now, "run": run}
    shared |= {"compiler": compiler, "pinned": manual}

    def work(connection: sa.Connection) -> list[Record]:
        stored = _store_definitions(connection, definitions)
        rows = [Record(**shared, **own, **stored[own["workload_hash"]]) for own in fields]
        if manual:
            return [_pinned_once(connection, row) for row in rows]
        writes.append(connection, rows)
        return rows

    return database.write(work, exclusive=manual)


_UNMEASURED = {"status": "ok", "seconds": None, "score": None}


def _pinned_once(connection: sa.Connection, new: Record) -> Record:
    """Pin a manual schedule. If it is stored already, that record serves, with any time it has."""
    twins = [twin for twin in _twins(connection, new) if twin.origin == new.origin]
    if not twins:
        writes.append(connection, [new])
    record = max(twins, key=lambda twin: twin.pinned, default=new)
    pinning.pin(connection, record)
    return dataclasses.replace(record, pinned=True)


def _twins(connection: sa.Connection, record: Record) -> list[Record]:
    """The live, working records with the same task and trace."""
    query = lookups.HISTORY.where(records.c.trace == record.trace_json, records.c.status == "ok")
    return lookups.fetch(connection, query, lookups.task_key(record.workload_hash, record.target))


def outcome(
    status: str, seconds: float | None, score: float | None, error: str | None
) -> dict[str, Any]:
    """A record's result. A failure keeps no time, however fast it was."""
    if queries.checked_choice(status, "status", STATUSES) != "ok":
        cause = None if error is None else storable(str(error))[:MAX_ERROR_LENGTH]
        return {"status": status, "seconds": None, "score": None, "error": cause}
    seconds = checked_time(seconds)
    score = seconds if score is None else checked_time(score, "score")
    return {"status": status, "seconds": seconds, "score": score, "error": None}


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
            _store_definitions(connection, {record.workload_hash: record.workload})
            _supersede(connection, record, {**change, "id": record_id})
            if result["status"] != "ok":
                for twin in _twins(connection, record):
                    if result["status"] != "wrong" or twin.check in (None, check or record.check):
                        _supersede(connection, twin, {**change, "id": new_id()})
        return lookups.fetch(connection, fetch)[0]

    return database.write(work, exclusive=True)


def merge(
    database: Database,
    definitions: Sequence[StoredWorkload],
    runs: Sequence[Run],
    rows: Sequence[Record],
    changes: Sequence[PinChange],
) -> Merged:
    """Add what is new in one transaction. Each record's workload and run is given or stored."""
    by_id = {row.id: row for row in rows}

    def work(connection: sa.Connection) -> Merged:
        writes.add_workloads(connection, definitions)
        writes.add_runs(connection, runs)
        known = writes.stored_ids(connection, by_id)
        new = [row for row in by_id.values() if row.id not in known]
        writes.append(connection, new)
        writes.settle(connection, {row.original or row.id for row in new})
        wanted = [row for row in by_id.values() if row.pinned and row.dialect == NATIVE]
        return Merged(len(new), pinning.merge(connection, changes, wanted))

    return database.write(work, exclusive=True)


def _supersede(connection: sa.Connection, record: Record, change: dict[str, Any]) -> None:
    original = record.original or record.id
    if change["status"] != "ok":
        pinning.unpin(connection, [v.id for v in writes.versions(connection, original)])
    # Later than every version so far, even one stamped by a clock that runs ahead.
    earlier = [record, *writes.versions(connection, original)]
    newest = max(version.created for version in earlier)
    created = max(datetime.now(UTC), newest + timedelta(microseconds=1))
    writes.append(
        connection, [dataclasses.replace(record, original=original, created=created, **change)]
    )
    writes.settle(connection, [original])


def _compiler_of(database: Database, run: str) -> str:
    found = queries.stored_runs(database, storable(str(run)))
    if not found:
        raise RegistryError(f"there is no run {run!r} in this registry: call start_run first")
    return found[0].compiler


_DEFINITIONS = sa.select(*workloads.c["hash", "name", "definition"]).where(
    workloads.c.dialect == NATIVE, workloads.c.hash.in_(sa.bindparam("hashes", expanding=True))
)


def _store_definitions(
    connection: sa.Connection, wanted: dict[str, Workload]
) -> dict[str, dict[str, Any]]:
    """Store the new workloads, and return each one's name and definition as stored."""

    def stored() -> dict[str, dict[str, Any]]:
        return {
            digest: {"workload_name": name, "definition": definition}
            for chunk in writes.chunks(wanted)
            for digest, name, definition in connection.execute(_DEFINITIONS, {"hashes": chunk})
        }

    found = stored()
    missing = [StoredWorkload.of(wanted[digest]) for digest in wanted if digest not in found]
    if not missing:
        return found
    writes.add_workloads(connection, missing)
    return stored()
