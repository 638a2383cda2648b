"""Kernel Tuner's cache files. An interrupted run leaves one without its end."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from registry.errors import RegistryError
from registry.exchange import configs
from registry.exchange.configs import Entry
from registry.exchange.lines import BadLine
from registry.store.record import Record, StoredWorkload
from registry.workload.custom import CustomWorkload

_CACHE = re.compile(r'"cache"\s*:\s*\{')
_KEY = re.compile(r'[\s,]*"[^"\\]*(?:\\.[^"\\]*)*"\s*:\s*')
_END = re.compile(r"[\s,]*(\}|\Z)")
_decode = json.JSONDecoder().raw_decode


def recognises(start: str) -> bool:
    return re.search(r'"(kernel_name|tune_params(_keys)?)"\s*:|"cache"\s*:\s*\{', start) is not None


def read(path: Path, naming: configs.Naming) -> Iterator[Entry]:
    text = configs.document(path)
    if (opening := _CACHE.search(text)) is None:
        raise RegistryError(f"{path} ends before its cache begins")
    entries: list[tuple[int, Any]] = []
    position, line = opening.end(), 1 + text.count("\n", 0, opening.end())
    while not (end := _END.match(text, position)):
        key = _KEY.match(text, position)
        try:
            start = key.end() if key else position
            value, after = _decode(text, start)
        except (ValueError, RecursionError):
            value, after = None, _line_end(text, start)
        line += text.count("\n", position, start)
        entries.append((line, value if key else None))
        line, position = line + text.count("\n", start, after), max(after, start + 1)
    rest = text[end.end() :].strip()
    without_cache = text[: opening.end()] + "}" + (rest if rest.endswith("}") else "}")
    header = configs.parsed(without_cache, path)
    name = naming.name or header.get("kernel_name")
    target = naming.target or header.get("device_name")
    if not name:
        raise RegistryError(f"{path} names no kernel: give --name")
    if not isinstance(target, str) or not target.strip():
        raise RegistryError(f"{path} names no device: give --target")
    workload = configs.workload(name, "", header.get("problem_size"))
    names = header.get("tune_params_keys") or header.get("tune_params")
    if not isinstance(names, list | dict):
        raise RegistryError(f"{path} does not list its tune_params")
    record = partial(_record, workload, " ".join(target.split())[:200], list(map(str, names)))
    yield from ((line, partial(record, value)) for line, value in entries)


def _line_end(text: str, start: int) -> int:
    rest = re.compile(r"[\s,]*.*").match(text, start)
    return rest.end() if rest else len(text)


def _record(
    workload: CustomWorkload, target: str, names: list[str], entry: Any
) -> tuple[StoredWorkload, Record]:
    if not isinstance(entry, dict):
        raise BadLine("the entry is cut short, or is not valid JSON")
    if missing := [name for name in (*names, "time") if name not in entry]:
        raise BadLine(f"the entry has no {missing[0]!r}")
    config, result = {name: entry[name] for name in names}, configs.seconds_of(entry["time"], 1e-3)
    return configs.record(workload, target, config, result, entry.get("timestamp"))
