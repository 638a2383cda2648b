"""Operators that change only how a tensor is seen, and those that make or measure one."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from registry.workload import te
from registry.workload.scalar import index
from registry.workload.scalar.dtypes import is_float
from registry.workload.scalar.index import Extent, as_extent, ceil_div, product
from registry.workload.scalar.ranges import bounds
from tuner.frontends.onnx.node import (
    SMALL,
    Call,
    Converter,
    Data,
    as_view,
    axis_in,
    dtype_named,
    dtype_of,
    size_array,
)
from tuner.graph.errors import ModelError
from tuner.graph.sizes import agree, alike, broadcast, fixed, quotient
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


def _reshape(call: Call) -> Data:
    x, shape = call.data(0), call.needed(1)
    if not call.attribute("allowzero", 0):
        shape = [x.shape[axis] if size == 0 else size for axis, size in enumerate(shape)]
    if isinstance(x, View):
        shape = _in_terms_of(call, x, shape)
    count = product(x.shape)
    if -1 in shape:
        rest = _remaining(count, [size for size in shape if size != -1])
        if rest is None or shape.count(-1) > 1:
            raise ModelError(f"the elements of {list(x.shape)} do not fill {shape}")
        shape[shape.index(-1)] = rest
    if product(shape) != count and alike(product(shape), count):
        # As when an axis is cut into windows, which only some sizes allow.
        call.require_equal(product(shape), count)
        return View.of(alias(as_view(x).stored(), shape))
    return reshaped(x, shape)


def _remaining(count: Extent, sizes: Sequence[Extent]) -> Extent | None:
    """What -1 stands for beside these sizes. A dynamic count is taken to divide evenly."""
    if (exact := quotient(count, product(sizes))) is not None or isinstance(count, int):
        return exact
    rest = quotient(count, product(size for size in sizes if not isinstance(size, int)))
    scale = product(size for size in sizes if isinstance(size, int))
    return None if rest is None or scale == 0 else as_extent(rest // scale)


def _in_terms_of(call: Call, x: View, shape: Sequence[Extent]) -> list[Extent]:
    """`shape` with `x`'s own expressions for its sizes: exporters simplify them in their way."""
    if quotient(product(x.shape), product(size for size in shape if size != -1)) is not None:
        return list(shape)
    own: list[Extent] = [n for n in (*x.shape, *x.split_digits().shape) if not isinstance(n, int)]
    own += map(product, itertools.combinations(dict.fromkeys(own), 2))
    found = [
        size if size in own else next((n for n in own if alike(n, size)), size) for size in shape
    ]
    for size, same in zip(shape, found, strict=True):
        call.require_equal(size, same)
    return found


def _flatten(call: Call) -> Data:
    x, axis = call.data(0), call.attribute("axis", 1)
    return reshaped(x, [product(x.shape[:axis]), product(x.shape[axis:])])


def _squeeze(call: Call) -> Data:
    x, axes = call.data(0), call.sizes(1, "axes")
    if axes is None:
        axes = [axis for axis, size in enumerate(x.shape) if size == 1]
        for size in x.shape:
            if not isinstance(size, int):
                call.require(2, size)
    dropped = {axis_in(axis, x.ndim) for axis in axes}
    for axis in dropped:
        x = call.sized(x, axis, 1) if isinstance(x, View) else x
    return reshaped(x, [size for axis, size in enumerate(x.shape) if axis not in dropped])


def _unsqueeze(call: Call) -> Data:
    x, axes = call.data(0), call.needed(1, "axes")
    shape: list[Extent] = list(x.shape)
    for axis in sorted(axis_in(axis, x.ndim + len(axes)) for axis in axes):
        shape.insert(axis, 1)
    return reshaped(x, shape)


def _transpose(call: Call) -> Data:
    x = call.data(0)
    order = list(call.attribute("perm", range(x.ndim)[::-1]))
    if sorted(order) != list(range(x.ndim)):
        raise ModelError(f"{order} is not an order of {x.ndim} axes")
    return x.transpose(order)


def _expanded(x: Data, shape: Sequence[Extent]) -> Data:
    if isinstance(x, View) or not all(isinstance(size, int) for size in shape):
        return as_view(x).expand(shape)
    if math.prod(fixed(shape)) > SMALL:
        return as_view(x).expand(shape)
    return np.broadcast_to(x, fixed(shape))


def _expand(call: Call) -> Data:
    return _expanded(call.data(0), broadcast(call.data(0).shape, call.needed(1)))


def _tile(call: Call) -> Data:
    x = call.data(0)
    pairs = list(zip(call.needed(1), x.shape, strict=True))
    spaced = reshaped(x, [n for _, size in pairs for n in (1, size)])
    return reshaped(_expanded(spaced, [n for p in pairs for n in p]), list(map(product, pairs)))


