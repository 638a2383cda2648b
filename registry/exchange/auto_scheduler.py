"""TVM auto_scheduler's log: one self-contained record a line."""

from __future__ import annotations

import functools
import re
from datetime import UTC, datetime
from typing import Any

from registry.exchange import foreign, lines
from registry.exchange.lines import BadLine
from registry.store.record import Record, StoredWorkload, compact_json, storable

DIALECT = "auto_scheduler"
_YEAR_3000 = 32_503_680_000
_HASH = re.compile(r"[0-9a-f]{32}")
_MAX_KEY = 20_000
# TVM's MeasureErrorNo.
_FAILURES = {
    1: ("error", "instantiation error"),
    2: ("error", "compile error on the host"),
    3: ("error", "compile error on the device"),
    4: ("crash", "runtime error on the device"),
    5: ("wrong", "wrong answer"),
    6: ("timeout", "build timeout"),
    7: ("timeout", "run timeout"),
}


def recognises(value: Any) -> bool:
    """Also true of AutoTVM's lines, so that `read` can refuse them by name."""
    return isinstance(value, dict) and bool({"i", "input"} & value.keys())


def read(value: Any, text: str) -> tuple[StoredWorkload, Record]:
    match value:
        case {"input": _} | {"v": int() | float()}:
            raise BadLine("an AutoTVM record, not auto_scheduler's: tunebook does not read those")
        case {
            "i": [[str(key), str(target), *_], [list(), list()]],
            "r": [list(times), int(error_no), _, stamp],
        }:
            workload = read_workload(key)
            failure = _FAILURES.get(error_no, ("error", "unknown error")) if error_no else None
            dated = isinstance(stamp, int | float) and 0 <= stamp < _YEAR_3000
            created = datetime.fromtimestamp(stamp, UTC) if dated else None
            return workload, foreign.record(workload, target, value, text, times, failure, created)
    raise BadLine('not an auto_scheduler record: expected "i": [task, state] and "r": 4 results')


@functools.lru_cache(maxsize=256)
def read_workload(key: str) -> StoredWorkload:
    """The log has only a key: a name or a hash, then arguments or shapes, as JSON in a string."""
    if len(key) > _MAX_KEY:
        raise BadLine(f"its workload key is longer than {_MAX_KEY:,} characters")
    try:
        parts = lines.only_value(key).value
    except BadLine:
        parts = key
    match parts:
        case [str(function), *arguments]:
            function = function[:8] if _HASH.fullmatch(function) else function
            name = f"{function}({compact_json(arguments)[1:-1]})"
        case _:
            name = key
    name = storable(name[: foreign.MAX_NAME])
    return StoredWorkload(DIALECT, foreign.digest(DIALECT, parts), name, storable(key))
