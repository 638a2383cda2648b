"""What other tuners' files of configurations share: one JSON document, and records by content."""

from __future__ import annotations

import gzip
import json
import re
import zlib
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from registry.errors import RegistryError
from registry.exchange import foreign, lines
from registry.exchange.lines import BadLine
from registry.store.record import CUSTOM, Record, StoredWorkload, compact_json, is_time, storable
from registry.workload.custom import CustomWorkload, plain, whole_numbers

MOST_CHARACTERS = 500_000_000
_NUMBER = re.compile(r"[+-]?(\d{1,15}(\.\d*)?|\.\d+)([eE][+-]?\d{1,2})?", re.ASCII)

Entry = tuple[int, Callable[[], tuple[StoredWorkload, Record]]]  # Its line, and what reads it


class Naming(NamedTuple):
    """What the user says of a file, in place of what it says itself."""

    name: str | None = None
    target: str | None = None


def document(path: Path, most: int = MOST_CHARACTERS) -> str:
    """As much of its text as can be read, up to just over `most` characters."""
    parts, size = list[str](), 0
    try:
        with lines.open_text(path) as stream:
            while size <= most and (part := stream.readline(1 << 13)):
                parts.append(part)
                size += len(part)
    except (EOFError, zlib.error, gzip.BadGzipFile):
        pass  # What follows finds that it is cut.
    except OSError as error:
        raise RegistryError(f"cannot read {path}: {error.strerror}") from None
    if most == MOST_CHARACTERS and size > most:
        raise RegistryError(f"{path} has over {most:,} characters: split it")
    return "".join(parts)


def parsed(text: str, path: Path) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise RegistryError(f"{path} is not valid JSON: {error}") from None


def record(
    workload: CustomWorkload,
    target: str,
    config: Any,
    result: float | tuple[str, str] | None,
    created: Any = None,
    extra: Any = None,
) -> tuple[StoredWorkload, Record]:
    """`result` is the seconds, a failure's status and cause, or None for a pin without a time."""
    if not isinstance(config, dict) or not config:
        raise BadLine("its configuration is not an object")
    config = whole_numbers(config)
    if not isinstance(result, tuple | None) and not is_time(result):
        result = "error", "its time is not a measurement"
    status, error = result if isinstance(result, tuple) else ("ok", None)
    seconds = None if isinstance(result, tuple) else result
    return StoredWorkload.of(workload), Record(
        id=foreign.digest(CUSTOM, workload.hash, target, config, result, extra),
        dialect=CUSTOM,
        workload_hash=workload.hash,
        workload_name=workload.name,
        target_name=storable(target),
        origin="imported",
        status=status,
        error=error and storable(error)[:200],
        seconds=seconds,
        score=seconds,
        created=_moment(created),
        trace_json=compact_json(plain(config)),
        decisions_json=compact_json(extra or {}),
        pinned=result is None,
    )


def workload(name: object, version: str, sizes: Any) -> CustomWorkload:
    return CustomWorkload.of(name, version, numbers_in(sizes))


def numbers_in(value: Any) -> Any:
    """JSON data with 1024 for "1024" and for 1024.0, as other programs and people write it."""
    if isinstance(value, dict):
        return {name: numbers_in(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(numbers_in, value))
    is_number = isinstance(value, str) and _NUMBER.fullmatch(value.strip())
    return whole_numbers(float(value) if is_number else value)


def seconds_of(value: Any, unit: float) -> float | tuple[str, str]:
    """Or a failure, if it is the name of one. NaN if it is neither."""
    if isinstance(value := numbers_in(value), str):
        if re.match(r"\W*\d", value):
            raise BadLine(f"its time {value[:40]!r} is not a plain number, such as 1234.5")
        return "error", value
    is_number = type(value) in (int, float) and abs(value) < 1e19
    return value * unit if is_number else float("nan")


def _moment(text: Any) -> datetime:
    try:
        moment = datetime.fromisoformat(text)
    except (TypeError, ValueError):
        return datetime.now(UTC)
    moment = moment if moment.tzinfo else moment.replace(tzinfo=UTC)
    return moment if 1900 < moment.year < 3000 else datetime.now(UTC)
