"""Write a backup, an export or a report: whole or not at all, and never over what is precious."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from registry.errors import RegistryError
from registry.files import replacing
from registry.store.connection import sqlite


def require_replaceable(
    path: Path, source: Path | None, is_earlier: Callable[[Path], bool], overwrite: bool
) -> None:
    """Refuse to replace the registry at `source`, or a database in use.

    Anything else needs `overwrite`, unless it `is_earlier` output of the same kind.
    """
    if os.path.isdir(path):
        raise RegistryError(f"{path} is a folder: name a file")
    if not os.path.isfile(path):
        return
    if source and os.path.exists(source) and path.samefile(source):
        raise RegistryError(f"{path} is the registry itself: name another file")
    if any(os.path.exists(f"{path.resolve()}{suffix}") for suffix in ("-wal", "-journal")):
        raise RegistryError(f"{path} is a database in use: name another file")
    if overwrite or not os.path.getsize(path):
        return
    with _explained(path):
        if sqlite.is_database(path) or not is_earlier(path):
            raise RegistryError(
                f"{path} exists: name another file, or replace it with --force "
                "(in Python, overwrite=True)"
            )


@contextlib.contextmanager
def written_atomically(path: Path) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` only if all goes well."""
    with _explained(path), replacing(path) as scratch:
        yield scratch


@contextlib.contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise  # The reader has seen enough, which is no fault to report.
    except OSError as error:
        raise RegistryError(f"cannot write {path}: {error.strerror}") from None
