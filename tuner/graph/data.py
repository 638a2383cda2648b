"""What flows along a graph's edges: views, and small arrays that are known while it is built."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from registry.errors import ModelError
from registry.workload import Tensor, te
from registry.workload.scalar.index import Extent, Index, as_extent, as_index, product
from registry.workload.scalar.value import Value, as_value
from tuner.graph import assume
from tuner.graph.sizes import fixed
from tuner.graph.tensors import Weight, as_weight, byte_size, producers_first, weight_of
from tuner.graph.view import View, compute
from tuner.runtime.memory import Array

# Constants up to this many elements are held as arrays, and folded as the graph is built.
SMALL = 4096
_NARROW = ("int8", "uint8", "float16", "bfloat16")

# An array of dtype `object` holds sizes, some with dimensions.
Data: TypeAlias = View | Array


def dtype_of(data: Data) -> str:
    return "int64" if data.dtype == object else str(data.dtype)


def size_array(sizes: Sequence[Extent], shape: Sequence[int] | None = None) -> Array:
    items = [as_extent(size) if isinstance(size, Index) else size for size in sizes]
    array = np.array(items, object if any(isinstance(n, Index) for n in items) else np.int64)
    return array if shape is None else array.reshape(shape)


def as_array(data: Data) -> Array:
    """The values of a constant."""
    if not isinstance(data, View):
        return data
    return as_weight(data.stored()).read().reshape(fixed(data.shape))


def folded(data: Data) -> Data:
    """A stage that reads only constants becomes one: an array if it is small, else a weight."""
    if not isinstance(data, View):
        if data.dtype == object:
            return size_array(data.ravel().tolist(), data.shape)
        return np.asarray(data) if data.size <= SMALL else as_view(data)
    base = data.base
    if not base.constant:
        return data
    is_fixed = all(isinstance(size, int) for size in data.shape)
    if is_fixed and math.prod(fixed(data.shape)) <= SMALL and not data.assumed:
        return as_array(data)
    return data if _widens(base) else replace(data, base=as_weight(base))


def _widens(stage: Tensor) -> bool:
    """Whether it makes floats of large, narrower weights. Its kernel then does that as it runs."""
    if stage.body is None or stage.dtype != "float32":
        return False
    tensors = producers_first([stage])
    weights = [x for x in tensors if isinstance(x, Weight)]
    if not any(x.dtype in _NARROW for x in weights) or any(x.reducer for x in tensors):
        return False
    return max(map(byte_size, weights)) > SMALL and sum(map(byte_size, weights)) < 0.8 * byte_size(
        stage
    )


def as_view(data: Data) -> View:
    if isinstance(data, View):
        return data
    if data.dtype != object:
        return View.of(weight_of(data))
    items = data.ravel().tolist()

    def element(at: list[Value]) -> Value:
        value = as_value(items[-1])
        for position, item in enumerate(items[:-1]):
            value = te.where(at[0] == position, item, value)
        return value

    return compute([math.prod(data.shape)], element, "sizes").reshape(data.shape)


def reshaped(x: Data, shape: Sequence[Any]) -> Data:
    if isinstance(x, View) or not all(isinstance(size, int) for size in shape):
        return as_view(x).reshape(shape)
    return x.reshape(shape)


def sliced(x: Data, axis: int, start: Extent, count: Extent, step: Extent = 1) -> Data:
    if isinstance(x, View) or not all(isinstance(n, int) for n in (start, count, step)):
        return as_view(x).slice(axis, start, count, step)
    first, length, stride = fixed([start, count, step])
    return x.take(first + stride * np.arange(length), axis)


def expanded(x: Data, shape: Sequence[Extent]) -> Data:
    is_fixed = all(isinstance(size, int) for size in shape)
    if isinstance(x, View) or not is_fixed or math.prod(fixed(shape)) > SMALL:
        return as_view(x).expand(shape)
    return np.broadcast_to(x, fixed(shape))


def by_channel(values: Data, rank: int) -> Data:
    return reshaped(values, [product(values.shape), *[1] * (rank - 2)])


def sized(x: View, axis: int, size: Extent) -> View:
    """`x` with the fixed size that a weight has, on an axis that the model leaves dynamic."""
    if isinstance(x.shape[axis], int) or not isinstance(size, int):
        return x
    if as_index(x.shape[axis]).var:
        assume.same(size, x.shape[axis], "the sizes of an axis")
    assume.equal(size, x.shape[axis])
    return x.slice(axis, 0, size)


def of_shape(x: View, shape: Sequence[Extent]) -> View:
    """Sizes that are written in two ways are taken to be equal."""
    if x.ndim != len(shape):
        raise ModelError(f"it needs an operand of the shape {list(shape)}, not {list(x.shape)}")
    for axis, size in enumerate(shape):
        assume.equal(size, x.shape[axis])
        x = x.slice(axis, 0, size)
    return x


def matched(operands: Sequence[Data], but: int | None = None) -> list[Data]:
    """The operands with one expression for each dynamic axis, counted from the last.

    A skip connection joins `h` and `h // 2 * 2`, which are equal only at some sizes.
    """
    sizes = [(a - x.ndim, n) for x in operands for a, n in enumerate(x.shape)]
    stretched = 1 if but is None else None  # What is joined along an axis is not broadcast.
    found, wanted = [], {a: as_index(n) for a, n in sizes if type(n) is int and n != stretched}
    for x in operands:
        for axis, size in enumerate(x.shape):
            if isinstance(size, int) or axis == but:
                continue
            first = wanted.setdefault(axis - x.ndim, size)
            if not (first - size).is_const and not (first.var and size.var):
                assume.equal(first, size)
                x = as_view(x).slice(axis, 0, as_extent(first))
        found.append(x)
    return found
