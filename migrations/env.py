"""Run the revisions, on tunebook's own connection or for the `alembic` command."""

import logging.config
import os

from alembic import context
from alembic.util import CommandError
from sqlalchemy import Connection

from registry.errors import RegistryError
from registry.store import schema, tables


def migrate(connection: Connection) -> None:
    context.configure(
        connection, target_metadata=tables.metadata, render_as_batch=True, transactional_ddl=True
    )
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
elif context.is_offline_mode():
    raise CommandError("revisions read stored workloads, so they need a database: omit --sql")
else:
    if context.config.config_file_name:
        logging.config.fileConfig(context.config.config_file_name, disable_existing_loggers=False)
    try:
        schema.run_migrations(location(), migrate)
    except RegistryError as error:
        raise CommandError(str(error)) from None
