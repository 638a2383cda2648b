"""Check a database's revision on opening, and create or upgrade it through Alembic."""

from __future__ import annotations

import contextlib
import errno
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
from registry.files import scratch_beside
from registry.store import compatibility, tables
from registry.store.compatibility import VERSION
from registry.store.connection.database import Database, Work
from registry.store.connection.location import Address, Location

_PACKAGE = Path(__file__).resolve().parents[1]
# Inside the package when installed from a wheel, beside it in a checkout.
MIGRATIONS = _PACKAGE / "migrations"
if not MIGRATIONS.is_dir():
    MIGRATIONS = _PACKAGE.parent / "migrations"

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
            _migrate(database, _to_head)
        elif found < head and _only_additions_follow(found):
            _upgrade_on_writing(database)
        elif found < head:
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
        names = set(sa.inspect(connection).get_table_names())
        return names, list(connection.scalars(VERSION.select())) if VERSION.name in names else []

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
                _migrate(db, _to_head)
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


def _upgrade_on_writing(database: Database) -> None:
    """Reading changes nothing, so older tunebooks keep the registry until a newer one writes."""
    withdraw = compatibility.stand_in(database)

    def before_writing(database: Database) -> None:
        _upgrade(database)
        withdraw()

    database.before_writing = before_writing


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
            _to_head(connection)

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
