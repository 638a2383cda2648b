"""tunebook's own export: a header, then workloads, runs and records, then a count of records."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Any

from registry.errors import RegistryError, TunebookError
from registry.exchange import calibration_lines
from registry.exchange.foreign import NOT_A_TIME
from registry.exchange.lines import BadLine, moment
from registry.store import Registry, calibrations
from registry.store.commits import MAX_ERROR_LENGTH
from registry.store.events import INVENTORY, LAST_TURN, MAX_NOTE, Event, ids
from registry.store.record import (
    CUSTOM,
    NATIVE,
    ORIGINS,
    OWN,
    STATUSES,
    Check,
    PinChange,
    Record,
    Run,
    StoredWorkload,
    compact_json,
    is_time,
    parse_target,
    storable,
)
from registry.store.wants import Count, Want

VERSION = 1
HEADER = compact_json({"format": NATIVE, "version": VERSION})
_ID = re.compile(r"[0-9a-f]{32}")
_END = re.compile(r'\{\s*"type"\s*:\s*"end"')
_TYPES = ("workload", "run", "calibration", "record", "end")
_MAX_LABEL = 200
_END_CHARACTERS = 100_000
_MOST_CHANGES = 100  # Of one record. Only the latest decides, and a line's length is bounded.


def recognises(value: Any) -> bool:
    return isinstance(value, dict) and (
        value.get("format") == NATIVE or value.get("type") in _TYPES
    )


def starts_like_an_end(line: str) -> bool:
    return _END.match(line) is not None


def write(
    db: Registry, records: Iterable[Record], *, everything: bool, unfiltered: bool
) -> Iterator[str]:
    """The lines of an export. A workload, a run or a calibration comes before the first record
    that cites it.

    One that is `unfiltered` also tells of the removed pins whose records it does not hold.
    """
    yield HEADER
    runs = {run.id: run for run in db.runs()}
    changes: dict[str, list[PinChange]] = {}
    for change in db.pin_changes():
        changes.setdefault(change.record_id, []).append(change)
    written: set[object] = set()
    cited: set[object] = set()  # All by which an event may name what is written
    if everything:
        for workload in db.definitions():
            written.add((workload.dialect, workload.hash))
            yield _workload_line(workload)
        written.update(runs)
        yield from map(_run_line, runs.values())
    count = 0
    for record in records:
        if (record.dialect, record.workload_hash) not in written:
            written.add((record.dialect, record.workload_hash))
            found = db.definitions(workload=record.workload_hash, dialect=record.dialect)
            yield from map(_workload_line, found)
        if record.run and record.run not in written:
            written.add(record.run)
            runs = runs if record.run in runs else {run.id: run for run in db.runs()}
            yield from (_run_line(runs[run]) for run in [record.run] if run in runs)
        if (digest := calibrations.cited_by(record)) and digest not in written:
            written.add(digest)
            yield from calibration_lines.write(digest, db.plans.calibration_data(digest) or b"")
        count += 1
        if not everything:
            cited |= {record.workload_hash, record.first, record.created, record.run, record.source}
        yield _record_line(record, changes.pop(record.first, []))
    absent = (x for own in changes.values() for x in own[-_MOST_CHANGES:] if unfiltered)
    listed = [("pin_changes", {"record": x.record_id, **_change(x)}) for x in absent]
    # Read last, so that it explains whatever was withdrawn while the records were written.
    happened = db.events()
    happened = happened if everything else _concerning(happened, cited, unfiltered)
    listed += [("events", _fields(event)) for event in happened]
    if everything:
        wants, counts = db.want_counts()
        listed += [("wants", row._asdict()) for row in wants]
        listed += [("want_counts", row._asdict()) for row in counts]
    # On the last line, repeated if need be, since older readers refuse a line of a new type.
    end: dict[str, Any] = {"type": "end", "records": count}
    line, size = dict(end), 0
    for name, item in listed:
        size += (own := len(compact_json(item)))
        if size > _END_CHARACTERS and line != end:
            yield compact_json({**line, "more": True})
            line, size = dict(end), own
        line.setdefault(name, []).append(item)
    yield compact_json(line | {"entries": len(listed)})


def _concerning(events: list[Event], cited: set[object], all_pins: bool) -> list[Event]:
    """Those that bear on what a part of a registry holds. A tag bears on all of it."""
    taken: set[str] = set()
    cited = cited - {None}
    # The second round finds the reverts of what the first took, and a deletion's inventories.
    for event in events * 2:
        if event.kind in ("pin", "unpin"):
            wanted = all_pins or event.workload_hash in cited or event.subject in cited
        elif event.kind == "commit":
            wanted = event.id in cited or event.created in cited
        else:
            key = event.id if event.kind == INVENTORY else event.subject
            wanted = event.kind != "tag" and key in cited
        if wanted:
            taken.add(event.id)
            cited.add(event.id)
            cited.update(ids(event.seen) if event.kind == "delete" else ())
            cited.update(ids(event.detail) if event.kind in ("pin", "unpin") else ())
    return [event for event in events if event.id in taken]


def _fields(entry: Run | Event) -> dict[str, Any]:
    """Without the optional ones that say nothing."""
    fields = {**vars(entry), "created": entry.created.isoformat()}
    left_out = [k for k, v in fields.items() if v is None or (k, v) == ("dialect", NATIVE)]
    return {k: v for k, v in fields.items() if k == "seed" or k not in left_out}


def _change(change: PinChange) -> dict[str, Any]:
    return {"created": change.created.isoformat(), "pinned": change.pinned, "held": change.held}


def _workload_line(workload: StoredWorkload) -> str:
    fields = {name: getattr(workload, name) for name in ("dialect", "hash", "name")}
    return compact_json({"type": "workload", **fields, "definition": str(workload.definition)})


def _run_line(run: Run) -> str:
    return compact_json({"type": "run", **_fields(run)})


def _record_line(record: Record, changes: list[PinChange]) -> str:
    line: dict[str, Any] = {
        "type": "record",
        "id": record.id,
        "dialect": record.dialect,
        "workload": record.workload_hash,
        "target": record.target_name,
        "created": record.created.isoformat(),
        "retired": record.retired,
    }
    if record.dialect not in OWN:
        return compact_json({**line, "text": str(record.trace_json)})
    for name in ("origin", "status", "seconds", "score", "error", "run", "compiler", "original"):
        line[name] = getattr(record, name)
    line["pinned"] = record.pinned
    line |= {x: own for x in ("turn", "source", "seen") if (own := getattr(record, x)) is not None}
    if changes:
        line["pin_changes"] = [_change(change) for change in changes[-_MOST_CHANGES:]]
    if record.check:
        line["check"] = vars(record.check)
    line["trace"] = _embedded(record.trace_json)
    line["decisions"] = _embedded(record.decisions_json)
    return compact_json(line)


def _embedded(text: str) -> Any:
    """Damaged JSON is exported as a string, which an import declines."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError, TypeError):
        return str(text)


