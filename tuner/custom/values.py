"""Copies a call's arguments, and takes them and its result apart into what can be compared."""

from __future__ import annotations

import copy
import ctypes
import dataclasses
import enum
import functools
import numbers
import pathlib
import sys
import types
from array import array as typed_array
from collections import UserDict, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tuner.custom import arrays
from tuner.runtime.memory import Array

Path = tuple[object, ...]  # The keys, positions and attributes that lead to a part

BUFFERS = (bytearray, memoryview, typed_array, ctypes.Array)
SCALARS = (numbers.Number, np.generic, str, bytes)
_NUMBERS = (int, float, complex, np.number, np.bool_)
_MOST_APART = 16  # A container with more scalars than this has them compared as arrays, by type.


@dataclass(frozen=True)
class Attribute:
    name: str

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Scalars:
    """The entries of a container at these keys, which stand for an array of this shape."""

    holder: Any
    keys: list[Any]
    shape: tuple[int, ...]


@functools.cache
def is_library(module: str) -> bool:
    """Whether it is Python's or was installed, and so is not what the user is editing."""
    if module.partition(".")[0] in (*sys.stdlib_module_names, "tuner", "registry"):
        return True
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return not {"site-packages", "dist-packages"}.isdisjoint(pathlib.PurePath(file).parts)


def is_record(value: object) -> bool:
    """Whether its attributes are its whole state. With a `__del__` it owns something else too."""
    kind = type(value)
    if isinstance(value, type | enum.Enum | Mapping | list | tuple) or hasattr(kind, "__del__"):
        return False
    is_plain = isinstance(value, types.SimpleNamespace) or dataclasses.is_dataclass(kind)
    return is_plain or not (is_library(kind.__module__) or isinstance(value, SCALARS + BUFFERS))


def attributes(value: object) -> dict[str, Any]:
    state = object.__getstate__(value)  # With slots, it is a pair.
    found: Any = state if isinstance(state, tuple) else [state]
    return {name: item for each in found for name, item in (each or {}).items()}


def copied(value: Any, memory: dict[object, Any] | None = None) -> Any:
    """A deep copy whose arrays overlap as the originals do. Opaque handles are not copied."""
    memory = {} if memory is None else memory
    if id(value) in memory:
        return memory[id(value)]
    if arrays.is_array(value):
        twin = arrays.copied(value, memory)
    elif isinstance(value, memoryview):
        twin = np.array(value).data
    elif isinstance(value, (*BUFFERS, set)):
        twin = copy.copy(value)
    elif isinstance(value, tuple):
        twin = getattr(value, "_make", type(value))([copied(item, memory) for item in value])
    elif (members := _members(value)) is not None:
        is_view = isinstance(value, Mapping) and not isinstance(value, dict | UserDict)
        twin = memory[id(value)] = {} if is_view else copy.copy(value)
        for key, item in members.items():
            _put(twin, key, copied(item, memory))
    else:
        return value
    memory[id(value)] = twin
    return twin


def parts(value: Any, path: Path = (), above: tuple[int, ...] = ()) -> Iterator[tuple[Path, Any]]:
    """Its arrays, its `Scalars`, and whatever else is in it but None."""
    if arrays.is_array(value) or (members := _members(value)) is None:
        if value is not None:
            yield path, value
        return
    if id(value) in above:  # It contains itself.
        return
    scalars = [key for key, item in members.items() if isinstance(item, SCALARS)]
    is_row = isinstance(value, list | deque) or len(scalars) > _MOST_APART
    if is_row and not isinstance(value, Mapping) and members and _are_numbers(members):
        yield path, Scalars(value, scalars, (len(scalars),))
        return
    if len(scalars) > _MOST_APART:
        by_type: dict[str, list[Any]] = {}
        for key in sorted(scalars, key=repr):
            by_type.setdefault(np.asarray(members.pop(key)).dtype.kind, []).append(key)
        for keys in by_type.values():
            yield (*path, tuple(keys)), Scalars(value, keys, (len(keys),))
    for key, item in members.items():
        is_name = isinstance(value, Mapping) and isinstance(key, int)  # Only a position is an int.
        inner = (*path, (key,) if is_name else key)
        if isinstance(item, SCALARS):
            yield inner, Scalars(value, [key], ())
        else:
            yield from parts(item, inner, (*above, id(value)))


def is_writable(part: Any) -> bool:
    if isinstance(part, Scalars):
        return not isinstance(part.holder, tuple)
    return arrays.is_array(part) or isinstance(part, (*BUFFERS, set))


def is_handle(part: Any) -> bool:
    """Whether it is opaque: it has neither readable contents nor an `__eq__`."""
    has_equality = any("__eq__" in vars(kind) for kind in type(part).__mro__[:-1])
    return not (_is_readable(part) or has_equality or isinstance(part, enum.Enum))


def content(part: Any) -> Array:
    """A copy of what it holds now."""
    if isinstance(part, Scalars):
        members = _members(part.holder) or {}
        items = {key: members[key] for key in part.keys}
        dtype = None if _are_numbers(items) else object
        return np.array(list(items.values()), dtype).reshape(part.shape)
    if _is_readable(part) or isinstance(part, _NUMBERS):
        return arrays.on_host(part)
    whole = np.empty((), object)
    whole[()] = frozenset(part) if isinstance(part, set) else part
    return whole


def assign(part: Any, new: Array) -> None:
    if isinstance(part, Scalars):
        for key, item in zip(part.keys, new.ravel().tolist(), strict=True):
            _put(part.holder, key, item)
    elif isinstance(part, set):
        part.clear()
        part.update(new.item())
    else:
        arrays.assign(np.asarray(part) if isinstance(part, BUFFERS) else part, new)


def _is_readable(part: Any) -> bool:
    return arrays.is_array(part) or isinstance(part, BUFFERS) or hasattr(part, "__array__")


def _members(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, list | tuple | deque):
        return dict(enumerate(value))
    if is_record(value):
        return {Attribute(name): item for name, item in attributes(value).items()}
    return None


def _are_numbers(members: Mapping[Any, Any]) -> bool:
    return all(isinstance(item, _NUMBERS) for item in members.values())


def _put(holder: Any, key: Any, item: Any) -> None:
    if isinstance(key, Attribute):
        object.__setattr__(holder, key.name, item)  # A frozen dataclass refuses `setattr`.
    else:
        holder[key] = item
