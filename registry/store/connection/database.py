"""One connection that threads share, that survives `fork`, and whose work is retried."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import os
import random
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable
from typing import TypeVar

import sqlalchemy as sa

from registry.errors import RegistryError, TunebookError
from registry.store.connection.location import Location
from registry.store.connection.postgres import Postgres
from registry.store.connection.sqlite import Sqlite

T = TypeVar("T")
Work = Callable[[sa.Connection], T]

RETRY_SECONDS = 60.0
# A server that has never answered is more likely a wrong address than a restart.
FIRST_CONTACT_SECONDS = 3.0
_LONGEST_PAUSE = 0.5
_NO_PERMISSION = "writing needs permission for both the file and its folder"
_jitter = random.SystemRandom()


class _Moved(Exception):
    """The file changed while it was read without locks."""


class Database:
    """Runs units of work. Each may be run again after a failure, so it must be idempotent."""

    writes = 0  # To any database, by this process.

    def __init__(
        self,
        location: Location,
        *,
        readonly: bool = False,
        create: bool = False,
        retry_seconds: float = RETRY_SECONDS,
    ) -> None:
        self.location = location
        self.backend: Sqlite | Postgres
        if location.url:
            self.backend = Postgres(location.url, readonly=readonly, retry_seconds=retry_seconds)
        else:
            self.backend = Sqlite(location, readonly=readonly, create=create)
        self._why_readonly = "open it without readonly=True" if readonly else _NO_PERMISSION
        self._epoch = 0  # Counts writes and connections, neither of which SQLite's version shows.
        self._retry_seconds = retry_seconds
        self._reached = location.url is None
        self._closed = False
        self._connection: sa.Connection | None = None
        self._lock = threading.RLock()
        with _open_lock:
            _open.add(self)

    def read(self, work: Work[T], *, verb: str = "read") -> T:
        """Run `work` outside a transaction: each statement sees the latest commit."""

        def unlocked(connection: sa.Connection) -> T:
            with self.backend.reading(connection):
                return work(connection)

        return self._retry(verb, unlocked)

    def write(self, work: Work[T], *, exclusive: bool = False) -> T:
        """Run `work` as one durable transaction.

        Work that changes existing rows is `exclusive`, and never runs beside another write.
        """
        self.require_writable()

        def transaction(connection: sa.Connection) -> T:
            self.backend.begin(connection, exclusive=exclusive)
            result = work(connection)
            connection.commit()
            self._epoch, Database.writes = self._epoch + 1, Database.writes + 1
            return result

        return self._retry("write to", transaction)

    def version(self) -> object:
        """Something that differs after any commit, by anyone."""
        if isinstance(backend := self.backend, Sqlite):
            with self._lock:
                if self._connection is not None and (found := backend.quick_version()) is not None:
                    return self._epoch, found
        return self.read(lambda connection: (self._epoch, backend.version(connection)))

    def freeze(self, shown: str, why: str) -> None:
        self.location = dataclasses.replace(self.location, shown=shown)
        self.backend.readonly, self._why_readonly = True, why

    def migrate(self, work: Work[None]) -> None:
        """Run `work`, which changes tables, as one exclusive transaction."""
        self.require_writable()

        def transaction(connection: sa.Connection) -> None:
            with self.backend.migrating(connection):
                work(connection)
            connection.commit()
            self._disconnect()  # The next connection has the usual settings.

        self._retry("write to", transaction)

    def require_writable(self) -> None:
        if self.backend.readonly:
            raise RegistryError(f"the registry {self.location} is read-only: {self._why_readonly}")

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._disconnect()

    def _retry(self, verb: str, work: Work[T]) -> T:
        start, pause = time.monotonic(), 0.002
        while True:
            try:
                return self._attempt(work)
            except TunebookError:
                raise
            except (sa.exc.DBAPIError, sqlite3.Error, _Moved, ValueError, TypeError) as error:
                cause = getattr(error, "orig", error)
            problem = f"cannot {verb} the registry {self.location}: {self.backend.describe(cause)}"
            # Raised outside the handler, since a driver's own message may quote the URL.
            if not isinstance(cause, _Moved) and not self.backend.transient(cause):
                raise RegistryError(problem)
            bound = self._retry_seconds
            if not self._reached:
                bound = min(bound, FIRST_CONTACT_SECONDS)
            if time.monotonic() - start >= bound:
                raise RegistryError(f"{problem} (gave up after {bound:g} s)")
            time.sleep(_jitter.uniform(0, pause))
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _attempt(self, work: Work[T]) -> T:
        with self._lock:
            if self._closed:
                raise RegistryError(f"the registry {self.location} is closed: open it again")
            if self._connection is None:
                self._connection = self.backend.engine.connect()
                self._reached, self._epoch = True, self._epoch + 1
            try:
                result = work(self._connection)
            except BaseException as error:
                self._disconnect()
                if isinstance(error, Exception) and self.backend.moved():
                    raise _Moved("it keeps changing") from None
                raise
            if self.backend.moved():
                self._disconnect()
                raise _Moved("it keeps changing")
            if not self.backend.reusable():
                self._disconnect()
            return result

    def _disconnect(self) -> None:
        """Drop the connection, and with it any unfinished transaction."""
        connection, self._connection = self._connection, None
        if connection is not None:
            with contextlib.suppress(sa.exc.DBAPIError):
                connection.invalidate()
                connection.close()


_open: weakref.WeakSet[Database] = weakref.WeakSet()
_open_lock = threading.RLock()
_paused: list[Database] = []


def _pause_all() -> None:
    """Let no connection cross a fork: the child would share its socket, or believe in its locks."""
    _open_lock.acquire()
    for database in list(_open):
        database._lock.acquire()
        _paused.append(database)
        database._disconnect()


def _resume_all() -> None:
    while _paused:
        _paused.pop()._lock.release()
    _open_lock.release()


@atexit.register
def _disconnect_all() -> None:
    """Fold each SQLite log into its file, so that the file alone can be copied."""
    _pause_all()
    _resume_all()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_pause_all, after_in_parent=_resume_all, after_in_child=_resume_all)
