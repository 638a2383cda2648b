"""Hold an export's records back until its history is read, so that nothing withdrawn is served.

The history comes last in the file and is stored first. However an import stops, every record that
it has stored is then under the reverts, deletions and demotions of its source.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import NamedTuple

from registry.errors import RegistryError
from registry.store.events import Event
from registry.store.record import Check, PinChange, Record

_IN_MEMORY = 8_000_000


class Step(NamedTuple):
    """What one transaction merges."""

    records: Sequence[Record]
    changes: Sequence[PinChange] = ()
    events: Sequence[Event] = ()


class Staging:
    """One export. Its records wait in a temporary file."""

    def __init__(self) -> None:
        self.changes: list[PinChange] = []
        self.events: list[Event] = []
        self.count = self.entries = 0  # Of records, and of what the end lists
        self.lacks_history = False
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY, "w+")  # noqa: SIM115
        self._pinned: list[Record] = []
        self._revised: set[str] = set()
        # Those that decide whether versions on earlier lines may serve: demotions, and a first
        # version that follows a later one, which may not say what stored it.
        self._deciding: dict[str, Record] = {}

    def close(self) -> None:
        self._file.close()

    def add(self, record: Record, retired: object) -> None:
        """`retired` is what the line says. An older export does not say."""
        self.count += 1
        if record.pinned:
            self._pinned.append(record)
            record = dataclasses.replace(record, pinned=False)
        if (record.original and record.status != "ok") or record.id in self._revised:
            self._deciding[record.id] = record
        if record.original and not record.source:
            self._revised.add(record.original)
        fields = {name: getattr(record, name) for name in Record.__dataclass_fields__}
        fields |= {"created": record.created.isoformat(), "definition": None}
        fields |= {"check": record.check and vars(record.check)}
        with _explained():
            self._file.write(json.dumps([fields, retired]) + "\n")

    def steps(
        self, rows: int, characters: int, hashes: Mapping[str, str], complete: bool
    ) -> Iterator[Step]:
        """Batches in the file's order, but that the first has all that withdraws anything.

        `hashes` has our hash for each of the source's. Unless `complete`, lines were lost.
        """
        batches = self._batches(rows, characters, complete)
        if not self.lacks_history:
            self.events = [_rehashed(event, hashes) for event in self.events]
            first = next(batches, [])
            for record in first:
                self._deciding.pop(record.id, None)
            if any(step := Step([*first, *self._deciding.values()], self.changes, self.events)):
                yield step
            batches = ([x for x in batch if x.id not in self._deciding] for batch in batches)
        yield from map(Step, batches)

    def pins(self) -> Step | None:
        """The last step, for the pins that the history does not account for."""
        if self.lacks_history or not self._pinned:
            return None
        return Step(self._pinned, self.changes, [x for x in self.events if x.kind == "pin"])

    def _batches(self, rows: int, characters: int, complete: bool) -> Iterator[list[Record]]:
        # A filter or a damaged line can leave out the version that holds a demotion. One without
        # a turn may also have been pruned, once it no longer stood.
        demotions = (x for x in self.events if x.kind == "demote")
        unexplained = {x.subject for x in demotions if x.turn or not complete}
        unexplained -= {x.original for x in self._deciding.values()}
        # A deletion without a turn goes by the clock, but does not reach what its source serves.
        undone = {x.subject for x in self.events if x.kind == "revert"}
        deletions = (x for x in self.events if x.kind == "delete" and x.turn is None)
        deleted = {x.subject: x.created for x in deletions if x.id not in undone}
        batch: list[Record] = []
        size = 0
        for record, retired in self._read():
            reach = deleted.get(record.workload_hash)
            if reach and retired is False and record.turn is None and record.created <= reach:
                record = dataclasses.replace(record, turn=0)
            doubted = record.first in unexplained and (retired or not complete)
            if retired is False or not (self.lacks_history or doubted):
                batch.append(record)
                size += len(record.trace_json)
            if len(batch) >= rows or size >= characters:
                yield batch
                batch, size = [], 0
        if batch:
            yield batch

    def _read(self) -> Iterator[tuple[Record, object]]:
        with _explained():
            self._file.seek(0)
            for fields, retired in map(json.loads, self._file):
                fields["created"] = datetime.fromisoformat(fields["created"])
                fields["check"] = fields["check"] and Check(**fields["check"])
                yield Record(**fields), retired


def _rehashed(event: Event, hashes: Mapping[str, str]) -> Event:
    own = event.workload_hash and hashes.get(event.workload_hash, event.workload_hash)
    subject = hashes.get(event.subject, event.subject)
    return dataclasses.replace(event, subject=subject, workload_hash=own)


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RegistryError(
            f"cannot hold the records in a temporary file: {error.strerror}. "
            "Set TMPDIR to a folder with room"
        ) from None
