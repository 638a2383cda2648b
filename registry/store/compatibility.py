"""Let a tunebook use a registry at another revision, where the later of the two only adds."""

from __future__ import annotations

import sqlite3
from collections.abc import Callable, Mapping
from typing import Any

import sqlalchemy as sa

from registry.store import tables
from registry.store.connection.database import Database

VERSION = sa.table("alembic_version", sa.column("version_num", sa.Text))


def shut_out_older_clients(execute: Callable[[Any], object]) -> None:
    """For a revision that changes what stored values mean. Pass it `op.execute`."""
    execute(tables.breaks.insert().from_select(["after_revision"], VERSION.select()))


def obstacle(database: Database, ours: str) -> str | None:
    """What keeps a tunebook at the revision `ours` from using this newer registry, if anything."""
    for table, stored in database.read(_stored_columns).items():
        if missing := [name for name in table.c.keys() if name not in stored]:  # noqa: SIM118
            return f"{table.name}.{missing[0]} is gone"
        for name, column in stored.items():
            required = not column["nullable"] and column["default"] is None
            if required and name not in table.c and not database.backend.readonly:
                return f"{table.name}.{name} needs a value"
    latest = database.read(lambda c: c.scalar(sa.func.max(tables.breaks.c.after_revision)))
    return "its rows have a new meaning" if latest and latest >= ours else None


def stand_in(database: Database) -> Callable[[], None]:
    """Make queries see the tables that an older registry lacks as empty, and the columns as null,
    until someone upgrades it or the function that is returned is called."""
    revision, parts = database.read(lambda c: (_revision(c), _stand_ins(c)))

    def rewrite(connection: Any, cursor: Any, statement: str, values: Any, *_: Any) -> Any:
        nonlocal revision
        if not parts or not statement.startswith("SELECT"):
            return statement, values
        if (now := _revision(connection)) != revision:
            before, revision = revision, now
            try:
                parts[:] = _stand_ins(connection)
            except BaseException:
                revision = before
                raise
        return f"WITH {', '.join(parts)} {statement}" if parts else statement, values

    sa.event.listen(database.backend.engine, "before_cursor_execute", rewrite, retval=True)
    return parts.clear


def _revision(connection: sa.Connection) -> object:
    # In small letters, which `stand_in` does not rewrite.
    return connection.exec_driver_sql(f"select version_num from {VERSION.name}").scalar()


def _stand_ins(connection: sa.Connection) -> list[str]:
    """A common table expression for each table that is missing or lacks a column."""
    dialect = connection.dialect
    # Without this, SQLite takes a table's name inside its stand-in for the stand-in.
    schema = "main." if dialect.name == "sqlite" else ""
    # An older SQLite does not know the hint, and needs none.
    hint = "" if schema and sqlite3.sqlite_version_info < (3, 35) else "NOT MATERIALIZED "
    parts = []
    for table, stored in _stored_columns(connection).items():
        if any(column.name not in stored for column in table.c):
            values = (
                x.name if x.name in stored else f"{sa.cast(None, x.type).compile(dialect=dialect)}"
                for x in table.c
            )
            rows = f"FROM {schema}{table.name}" if stored else "WHERE false"
            head = f"{table.name} ({', '.join(table.c.keys())})"
            parts.append(f"{head} AS {hint}(SELECT {', '.join(values)} {rows})")
    return parts


def _stored_columns(connection: sa.Connection) -> dict[sa.Table, dict[str, Mapping[str, Any]]]:
    found = sa.inspect(connection).get_multi_columns(filter_names=list(tables.metadata.tables))
    return {
        table: {column["name"]: column for column in found.get((None, name), ())}
        for name, table in tables.metadata.tables.items()
    }
