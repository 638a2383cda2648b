"""Connect to PostgreSQL, and tell its passing failures from its lasting ones."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Iterator
from typing import Any

import sqlalchemy as sa
from sqlalchemy.pool import NullPool

# Any number will do, so long as every tunebook uses the same.
_ADVISORY_LOCK = int.from_bytes(b"tunebook")
# Lost connection, shutdown, serialisation failure, deadlock, too many clients, lock timeout.
_TRANSIENT_STATES = ("08", "57P", "40001", "40P01", "53300", "55P03")
_PREPARE_AFTER = 5  # Runs of a statement.
_ADVICE = {
    "53100": "free some space and try again; records already committed are safe",
    "42501": (
        "ask the database's owner for a GRANT. Reading needs SELECT on the tables; writing also "
        "INSERT, UPDATE, DELETE and USAGE on the sequences; a new registry CREATE on the schema. "
        "An older registry needs its owner to run `tunebook db upgrade`"
    ),
}
# Failures to connect have no SQLSTATE, only text.
_LASTING = re.compile(
    r"authentication|password|does not exist|no such database|pg_hba|invalid|permission denied"
)
# Without these a dead peer is noticed only after many minutes.
_TIMEOUTS = {"connect_timeout": 10, "keepalives_idle": 10, "tcp_user_timeout": 20_000}


class Postgres:
    """What `Database` needs to know about PostgreSQL."""

    def __init__(self, url: sa.URL, *, readonly: bool, retry_seconds: float) -> None:
        self.readonly = readonly
        self._lock_timeout_ms = max(1, math.ceil(1000 * min(retry_seconds, 1)))
        self._passwords = url.normalized_query.get("password", ())
        self._pooled = False
        self.engine = sa.create_engine(
            url.set(query={}),
            poolclass=NullPool,
            isolation_level="AUTOCOMMIT",
            connect_args={**_TIMEOUTS, **url.query, "prepare_threshold": None},
            client_encoding="utf8",
        )
        sa.event.listen(self.engine, "engine_connect", self._set_up)

    def _set_up(self, connection: sa.Connection) -> None:
        """Behind a pooler each transaction may run in another session, so nothing may be left in
        one. It shows by answering for a server process that is not the real one."""
        driver: Any = connection.connection.driver_connection
        self._pooled = connection.scalar(sa.func.pg_backend_pid()) != driver.info.backend_pid
        if not self._pooled:
            driver.prepare_threshold = _PREPARE_AFTER
            connection.exec_driver_sql(f"SET lock_timeout = {self._lock_timeout_ms}")

    def moved(self) -> bool:
        return False

    def version(self, connection: sa.Connection) -> object:
        """Which transactions have ended, anywhere on the server."""
        return connection.exec_driver_sql("select txid_current_snapshot()::text").scalar()

    def reusable(self) -> bool:
        return True

    def begin(self, connection: sa.Connection, *, exclusive: bool) -> None:
        self._begin(connection)
        lock = sa.func.pg_advisory_xact_lock if exclusive else sa.func.pg_advisory_xact_lock_shared
        connection.execute(sa.select(lock(_ADVISORY_LOCK)))

    def _begin(self, connection: sa.Connection) -> None:
        connection.exec_driver_sql("BEGIN ISOLATION LEVEL READ COMMITTED")
        if self._pooled:
            connection.exec_driver_sql(f"SET LOCAL lock_timeout = {self._lock_timeout_ms}")

    @contextlib.contextmanager
    def reading(self, connection: sa.Connection) -> Iterator[None]:
        if self._pooled:
            self._begin(connection)
        yield
        if self._pooled:
            connection.commit()

    @contextlib.contextmanager
    def migrating(self, connection: sa.Connection) -> Iterator[None]:
        self.begin(connection, exclusive=True)
        yield

    def transient(self, error: BaseException) -> bool:
        import psycopg

        if not isinstance(error, psycopg.OperationalError):
            return False
        if error.sqlstate:
            return error.sqlstate.startswith(_TRANSIENT_STATES)
        return not _LASTING.search(str(error))

    def describe(self, error: BaseException) -> str:
        text = str(error).strip().partition("\n")[0]
        for password in filter(None, self._passwords):
            text = re.sub(rf"(?<!\w){re.escape(password)}(?!\w)", "***", text)
        advice = _ADVICE.get(getattr(error, "sqlstate", ""))
        return f"{text}: {advice}" if advice else text
