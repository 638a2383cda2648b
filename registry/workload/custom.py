"""A user's own kernel at one key, which is a workload of the `custom` dialect."""

from __future__ import annotations

import json
import math
import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from registry.errors import WorkloadError
from registry.workload.keys import digest
from registry.workload.validate import valid_name

MOST_KEY_CHARACTERS = 10_000


@dataclass(frozen=True)
class CustomWorkload:
    """`key` is JSON. Its numbers are the sizes, which the family leaves out with the version."""

    name: str
    version: str
    key: str
    dims: tuple[str, ...] = field(default=(), init=False, repr=False)

    @staticmethod
    def of(name: object, version: object, key: object) -> CustomWorkload:
        text = canonical(key)
        if len(text) > MOST_KEY_CHARACTERS or len(str(version)) > MOST_KEY_CHARACTERS:
            raise WorkloadError(
                f"the key of {name!r} has over {MOST_KEY_CHARACTERS:,} characters: give it a key="
            )
        return CustomWorkload(valid_name(name, "a kernel"), str(version), text)

    @staticmethod
    def from_json(text: str) -> CustomWorkload:
        try:
            value = json.loads(text)
            return CustomWorkload.of(value["name"], value["version"], value["key"])
        except (ValueError, LookupError, TypeError, RecursionError):
            raise WorkloadError("a custom workload needs a name, a version and a key") from None

    def to_json(self) -> str:
        return canonical({"name": self.name, "version": self.version, "key": json.loads(self.key)})

    @cached_property
    def hash(self) -> str:
        return _digest("exact", self.to_json())

    @cached_property
    def family_hash(self) -> str:
        blanked = map_scalars(lambda x: 0 if type(x) in (int, float) else x, json.loads(self.key))
        return _digest("family", self.name, blanked)

    @cached_property
    def anchor_hash(self) -> str:
        return _digest("name", self.name)

    @cached_property
    def sizes(self) -> tuple[float, ...]:
        map_scalars((scalars := list[Any]()).append, json.loads(self.key))
        return tuple(x for x in scalars if type(x) in (int, float))

    def distance(self, other: CustomWorkload) -> float:
        """Between the logarithms of their sizes. It is infinite for another family."""
        if self.family_hash != other.family_hash:
            return math.inf
        return math.dist(*([math.log(abs(n) + 0.5) for n in x.sizes] for x in (self, other)))


def canonical(value: object) -> str:
    """JSON that is the same in every process. What has no such form goes by its name."""
    return json.dumps(plain(value), sort_keys=True, separators=(",", ":"))


def plain(value: Any) -> Any:
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        return float(value) if math.isfinite(value) else str(float(value))
    if isinstance(value, Mapping):
        return {str(name): plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    if hasattr(value, "__qualname__"):
        return value.__qualname__
    return type(value).__qualname__ if " at 0x" in (text := str(value)) else text


def whole_numbers(value: Any) -> Any:
    """JSON data with 1024 for 1024.0, since other programs do not tell the two apart."""
    return map_scalars(lambda x: int(x) if isinstance(x, float) and x.is_integer() else x, value)


def map_scalars(change: Callable[[Any], Any], value: Any) -> Any:
    """JSON data with `change` applied to all that is neither an object nor a list."""
    if isinstance(value, dict):
        return {name: map_scalars(change, item) for name, item in value.items()}
    return [map_scalars(change, x) for x in value] if isinstance(value, list) else change(value)


def _digest(*parts: object) -> str:
    return digest(canonical(["custom", *parts]))
