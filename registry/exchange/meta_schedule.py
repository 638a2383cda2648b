"""TVM MetaSchedule's folder: a file of workloads, and a file of records that cite their lines."""

from __future__ import annotations

import dataclasses
import re
from typing import Any

from registry.exchange import foreign
from registry.exchange.lines import BadLine
from registry.store.record import Record, StoredWorkload, compact_json, storable

DIALECT = "meta_schedule"
WORKLOAD_FILE = "database_workload.json"
RECORD_FILE = "database_tuning_record.json"


def recognises(value: Any) -> bool:
    match value:
        case [str(), str()] | [int(), [_, _, _, _]]:
            return True
    return False


def starts_like_a_workload(text: str) -> bool:
    return re.match(r'\[ ?"\d', text) is not None


def read_workload(value: Any, text: str) -> StoredWorkload:
    match value:
        case [str(), str(module)]:
            # TVM's own hash depends on the platform, so the module is the key.
            return StoredWorkload(DIALECT, foreign.digest(DIALECT, module), "", text)
    raise BadLine('not a MetaSchedule workload: expected ["hash", "module"]')


def split(value: Any, text: str) -> tuple[int, Any, str]:
    """A line's workload number, and its record as a value and as text."""
    match value:
        case [int(number), list(inner)] if not isinstance(number, bool):
            return number, inner, text[text.index(",") + 1 : -1].strip()
    raise BadLine("not a MetaSchedule record: expected [workload number, record]")


def join(number: int, record: Record) -> str:
    return f"[{number},{record.trace_json}]"


def read_record(workload: StoredWorkload, value: Any, text: str) -> tuple[StoredWorkload, Record]:
    """Also returns the workload, named after the arguments, which only its records state."""
    match value:
        case [list(), times, dict() | str() | None as target, list() | None as arguments]:
            if not workload.name:
                workload = dataclasses.replace(workload, name=_signature(arguments or []))
            return workload, foreign.record(workload, target_text(target), value, text, times)
    raise BadLine("not a MetaSchedule record: expected [trace, times, target, arguments]")


def target_text(target: dict[str, Any] | str | None) -> str:
    """`llvm -keys=cpu -mcpu=znver4 -num-cores=8`. Its tag and host do not change the device."""
    if not isinstance(target, dict):
        return target or ""
    options = sorted(target.keys() - {"kind", "tag", "host"})
    return " ".join([_word(target.get("kind")), *(f"-{o}={_word(target[o])}" for o in options)])


def _word(value: Any) -> str:
    if isinstance(value, list):
        return ",".join(map(_word, value))
    return value if isinstance(value, str) else compact_json(value)


def _signature(arguments: list[Any]) -> str:
    tensors = []
    for argument in arguments:
        match argument:
            case ["TENSOR", str(dtype), list(shape)]:
                tensors.append(f"{dtype}[{_word(shape)}]")
    return storable(", ".join(tensors)[: foreign.MAX_NAME])
