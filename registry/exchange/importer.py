"""Read the lines of one source into a registry, a batch at a time."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from registry.errors import RegistryError, ScheduleError, WorkloadError
from registry.exchange import (
    auto_scheduler,
    foreign,
    lines,
    meta_schedule,
    native,
)
from registry.exchange.calibration_lines import Assembly
from registry.exchange.configs import Entry
from registry.exchange.lines import BadLine, Item
from registry.exchange.staging import Staging
from registry.store import Registry, calibrations
from registry.store.carrying import FAILED, Change
from registry.store.record import DIALECTS, MODEL, NATIVE, OWN, Record, Run, StoredWorkload

BATCH_ROWS = 2000
BATCH_CHARACTERS = 8_000_000
MAX_PROBLEMS = 10_000
# With this many bad lines before a good one, the file is of some other kind.
_PATIENCE = 100
_FORMATS = (
    "a tunebook export or registry, an auto_scheduler log, a MetaSchedule folder, "
    "a Kernel Tuner cache, a T4 file or vLLM's configurations"
)


class Problem(NamedTuple):
    """Something wrong at a line. Unless `skipped`, its records came in all the same."""

    source: str
    line: int
    message: str
    skipped: bool = True

    def __str__(self) -> str:
        return f"{self.source}:{self.line}: {self.message}"


@dataclass
class ImportReport:
    """What an import did. `problems` lists the first `MAX_PROBLEMS`; `skipped` counts them all."""

    source: str
    added: int = 0
    present: int = 0
    skipped: int = 0
    pins_declined: int = 0
    problems: list[Problem] = field(default_factory=list)


class Importer:
    """Reads one source. It keeps a little for each workload, run, pin and event, and no more."""

    def __init__(self, db: Callable[[], Registry], source: str) -> None:
        self.report = ImportReport(source)
        self._db = db
        self._source = source
        self._understood = False
        self._workloads: dict[tuple[str, str], StoredWorkload] = {}
        self._runs: list[Run] = []
        self._records: list[Record] = []
        self._staged = Staging()
        self._characters = 0
        # By the hash that the source uses, which is checked and may differ from ours.
        self._cited: dict[tuple[str, str], StoredWorkload] = {}
        self._outdated: dict[tuple[str, str], Change] = {}
        self._run_ids: set[str] = set()
        self._assembly = Assembly()
        self._numbered: list[StoredWorkload | None] = []
        self._lost_count = False
        self._since_header: int | None = None

    def read_lines(self, text: Iterable[str]) -> None:
        self.read(item for pair in enumerate(text, 1) for item in lines.parse(*pair))

    def read(self, items: Iterable[Item]) -> None:
        try:
            last = self._each(items, self._any_line)
            if not self._understood and self.report.problems:
                raise self._unknown_format()
            if not last:
                self._problem(1, "the file is empty", skipped=False)
            self._expect_end(last)
        except RegistryError:  # Such as a gzip file that is cut
            self._staged.lacks_history = True
            self._store_staged(complete=False)
            raise
        finally:
            self._staged.close()

    def read_entries(self, path: Path, read: Iterator[Entry], one_of_many: bool) -> None:
        """Another tuner's configurations. A bad file among many costs only itself."""
        self._source, self._understood = str(path), True
        try:
            entries = list(read)
        except (RegistryError, WorkloadError) as error:
            if not one_of_many:
                raise RegistryError(str(error)) from None
            return self._problem(1, str(error))
        for line, make in entries:
            try:
                workload, record = make()
            except (BadLine, WorkloadError, RecursionError) as error:
                self._problem(line, str(error))
            else:
                self._add(workload, record)
        pinned = [record for record in self._records if record.pinned]
        self._flush()
        if pinned:
            self.report.pins_declined += self._db().merge(records=pinned).pins_declined

    def read_folder(self, workloads: Path, records: Path) -> None:
        for path in (workloads, records):
            if not os.path.isfile(path):
                raise RegistryError(f"{self._source} has no {path.name}: import takes {_FORMATS}")
        self._understood = True
        self._source = str(workloads)
        self._each(lines.read(workloads), self._numbered_workload)
        self._source = str(records)
        self._each(lines.read(records), self._numbered_record)

    def _each(self, items: Iterable[Item], handle: Callable[[Item], None]) -> int:
        """Handle every item, and return the number of the last line."""
        line = noted = 0
        try:
            for item in items:
                try:
                    handle(item)
                except BadLine as error:
                    self._problem(item.line, str(error))
                    noted = item.line
                else:
                    self._understood = True
                    if item.line == line != noted:
                        self._problem(line, "several records on one line; all were read", False)
                        noted = line
                line = item.line
                self._characters += len(item.text)
                if len(self._records) >= BATCH_ROWS or self._characters >= BATCH_CHARACTERS:
                    self._flush()
        finally:
            # What was read before a fatal fault is good, and importing again adds only the rest.
            self._flush()
        return line

    def _flush(self) -> None:
        workloads, runs, records = list(self._workloads.values()), self._runs, self._records
        self._workloads, self._runs, self._records, self._characters = {}, [], [], 0
        if workloads or runs or records:
            self._count(self._db().merge(workloads, runs, records).added, len(records))

    def _count(self, added: int, offered: int) -> None:
        self.report.added += added
        self.report.present += offered - added

    def _problem(self, line: int, message: str, skipped: bool = True) -> None:
        self.report.skipped += skipped
        if len(self.report.problems) < MAX_PROBLEMS:
            self.report.problems.append(Problem(self._source, line, message[:500], skipped))
        if not self._understood and self.report.skipped >= _PATIENCE:
            raise self._unknown_format()

    def _unknown_format(self) -> RegistryError:
        first = self.report.problems[0]
        return RegistryError(
            f"nothing in {self._source} can be imported (line {first.line}: {first.message}). "
            f"Import takes {_FORMATS}, with one record a line"
        )

    def _any_line(self, item: Item) -> None:
        if item.fault:
            self._staged.lacks_history |= native.starts_like_an_end(item.text)
            raise BadLine(item.fault)
        if native.recognises(item.value):
            self._native_line(item)
        elif auto_scheduler.recognises(item.value):
            self._add(*auto_scheduler.read(item.value, item.text))
        elif meta_schedule.recognises(item.value):
            raise BadLine(
                f"MetaSchedule's files are read together: name the folder that holds "
                f"{meta_schedule.WORKLOAD_FILE} and {meta_schedule.RECORD_FILE}"
            )
        else:
            raise BadLine("not a record of any format that tunebook reads")

    def _add(self, workload: StoredWorkload, record: Record) -> None:
        self._queue(workload)
        self._records.append(record)

    def _queue(self, workload: StoredWorkload) -> None:
        # A definition that is already queued stays; a later copy only brings a name.
        key = workload.dialect, workload.hash
        queued = self._workloads.setdefault(key, workload)
        if not queued.name:
            self._workloads[key] = dataclasses.replace(queued, name=workload.name)

    def _define(self, workload: StoredWorkload) -> StoredWorkload:
        """Queue a workload, and return it without its definition, which may be large."""
        self._workloads.setdefault((workload.dialect, workload.hash), workload)
        return StoredWorkload(workload.dialect, workload.hash, workload.name, "")

    def _numbered_workload(self, item: Item) -> None:
        """Records cite workloads by position, so a miscount would file them under wrong ones."""
        if self._lost_count:
            raise BadLine("its number is in doubt: mend or remove the bad line above it")
        self._numbered.append(None)
        try:
            if item.fault:
                raise BadLine(item.fault)
            self._numbered[-1] = self._define(meta_schedule.read_workload(item.value, item.text))
        except BadLine:
            # A cut workload keeps its number. Anything else may or may not have been one.
            self._lost_count = not meta_schedule.starts_like_a_workload(item.text)
            raise

    def _numbered_record(self, item: Item) -> None:
        if item.fault:
            raise BadLine(item.fault)
        number, value, text = meta_schedule.split(item.value, item.text)
        workload = self._numbered[number] if 0 <= number < len(self._numbered) else None
        if workload is None:
            raise BadLine(f"its workload, number {number}, is missing or damaged")
        named, record = meta_schedule.read_record(workload, value, text)
        self._numbered[number] = named
        self._add(named, record)

    def _native_line(self, item: Item) -> None:
        value = item.value
        match value.get("type"):
            case "workload":
                key = native.text(value, "dialect"), native.text(value, "hash", 64)
                workload = _read_workload(value)
                if workload.dialect == NATIVE and (change := Change.of(workload.definition)):
                    self._outdated[key], workload = change, StoredWorkload.of(change.new)
                self._cited[key] = self._define(workload)
            case "run":
                self._runs.append(native.read_run(value))
                self._run_ids.add(self._runs[-1].id)
            case "calibration":
                if whole := self._assembly.add(value):
                    self._db().plans.merge_calibration(*whole)
            case "record":
                if self._since_header is not None:
                    self._since_header += 1
                self._native_record(value)
            case "end":
                self._native_end(item)
            case _:
                native.check_header(value)
                self._expect_end(item.line - 1)
                self._since_header = 0

    def _native_end(self, item: Item) -> None:
        value, staged = item.value, self._staged
        try:
            staged.entries += native.count_entries(value)
            staged.changes += native.read_pin_changes(value)
            staged.events += native.read_events(value)
        except BadLine:
            staged.lacks_history = True
            raise
        if value.get("more") is not True:
            self._finish(item.line, value.get("records"), value.get("entries"))
        if any(wanted := native.read_wants(value)):
            self._db().merge_wants(*wanted)

    def _finish(self, line: int, records: object, entries: object) -> None:
        """The export has ended, and says how many records and other entries it had."""
        staged, seen, self._since_header = self._staged, self._since_header, None
        if seen is not None and seen != records and not self.report.skipped:
            self._problem(line, f"the export had {records} records, and {seen} are here", False)
        if staged.lacks_history or (isinstance(entries, int) and staged.entries < entries):
            self._salvage(line, "a part of the export's history is missing")
        elif left_out := self._store_staged(complete=staged.count == records):
            message = f"{left_out:,} records are left out, since their demotions are not here"
            self._problem(line, message, skipped=False)

    def _expect_end(self, line: int) -> None:
        if self._since_header is not None or self._staged.count:
            self._salvage(line, "the export stops here, before its end: records may be missing")

    def _salvage(self, line: int, why: str) -> None:
        """Without the history, take only the records whose own lines say that they are live."""
        self._staged.lacks_history = True
        if left_out := self._store_staged(complete=False):
            self._problem(line, f"{why}. {left_out:,} that may be withdrawn are left out")
        elif not any(problem.line == line for problem in self.report.problems[-1:]):
            self._problem(line, why)

    def _store_staged(self, complete: bool) -> int:
        """Returns how many records were left out."""
        self._flush()
        staged, self._staged, stored = self._staged, Staging(), 0
        hashes = {cited: workload.hash for (_, cited), workload in self._cited.items()}
        with contextlib.closing(staged):
            for step in staged.steps(BATCH_ROWS, BATCH_CHARACTERS, hashes, complete):
                self._count(self._db().merge((), (), *step).added, len(step.records))
                stored += len(step.records)
            if last := staged.pins():
                self.report.pins_declined += self._db().merge((), (), *last).pins_declined
        return staged.count - stored

    def _native_record(self, value: dict[str, Any]) -> None:
        key = native.text(value, "dialect"), native.text(value, "workload", 64)
        if key not in self._cited:
            raise BadLine(f"its workload {key[1][:12]!r} is not defined on an earlier line")
        workload = self._cited[key]
        if workload.dialect in OWN:
            record = native.read_record(value, workload)
            if workload.dialect == MODEL:
                self._require_usable(record)
            if key in self._outdated:
                record = _carried(record, self._outdated[key])
            self._staged.changes += native.read_pin_changes(value, record.first)
            if record.run is not None and record.run not in self._run_ids:
                source = record.source or (None if record.original else record.run[:64])
                record = dataclasses.replace(record, run=None, source=source)
            return self._staged.add(record, value.get("retired"))
        # Everything else about a foreign record follows from its text.
        inner = lines.only_value(native.text(value, "text"))
        if workload.dialect == auto_scheduler.DIALECT:
            workload, record = auto_scheduler.read(inner.value, inner.text)
        else:
            workload, record = meta_schedule.read_record(workload, inner.value, inner.text)
        self._queue(workload)
        record = dataclasses.replace(record, created=native.created(value))
        self._staged.add(record, value.get("retired"))

    def _require_usable(self, plan: Record) -> None:
        """A calibration is stored before its plans, so no import leaves a plan without it."""
        try:
            cited = plan.outline.calibration
        except ScheduleError as error:
            raise BadLine(str(error)) from None
        if cited and calibrations.is_lacking(plan, self._db().plans.calibration_digests()):
            raise BadLine(f"its calibration {cited[:12]} is not whole on earlier lines")


def _carried(record: Record, change: Change) -> Record:
    if steps := change.carried(record.target_name, record.trace_json, record.decisions_json):
        return dataclasses.replace(record, trace_json=steps[0], decisions_json=steps[1])
    return dataclasses.replace(record, pinned=False, **FAILED)


def _read_workload(value: dict[str, Any]) -> StoredWorkload:
    """Hashes are recomputed from the definition, never believed."""
    dialect, definition = native.text(value, "dialect"), native.text(value, "definition")
    if dialect not in DIALECTS:
        raise BadLine(f"unknown dialect {dialect[:40]!r}: a newer tunebook may read it")
    if dialect == auto_scheduler.DIALECT:
        return auto_scheduler.read_workload(definition)
    inner = lines.only_value(definition)
    if dialect == meta_schedule.DIALECT:
        workload = meta_schedule.read_workload(inner.value, inner.text)
        return dataclasses.replace(workload, name=native.text(value, "name", foreign.MAX_NAME))
    try:
        return StoredWorkload.from_json(dialect, inner.text)
    except WorkloadError as error:
        raise BadLine(str(error)) from None
