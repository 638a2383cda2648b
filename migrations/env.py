"""Run the revisions, on tunebook's own connection or for the `alembic` command.

`alembic upgrade head` makes no backup, unlike `tunebook db upgrade`. To add a revision:

1. Edit `registry/store/tables.py`, and run `alembic revision --autogenerate --rev-id NNNN -m "…"`
   with the next number. If older tunebooks can still read the result, as when it adds only tables
   and nullable columns, write `adds_only = True` in it.
2. `op.batch_alter_table` can rebuild any table on SQLite. Foreign keys are off meanwhile, and an
   upgrade that breaks one, or the view, is undone.
3. If stored values change their meaning, call
   `registry.store.compatibility.shut_out_older_clients(op.execute)`.
4. If the canonical form changes, raise `CANONICAL_VERSION` and call
   `registry.store.rehash.rehash(op.get_bind())`, which shuts older clients out and cannot run with
   `--sql`. Definitions have a version of their own, `serialize.VERSION`. If their format changes
   too, pass `rehash` a function that reads the old one.
5. Copy the newest file in `tests/registry/store/fixtures/` to `NNNN.db` and upgrade it. The tests
   upgrade every such file, so they fail if hashes or traces change without a revision.
"""

import logging.config
import os

from alembic import context
from alembic.util import CommandError
from sqlalchemy import Connection

from registry.errors import RegistryError
from registry.store import schema, tables
from registry.store.connection import sqlite
from registry.store.connection.location import Location


def migrate(connection: Connection) -> None:
    context.configure(
        connection, target_metadata=tables.metadata, render_as_batch=True, transactional_ddl=True
    )
    context.run_migrations()


def print_sql(address: str) -> None:
    """The address only says which kind of database the statements are for."""
    dialect = "postgresql" if Location.parse(address).url else "sqlite"
    context.configure(dialect_name=dialect, literal_binds=True, transactional_ddl=True)
    for statement in sqlite.BEFORE_MIGRATING if dialect == "sqlite" else ():
        context.execute(statement)
    with context.begin_transaction():
        context.run_migrations()


def location() -> str:
    return (
        context.get_x_argument(as_dictionary=True).get("db")
        or context.config.get_main_option("sqlalchemy.url")
        or os.environ.get("TUNEBOOK_DB")
        or "tunebook.db"
    )


if "connection" in context.config.attributes:
    migrate(context.config.attributes["connection"])
else:
    if context.config.config_file_name:
        logging.config.fileConfig(context.config.config_file_name, disable_existing_loggers=False)
    try:
        if context.is_offline_mode():
            print_sql(location())
        else:
            schema.run_migrations(location(), migrate)
    except RegistryError as error:
        raise CommandError(str(error)) from None
