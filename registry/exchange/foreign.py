"""What TVM's two formats share: ids made from content, and which times to believe."""

from __future__ import annotations

import hashlib
import json
import statistics
from datetime import UTC, datetime
from typing import Any

from registry.exchange.lines import BadLine
from registry.store.record import Record, StoredWorkload, is_time, storable

# A target's name is indexed, and PostgreSQL bounds an index entry.
_MAX_TARGET_BYTES = 2000
MAX_NAME = 200


def digest(*content: Any) -> str:
    """The same for equal JSON values, however they were spaced or their keys ordered."""
    text = json.dumps(content, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()[:32]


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
    if failure is None and times and not all(map(is_time, times)):
        failure = "error", "its time is not a measurement"
    seconds = statistics.fmean(times) if times and failure is None else None
    return Record(
        id=digest(workload.dialect, workload.hash, value),
        dialect=workload.dialect,
        workload_hash=workload.hash,
        workload_name=workload.name,
        target_name=target_name(target),
        origin="imported",
        status=failure[0] if failure else "ok",
        error=failure[1] if failure else None,
        seconds=seconds,
        score=seconds,
        created=created or datetime.now(UTC),
        trace_json=text,
    )


def target_name(target: str) -> str:
    name = storable(" ".join(target.split())) or "unknown"
    if len(name.encode()) > _MAX_TARGET_BYTES:
        return f"{name[: _MAX_TARGET_BYTES // 5]}… {digest(name)}"
    return name
