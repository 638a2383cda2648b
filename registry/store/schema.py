"""Check a database's revision on opening, and create or upgrade it through Alembic."""

from __future__ import annotations

import contextlib
import errno
import math
import os
import shutil
import sqlite3
import tempfile
import threading
import time
import weakref
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from registry.errors import RegistryError
from registry.files import scratch_beside
from registry.store import compatibility, tables
from registry.store.compatibility import VERSION
from registry.store.connection.database import Database, T, Work
from registry.store.connection.location import Address, Location

_PACKAGE = Path(__file__).resolve().parents[1]
# Inside the package when installed from a wheel, beside it in a checkout.
MIGRATIONS = _PACKAGE / "migrations"
if not MIGRATIONS.is_dir():
    MIGRATIONS = _PACKAGE.parent / "migrations"

# Alembic keeps the running migration in module globals.
_alembic_lock = threading.Lock()
_BATCH = 2000  # Rows
# Copying an older registry afresh takes at most this share of the time, after a first allowance.
_COPYING_SHARE, _COPYING_ALLOWANCE_SECONDS = 0.1, 5.0


@dataclass(frozen=True)
class Upgrade:
    """What `upgrade` did. `before` is None for a new database."""

    before: str | None
    after: str
    backup: Path | None = None


def revisions() -> list[str]:
    """Every revision, oldest first. Read from file names, so that opening never loads Alembic."""
    return list(_scripts())


def open_database(
    location: Location, *, readonly: bool, create: bool, retry_seconds: float
) -> Database:
    """Open a registry so that it looks as at the newest revision, or say what is in the way."""
    if create:
        _create_file(location)
    database = Database(location, readonly=readonly, create=create, retry_seconds=retry_seconds)
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(database.close)
        found, head = revision(database), revisions()[-1]
        if found is None:
            if not create or database.backend.readonly:
                raise RegistryError(f"{location} holds no registry yet: tune or import into it")
            _migrate(database, _run_revisions)
        elif found < head:
            if not database.backend.readonly and not _only_additions_follow(found):
                raise RegistryError(
                    f"the registry {location} is at revision {found}, and this tunebook needs "
                    f"{head}: run `tunebook db upgrade --db {location}`"
                )
            database = _OlderDatabase(database, readonly=readonly)
        on_failure.pop_all()
    return database


def upgrade(address: Address) -> Upgrade:
    """Bring a registry to the newest revision, backing a SQLite file up first."""
    location = Location.parse(address)
    if _create_file(location):
        return Upgrade(None, revisions()[-1])
    with contextlib.closing(Database(location, create=True)) as database:
        return _upgrade(database)


def run_migrations(address: Address, work: Work[None]) -> None:
    """Give the `alembic` command the same checks, lock and transaction as `upgrade`."""
    with contextlib.closing(Database(Location.parse(address), create=True)) as database:
        revision(database)
        _migrate(database, work)


def revision(database: Database) -> str | None:
    """The database's revision, or None if it is empty. Refuses what this tunebook cannot read."""
    location = database.location

    def inspect(connection: sa.Connection) -> tuple[set[str], list[str]]:
        """The tables come last, so that an upgrade in between leaves none of them missing."""
        names = set(sa.inspect(connection).get_table_names())
        if VERSION.name not in names:
            return names, []
        versions = list(connection.scalars(VERSION.select()))
        return set(sa.inspect(connection).get_table_names()), versions

    names, versions = database.read(inspect)
    if not versions:
        # A server's database may hold other tables, so long as none has a name of ours.
        if names & set(tables.metadata.tables) if location.url else names - {VERSION.name}:
            raise _not_a_registry(location)
        return None
    if len(versions) > 1 or not {"workloads", "records"} <= names:
        raise _not_a_registry(location)
    if versions[0] not in (known := revisions()):
        later = isinstance(versions[0], str) and versions[0] > known[-1]
        if cause := compatibility.obstacle(database, known[-1]) if later else "it is unknown":
            raise RegistryError(
                f"the registry {location} is at revision {versions[0]!r}, newer than this tunebook "
                f"knows ({known[-1]}), and {cause}: install a newer tunebook"
            )
    missing = sorted(tables.metadata.tables.keys() - names)
    if missing and versions[0] == revisions()[-1]:
        raise RegistryError(f"the registry {location} lacks its table {missing[0]}: use a backup")
    return versions[0]


