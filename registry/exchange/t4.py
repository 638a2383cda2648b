"""The T4 format of Kernel Tuner and KTT: one kernel's results on one device, neither named."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from registry.errors import RegistryError
from registry.exchange import configs
from registry.exchange.configs import Entry
from registry.exchange.lines import BadLine
from registry.store.record import Record, StoredWorkload
from registry.workload.custom import CustomWorkload

FORMAT = "t4"
_UNITS = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9, "seconds": 1.0, "microseconds": 1e-6}
_UNITS |= {"milliseconds": 1e-3, "nanoseconds": 1e-9}
_UNITS["miliseconds"] = 1e-3  # As Kernel Tuner spells it
_STATUSES = {"correctness": "wrong", "timeout": "timeout"}


def recognises(start: str) -> bool:
    return re.search(r'"results"\s*:\s*\[', start) is not None


def read(path: Path, naming: configs.Naming) -> Iterator[Entry]:
    """An entry's place among the results stands for its line."""
    if not naming.name or not naming.target:
        raise RegistryError(
            f"{path} names neither its kernel nor its device: give --name and --target"
        )
    whole = configs.parsed(configs.document(path), path)
    if not isinstance(whole, dict) or not isinstance(results := whole.get("results"), list):
        raise RegistryError(f"{path} has no list of results")
    about = metadata if isinstance(metadata := whole.get("metadata"), dict) else {}
    workload = configs.workload(naming.name, "", about.get("problem_size"))
    record = partial(_record, workload, naming.target, about.get("timeunit") or "ms")
    yield from ((number, partial(record, result)) for number, result in enumerate(results, 1))


def write(records: Iterable[Record]) -> str:
    tried = [x for x in records if not x.retired and (x.seconds or x.status != "ok")]
    if len(tasks := {(x.workload_hash, x.target_name) for x in tried}) != 1:
        raise RegistryError(
            f"a T4 file holds the trials of one workload on one target, and these are of "
            f"{len(tasks)}: name a workload by its hash, and give --target"
        )
    key = json.loads(CustomWorkload.from_json(tried[0].definition or "").key)
    about = {"timeunit": "milliseconds", "problem_size": key}
    whole = {"metadata": about, "results": list(map(_result, tried)), "schema_version": "1.0.0"}
    return json.dumps(whole, indent=1)


def _record(
    workload: CustomWorkload, target: str, unit: Any, entry: Any
) -> tuple[StoredWorkload, Record]:
    if not isinstance(entry, dict) or not isinstance(listed := entry.get("measurements", []), list):
        raise BadLine("the result is not an object with a list of measurements")
    named = {str(x.get("name")).strip().lower(): x for x in listed if isinstance(x, dict)}
    time, verdict = named.get("time", {}), str(entry.get("invalidity")).strip().lower()
    result: float | tuple[str, str]
    if verdict != "correct" or configs.numbers_in(entry.get("correctness")) == 0:
        verdict = "correctness" if verdict == "correct" else verdict
        result = _STATUSES.get(verdict, "error"), verdict
    elif not time:
        raise BadLine("the result has no measurement named 'time'")
    elif (own := str(time.get("unit") or unit).strip().lower()) not in _UNITS:
        raise BadLine(f"its unit {own[:40]!r} is not one of time")
    else:
        result = configs.seconds_of(time.get("value"), _UNITS[own])
    config, created = entry.get("configuration"), entry.get("timestamp")
    return configs.record(workload, target, config, result, created)


def _result(record: Record) -> dict[str, Any]:
    verdicts = {"ok": "correct", **{status: name for name, status in _STATUSES.items()}}
    is_compile = "compil" in (record.error or "").lower()
    times = [record.seconds * 1e3] if record.seconds else []
    return {
        "timestamp": record.created.isoformat(),
        "configuration": record.config,
        "times": {"runtimes": times},
        "invalidity": verdicts.get(record.status, "compile" if is_compile else "runtime"),
        "correctness": int(record.status == "ok"),
        "measurements": [{"name": "time", "value": time, "unit": "ms"} for time in times],
        "objectives": ["time"],
    }