def _slice(call: Call) -> Data:
    x, starts, ends = call.data(0), call.needed(1), call.needed(2)
    axes, steps = call.sizes(3) or range(len(starts)), call.sizes(4) or [1] * len(starts)
    for start, end, axis, step in zip(starts, ends, axes, fixed(steps), strict=True):
        axis = axis_in(axis, x.ndim)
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
            x = sliced(x, axis, begin if count else 0, count, step if count > 1 else 1)
            continue
        if step < 0:
            call.require(1, size)
        first, last = _position(call, start, size, 0, most), _position(call, end, size, least, most)
        span = as_extent(last - first if step > 0 else first - last)
        if isinstance(span, int):
            span = max(span, 0)
        call.require(0, span)
        step = min(max(step, -_FAR), _FAR)
        x = sliced(x, axis, first, as_extent(ceil_div(span, abs(step))), step)
    return x


def _position(call: Call, given: Extent, size: Extent, least: int, most: Extent) -> Extent:
    """An end of a slice. Requiring it to be in range keeps sizes simple, where clamping cannot."""
    if isinstance(given, int) and abs(given) >= _FAR:
        return most if given > 0 else least
    from_end = bounds(given)[1] < 0 or bounds(given)[0] < bounds(given)[1] == 0
    if from_end:
        call.require(given, -1)
    position = as_extent(given + size) if from_end else given
    if isinstance(given, int) and abs(given) > _FEW:
        return as_extent(
            index.maximum(position, least) if from_end else index.minimum(position, most)
        )
    call.require(max(least, 0), position)
    call.require(position, most)
    return position


def _split(call: Call) -> list[Data]:
    x, count = call.data(0), len(call.node.outputs)
    axis = axis_in(call.attribute("axis", 0), x.ndim)
    size, parts = x.shape[axis], call.sizes(1, "split")
    if parts is None:
        part = quotient(size, count) or as_extent(ceil_div(size, count))
        parts = [part] * (count - 1) + [as_extent(size - part * (count - 1))]
    starts = [as_extent(n) for n in itertools.accumulate(parts, initial=0)]
    agree(starts.pop(), size, "the sum of the parts and the size of the axis")
    for part in parts:
        call.require(0, part)
    return [sliced(x, axis, start, part) for start, part in zip(starts, parts, strict=True)]


def _depth_to_space(call: Call) -> View:
    x, block = call.view(0), call.attribute("blocksize")
    n, channels, h, w = x.shape
    c = channels // block**2
    if call.only("mode", "DCR", "CRD") == "DCR":
        moved = x.reshape([n, block, block, c, h, w]).transpose([0, 3, 4, 1, 5, 2])
    else:
        moved = x.reshape([n, c, block, block, h, w]).transpose([0, 1, 4, 2, 5, 3])
    return moved.reshape([n, c, h * block, w * block])


def _space_to_depth(call: Call) -> View:
    x, block = call.view(0), call.attribute("blocksize")
    n, c, h, w = x.shape
    order = [0, 3, 5, 1, 2, 4] if call.only("mode", "DCR", "CRD") == "DCR" else [0, 1, 3, 5, 2, 4]
    moved = x.reshape([n, c, h // block, block, w // block, block]).transpose(order)
    return moved.reshape([n, c * block**2, h // block, w // block])


def _shape(call: Call) -> Data:
    return size_array(call.data(0).shape[call.attribute("start", 0) : call.attribute("end", None)])


def _constant(call: Call) -> Data:
    for name, value in call.node.attributes.items():
        if name.startswith(("value_int", "value_float")):
            return np.array(value, "int64" if "int" in name else "float32")
    raise ModelError("only dense numbers are supported")


def _constant_of_shape(call: Call) -> Data:
    return _expanded(call.attribute("value", np.zeros((), "float32")).reshape(()), call.needed(0))


def _eye_like(call: Call) -> View:
    x, k = call.data(0), call.attribute("k", 0)
    dtype = dtype_named(code) if (code := call.attribute("dtype", None)) else dtype_of(x)
    return compute(x.shape, lambda at: te.cast(at[1] - at[0] == k, dtype), "eye")


def _range(call: Call) -> Data:
    (start,), (limit,), (step,) = map(call.needed, range(3))
    dtype = dtype_of(call.data(0))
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
    call.require(0, span)
    size = ceil_div(span, abs(step))
    return compute([size], lambda at: te.cast(at[0] * step + start, dtype), "range")


OPERATORS: dict[str, Converter] = {
    "Constant": _constant,
    "ConstantOfShape": _constant_of_shape,
    "DepthToSpace": _depth_to_space,
    "Expand": _expand,
    "EyeLike": _eye_like,
    "Flatten": _flatten,
    "Identity": lambda call: call.data(0),
    "Range": _range,
    "Reshape": _reshape,
    "Shape": _shape,
    "Size": lambda call: size_array([product(call.data(0).shape)], ()),
    "Slice": _slice,
    "SpaceToDepth": _space_to_depth,
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Transpose": _transpose,
    "Unsqueeze": _unsqueeze,
}
