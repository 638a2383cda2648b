"""Read a registry's address, and print it without its password."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

import sqlalchemy as sa

from registry.errors import RegistryError

Address = str | os.PathLike[str] | sa.URL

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
    """A SQLite file (`path`), a PostgreSQL database (`url`), or with neither, memory."""

    shown: str
    path: Path | None = None
    url: sa.URL | None = field(default=None, repr=False)

    def __str__(self) -> str:
        return self.shown

    @staticmethod
    def parse(address: Address) -> Location:
        if isinstance(address, sa.URL):
            address = address.render_as_string(hide_password=False)
        if not isinstance(address, str | os.PathLike):
            raise RegistryError(
                f"a registry is a path, a URL or ':memory:', not a {type(address).__name__}"
            )
        text = os.fspath(address)
        if is_url(text):
            return _from_url(text)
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


def _from_url(text: str) -> Location:
    try:
        url = sa.make_url(text)
    except (sa.exc.ArgumentError, ValueError):
        raise _bad_url(text) from None
    backend = url.get_backend_name()
    if backend == "sqlite":
        if url.query or url.host:
            raise _bad_url(text)
        return _from_path(unquote(url.database or ":memory:"))
    if backend not in ("postgresql", "postgres"):
        raise RegistryError(
            f"cannot use {without_password(text)}: a registry lives in SQLite or PostgreSQL"
        )
    if "@" in f"{url.host}{url.database}":
        raise _bad_url(text)
    return Location(without_password(text), url=url.set(drivername="postgresql+psycopg"))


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
