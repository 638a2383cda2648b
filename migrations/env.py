"""Run the revisions, on tunebook's own connection or for the `alembic` command."""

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
