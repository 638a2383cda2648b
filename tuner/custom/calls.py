"""What tells calls of a user's function apart: in the registry, and quickly in a block."""

from __future__ import annotations

import types
from collections.abc import Container, Iterable, Mapping
from typing import Any

import numpy as np

from registry.workload.custom import canonical, plain
from tuner.custom import arrays, values

_SCALARS = frozenset((int, float, bool, str, type(None)))


def described(value: Any) -> Any:
    """For a stored key: an array by dtype and shape, a scalar by value, anything else by type."""
    if arrays.is_array(value):
        return [str(value.dtype).removeprefix("torch."), *map(int, value.shape)]
    if isinstance(value, values.BUFFERS):
        return described(np.asarray(value))
    if isinstance(value, Mapping):
        return {name: described(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(described, value))
    # The text of an object that holds arrays would have their contents.
    holds_arrays = values.is_record(value) and arrays_in(value)
    return type(value).__qualname__ if holds_arrays else plain(value)


def settings(value: Any, assigned: Container[str]) -> dict[str, Any]:
    """An object's public scalars and arrays, but for those that the function writes."""
    return {
        name: item
        for name, item in values.attributes(value).items()
        if name[0] != "_" and name not in assigned
        if type(item) in _SCALARS or arrays.is_array(item)
    }


def mark(value: Any, assigned: Container[str] = ()) -> object:
    """A quick key for the cache of answers: as `described`, with strides and `settings`."""
    if (kind := type(value)) in _SCALARS:
        return kind, value
    if kind is np.ndarray:
        return value.shape, value.dtype, value.strides
    if kind is tuple or kind is list:
        return tuple([mark(item, assigned) for item in value])
    if kind is dict:
        return *value, *[mark(item, assigned) for item in value.values()]
    if arrays.is_array(value):
        return value.shape, value.dtype, getattr(value, "is_cuda", kind), arrays.layout(value)
    if kind is types.FunctionType:
        cells = (cell.cell_contents for cell in value.__closure__ or ())
        return value.__code__, *[x for x in cells if type(x) in _SCALARS]
    own = mark(settings(value, assigned)) if values.is_record(value) else None
    return canonical(described(value)), own


def order(array: Any) -> object:
    """How its axes lie in memory, whatever its size. None is plain row-major order."""
    if (strides := arrays.layout(array)) is None:
        return None
    return *sorted(range(len(strides)), key=strides.__getitem__), max(min(*strides, 2), -1)


def placement(value: Any) -> object:
    """What counts of an argument even under a `key`: its device and its `order`."""
    if (kind := type(value)) in _SCALARS or kind is types.FunctionType:
        return None
    if kind is np.ndarray or arrays.is_array(value):
        return getattr(value, "is_cuda", kind), order(value)
    return tuple(map(placement, value)) if kind is tuple or kind is list else kind


def arrays_in(value: Any) -> list[Any]:
    return [part for _, part in values.parts(value) if arrays.is_array(part)]


def has_aliases(arguments: Iterable[Any]) -> bool:
    """Whether one array is given twice, as when a function is to work in place."""
    given = [id(x) for x in arguments if arrays.is_array(x)]
    return len(set(given)) < len(given)
