"""Open SQLite safely wherever it lies: a local disk, a network, read-only storage or memory."""

from __future__ import annotations

import contextlib
import os
import re
import sqlite3
import time
from collections.abc import Iterator
from pathlib import Path

import sqlalchemy as sa
from sqlalchemy.pool import NullPool

from registry.errors import RegistryError
from registry.store.connection.location import Location

# Short, because a waiting thread holds the connection; `Database` retries for much longer.
BUSY_SECONDS = 0.25
# Two writes closer together than a clock tick can leave a file with the same time stamp.
_TICK_NS = 20_000_000
_SMALLEST_DATABASE = 512
_SETTINGS = "foreign_keys = ON", "trusted_schema = OFF", "synchronous = FULL", "cache_size = -16000"
# SQLite changes most things about a table by building a new one and renaming it. Meanwhile other
# tables' keys, and the views, refer to a table that is not there.
BEFORE_MIGRATING = ("PRAGMA foreign_keys = OFF", "PRAGMA legacy_alter_table = ON")

_NETWORK = re.compile(
    r"nfs\d?|cifs|smb\w*|9p|afs|ceph|lustre|gpfs|beegfs|glusterfs|panfs|wekafs|virtiofs|vboxsf"
    r"|fuse(\..*)?"
)
_BUSY = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_PROTOCOL)
_NO_REGISTRY = (
    "is not a tunebook registry, and was left as it is. If it is JSON Lines or a TVM log, "
    "import it into a registry"
)
_ADVICE = {
    sqlite3.SQLITE_NOTADB: f"it {_NO_REGISTRY}",
    sqlite3.SQLITE_FULL: "free some space and try again; records already committed are safe",
    sqlite3.SQLITE_IOERR: "check that the disk works and has room; committed records are safe",
    sqlite3.SQLITE_CORRUPT: "restore a backup; `tunebook db check` describes the damage",
    sqlite3.SQLITE_CANTOPEN: "check the permissions of the file and of its folder",
    sqlite3.SQLITE_READONLY: "check the permissions of the file and of its folder",
}


def on_network(path: Path, mounts: Path = Path("/proc/self/mounts")) -> bool:
    """Whether other machines may share `path`, which rules out WAL and its shared memory."""
    try:
        lines = mounts.read_text(errors="replace").splitlines()
    except OSError:
        return False
    depth, kind = 0, ""
    for _, escaped, filesystem, *_ in map(str.split, lines):
        folder = Path(re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), escaped))
        if path.is_relative_to(folder) and len(folder.parts) >= depth:
            depth, kind = len(folder.parts), filesystem
    return _NETWORK.fullmatch(kind) is not None


def is_database(path: Path) -> bool:
    """Whether `path` is a SQLite file.

    Asked of SQLite, because closing a file of our own would drop this process's locks on it.
    """
    if not path.is_file() or path.stat().st_size < _SMALLEST_DATABASE:
        return False
    try:
        uri = f"{path.absolute().as_uri()}?mode=ro&immutable=1"
        with contextlib.closing(sqlite3.connect(uri, uri=True)) as connection:
            connection.execute("PRAGMA schema_version")
    except (sqlite3.Error, UnicodeDecodeError) as error:
        return _code(error) == sqlite3.SQLITE_CORRUPT
    return True


def _writable(path: Path) -> bool:
    return os.access(path, os.W_OK) and os.access(path.parent, os.W_OK)


class _Memory(sqlite3.Connection):
    """Outlives `close`, which SQLAlchemy calls after Ctrl-C and which would drop every record."""

    def close(self) -> None:
        self.rollback()


