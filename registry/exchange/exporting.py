"""Write records out: as JSON Lines, as a small registry, or in another tuner's format."""

from __future__ import annotations

import contextlib
import gzip
import itertools
import os
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Unpack, cast

from registry.errors import ArgumentError, RegistryError
from registry.exchange import auto_scheduler, lines, meta_schedule, native, t4, vllm
from registry.exchange.importer import Importer
from registry.files import scratch_beside
from registry.store import DamagedRecordWarning, Registry
from registry.store.connection.location import Address, is_url, without_password
from registry.store.destination import require_replaceable, written_atomically
from registry.store.queries import Filters, check_filters, checked_choice
from registry.store.record import CUSTOM, NATIVE, Record

FORMATS = (NATIVE, "sqlite", auto_scheduler.DIALECT, meta_schedule.DIALECT, t4.FORMAT, vllm.FORMAT)
_SQLITE_SUFFIXES = (".db", ".sqlite", ".sqlite3")


def export_records(
    db: Registry | Address,
    destination: str | os.PathLike[str] | IO[str],
    *,
    format: str | None = None,
    best: bool = False,
    overwrite: bool = False,
    **filters: Unpack[Filters],
) -> int:
    """Write the matching records and count them. A file appears whole or not at all.

    Without a `format`, a name that ends in `.db` gets a registry and any other JSON Lines. With
    `best`, each workload and target has one record, and each model its pin and its frontier. An
    earlier export in JSON Lines is replaced; anything else that is in the way needs `overwrite`.
    """
    if not isinstance(db, Registry):
        with Registry(db, readonly=True) as opened:
            return export_records(
                opened, destination, format=format, best=best, overwrite=overwrite, **filters
            )
    check_filters(filters)
    file = _file(destination) if isinstance(destination, str | os.PathLike) else None
    format = format or ("sqlite" if file and file.suffix.lower() in _SQLITE_SUFFIXES else NATIVE)
    unfiltered = all(value is None for value in filters.values())
    everything = unfiltered and not best
    if checked_choice(format, "format", FORMATS) in (t4.FORMAT, vllm.FORMAT):
        if file is None:
            raise ArgumentError(f"the {format} format needs a path, not {destination!r}")
        return _write_configs(db, file, format, best, overwrite, {**filters, "dialect": CUSTOM})
    if format not in (NATIVE, "sqlite"):
        filters["dialect"] = format
        if next(db.definitions(dialect=format), None) is None:
            raise RegistryError(
                f"{db.location} has no {format} records: only those that came from TVM can go "
                "back to it. Leave the format out to export tunebook's own"
            )
    found = _best(db, filters) if best else db.find(retired=True, plans=True, **filters)
    taken = itertools.count()  # The records are streamed, so they are counted as they pass.
    records = (record for record, _ in zip(found, taken, strict=False))
    if format == auto_scheduler.DIALECT:
        text: Iterable[str] = (record.trace_json for record in records)
    else:
        text = native.write(db, records, everything=everything, unfiltered=unfiltered)
    if file is None:
        if format in ("sqlite", meta_schedule.DIALECT) or not hasattr(destination, "writelines"):
            raise ArgumentError(f"the {format} format needs a path, not {destination!r}")
        _write_lines(cast(IO[str], destination), text)
    elif format == meta_schedule.DIALECT:
        _write_folder(db, records, file, everything, overwrite)
    else:
        require_replaceable(file, db.path, _is_export, overwrite)
        if format == "sqlite":
            return _write_registry(text, file)
        with _writing(file) as stream:
            _write_lines(stream, text)
    return next(taken)


def _file(destination: str | os.PathLike[str]) -> Path:
    name = os.fspath(destination)
    if is_url(name) or name in ("", ":memory:"):
        raise ArgumentError(
            f"an export goes to a file, not to {without_password(name)!r}: "
            "to fill another database, import this one into it"
        )
    return Path(os.path.expanduser(name))


def _best(db: Registry, filters: Filters) -> Iterator[Record]:
    """What would be served: a damaged leader gives way to the next record."""
    for leader in db.find(top=1, plans=True, **filters):
        if leader.damage() is None:
            yield leader
            continue
        warnings.warn(f"skipping damaged record {leader.id}", DamagedRecordWarning, stacklevel=2)
        task: Filters = {**filters, "workload": leader.workload_hash, "target": leader.target_name}
        ranked = db.find(top=2**31, **task)
        yield from itertools.islice((record for record in ranked if not record.damage()), 1)


def _is_export(path: Path) -> bool:
    first = next(lines.read(path), None)
    return first is not None and native.recognises(first.value)


def _write_registry(text: Iterable[str], path: Path) -> int:
    # Built apart and then copied, which leaves one file with a rollback journal.
    with written_atomically(path) as whole, scratch_beside(whole) as draft:
        try:
            with Registry(draft) as copy:
                importer = Importer(lambda: copy, str(path))
                importer.read_lines(text)
                copy.backup(whole)
        except RegistryError as error:
            raise RegistryError(str(error).replace(str(draft), str(path))) from None
    for problem in importer.report.problems:
        warnings.warn(f"left out of {path}: {problem.message}", DamagedRecordWarning, stacklevel=3)
    return importer.report.added


def _write_configs(
    db: Registry, path: Path, format: str, best: bool, overwrite: bool, filters: Filters
) -> int:
    found = _best(db, filters) if best or format == vllm.FORMAT else db.find(**filters)
    if not (records := [record for record in found if not record.damage()]):
        raise RegistryError(
            f"the {format} format is for users' own kernels, and no record of one matches"
        )
    if format == t4.FORMAT:
        texts = {path: t4.write(records)}
    elif os.path.isfile(path):
        raise RegistryError(f"{path} is a file, and vLLM's format is a folder")
    else:
        texts = {path / place: text for place, text in vllm.write(records).items()}
    for file in texts:
        require_replaceable(file, db.path, lambda _: False, overwrite)
    for file, text in texts.items():
        with _writing(file) as stream:
            _write_lines(stream, [text])
    return len(records)


def _write_folder(
    db: Registry, records: Iterable[Record], folder: Path, everything: bool, overwrite: bool
) -> None:
    if os.path.isfile(folder):
        raise RegistryError(f"{folder} is a file, and MetaSchedule's format is a folder")
    paths = folder / meta_schedule.WORKLOAD_FILE, folder / meta_schedule.RECORD_FILE
    for path in paths:
        require_replaceable(path, db.path, _is_export, overwrite)
    numbers: dict[str, int] = {}
    with _writing(paths[1]) as record_file, _writing(paths[0]) as workload_file:

        def define(digest: str | None) -> None:
            for workload in db.definitions(dialect=meta_schedule.DIALECT, workload=digest):
                numbers[workload.hash] = len(numbers)
                _write_lines(workload_file, [workload.definition])

        if everything:
            define(None)
        for record in records:
            if record.workload_hash not in numbers:
                define(record.workload_hash)
            _write_lines(record_file, [meta_schedule.join(numbers[record.workload_hash], record)])
        record_file.flush()  # A full disk must show before either file is replaced.


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[IO[str]]:
    opener = gzip.open if path.suffix == ".gz" else open
    with written_atomically(path) as to, opener(to, "wt", encoding="utf-8", newline="\n") as stream:
        yield stream


def _write_lines(stream: IO[str], text: Iterable[str]) -> None:
    stream.writelines(f"{line}\n" for line in text)
