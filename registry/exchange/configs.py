"""What other tuners' files of configurations share: one JSON document, and records by content."""

from __future__ import annotations

import gzip
import json
import re
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from registry.errors import RegistryError
from registry.exchange import foreign, lines
from registry.exchange.lines import BadLine
from registry.store.record import CUSTOM, Record, StoredWorkload, compact_json, is_time, storable
from registry.workload.custom import CustomWorkload, map_scalars, plain, whole_numbers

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
    result: foreign.Result,
    created: Any = None,
    extra: Any = None,
) -> tuple[StoredWorkload, Record]:
    """Without a `result`, it is a pin that has no time."""
    if not isinstance(config, dict) or not config:
        raise BadLine("its configuration is not an object")
    config = whole_numbers(config)
    if not isinstance(result, tuple | None) and not is_time(result):
        result = foreign.NOT_A_TIME
    return (stored := StoredWorkload.of(workload)), foreign.imported(
        stored,
        foreign.digest(CUSTOM, workload.hash, target, config, result, extra),
        storable(target),
        result,
        lines.moment(created),
        trace_json=compact_json(plain(config)),
        decisions_json=compact_json(extra or {}),
        pinned=result is None,
    )


def workload(name: object, version: str, sizes: Any) -> CustomWorkload:
    return CustomWorkload.of(name, version, numbers_in(sizes))


def numbers_in(value: Any) -> Any:
    """JSON data with 1024 for "1024" and for 1024.0, as other programs and people write it."""

    def number(x: Any) -> Any:
        return float(x) if isinstance(x, str) and _NUMBER.fullmatch(x.strip()) else x

    return whole_numbers(map_scalars(number, value))


def seconds_of(value: Any, unit: float) -> float | tuple[str, str]:
    """Or a failure, if it is the name of one. NaN if it is neither."""
    if isinstance(value := numbers_in(value), str):
        if re.match(r"\W*\d", value):
            raise BadLine(f"its time {value[:40]!r} is not a plain number, such as 1234.5")
        return "error", value
    is_number = type(value) in (int, float) and abs(value) < 1e19
    return value * unit if is_number else float("nan")
