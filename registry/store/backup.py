"""Copy a registry into one self-contained SQLite file."""

from __future__ import annotations

import contextlib
import os
from functools import partial
from typing import Any

import sqlalchemy as sa

from registry.errors import RegistryError
from registry.store import schema, tables
from registry.store.connection.database import RETRY_SECONDS, Database
from registry.store.connection.location import Location
from registry.store.destination import appearing_whole

_BATCH = 2000


def write(database: Database, destination: Location) -> None:
    if destination.path is None:
        raise RegistryError(f"a backup is a file, and {destination} is not: give a path")
    if os.path.lexists(destination.path):
        raise RegistryError(f"{destination} exists, and a backup never overwrites: name a new file")
    if database.location.url and schema.revision(database) not in schema.revisions():
        raise RegistryError(
            f"a copy of {database.location} would lack what a newer tunebook keeps there: "
            "install that one"
        )
    with appearing_whole(destination.path) as scratch:
        if database.location.url:
            database.read(partial(_copy_rows, destination=Location(destination.shown, scratch)))
        else:
            schema.copy_file(database, scratch)


def _copy_rows(source: sa.Connection, destination: Location) -> None:
    """Copy every table from one snapshot of a PostgreSQL database."""
    assert destination.path is not None
    destination.path.unlink(missing_ok=True)  # This may be a retry.
    copy = schema.open_database(
        destination, readonly=False, create=True, retry_seconds=RETRY_SECONDS
    )
    with contextlib.closing(copy):
        source.commit()
        source.exec_driver_sql("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
        for table in tables.metadata.sorted_tables:
            query = table.select().execution_options(yield_per=_BATCH)
            with source.execute(query) as result:
                for rows in result.mappings().partitions():
                    copy.write(partial(_insert, table=table, rows=[dict(row) for row in rows]))
        source.commit()
        copy.read(lambda c: c.exec_driver_sql("PRAGMA journal_mode = DELETE").all())


def _insert(connection: sa.Connection, table: sa.Table, rows: list[dict[str, Any]]) -> None:
    connection.execute(table.insert(), rows)