def check_header(value: dict[str, Any]) -> None:
    version = value.get("version")
    if type(version) is not int or version < 1:
        raise BadLine("the header has no version")
    if version > VERSION:
        raise RegistryError(
            f"the export has version {version}, and this tunebook reads up to {VERSION}: "
            "install a newer tunebook"
        )


def read_run(value: dict[str, Any]) -> Run:
    dialect = _choice(value, "dialect", OWN) if "dialect" in value else NATIVE
    facts = _id(value, "id"), _target(value, dialect), text(value, "compiler", _MAX_LABEL)
    seed, roofline = _optional(value, "seed", _MAX_LABEL), _optional(value, "roofline", MAX_NOTE)
    return Run(*facts, seed, created(value), *_signed(value), roofline, dialect, _turn(value))


def read_events(value: dict[str, Any]) -> list[Event]:
    """A kind that only a newer tunebook knows is kept, and has no effect."""
    return [
        Event(
            _id(x, "id"),
            text(x, "kind", _MAX_LABEL),
            text(x, "subject", _MAX_LABEL),
            created(x),
            *_signed(x),
            text(x, "detail", MAX_NOTE) if x["kind"] == "rename" else _optional(x, "detail", None),
            _turn(x),
            _optional(x, "seen", None),
            _optional(x, "workload_hash", 64),
        )
        for x in _objects(value, "events")
    ]


def read_wants(value: dict[str, Any]) -> tuple[list[Want], list[Count]]:
    wants = []
    for x in _objects(value, "wants"):
        facts = text(x, "name"), text(x, "definition"), text(x, "point"), _whole(x, "footprint")
        want = Want(_id(x, "workload_hash"), _target(x, NATIVE), *facts, _weight(x))
        if (task := want.task(1)) is None or task.workload.hash != want.workload_hash:
            raise BadLine(f"the wanted task {want.name[:40]!r} does not match its hash")
        wants.append(want)
    return wants, [
        Count(_id(x, "workload_hash"), _target(x, NATIVE), _id(x, "counter"), _weight(x))
        for x in _objects(value, "want_counts")
    ]


def count_entries(value: dict[str, Any]) -> int:
    """How many this part of the end lists."""
    lists = "pin_changes", "events", "wants", "want_counts"
    return sum(len(_objects(value, name)) for name in lists)


def _objects(value: dict[str, Any], name: str) -> list[dict[str, Any]]:
    listed = value.get(name, [])
    if not isinstance(listed, list) or not all(isinstance(item, dict) for item in listed):
        raise BadLine(f"its {name!r} must be a list of objects")
    return listed


def _turn(value: dict[str, Any]) -> int | None:
    return None if value.get("turn") is None else _whole(value, "turn")


