"""What other tuners' records share: ids made from content, and which times to believe.

So importing twice adds nothing, and records that are equal in every field are stored once. One that
has no time stamp of its own is dated by the import.
"""

from __future__ import annotations

import json
import statistics
from datetime import UTC, datetime
from typing import Any

from registry.exchange.lines import BadLine
from registry.store.record import Record, StoredWorkload, is_time, storable
from registry.workload import keys

# A target's name is indexed, and PostgreSQL bounds an index entry.
_MAX_TARGET_BYTES = 2000
MAX_NAME = 200
NOT_A_TIME = "error", "its time is not a measurement"

Result = float | tuple[str, str] | None  # The seconds, or a failure's status and cause


def digest(*content: Any) -> str:
    """The same for equal JSON values, however they were spaced or their keys ordered."""
    return keys.digest(json.dumps(content, sort_keys=True, separators=(",", ":")))


def record(
    workload: StoredWorkload,
    target: str,
    value: Any,
    text: str,
    times: Any,
    failure: tuple[str, str] | None = None,
    created: datetime | None = None,
) -> Record:
    """A record that keeps `text` as it is. It is ranked by its mean time, if all are true times."""
    if times is not None and not isinstance(times, list):
        raise BadLine("its times are not a list")
    result: Result = failure
    if failure is None and times:
        result = statistics.fmean(times) if all(map(is_time, times)) else NOT_A_TIME
    record_id = digest(workload.dialect, workload.hash, value)
    return imported(workload, record_id, target_name(target), result, created, trace_json=text)


def imported(
    of: StoredWorkload, id: str, target: str, result: Result, created: datetime | None, **rest: Any
) -> Record:
    """`rest` are further fields of the record."""
    status, error = result if isinstance(result, tuple) else ("ok", None)
    seconds = None if isinstance(result, tuple) else result
    task = of.dialect, of.hash, of.name, target
    created, error = created or datetime.now(UTC), error and storable(error)[:200]
    return Record(id, *task, "imported", status, seconds, seconds, created, error=error, **rest)


def target_name(target: str) -> str:
    name = storable(" ".join(target.split())) or "unknown"
    if len(name.encode()) > _MAX_TARGET_BYTES:
        return f"{name[: _MAX_TARGET_BYTES // 5]}… {digest(name)}"
    return name
