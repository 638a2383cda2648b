"""vLLM's and SGLang's folders: a file for each shape and GPU, with a configuration for each batch.

They have no times, so each configuration is pinned. Its key is the file name's fields, and `M`.
"""

from __future__ import annotations

import contextlib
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

FORMAT = "vllm"
KERNEL, BATCH, _DEVICE = "fused_moe", "M", "device_name"
_FIELD = re.compile(r"(\w+)=(\[[^]]*]|[^,]*)")
_WORDS = "GeForce Tesla Quadro PCIe Ti Laptop Ada Generation Blackwell Server Workstation Edition"
_SPELLINGS = {word.lower(): word for word in f"{_WORDS} Max Thor Orin 3e HBM3e".split()}
_HYPHENATED = re.compile(r"\w+ (SXM\d|PCIe) \d+GB|H20 3e|Max Q")


def files(path: Path) -> list[Path]:
    found = sorted(path.rglob("*.json")) if path.is_dir() else [path]
    return [file for file in found if f"{_DEVICE}=" in file.name and file.suffix == ".json"]


def read(path: Path, root: Path, naming: configs.Naming) -> Iterator[Entry]:
    """A subfolder, such as SGLang has for each release of Triton, is a version."""
    fields = {name: _value(text) for name, text in _FIELD.findall(path.stem)}
    target = naming.target or str(fields.get(_DEVICE, "")).strip()[:200] or "unknown"
    fields.pop(_DEVICE, None)
    whole = configs.parsed(configs.document(path), path)
    if not isinstance(whole, dict):
        raise RegistryError(f"{path} does not map batch sizes to configurations")
    place = path.relative_to(root)
    others = {key: value for key, value in whole.items() if not _is_batch(key)}
    extra = {"file": place.as_posix(), "others": others}

    def record(batch: str) -> tuple[StoredWorkload, Record]:
        key, version = {**fields, BATCH: batch}, "/".join(place.parent.parts)
        workload = configs.workload(naming.name or KERNEL, version, key)
        return configs.record(workload, target, whole[batch], None, extra=extra)

    def nothing() -> tuple[StoredWorkload, Record]:
        raise BadLine("it has no batch size")

    entries: list[Entry] = [(1, partial(record, batch)) for batch in filter(_is_batch, whole)]
    yield from entries or [(1, nothing)]


def write(leaders: Iterable[Record]) -> dict[Path, str]:
    """Each file's text, by its path in the folder. Of several versions, the newest stands."""
    contents: dict[Path, dict[str, Any]] = {}
    for record in sorted(leaders, key=lambda record: record.created):
        key = json.loads(CustomWorkload.from_json(record.definition or "").key)
        if not isinstance(key, dict) or type(key.get(BATCH)) is not int:
            raise RegistryError(
                f"vLLM's format needs a key such as {{'E': 8, 'N': 1024, 'M': batch}}, and that of "
                f"{record.workload_name} is {key}: name the workloads to export"
            )
        batch, extra = key.pop(BATCH), json.loads(record.decisions_json)
        place = Path(str(extra.get("file") or _file_name(key, record.target_name)))
        escapes = place.is_absolute() or ".." in place.parts or "\0" in str(place)
        if escapes or place.suffix != ".json":
            raise RegistryError(f"record {record.id} names a file outside the folder: {place}")
        others = extra["others"] if isinstance(extra.get("others"), dict) else {}
        contents.setdefault(place, {}).update(others, **{str(batch): record.config})
    return {place: json.dumps(_by_batch(own), indent=4) for place, own in contents.items()}


def _by_batch(content: dict[str, Any]) -> dict[str, Any]:
    return dict(sorted(content.items(), key=lambda x: float(x[0]) if _is_batch(x[0]) else -1))


def _file_name(key: dict[str, Any], target: str) -> str:
    """vLLM gives the sizes, then the device, then the rest."""
    sizes = {name: value for name, value in key.items() if type(value) is int}
    model = re.search(r"-model=(.*)-\d+sm", target)
    device = (_driver_name(model[1]) if model else target).replace(" ", "_")
    device = "NVIDIA_H200" if "H200" in device.split("_") else device  # One file serves them all.
    rest = dict(sorted(key.items(), key=lambda item: item[0] != "dtype"))
    fields = {**sizes, _DEVICE: device, **rest}
    name = ",".join(f"{field}={value}" for field, value in fields.items())
    return name.replace(" ", "").replace("/", "_") + ".json"


def _driver_name(model: str) -> str:
    """A target keeps only the words of a GPU's name, so its case and hyphens are put back."""
    name = " ".join(_SPELLINGS.get(word, word.upper()) for word in model.split("-"))
    name = _HYPHENATED.sub(lambda found: found[0].replace(" ", "-").replace("PCIe", "PCIE"), name)
    return name if name.startswith(("Tesla", "Quadro", "GRID")) else f"NVIDIA {name}"


def _is_batch(key: str) -> bool:
    return type(size := configs.numbers_in(key)) is int and size >= 0


def _value(text: str) -> Any:
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text)
    return text
