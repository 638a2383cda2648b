"""Connect to PostgreSQL, and tell its passing failures from its lasting ones."""

from __future__ import annotations

import math
import re

import sqlalchemy as sa
from sqlalchemy.pool import NullPool

from registry.errors import RegistryError

# Any number will do, so long as every tunebook uses the same.
_ADVISORY_LOCK = int.from_bytes(b"tunebook")
# Lost connection, shutdown, serialisation failure, deadlock, too many clients, lock timeout.
_TRANSIENT_STATES = ("08", "57P", "40001", "40P01", "53300", "55P03")
_ADVICE = {
    "53100": "free some space and try again; records already committed are safe",
    "42501": (
        "ask the database's owner for a GRANT. Reading needs SELECT on the tables; writing also "
        "INSERT, UPDATE, DELETE and USAGE on the sequences; a new registry CREATE on the schema"
    ),
}
# Failures to connect have no SQLSTATE, only text.
_LASTING = re.compile(r"authentication|password|does not exist|pg_hba|invalid|permission denied")
# Without these a dead peer is noticed only after many minutes.
_TIMEOUTS = {"connect_timeout": 10, "keepalives_idle": 10, "tcp_user_timeout": 20_000}


class Postgres:
    """What `Database` needs to know about PostgreSQL."""

    def __init__(self, url: sa.URL, *, readonly: bool, retry_seconds: float) -> None:
        self.readonly = readonly
        self._lock_timeout_ms = max(1, math.ceil(1000 * min(retry_seconds, 1)))
        given = (url.password, *url.normalized_query.get("password", ()))
        self._passwords = [password for password in given if password]
        try:
            self.engine = sa.create_engine(
                url,
                poolclass=NullPool,
                isolation_level="AUTOCOMMIT",
                connect_args={k: v for k, v in _TIMEOUTS.items() if k not in url.query},
                client_encoding="utf8",
            )
        except ImportError:
            raise RegistryError(
                "PostgreSQL needs its driver: pip install 'tunebook[postgres]'"
            ) from None
        except sa.exc.ArgumentError as error:
            raise RegistryError(f"cannot read the PostgreSQL URL: {self.describe(error)}") from None
        sa.event.listen(self.engine, "engine_connect", self._set_up)

    def _set_up(self, connection: sa.Connection) -> None:
        connection.exec_driver_sql(f"SET lock_timeout = {self._lock_timeout_ms}")

    def moved(self) -> bool:
        return False

    def reusable(self) -> bool:
        return True

    def begin(self, connection: sa.Connection, *, exclusive: bool) -> None:
        connection.exec_driver_sql("BEGIN ISOLATION LEVEL READ COMMITTED")
        if exclusive:
            connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_ADVISORY_LOCK)))

    def transient(self, error: BaseException) -> bool:
        import psycopg

        if not isinstance(error, psycopg.OperationalError):
            return False
        if error.sqlstate:
            return error.sqlstate.startswith(_TRANSIENT_STATES)
        return not _LASTING.search(str(error))

    def describe(self, error: BaseException) -> str:
        text = str(error).strip().partition("\n")[0]
        for password in self._passwords:
            text = re.sub(rf"(?<!\w){re.escape(password)}(?!\w)", "***", text)
        advice = _ADVICE.get(getattr(error, "sqlstate", ""))
        return f"{text}: {advice}" if advice else text
