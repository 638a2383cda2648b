"""Operators that change only how a tensor is seen, and those that make one from sizes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from registry.workload import te
from registry.workload.scalar import index
from registry.workload.scalar.dtypes import is_float
from registry.workload.scalar.index import Extent, as_extent, as_index, ceil_div, product
from registry.workload.scalar.ranges import bounds
from tuner.graph.data import SMALL, Data, as_view
from tuner.graph.errors import ModelError
from tuner.graph.graph import Assumptions
from tuner.graph.sizes import agree, alike, axis_in, bound, fixed, quotient
from tuner.graph.tensors import alias, derived
from tuner.graph.view import View, compute

_FAR = 2**31 - 1  # Exporters write a slice's open end as this or more.
_FEW = 16  # A dynamic axis is taken to reach an end this close to its start.


def reshaped(x: Data, shape: Sequence[Any]) -> Data:
    if isinstance(x, View) or not all(isinstance(size, int) for size in shape):
        return as_view(x).reshape(shape)
    return x.reshape(shape)


def sliced(x: Data, axis: int, start: Extent, count: Extent, step: int = 1) -> Data:
    if isinstance(x, View) or not (isinstance(start, int) and isinstance(count, int)):
        return as_view(x).slice(axis, start, count, step)
    return x.take(start + step * np.arange(count), axis)


def expanded(x: Data, shape: Sequence[Extent]) -> Data:
    is_fixed = all(isinstance(size, int) for size in shape)
    if isinstance(x, View) or not is_fixed or math.prod(fixed(shape)) > SMALL:
        return as_view(x).expand(shape)
    return np.broadcast_to(x, fixed(shape))


def by_channel(values: Data, rank: int) -> Data:
    return reshaped(values, [product(values.shape), *[1] * (rank - 2)])


def reshape(assume: Assumptions, x: Data, shape: Sequence[Extent]) -> Data:
    """One size may be -1, and a dynamic one may be spelled otherwise than `x` spells it."""
    shape = _in_terms_of(assume, x, shape) if isinstance(x, View) else list(shape)
    count = product(x.shape)
    if -1 in shape:
        rest = _remaining(count, [size for size in shape if size != -1])
        if rest is None or shape.count(-1) > 1:
            raise ModelError(f"the elements of {list(x.shape)} do not fill {shape}")
        shape[shape.index(-1)] = rest
    if product(shape) != count and alike(product(shape), count):
        # As when an axis is cut into windows, which only some sizes allow.
        assume.equal(product(shape), count)
        return View.of(alias(as_view(x).stored(), shape))
    return reshaped(x, shape)


def _remaining(count: Extent, sizes: Sequence[Extent]) -> Extent | None:
    """What -1 stands for beside these sizes. A dynamic count is taken to divide evenly."""
    if (exact := quotient(count, product(sizes))) is not None or isinstance(count, int):
        return exact
    rest = quotient(count, product(size for size in sizes if not isinstance(size, int)))
    scale = product(size for size in sizes if isinstance(size, int))
    return None if rest is None or scale == 0 else as_extent(rest // scale)


def _in_terms_of(assume: Assumptions, x: View, shape: Sequence[Extent]) -> list[Extent]:
    """`shape` with `x`'s own expressions for its sizes: exporters simplify them in their way."""
    if quotient(product(x.shape), product(size for size in shape if size != -1)) is not None:
        return list(shape)
    own: list[Extent] = [n for n in (*x.shape, *x.split_digits().shape) if not isinstance(n, int)]
    own += map(product, itertools.combinations(dict.fromkeys(own), 2))
    found = [
        size if size in own else next((n for n in own if alike(n, size)), size) for size in shape
    ]
    for size, same in zip(shape, found, strict=True):
        assume.equal(size, same)
    return found


def squeeze(assume: Assumptions, x: Data, axes: Sequence[int] | None) -> Data:
    if axes is None:
        axes = [axis for axis, size in enumerate(x.shape) if size == 1]
        for size in x.shape:
            if not isinstance(size, int):
                assume.at_most(2, size)
    dropped = {axis_in(axis, x.ndim) for axis in axes}
    for axis in dropped:
        x = assume.sized(x, axis, 1) if isinstance(x, View) else x
    return reshaped(x, [size for axis, size in enumerate(x.shape) if axis not in dropped])


def unsqueeze(x: Data, axes: Sequence[int]) -> Data:
    shape: list[Extent] = list(x.shape)
    for axis in sorted(axis_in(axis, x.ndim + len(axes)) for axis in axes):
        shape.insert(axis, 1)
    return reshaped(x, shape)


def tile(x: Data, repeats: Sequence[Extent]) -> Data:
    pairs = list(zip(repeats, x.shape, strict=True))
    spaced = reshaped(x, [n for _, size in pairs for n in (1, size)])
    return reshaped(expanded(spaced, [n for p in pairs for n in p]), list(map(product, pairs)))