def _whole(value: dict[str, Any], name: str) -> int:
    if type(found := value.get(name)) is not int or not 0 <= found <= LAST_TURN:
        raise BadLine(f"its {name!r} is not a whole number from 0 to {LAST_TURN:,}")
    return found


def _weight(value: dict[str, Any]) -> float:
    found: Any = value.get("weight")
    if type(found) not in (int, float) or not 0 <= found < 1e100:
        raise BadLine("its 'weight' is not a number, 0 or more")
    return float(found)


def _signed(value: dict[str, Any]) -> tuple[str | None, str | None, str | None]:
    user, host = (_optional(value, name, _MAX_LABEL) for name in ("user", "host"))
    return user, host, _optional(value, "note", MAX_NOTE)


def read_record(value: dict[str, Any], workload: StoredWorkload) -> Record:
    """One of tunebook's own records. Its trace stays data: only `replay` gives it a meaning."""
    trace, decisions = value.get("trace"), value.get("decisions", {})
    if workload.dialect != NATIVE and not (isinstance(trace, dict) and isinstance(decisions, dict)):
        raise BadLine("its trace, which is a configuration or a plan, must be an object")
    if workload.dialect == NATIVE and not (isinstance(trace, list) and isinstance(decisions, dict)):
        raise BadLine("its trace must be a list and its decisions an object")
    status = _choice(value, "status", STATUSES)
    error = _optional(value, "error", MAX_ERROR_LENGTH)
    seconds, score = value.get("seconds"), value.get("score")
    score = seconds if score is None else score
    if status == "ok" and seconds is not None and not (is_time(seconds) and is_time(score)):
        status, error = NOT_A_TIME
    measured = status == "ok" and seconds is not None
    return Record(
        id=_id(value, "id"),
        dialect=workload.dialect,
        workload_hash=workload.hash,
        workload_name=workload.name,
        target_name=_target(value, workload.dialect),
        origin=_choice(value, "origin", ORIGINS),
        status=status,
        seconds=float(value["seconds"]) if measured else None,
        score=float(score or 0) if measured else None,
        created=created(value),
        trace_json=compact_json(trace),
        decisions_json=compact_json(decisions),
        error=error,
        run=_optional(value, "run", _MAX_LABEL),
        compiler=_optional(value, "compiler", _MAX_LABEL),
        original=None if value.get("original") is None else _id(value, "original"),
        pinned=value.get("pinned") is True,
        check=_check(value.get("check")),
        turn=_turn(value),
        source=None if value.get("source") is None else _id(value, "source"),
        seen=_optional(value, "seen", None),
    )


def read_pin_changes(value: dict[str, Any], first: str | None = None) -> list[PinChange]:
    """Those of the record whose first version is `first`. Without one, each names its record."""
    listed = _objects(value, "pin_changes")
    if not all(isinstance(item.get("pinned"), bool) for item in listed):
        raise BadLine("each of its 'pin_changes' needs 'pinned': true or false")
    return [
        PinChange(first or _id(x, "record"), created(x), x["pinned"], x.get("held") is True)
        for x in listed
    ]


def _check(value: Any) -> Check | None:
    try:
        return None if value is None else Check(value["tolerance"], value["user_inputs"])
    except (KeyError, TypeError):
        raise BadLine("its 'check' needs a 'tolerance' (or null) and 'user_inputs'") from None


def text(value: dict[str, Any], name: str, longest: int | None = None) -> str:
    found = value.get(name)
    if not isinstance(found, str):
        raise BadLine(f"its {name!r} is missing or is not text")
    if longest is not None and len(found) > longest:
        raise BadLine(f"its {name!r} is longer than {longest:,} characters")
    return storable(found)


def created(value: dict[str, Any]) -> datetime:
    if (found := moment(text(value, "created"))) is None:
        raise BadLine("its 'created' is not a time such as 2030-01-31T12:00:00+00:00")
    return found


def _optional(value: dict[str, Any], name: str, longest: int | None) -> str | None:
    return None if value.get(name) is None else text(value, name, longest)


def _id(value: dict[str, Any], name: str) -> str:
    if not _ID.fullmatch(found := text(value, name)):
        raise BadLine(f"its {name!r} is not 32 hexadecimal digits")
    return found


def _choice(value: dict[str, Any], name: str, choices: tuple[str, ...]) -> str:
    if (found := text(value, name)) not in choices:
        raise BadLine(f"its {name!r} is not one of {', '.join(choices)}")
    return found


def _target(value: dict[str, Any], dialect: str) -> str:
    name = text(value, "target", _MAX_LABEL)
    if dialect == CUSTOM:
        return name
    try:
        complete = str(parse_target(name)) == name
    except TunebookError as error:
        raise BadLine(str(error)) from None
    if not complete:
        # Otherwise "cpu" would come to mean the machine that imports it.
        raise BadLine(f"its target {name!r} is not in full: 'cpu -mcpu=… -isa=… -threads=…'")
    return name
