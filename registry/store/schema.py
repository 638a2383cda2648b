"""Check a database's revision on opening, and create or upgrade it through Alembic."""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
import sqlite3
import tempfile
import threading
import weakref
from dataclasses import dataclass
from pathlib import Path

import sqlalchemy as sa

from registry.errors import RegistryError
from registry.store import tables
from registry.store.database import Database, Work
from registry.store.location import Address, Location

_PACKAGE = Path(__file__).resolve().parents[1]
# Inside the package when installed from a wheel, beside it in a checkout.
MIGRATIONS = _PACKAGE / "migrations"
if not MIGRATIONS.is_dir():
    MIGRATIONS = _PACKAGE.parent / "migrations"

_VERSION = sa.table("alembic_version", sa.column("version_num", sa.Text))
# Alembic keeps the running migration in module globals.
_alembic_lock = threading.Lock()


@dataclass(frozen=True)
class Upgrade:
    """What `upgrade` did. `before` is None for a new database."""

    before: str | None
    after: str
    backup: Path | None = None


def revisions() -> list[str]:
    """Every revision, oldest first. Read from file names, so that opening never loads Alembic."""
    return sorted(file.name[:4] for file in (MIGRATIONS / "versions").glob("[0-9]" * 4 + "_*.py"))


def open_database(
    location: Location, *, readonly: bool, create: bool, retry_seconds: float
) -> Database:
    """Open a registry at the newest revision, or say what stands in the way."""
    database = Database(location, readonly=readonly, create=create, retry_seconds=retry_seconds)
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(database.close)
        found, head = revision(database), revisions()[-1]
        if found is None:
            if not create or database.backend.readonly:
                raise RegistryError(f"{location} holds no registry yet: tune or import into it")
            _migrate(database, _to_head)
        elif found != head:
            if database.backend.readonly and location.path:
                return _upgraded_copy(database)
            raise RegistryError(
                f"the registry {location} is at revision {found}, and this tunebook needs {head}: "
                f"run `tunebook db upgrade --db {location}`"
            )
        on_failure.pop_all()
    return database


def upgrade(address: Address) -> Upgrade:
    """Bring a registry to the newest revision, backing a SQLite file up first."""
    location = Location.parse(address)
    with contextlib.closing(Database(location, create=True)) as database:
        found, head = revision(database), revisions()[-1]
        if found == head:
            return Upgrade(found, head)
        database.require_writable()
        backup = None
        if found and location.path:
            stem = f"{location.path}.{found}"
            numbered = (Path(f"{stem}-{n}.bak") for n in itertools.count(2))
            names = itertools.chain([Path(f"{stem}.bak")], numbered)
            backup = next(name for name in names if not name.exists())
            copy_file(database, backup)
        _migrate(database, _to_head)
    return Upgrade(found, head, backup)


def run_migrations(address: Address, work: Work[None]) -> None:
    """Give the `alembic` command the same checks, lock and transaction as `upgrade`."""
    with contextlib.closing(Database(Location.parse(address), create=True)) as database:
        revision(database)
        _migrate(database, work)


def revision(database: Database) -> str | None:
    """The database's revision, or None if it is empty. Refuses what this tunebook cannot read."""
    location = database.location

    def inspect(connection: sa.Connection) -> tuple[set[str], list[str]]:
        names = set(sa.inspect(connection).get_table_names())
        return names, list(connection.scalars(_VERSION.select())) if _VERSION.name in names else []

    names, versions = database.read(inspect)
    if not versions:
        # A server's database may hold other tables, so long as none has a name of ours.
        if names & set(tables.metadata.tables) if location.url else names - {_VERSION.name}:
            raise _not_a_registry(location)
        return None
    if len(versions) > 1 or not {"workloads", "records"} <= names:
        raise _not_a_registry(location)
    if versions[0] not in revisions():
        raise RegistryError(
            f"the registry {location} is at revision {versions[0]!r}, newer than this tunebook "
            f"knows ({revisions()[-1]}): install a newer tunebook"
        )
    missing = sorted(tables.metadata.tables.keys() - names)
    if missing and versions[0] == revisions()[-1]:
        raise RegistryError(f"the registry {location} lacks its table {missing[0]}: use a backup")
    return versions[0]


def copy_file(database: Database, path: Path) -> None:
    """Write a snapshot of a SQLite database to `path` as one self-contained file."""

    def copy(connection: sa.Connection) -> None:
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
    database.write(alone, exclusive=True)


def _to_head(connection: sa.Connection) -> None:
    from alembic import command
    from alembic.config import Config

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
    command.upgrade(config, "head")


def _upgraded_copy(original: Database) -> Database:
    folder = Path(tempfile.mkdtemp(prefix="tunebook-"))
    location = Location(original.location.shown, folder / "upgraded.db")
    try:
        copy_file(original, folder / "upgraded.db")
        with contextlib.closing(Database(location)) as writable:
            _migrate(writable, _to_head)
    except BaseException:
        shutil.rmtree(folder)
        raise
    database = Database(location, readonly=True)
    weakref.finalize(database, _remove, folder, os.getpid())
    return database


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)
