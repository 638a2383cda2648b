"""Read a registry's address, and print it without its password."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import sqlalchemy as sa

from registry.errors import RegistryError

Address = str | os.PathLike[str] | sa.URL

_DRIVER = "postgresql+psycopg"
_POSTGRES = ("postgresql", "postgres")
_URL = re.compile(r"[A-Za-z][\w+]*://")
# Greedy, so that a password with an unescaped "@" or "/" is hidden whole.
_USER_PASSWORD = re.compile(r"(:/+[^:/]*:).*(@)", re.DOTALL)
# A mistyped URL, or libpq's `host=… dbname=…`, must not become a new file of that name.
_NEARLY_URL = re.compile(r"^(sqlite|postgres(ql)?)(\+\w+)?:|(^|\s)dbname\s*=")
_OPTION_PASSWORD = re.compile(r"(password\s*=)[^&]*", re.IGNORECASE)


def without_password(text: str) -> str:
    return _USER_PASSWORD.sub(r"\1***\2", _OPTION_PASSWORD.sub(r"\1***", text))


def is_url(text: str) -> bool:
    return _URL.match(text) is not None


@dataclass(frozen=True)
class Location:
    """A SQLite file (`path`), a PostgreSQL database (`url`), or with neither, memory.

    The URL's query holds every setting, under libpq's names.
    """

    shown: str
    path: Path | None = None
    url: sa.URL | None = field(default=None, repr=False)

    def __str__(self) -> str:
        return self.shown

    @staticmethod
    def parse(address: Address) -> Location:
        if isinstance(address, sa.URL):
            shown = address.render_as_string(hide_password=False)
            return _from_url(address, shown, address.database or ":memory:")
        if not isinstance(address, str | os.PathLike):
            raise RegistryError(
                f"a registry is a path, a URL or ':memory:', not a {type(address).__name__}"
            )
        text = os.fspath(address)
        if is_url(text):
            return _from_text(text)
        if without_password(text) != text or _NEARLY_URL.search(text):
            raise _bad_url(text)
        return _from_path(text)


def _from_path(text: str) -> Location:
    if text == ":memory:":
        return Location(text)
    if not text.strip() or "\0" in text:
        raise RegistryError(f"{text!r} names no registry: give a path, a URL or ':memory:'")
    # Resolved now: the process may change folder, and SQLite's journal lies beside the real file.
    return Location(text, Path(os.path.realpath(os.path.expanduser(text))))


def _from_text(text: str) -> Location:
    scheme, _, rest = text.partition("://")
    if scheme in _POSTGRES:
        # What libpq cannot read, such as a password with a bare "/", is read as SQLAlchemy does.
        with contextlib.suppress(_psycopg().ProgrammingError, UnicodeError):
            read = _psycopg().conninfo.conninfo_to_dict
            if not _is_misread(read(text.replace("%40", "_"))):  # An escaped "@" is meant.
                return _on_server(read(text), text)
    try:
        url = sa.make_url(text)
    except (sa.exc.ArgumentError, ValueError):
        raise _bad_url(text) from None
    # Some versions of SQLAlchemy decode the path, and some do not.
    return _from_url(url, text, unquote(rest[1:], errors="surrogateescape") or ":memory:")


def _from_url(url: sa.URL, text: str, path: str) -> Location:
    backend = url.get_backend_name()
    if backend == "sqlite":
        if url.query or url.host:
            raise _bad_url(text)
        return _from_path(path)
    if backend not in _POSTGRES:
        raise RegistryError(
            f"cannot use {without_password(text)}: a registry lives in SQLite or PostgreSQL"
        )
    _psycopg()
    server = url.set(drivername=_DRIVER)
    try:
        _, settings = server.get_dialect()().create_connect_args(url)
    except sa.exc.ArgumentError:
        raise _bad_url(text) from None
    if _is_misread(settings):
        raise _bad_url(text)
    return _on_server(settings, text)


def _is_misread(settings: Mapping[str, object]) -> bool:
    """Whether the end of a password was taken for the server, its port or the database."""
    numbered = re.fullmatch("[0-9,]*", str(settings.get("port", "")))
    return not numbered or any("@" in str(settings.get(name)) for name in ("host", "dbname"))


def _on_server(settings: Mapping[str, object], text: str) -> Location:
    query = {name: str(value) for name, value in settings.items()}
    return Location(without_password(text), url=sa.URL.create(_DRIVER, query=query))


def _psycopg() -> Any:
    try:
        import psycopg
    except ImportError:
        raise RegistryError(
            "PostgreSQL needs its driver: pip install 'tunebook[postgres]'"
        ) from None
    return psycopg


def _bad_url(text: str) -> RegistryError:
    if text.startswith("sqlite"):
        return RegistryError(
            f"cannot use {without_password(text)}: write a plain path, sqlite:///relative/path or "
            "sqlite:////absolute/path, without options; readonly=True opens it for reading"
        )
    return RegistryError(
        f"cannot read the URL {without_password(text)}: write "
        "postgresql://user:password@host:port/database, with any '@' in the password as %40"
    )
