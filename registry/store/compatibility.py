"""Whether a tunebook can use a registry at a newer revision than it knows."""

from __future__ import annotations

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
    for table, stored in database.read(stored_columns).items():
        if missing := [name for name in table.c.keys() if name not in stored]:  # noqa: SIM118
            return f"{table.name}.{missing[0]} is gone"
        for name, column in stored.items():
            required = not column["nullable"] and column["default"] is None
            if required and name not in table.c and not database.backend.readonly:
                return f"{table.name}.{name} needs a value"
    latest = database.read(lambda c: c.scalar(sa.func.max(tables.breaks.c.after_revision)))
    return "its rows have a new meaning" if latest and latest >= ours else None


def stored_columns(connection: sa.Connection) -> dict[sa.Table, dict[str, Mapping[str, Any]]]:
    found = sa.inspect(connection).get_multi_columns(filter_names=list(tables.metadata.tables))
    return {
        table: {column["name"]: column for column in found.get((None, name), ())}
        for name, table in tables.metadata.tables.items()
    }
