"""Prune a registry, back it up, and check it for damage."""

from __future__ import annotations

import itertools
import os
import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import sqlalchemy as sa

from registry.errors import RegistryError, ScheduleError, TunebookError
from registry.store import (
    calibrations,
    events,
    lookups,
    plan_lookups,
    queries,
    reverting,
    schema,
    tables,
    wants,
    writes,
)
from registry.store.connection.database import Database
from registry.store.connection.location import Location
from registry.store.destination import written_atomically
from registry.store.outcomes import note_defaults
from registry.store.record import CUSTOM, MODEL, NATIVE, OWN, StoredWorkload, parse_target
from registry.store.tables import pins, records, targets


class Pruned(NamedTuple):
    """How many records a prune removes, and how many of those it looked at stay."""

    removed: int
    kept: int


class _Tagged:
    """The records that tags serve. A tag may be made while a prune goes on."""

    def __init__(self) -> None:
        self._count, self._ids = 0, set[str]()

    def ids(self, connection: sa.Connection) -> set[str]:
        counting = sa.select(sa.func.count()).where(tables.events.c.kind == "tag")
        if (count := connection.scalar(counting) or 0) != self._count:
            tags = events.standing(connection, "tag")
            self._count, self._ids = count, {id for tag in tags for id in events.listed(tag)}
        return self._ids


def prune(database: Database, keep: int, dry_run: bool, filters: queries.Filters) -> Pruned:
    removed = kept = 0
    tagged = _Tagged()
    for task in queries.matching_tasks(database, filters):
        work = partial(_prune_task, task=task, keep=keep, dry_run=dry_run, tagged=tagged)
        result = database.read(work) if dry_run else database.write(work, exclusive=True)
        removed, kept = removed + result.removed, kept + result.kept
    if not dry_run:
        # An import that was interrupted leaves some too, so this is done even if no plan went.
        has_any = bool(database.read(calibrations.digests))
        if (has_any and database.write(calibrations.remove_uncited, exclusive=True)) or removed:
            _vacuum(database)
    return Pruned(removed, kept)


def _prune_task(
    connection: sa.Connection, task: dict[str, Any], keep: int, dry_run: bool, tagged: _Tagged
) -> Pruned:
    # Listed first, so that a record committed meanwhile is never taken for a loser.
    listed = sa.select(*records.c["id", "original_id", "status"]).where(lookups.OF_TASK)
    rows = connection.execute(listed, task).all()
    staying = {record.id for record in lookups.fetch(connection, lookups.PIN_OF_TASK, task)}
    is_model = task["dialect"] == MODEL
    staying |= _leading_plans(connection, task) if is_model else _leaders(connection, task, keep)
    ranked_or_pinned = bool(staying)
    # Every demotion stays, or an undo or an old export could bring the bad record back.
    staying |= {r.id for r in rows if r.original_id and r.status != "ok"}
    staying |= tagged.ids(connection)
    leaving = {x.id: x.original_id or x.id for x in rows if x.id not in staying}
    if ranked_or_pinned and not dry_run:
        wants.forget(connection, task["workload"], task["target"])
    if leaving and not dry_run:
        # A later deletion must reach them too, wherever there are copies.
        reverting.take_inventory(connection, task["workload"], leaving.values())
        _keep_gains(connection, task, staying)
        for chunk in writes.chunks(leaving):
            connection.execute(records.delete().where(records.c.id.in_(chunk)))
    return Pruned(len(leaving), len(rows) - len(leaving))


def _keep_gains(connection: sa.Connection, task: dict[str, Any], staying: set[str]) -> None:
    if task["dialect"] not in (NATIVE, CUSTOM):
        return
    standing = lookups.RECORDS.where(lookups.OF_TASK, records.c.withdrawn.is_(None))
    found = lookups.fetch(connection, standing.order_by(records.c.seq), task)
    earlier = events.inventories(connection, task["workload"])
    if note := note_defaults(found, (x for x in found if x.id in staying), earlier):
        writes.log(connection, note)


def _leaders(connection: sa.Connection, task: dict[str, Any], keep: int) -> set[str]:
    """The best `keep` records that replay, and any damaged ones ahead of them."""
    limit = keep
    while True:
        ranked = lookups.fetch(connection, lookups.RANKED, {**task, "limit": limit})
        needed = keep + sum(record.damage() is not None for record in ranked)
        if len(ranked) < limit or needed <= limit:
            return {record.id for record in ranked}
        limit = needed