def slice_axis(
    assume: Assumptions, x: Data, axis: int, start: Extent, end: Extent, step: int = 1
) -> Data:
    """`x[start:end:step]` along an axis."""
    size = x.shape[axis]
    if step == 0:
        raise ModelError("a step must not be 0")
    # Backwards, a start is clamped to the first element and an end to the place before it.
    least, most = (0, size) if step > 0 else (-1, size - 1)
    if isinstance(start, int) and isinstance(end, int) and isinstance(size, int):
        begin, stop = (
            min(max(n + size * (n < 0), low), size - (step < 0))
            for n, low in ((start, 0), (end, least))
        )
        count = len(range(begin, stop, step))
        return sliced(x, axis, begin if count else 0, count, step if count > 1 else 1)
    if step < 0:
        assume.at_most(1, size)
    first, last = _position(assume, start, size, 0, most), _position(assume, end, size, least, most)
    span = as_extent(last - first if step > 0 else first - last)
    if isinstance(span, int):
        span = max(span, 0)
    assume.at_most(0, span)
    step = min(max(step, -_FAR), _FAR)
    return sliced(x, axis, first, as_extent(ceil_div(span, abs(step))), step)


def _position(assume: Assumptions, given: Extent, size: Extent, least: int, most: Extent) -> Extent:
    """An end of a slice. Requiring it to be in range keeps sizes simple, where clamping cannot."""
    if isinstance(given, int) and abs(given) >= _FAR:
        return most if given > 0 else least
    from_end = bounds(given)[1] < 0 or bounds(given)[0] < bounds(given)[1] == 0
    if from_end:
        assume.at_most(given, -1)
    position = as_extent(given + size) if from_end else given
    # Or it is out of range even where every dimension is 1.
    ones = {var.name: 1 for var in as_index(given).vars}
    beyond = isinstance(most, int) and not from_end and bounds(bound(given, ones))[0] > most
    if beyond or (isinstance(given, int) and abs(given) > _FEW):
        return as_extent(
            index.maximum(position, least) if from_end else index.minimum(position, most)
        )
    assume.at_most(max(least, 0), position)
    assume.at_most(position, most)
    return position


def split(assume: Assumptions, x: Data, axis: int, parts: Sequence[Extent] | int) -> list[Data]:
    """Into parts of these sizes, or into so many, of which the last may be smaller."""
    size = x.shape[axis]
    if isinstance(parts, int):
        part = quotient(size, parts) or as_extent(ceil_div(size, parts))
        parts = [part] * (parts - 1) + [as_extent(size - part * (parts - 1))]
    starts = [as_extent(n) for n in itertools.accumulate(parts, initial=0)]
    agree(starts.pop(), size, "the sum of the parts and the size of the axis")
    for part in parts:
        assume.at_most(0, part)
    return [sliced(x, axis, start, part) for start, part in zip(starts, parts, strict=True)]


def depth_to_space(x: View, block: int, blocks_first: bool) -> View:
    """With `blocks_first`, the place in a block is the outer part of a channel's number."""
    n, channels, h, w = x.shape
    c = channels // block**2
    if blocks_first:
        moved = x.reshape([n, block, block, c, h, w]).transpose([0, 3, 4, 1, 5, 2])
    else:
        moved = x.reshape([n, c, block, block, h, w]).transpose([0, 1, 4, 2, 5, 3])
    return moved.reshape([n, c, h * block, w * block])


def space_to_depth(x: View, block: int, blocks_first: bool) -> View:
    n, c, h, w = x.shape
    order = [0, 3, 5, 1, 2, 4] if blocks_first else [0, 1, 3, 5, 2, 4]
    moved = x.reshape([n, c, h // block, block, w // block, block]).transpose(order)
    return moved.reshape([n, c * block**2, h // block, w // block])


def arange(assume: Assumptions, start: Any, limit: Any, step: Any, dtype: str) -> View:
    """Each of the three is a number or a size."""
    if all(isinstance(n, int | float) for n in (start, limit, step)):
        count = math.ceil((limit - start) / step) if is_float(dtype) else -((start - limit) // step)
        count = max(count, 0)
        return View.of(
            derived([count], dtype, [], lambda: np.asarray(start + step * np.arange(count), dtype))
        )
    if any(isinstance(n, float) and not n.is_integer() for n in (start, limit, step)):
        raise ModelError("a range of fractions needs fixed ends")
    start, limit, step = (int(n) if isinstance(n, float) else n for n in (start, limit, step))
    span = as_extent(limit - start if fixed([step])[0] > 0 else start - limit)
    assume.at_most(0, span)
    size = ceil_div(span, abs(step))
    return compute([size], lambda at: te.cast(at[0] * step + start, dtype), "range")
