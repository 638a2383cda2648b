"""Copy a registry into one self-contained SQLite file."""

from __future__ import annotations

import contextlib
import os
import secrets
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from registry.errors import RegistryError
from registry.store import schema, tables
from registry.store.database import RETRY_SECONDS, Database
from registry.store.location import Location

_BATCH = 2000


@contextlib.contextmanager
def appearing_whole(path: Path) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` only if all goes well."""
    path = Path(os.path.realpath(path))  # Replace what a link points to, not the link.
    scratch = path.with_name(f".{path.name[:100]}.{secrets.token_hex(4)}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield scratch
        with scratch.open("rb") as written:
            os.fsync(written.fileno())
        os.replace(scratch, path)
    except OSError as error:
        raise RegistryError(f"cannot write {path}: {error.strerror}") from None
    finally:
        for suffix in ("", "-journal", "-wal", "-shm"):
            with contextlib.suppress(OSError):
                os.unlink(f"{scratch}{suffix}")


def write(database: Database, destination: Location) -> None:
    if destination.path is None:
        raise RegistryError(f"a backup is a file, and {destination} is not: give a path")
    if os.path.exists(destination.path):
        raise RegistryError(f"{destination} exists, and a backup never overwrites: name a new file")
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