def copy_file(database: Database, path: Path) -> None:
    """Write a snapshot of a database to `path`, as one self-contained SQLite file."""

    def copy(connection: sa.Connection) -> None:
        if connection.dialect.name != "sqlite":
            return _copy_rows(connection, path)
        source = connection.connection.driver_connection
        assert source is not None
        with contextlib.closing(sqlite3.connect(path)) as destination:
            source.backup(destination)
            destination.execute("PRAGMA journal_mode = DELETE")

    try:
        database.read(copy, verb="make a copy of")
    except BaseException:
        path.unlink(missing_ok=True)
        raise


def _copy_rows(source: sa.Connection, path: Path) -> None:
    """Copy one snapshot of a PostgreSQL database, at the revision that it has."""

    def insert(table: sa.Table, rows: list[dict[str, Any]], connection: sa.Connection) -> None:
        connection.execute(table.insert(), rows)

    path.unlink(missing_ok=True)  # This may be a retry.
    source.commit()
    source.exec_driver_sql("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
    stored = compatibility.stored_columns(source)
    with contextlib.closing(Database(Location(str(path), path), create=True)) as copy:
        _migrate(copy, partial(_run_revisions, up_to=source.execute(VERSION.select()).scalar_one()))
        for table in filter(stored.get, tables.metadata.sorted_tables):
            query = sa.select(*(column for column in table.c if column.name in stored[table]))
            batch = 1 if table is tables.calibrations else _BATCH  # One can be tens of megabytes.
            with source.execute(query.execution_options(yield_per=batch)) as result:
                for rows in result.mappings().partitions():
                    copy.write(partial(insert, table, [dict(row) for row in rows]))
        source.commit()
        copy.read(lambda c: c.exec_driver_sql("PRAGMA journal_mode = DELETE").all())


def _scripts() -> dict[str, Path]:
    files = sorted((MIGRATIONS / "versions").glob("[0-9]" * 4 + "_*.py"))
    return {file.name[:4]: file for file in files}


def _only_additions_follow(found: str) -> bool:
    later = (file for number, file in _scripts().items() if number > found)
    return all("\nadds_only = True\n" in file.read_text(encoding="utf-8") for file in later)


def _create_file(location: Location) -> bool:
    """Build a missing SQLite file under another name, so that a failure leaves nothing behind."""
    if location.path is None or os.path.exists(location.path):
        return False
    try:
        with scratch_beside(location.path) as scratch:
            with contextlib.closing(Database(Location(location.shown, scratch), create=True)) as db:
                _migrate(db, _run_revisions)
                # Closing would do this too, but would not say if it failed.
                fold = "PRAGMA wal_checkpoint(TRUNCATE)"
                db.read(lambda c: c.exec_driver_sql(fold).all(), verb="write to")
            os.link(scratch, location.path)
    except OSError as error:
        if error.errno in (errno.ENAMETOOLONG, errno.ENOSPC, errno.EDQUOT):
            cause = f"cannot create the registry {location}: {error.strerror}"
            raise RegistryError(cause) from None
        return False  # Another process came first, or there are no links: go on in place.
    return True


class _OlderDatabase(Database):
    """A registry at an older revision, which is read through an upgraded copy.

    Reading changes nothing, so older tunebooks keep the registry until a newer one writes.
    """

    def __init__(self, original: Database, *, readonly: bool) -> None:
        super().__init__(original.location, readonly=readonly)
        self.backend, self._original = original.backend, original
        self._reader = original
        self._upgraded = False
        self._copied_version: object = None
        self._next_copy = -math.inf

    def read(self, work: Work[T], *, verb: str = "read") -> T:
        return self._current().read(work, verb=verb)

    def write(self, work: Work[T], *, exclusive: bool = False) -> T:
        self.require_writable()
        if not self._upgraded:
            _upgrade(self._original)
            self._reader, self._upgraded = self._original, True
        return self._original.write(work, exclusive=exclusive)

    def version(self) -> object:
        reader = self._current()
        return reader.version() if reader is self._original else reader.location.path

    def close(self) -> None:
        self._reader, self._upgraded = self._original, True
        self._original.close()

    def _current(self) -> Database:
        """It takes no lock, since `fork` waits for those. At worst two threads each make a copy."""
        original, start = self._original, time.monotonic()
        if not self._upgraded and (version := original.version()) != self._copied_version:
            if (revision(original) or "") >= revisions()[-1]:
                self._reader, self._upgraded = original, True
            elif start >= self._next_copy or self._reader is original:
                self._reader, self._copied_version = _upgraded_copy(original), version
                earliest = start - _COPYING_ALLOWANCE_SECONDS / _COPYING_SHARE
                pause = (time.monotonic() - start) / _COPYING_SHARE
                self._next_copy = max(self._next_copy, earliest) + pause
        return original if self._upgraded else self._reader


def _upgrade(database: Database) -> Upgrade:
    found, head = revision(database), revisions()[-1]
    if found and found >= head:
        return Upgrade(found, found)
    database.require_writable()
    backup, overtaken = None, False

    def work(connection: sa.Connection) -> None:
        nonlocal overtaken
        overtaken = found is not None and connection.execute(VERSION.select()).scalar_one() >= head
        if not overtaken:
            _run_revisions(connection)

    with contextlib.ExitStack() as unless_upgraded:
        if found and (path := database.location.path):
            backup = _unused(f"{path}.{found}")
            unless_upgraded.callback(backup.unlink, missing_ok=True)
            with contextlib.suppress(OSError):
                shutil.copymode(path, backup)
            copy_file(database, backup)
        _migrate(database, work)
        if overtaken:  # The process that won the race has the backup.
            return _upgrade(database)
        unless_upgraded.pop_all()
    return Upgrade(found, head, backup)


def _unused(stem: str) -> Path:
    """A name for a backup, claimed so that no other process takes it."""
    number = 1
    while True:
        name = Path(f"{stem}-{number}.bak" if number > 1 else f"{stem}.bak")
        try:
            name.touch(exist_ok=False)
            return name
        except FileExistsError:
            number += 1
        except OSError as error:
            raise RegistryError(f"cannot write {name}: {error.strerror}") from None


def _not_a_registry(location: Location) -> RegistryError:
    return RegistryError(
        f"{location} is not a tunebook registry: it holds another program's tables, and was left "
        "as it is. Give the registry a file or a database of its own"
    )


def _migrate(database: Database, work: Work[None]) -> None:
    def alone(connection: sa.Connection) -> None:
        with _alembic_lock:
            work(connection)

    # The write lock settles a race: the loser finds the newest revision, and Alembic does nothing.
    database.migrate(alone)


def _run_revisions(connection: sa.Connection, up_to: str = "head") -> None:
    from alembic import command
    from alembic.config import Config

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
    command.upgrade(config, up_to)


def _upgraded_copy(original: Database) -> Database:
    folder = Path(tempfile.mkdtemp(prefix="tunebook-"))
    location = Location(original.location.shown, folder / "upgraded.db")
    try:
        copy_file(original, folder / "upgraded.db")
        with contextlib.closing(Database(location)) as writable:
            _migrate(writable, _run_revisions)
    except BaseException:
        shutil.rmtree(folder)
        raise
    database = Database(location, readonly=True)
    weakref.finalize(database, _remove, folder, os.getpid())
    return database


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)