class Sqlite:
    """What `Database` needs to know about SQLite."""

    def __init__(self, location: Location, *, readonly: bool, create: bool) -> None:
        self.path = location.path
        self.readonly = readonly
        self._memory: _Memory | None = None
        self._latest: sqlite3.Connection | None = None
        self._network = False
        self._journal_set = False
        # The file's state, while it is read without locks.
        self._at_rest: tuple[int, ...] | None = None
        self._just_written = False
        if self.path:
            check_path(location, self.path, create)
            self.readonly = readonly or (self.path.exists() and not _writable(self.path))
            self._network = on_network(self.path)
        self.engine = sa.create_engine(
            "sqlite://", creator=self._connect, poolclass=NullPool, isolation_level="AUTOCOMMIT"
        )

    def _connect(self) -> sqlite3.Connection:
        if self.path is None:
            self._memory = self._memory or sqlite3.connect(
                ":memory:", check_same_thread=False, factory=_Memory
            )
            connection: sqlite3.Connection = self._memory
        else:
            uri = f"{self.path.as_uri()}?{self._mode(self.path)}"
            connection = sqlite3.connect(
                uri, timeout=BUSY_SECONDS, uri=True, check_same_thread=False
            )
        self._journal_set = False
        try:
            for setting in _SETTINGS:
                connection.execute(f"PRAGMA {setting}")
            if self.readonly:
                connection.execute("PRAGMA query_only = ON")
        except BaseException:
            connection.close()
            raise
        self._latest = connection
        return connection

    def _mode(self, path: Path) -> str:
        """Choose how to open the file.

        Locking a WAL database creates two files beside it, which read-only storage forbids. So a
        file that nobody has open is read without locks, and `moved` watches for a writer.
        """
        if not self.readonly:
            return "mode=rwc"
        writable = _writable(path)
        # A network caches time stamps, so there only locks notice a writer.
        self._at_rest = None if self._network and writable else self._state()
        if self._at_rest:
            self._just_written = abs(time.time_ns() - self._at_rest[-1]) < _TICK_NS
            return "mode=ro&immutable=1"
        # The last to close folds the log into the file, even if it has only read.
        return "mode=rw" if writable else "mode=ro"

    def _state(self) -> tuple[int, ...] | None:
        """What identifies the file's content, or None while it is in use."""
        name = str(self.path)
        if os.access(name + "-wal", os.F_OK) or os.access(name + "-journal", os.F_OK):
            return None
        try:
            stat = os.stat(name)
        except OSError:
            return None
        return stat.st_ino, stat.st_size, stat.st_mtime_ns

    def moved(self) -> bool:
        """Whether the file changed under a connection that holds no locks."""
        return self._at_rest is not None and self._state() != self._at_rest

    def version(self, connection: sa.Connection) -> object:
        return connection.exec_driver_sql("PRAGMA data_version").scalar()

    def quick_version(self) -> object:
        """`version` on the open connection, without SQLAlchemy. None if that cannot tell it."""
        with contextlib.suppress(sqlite3.Error):
            if self._latest is not None and not self.moved():
                return self._latest.execute("PRAGMA data_version").fetchone()[0]
        return None

    def reusable(self) -> bool:
        """Whether `moved` would notice the next change, so that the connection may be kept."""
        return not (self._at_rest and self._just_written)

    def begin(self, connection: sa.Connection, *, exclusive: bool) -> None:
        # Not on opening: a file that is only read, or is no registry, must stay as it is.
        if not self._journal_set:
            mode = "DELETE" if self._network else "WAL"
            connection.exec_driver_sql(f"PRAGMA journal_mode = {mode}").all()
            self._journal_set = True
        connection.exec_driver_sql("BEGIN IMMEDIATE")

    def reading(self, connection: sa.Connection) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def migrating(self, connection: sa.Connection) -> Iterator[None]:
        """Begins a transaction in which tables may be rebuilt, and checks what that puts off."""
        for statement in BEFORE_MIGRATING:
            connection.exec_driver_sql(statement)
        self.begin(connection, exclusive=True)
        before = len(connection.exec_driver_sql("PRAGMA foreign_key_check").all())
        yield
        if len(connection.exec_driver_sql("PRAGMA foreign_key_check").all()) > before:
            raise RegistryError("the upgrade would leave rows that refer to nothing: it was undone")
        for view in sa.inspect(connection).get_view_names():
            connection.execute(sa.select(sa.literal(1)).select_from(sa.table(view)).limit(0))

    def transient(self, error: BaseException) -> bool:
        return _code(error) in _BUSY

    def describe(self, error: BaseException) -> str:
        if self.transient(error):
            return "another process holds its write lock"
        advice = _ADVICE.get(_code(error))
        return f"{error}: {advice}" if advice else str(error)


def _code(error: BaseException) -> int:
    """Python itself fails on text, times and numbers that are not what their columns hold."""
    damaged = isinstance(error, ValueError | TypeError)
    return sqlite3.SQLITE_CORRUPT if damaged else getattr(error, "sqlite_errorcode", 0) & 0xFF


def check_path(location: Location, path: Path, create: bool) -> None:
    try:
        if not path.exists():
            if not create:
                raise RegistryError(
                    f"there is no registry at {location}: check the path, or tune or import into it"
                )
            path.parent.mkdir(parents=True, exist_ok=True)
            if not os.access(path.parent, os.W_OK):
                raise RegistryError(
                    f"cannot create the registry {location}: {path.parent} is not writable"
                )
        elif not path.is_file():
            raise RegistryError(f"{location} is not a file: name a registry such as schedules.db")
        elif 0 < path.stat().st_size < _SMALLEST_DATABASE:
            # SQLite would take a one-byte file for an empty database and overwrite it.
            raise RegistryError(f"{location} {_NO_REGISTRY}")
    except OSError as error:
        raise RegistryError(f"cannot open the registry {location}: {error.strerror}") from None