def _leading_plans(connection: sa.Connection, task: dict[str, Any]) -> set[str]:
    """The frontier, and any damaged plans that are faster than a part of it."""
    ranked = lookups.fetch(connection, lookups.RANKED, {**task, "limit": lookups.NO_LIMIT})
    leaders = plan_lookups.leaders(connection, task)
    ahead = ranked[: max(map(ranked.index, leaders), default=None)]
    return {x.id for x in {*leaders, *set(ahead).difference(plan_lookups.sound(connection, task))}}


def _vacuum(database: Database) -> None:
    """Give a SQLite file's free pages back to the file system."""
    if not database.location.path:
        return
    try:
        database.read(lambda connection: connection.exec_driver_sql("VACUUM"), verb="shrink")
    except RegistryError as error:  # It needs room for a copy, and the prune itself is done.
        warnings.warn(str(error), stacklevel=4)


def backup(database: Database, destination: Location) -> None:
    """Copy a registry into one self-contained SQLite file."""
    if destination.path is None:
        raise RegistryError(f"a backup is a file, and {destination} is not: give a path")
    if os.path.lexists(destination.path):
        raise RegistryError(f"{destination} exists, and a backup never overwrites: name a new file")
    if database.location.url and schema.revision(database) not in schema.revisions():
        raise RegistryError(
            f"a copy of {database.location} would lack what a newer tunebook keeps there: "
            "install that one"
        )
    with written_atomically(destination.path) as scratch:
        schema.copy_file(database, scratch)


def check(database: Database) -> Iterator[str]:
    """Describe each fault: in the storage, the workloads, the pins and the servable records."""
    try:
        for step in (_storage, _workloads, _targets, _pins, _records, _calibrations):
            yield from step(database)
    except RegistryError as error:
        yield str(error)


def _storage(database: Database) -> Iterator[str]:
    views = database.read(lambda connection: sa.inspect(connection).get_view_names())
    if "best_records" not in views:
        yield "the view best_records is missing"
    if database.location.url:
        return
    for (line,) in database.read(lambda c: c.exec_driver_sql("PRAGMA integrity_check").all()):
        if line != "ok":
            yield f"SQLite reports: {line}"
    orphans = database.read(lambda c: c.exec_driver_sql("PRAGMA foreign_key_check").all())
    for table, row, parent, _ in orphans:
        yield f"row {row} of {table} refers to a missing row of {parent}"


def _workloads(database: Database) -> Iterator[str]:
    rows = (queries.stored_workloads(database, {"dialect": x}) for x in (NATIVE, MODEL))
    for stored in itertools.chain(*rows):
        try:
            fresh = StoredWorkload.from_json(stored.dialect, stored.definition)
        except TunebookError as error:
            yield f"workload {stored.hash} cannot be read: {error}"
            continue
        for column in ("hash", "family_hash", "anchor_hash", "sizes", "anchor_sizes"):
            if getattr(stored, column) != getattr(fresh, column):
                yield f"workload {stored.hash} has a {column} that does not match its definition"


def _targets(database: Database) -> Iterator[str]:
    query = sa.select(targets.c.name).where(targets.c.dialect.in_((NATIVE, MODEL)))
    for name in database.read(lambda connection: connection.scalars(query).all()):
        try:
            parse_target(name)
        except TunebookError as error:
            yield f"target {name!r} cannot be read: {error}"


def _pins(database: Database) -> Iterator[str]:
    unfit = sa.or_(
        records.c.retired,
        records.c.status != "ok",
        records.c.workload_id != pins.c.workload_id,
        records.c.target_id != pins.c.target_id,
    )
    query = sa.select(records.c.id).join(pins, pins.c.record_id == records.c.id).where(unfit)
    for record_id in database.read(lambda connection: connection.scalars(query).all()):
        yield f"record {record_id} is pinned, but is retired, failed or another task's"


def _records(database: Database) -> Iterator[str]:
    found = (queries.stream(database, False, {"dialect": x, "status": "ok"}, True) for x in OWN)
    stored = partial(database.read, calibrations.digests)
    for record in itertools.chain(*found):
        if damage := record.damage():
            yield f"record {record.id} does not replay: {damage}"
        elif (cited := calibrations.cited_by(record)) and cited not in stored():
            yield f"record {record.id} cites calibration {cited}, which is missing"


def _calibrations(database: Database) -> Iterator[str]:
    for digest in sorted(database.read(calibrations.digests)):
        try:
            if (data := database.read(partial(calibrations.data, digest=digest))) is not None:
                calibrations.parse(data, digest)
        except ScheduleError as error:
            yield str(error)
