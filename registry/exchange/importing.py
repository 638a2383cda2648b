"""Merge a file, a TVM folder or another registry into a registry, by telling which it is."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from registry.dispatch.custom import target_name
from registry.errors import ArgumentError, RegistryError
from registry.exchange import (
    configs,
    kernel_tuner,
    lines,
    meta_schedule,
    native,
    t4,
    vllm,
)
from registry.exchange.configs import Entry, Naming
from registry.exchange.importer import Importer, ImportReport
from registry.store import Registry
from registry.store.connection import sqlite
from registry.store.connection.location import Address, is_url, without_password


def import_records(
    db: Registry | Address,
    source: Registry | str | os.PathLike[str],
    *,
    name: str | None = None,
    target: str | None = None,
) -> ImportReport:
    """Add to `db` the records of `source` that it lacks. A bad line costs only itself.

    `name` and `target` say which kernel and device another tuner's file is of.
    """
    naming = Naming(name, None if target is None else target_name(target))
    if not isinstance(source, Registry | str | os.PathLike):
        raise ArgumentError(
            f"import takes one path, URL or Registry at a time, not a {type(source).__name__}"
        )
    if isinstance(db, Registry):
        return _import(lambda: db, source, naming)
    # Opened when there is something to store, so that a bad source leaves no new registry.
    with contextlib.ExitStack() as opened:
        destination = functools.cache(lambda: opened.enter_context(Registry(db)))
        report = _import(destination, source, naming)
        if not report.skipped:
            destination()
        return report


def _import(
    db: Callable[[], Registry], source: Registry | str | os.PathLike[str], naming: Naming
) -> ImportReport:
    if isinstance(source, Registry):
        return _from_registry(db, source)
    name = os.fspath(source)
    path = Path(os.path.expanduser(name))
    if is_url(name) or without_password(name) != name or _is_registry(path):
        with Registry(name, readonly=True) as other:
            return _from_registry(db, other)
    importer = Importer(db, name)
    if found := vllm.files(path):
        root = path if os.path.isdir(path) else path.parent
        for file in found:
            importer.read_entries(file, vllm.read(file, root, naming), len(found) > 1)
    elif read := _document_reader(path):
        importer.read_entries(path, read(path, naming), False)
    elif any(naming):
        raise ArgumentError(
            f"--name and --target are for a Kernel Tuner cache, a T4 file or vLLM's folder, and "
            f"{name} does not start as one of those"
        )
    elif os.path.isdir(path):
        importer.read_folder(path / meta_schedule.WORKLOAD_FILE, path / meta_schedule.RECORD_FILE)
    elif pair := _meta_schedule_pair(path):
        importer.read_folder(*pair)
    else:
        importer.read(lines.read(path))
    return importer.report


def _document_reader(path: Path) -> Callable[[Path, Naming], Iterator[Entry]] | None:
    """A pipe cannot be looked into and then read again."""
    start = configs.document(path, 1 << 16).lstrip() if os.path.isfile(path) else ""
    if not start.startswith("{") or re.match(r'\{\s*"(i|type|format)"\s*:', start):
        return None
    return next((x.read for x in (kernel_tuner, t4) if x.recognises(start)), None)


def _is_registry(path: Path) -> bool:
    try:
        return sqlite.is_database(path)
    except (OSError, ValueError):
        return False


def _meta_schedule_pair(path: Path) -> tuple[Path, Path] | None:
    """Either of MetaSchedule's two files stands for both."""
    suffixes = "workload.json", "tuning_record.json"
    for suffix in suffixes:
        if path.name.endswith(suffix):
            first, second = (path.with_name(path.name.removesuffix(suffix) + s) for s in suffixes)
            if os.path.isfile(first) and os.path.isfile(second):
                return first, second
    return None


def _from_registry(db: Callable[[], Registry], source: Registry) -> ImportReport:
    # Through the export's text, so that a database gets the same checks and limits as a file.
    importer = Importer(db, source.location)
    text = native.write(
        source, source.find(retired=True, plans=True), everything=True, unfiltered=True
    )
    try:
        importer.read_lines(text)
    except (ValueError, TypeError) as error:
        raise RegistryError(f"{source.location} holds a value of the wrong type: {error}") from None
    return importer.report
