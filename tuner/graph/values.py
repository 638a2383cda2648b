"""The values that nodes read, in the forms that outputs and regions need them in."""

from __future__ import annotations

from collections.abc import Mapping, MutableMapping
from dataclasses import replace
from typing import Any, TypeAlias

from registry.errors import ModelError
from registry.workload.scalar.dtypes import SMALL_TYPES
from registry.workload.scalar.index import Extent
from tuner.graph.data import Data, as_view, dtype_of, folded, size_array
from tuner.graph.operators.base import Typed
from tuner.graph.pointwise import cast
from tuner.graph.quantized import Quantized, real, shape_of
from tuner.graph.small_types import codes_of, reinterpreted
from tuner.graph.tensors import Captured
from tuner.graph.view import View

# None is a value that only another runtime understands.
Values: TypeAlias = MutableMapping[str, Typed | None]
# All the tensors of a value, each by what follows the value's name in its own.
Parts: TypeAlias = Mapping[str, Data]


def typed_in(values: Values, name: str) -> Typed:
    if (value := values.get(name)) is None:
        raise ModelError(f"no earlier node computes {name!r}")
    return value


def as_declared(value: Typed) -> Data:
    """In the model's own type, as it leaves our kernels."""
    if value.dtype in SMALL_TYPES:
        return reinterpreted(codes_of(real(value.held), value.dtype), value.dtype)
    x = real(value.held) if isinstance(value.held, Quantized) else value.held
    return x if dtype_of(x) == value.dtype else folded(cast(x, value.dtype))


def parts_of(value: Typed) -> Parts:
    return {"": as_declared(value), **dict(value.parts)}


def from_parts(parts: Parts) -> Typed:
    others = tuple((suffix, x) for suffix, x in parts.items() if suffix)
    return Typed(parts[""], dtype_of(parts[""]), parts=others)


def captured(value: Typed) -> Typed:
    """As a region sees it: in a new view, since views keep the copies that are made of them."""

    def inside(x: Any) -> Any:
        if not isinstance(x, View):
            return x
        own = Captured("", x.base.shape, x.dtype, outer=x.base)
        return replace(x, base=x.base if x.base.constant else own)

    x = value.held
    held = Quantized(*map(inside, x)) if isinstance(x, Quantized) else inside(x)
    return value._replace(held=held, parts=tuple((a, inside(b)) for a, b in value.parts))


def resized(value: Typed, old: Extent, new: Extent) -> Typed | None:
    """With another expression for a size. None if it does not have that size."""
    x = value.held
    if not isinstance(x, View | Quantized) and x.dtype == object and old in (sizes := list(x.flat)):
        return value._replace(held=size_array([new if n == old else n for n in sizes], x.shape))
    if not (axes := [axis for axis, size in enumerate(shape_of(x)) if size == old]):
        return None
    view = as_view(real(x) if isinstance(x, Quantized) else x)
    for axis in axes:
        view = view.slice(axis, 0, new)
    return value._replace(held=view)
