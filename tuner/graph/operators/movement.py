"""Operators that change only how a tensor is seen, and those that make one from sizes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np

from registry.errors import ModelError
from registry.workload import Tensor, te
from registry.workload.scalar import index
from registry.workload.scalar.dtypes import is_float
from registry.workload.scalar.index import Extent, Index, as_extent, as_index, ceil_div, product
from registry.workload.scalar.ranges import bounds
from registry.workload.scalar.value import Operand, Value, as_value
from tuner.graph import assume
from tuner.graph.data import (
    Data,
    as_view,
    dtype_of,
    expanded,
    reshaped,
    size_array,
    sized,
    sliced,
)
from tuner.graph.exact import known_values, scalars
from tuner.graph.measured import at_least_zero, broadcast_late, measured, signed
from tuner.graph.operators.base import Numbers, Operator, Scalars, Typed
from tuner.graph.quantized import Held, Quantized, shape_of
from tuner.graph.sizes import alike, axis_in, dims_in, fixed, greatest, least, quotient
from tuner.graph.tensors import alias, derived
from tuner.graph.view import View, compute
from tuner.runtime.memory import Array
from tuner.serving.blueprint import bound

_FAR = 2**31 - 1  # Exporters write a slice's open end as this or more.
_LARGE = 10**8  # Some write less, such as 10**9. No dynamic axis is taken to be that long.
_FEW = 16  # A dynamic axis is taken to reach an end this close to its start.


class Identity(Operator, onnx="Identity"):
    moves = True

    def define(self, x: Data) -> Data:
        return x


class Inference(Operator):
    """The identity, where a flag for training must be off."""

    picks = True

    def define(self, x: Data, is_training: Array | None = None) -> Data:
        if is_training is not None and is_training.any():
            raise ModelError("training mode is not supported: export the model for inference")
        return x


class Reshape(Operator):
    """One size may be -1. With `copies_zeros`, a size of 0 stands for the operand's own."""

    copies_zeros: bool = False
    moves = True

    def define(self, x: Data, shape: Scalars) -> Data:
        shape = list(shape)
        for axis, size in enumerate(shape) if self.copies_zeros else ():
            if not isinstance(size, Value):
                shape[axis] = x.shape[axis] if size == 0 else size
            elif axis < x.ndim:
                shape[axis] = te.where(size == 0, x.shape[axis], size)
        return in_shape(x, _sizes_from_data(shape, product(x.shape)))


def _sizes_from_data(shape: Scalars, count: Extent) -> list[Extent]:
    """Unless another size is -1, any that comes from data may be."""
    if not any(isinstance(size, Value) for size in shape):
        return shape
    others = math.prod(map(as_value, shape), start=as_value(-1))
    rest = -1 if any(n == -1 for n in shape if type(n) is int) else count // te.maximum(others, 1)
    return [measured(te.where(n == -1, rest, n)) if isinstance(n, Value) else n for n in shape]


def in_shape(x: Data, shape: Sequence[Extent]) -> Data:
    """A dynamic size may be spelled otherwise than `x` spells it."""
    count, is_late = product(x.shape), assume.is_late(*x.shape, *shape)
    shape = _in_terms_of(x, shape) if isinstance(x, View) and not is_late else list(shape)
    if -1 in shape:
        rest = _remaining(count, others := [size for size in shape if size != -1])
        if rest is None and is_late:
            rest = as_extent(count // greatest(product(others), 1))
        if rest is None or shape.count(-1) > 1:
            raise ModelError(f"the elements of {list(x.shape)} do not fill {shape}")
        shape[shape.index(-1)] = rest
    if product(shape) != count and dims_in([*shape, count]):
        # Only some sizes allow it, as when an axis is cut into windows, or is pooled down to 1.
        wish = f"the elements of {list(x.shape)} to fill {shape}" * is_late
        assume.equal(product(shape), count, wish)
        return View.of(_seen_as(as_view(x).stored(), shape))
    return reshaped(x, shape)


def _seen_as(x: Tensor, shape: Sequence[Extent]) -> Tensor:
    """A constant can take a dynamic shape only once a kernel has copied it."""
    if x.constant and not all(isinstance(size, int) for size in shape):
        x = View.of(x).reshape([product(x.shape)]).slice(0, 0, product(shape)).stored()
    return alias(x, shape)


def _remaining(count: Extent, sizes: Sequence[Extent]) -> Extent | None:
    """What -1 stands for beside these sizes. A dynamic count is taken to divide evenly."""
    if (exact := quotient(count, product(sizes))) is not None or isinstance(count, int):
        return exact
    rest = quotient(count, product(size for size in sizes if not isinstance(size, int)))
    scale = product(size for size in sizes if isinstance(size, int))
    return None if rest is None or scale == 0 else as_extent(rest // scale)


def _in_terms_of(x: View, shape: Sequence[Extent]) -> list[Extent]:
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


class Flatten(Operator, onnx="Flatten"):
    axis: int = 1
    moves = True

    def define(self, x: Data) -> Data:
        return reshaped(x, [product(x.shape[: self.axis]), product(x.shape[self.axis :])])


class Squeeze(Operator):
    moves = True

    def define(self, x: Data, axes: Numbers | None = None) -> Data:
        if axes is None:
            axes = [axis for axis, size in enumerate(x.shape) if size == 1]
            for size in x.shape:
                if assume.is_late(size):
                    wish = f"{size} not to be 1, since it names no axes and a rank cannot change"
                    assume.at_most(least(size, 1) * 2, size, wish)
                elif not isinstance(size, int):
                    assume.at_most(2, size)
        dropped = {axis_in(axis, x.ndim) for axis in axes}
        for axis in dropped:
            x = sized(x, axis, 1) if isinstance(x, View) else x
        return reshaped(x, [size for axis, size in enumerate(x.shape) if axis not in dropped])


class Unsqueeze(Operator):
    moves = True

    def define(self, x: Data, axes: Numbers) -> Data:
        shape: list[Extent] = list(x.shape)
        for axis in sorted(axis_in(axis, x.ndim + len(axes)) for axis in axes):
            shape.insert(axis, 1)
        return reshaped(x, shape)


class Transpose(Operator):
    """By default it reverses the axes."""

    order: tuple[int, ...] | None = None
    moves = True

    def commutes_with_scaling(self, x: Quantized) -> bool:
        return False  # It takes the scales along.

    def axes(self, rank: int) -> Sequence[int]:
        return range(rank)[::-1] if self.order is None else self.order

    def define(self, x: Held) -> Held:
        order = list(self.axes(rank := len(shape_of(x))))
        if sorted(order) != list(range(rank)):
            raise ModelError(f"{order} is not an order of {rank} axes")
        return x.transpose(order)


class SwapLastAxes(Transpose):
    """For a product, which reads a weight as it lies."""

    folds = False

    def axes(self, rank: int) -> Sequence[int]:
        return [*range(rank - 2), rank - 1, rank - 2] if rank > 1 else range(rank)

    def define(self, x: Held) -> Held:
        return super().define(x if isinstance(x, Quantized) else as_view(x))


class MoveFirstAxis(Transpose):
    to: int = 0

    def axes(self, rank: int) -> Sequence[int]:
        others, place = range(1, rank), axis_in(self.to, rank)
        return [*others[:place], 0, *others[place:]]


class Expand(Operator, onnx="Expand"):
    moves = True

    def define(self, x: Data, shape: Numbers) -> Data:
        (x,), (wanted,) = broadcast_late([x], tuple(shape))
        return expanded(x, assume.broadcast(x.shape, wanted))


class Tile(Operator, onnx="Tile"):
    moves = True

    def define(self, x: Data, repeats: Numbers) -> Data:
        pairs = list(zip(repeats, x.shape, strict=True))
        spaced = reshaped(x, [n for _, size in pairs for n in (1, size)])
        return reshaped(expanded(spaced, [n for p in pairs for n in p]), list(map(product, pairs)))


class Slice(Operator):
    moves = True

    def define(
        self,
        x: Data,
        starts: Scalars,
        ends: Scalars,
        axes: Numbers | None = None,
        steps: Scalars | None = None,
    ) -> Data:
        each = axes or range(len(starts)), starts, ends, steps or [1] * len(starts)
        for axis, start, end, step in zip(*each, strict=True):
            size = x.shape[axis := axis_in(axis, x.ndim)]
            from_data = any(isinstance(n, Value) for n in (start, end, step))
            if from_data or assume.is_late(size, start, end):
                x = sliced(x, axis, *_late_slice(size, start, end, step))
            else:
                x = _slice(x, axis, start, end, fixed([step])[0])
        return x


def _late_slice(size: Extent, *given: Extent | Value) -> tuple[Extent, Extent, Extent]:
    """The first position, the count and the step. The ends are clamped, and not required to be in
    range: by sizes if their signs are known, or else in a kernel."""
    start, end, step = (min(max(n, -_FAR), _FAR) if type(n) is int else n for n in given)
    if isinstance(start, Value) or isinstance(end, Value) or not isinstance(step, int):
        return _slice_from_data(size, as_value(start), as_value(end), step)
    if step < 1 or any(bounds(n)[0] < 0 <= bounds(n)[1] for n in (start, end)):
        return _slice_from_data(size, as_value(start), as_value(end), step)
    if not isinstance(start, int) and as_extent(end - start) == 1 and bounds(start)[0] >= 0:
        assume.at_most(end, size)  # A loop takes one row at a time, which keeps its size of 1.
        return start, 1, 1
    first = start if bounds(start)[0] >= 0 else greatest(start + size, 0)
    last = end + size if bounds(end)[1] < 0 else size if end == _FAR else least(end, size)
    return first, as_extent(ceil_div(greatest(as_extent(last - first), 0), step)), step


def _slice_from_data(
    size: Extent, start: Value, end: Value, step: Extent | Value
) -> tuple[Extent, Extent, Extent]:
    if type(step) is int and step == 0:
        raise ModelError("a step must not be 0")
    stride = te.minimum(te.maximum(te.cast(step, "int64"), -_FAR), _FAR)
    back = te.where(stride < 0, 1, 0)

    def place(given: Value, lowest: Operand) -> Value:
        counted = te.where(given < 0, te.cast(given, "int64") + size, given)
        return te.minimum(te.maximum(counted, lowest), size - back)

    first = place(start, 0)
    span = (place(end, -back) - first) * (1 - 2 * back)
    count = te.maximum(span + abs(stride) - 1, 0) // te.maximum(abs(stride), 1)
    count = te.where(stride == 0, -1, count)  # That is no size, so the call fails.
    return (
        at_least_zero(first),
        measured(count),
        signed(stride) if isinstance(step, Value) else step,
    )


def _slice(x: Data, axis: int, start: Extent, end: Extent, step: int) -> Data:
    """`x[start:end:step]` along an axis."""
    size = x.shape[axis]
    if step == 0:
        raise ModelError("a step must not be 0")
    # Backwards, a start is clamped to the first element and an end to the place before it.
    lowest, most = (0, size) if step > 0 else (-1, size - 1)
    if isinstance(start, int) and isinstance(end, int) and isinstance(size, int):
        begin, stop = (
            min(max(n + size * (n < 0), low), size - (step < 0))
            for n, low in ((start, 0), (end, lowest))
        )
        count = len(range(begin, stop, step))
        return sliced(x, axis, begin if count else 0, count, step if count > 1 else 1)
    if step < 0:
        assume.at_most(1, size)
    first, last = _position(start, size, 0, most), _position(end, size, lowest, most)
    span = as_extent(last - first if step > 0 else first - last)
    if isinstance(span, int):
        span = max(span, 0)
    assume.at_most(0, span)
    step = min(max(step, -_FAR), _FAR)
    return sliced(x, axis, first, as_extent(ceil_div(span, abs(step))), step)


def _position(given: Extent, size: Extent, lowest: int, most: Extent) -> Extent:
    """An end of a slice. Requiring it to be in range keeps sizes simple, where clamping cannot."""
    if isinstance(given, int) and abs(given) >= _LARGE:
        if abs(given) < _FAR:
            assume.at_most(size, abs(given) - 1)
        return most if given > 0 else lowest
    from_end = bounds(given)[1] < 0 or bounds(given)[0] < bounds(given)[1] == 0
    if from_end:
        assume.at_most(given, -1)
    position = as_extent(given + size) if from_end else given
    # Or it is out of range even where every dimension is 1.
    ones = {var.name: 1 for var in as_index(given).vars}
    beyond = isinstance(most, int) and not from_end and bounds(bound(given, ones))[0] > most
    if beyond or (isinstance(given, int) and abs(given) > _FEW):
        return as_extent(
            index.maximum(position, lowest) if from_end else index.minimum(position, most)
        )
    assume.at_most(max(lowest, 0), position)
    assume.at_most(position, most)
    return position


class Split(Operator):
    """Into parts of the sizes that are given. Or else into `count`, of which the last may be
    smaller, or into parts in the proportions of `shares`."""

    axis: int = 0
    count: int = 0
    shares: tuple[int, ...] = ()
    moves = True

    def define(self, x: Data, parts: Numbers | None = None) -> list[Data]:
        size = x.shape[axis := axis_in(self.axis, x.ndim)]
        if self.shares:
            parts = [size // sum(self.shares) * n for n in self.shares]
        elif parts is None:
            part = quotient(size, self.count) or as_extent(ceil_div(size, self.count))
            parts = [part] * (self.count - 1) + [as_extent(size - part * (self.count - 1))]
        starts = [as_extent(n) for n in itertools.accumulate(parts, initial=0)]
        if assume.is_late(total := starts.pop(), size):
            assume.equal(total, size, f"parts whose sum {total} is the size {size} of the axis")
        else:
            assume.same(total, size, "the sum of the parts and the size of the axis")
        for part in parts:
            assume.at_most(0, part)
        return [sliced(x, axis, start, part) for start, part in zip(starts, parts, strict=True)]


class DepthToSpace(Operator):
    """With `blocks_first`, the place in a block is the outer part of a channel's number."""

    block: int
    blocks_first: bool
    moves = True

    def define(self, x: View) -> View:
        (n, channels, h, w), block = x.shape, self.block
        c = channels // block**2
        if self.blocks_first:
            moved = x.reshape([n, block, block, c, h, w]).transpose([0, 3, 4, 1, 5, 2])
        else:
            moved = x.reshape([n, c, block, block, h, w]).transpose([0, 1, 4, 2, 5, 3])
        return moved.reshape([n, c, h * block, w * block])


class SpaceToDepth(DepthToSpace):
    def define(self, x: View) -> View:
        (n, c, h, w), block = x.shape, self.block
        order = [0, 3, 5, 1, 2, 4] if self.blocks_first else [0, 1, 3, 5, 2, 4]
        moved = x.reshape([n, c, h // block, block, w // block, block]).transpose(order)
        return moved.reshape([n, c * block**2, h // block, w // block])


class ShapeOf(Operator, onnx="Shape"):
    start: int = 0
    end: int | None = None
    typed_by = (None,)

    def define(self, x: Held) -> Data:
        return size_array(shape_of(x)[self.start : self.end])


class SizeOf(Operator, onnx="Size"):
    typed_by = (None,)

    def define(self, x: Held) -> Data:
        return size_array([product(shape_of(x))], ())


class EyeLike(Operator):
    k: int
    dtype: str | None
    typed_by = (None,)

    def define(self, x: Typed) -> View:
        dtype = self.dtype or x.dtype
        return compute(shape_of(x.held), lambda at: te.cast(at[1] - at[0] == self.k, dtype), "eye")


class Range(Operator):
    """Each of its three operands has one element."""

    def define(self, first: Data, limits: Scalars, steps: Scalars) -> View:
        known = known_values(first)
        (start,), (limit,), (step,) = scalars(first if known is None else known), limits, steps
        dtype, given = dtype_of(first), (start, limit, step)
        if all(isinstance(n, int | float) for n in (start, limit, step)):
            span = limit - start
            count = max(math.ceil(span / step) if is_float(dtype) else -(-span // step), 0)
            return View.of(
                derived(
                    [count], dtype, [], lambda: np.asarray(start + step * np.arange(count), dtype)
                )
            )
        has_fractions = any(isinstance(n, float) and not n.is_integer() for n in given)
        if has_fractions or isinstance(step, Index) or any(isinstance(n, Value) for n in given):
            return _range_from_data(*given, dtype)
        start, limit, step = (int(n) if isinstance(n, float) else n for n in given)
        span = as_extent(limit - start if step > 0 else start - limit)
        span = greatest(span, 0) if assume.is_late(span) else span
        assume.at_most(0, span)
        size = ceil_div(span, abs(step))
        return compute([size], lambda at: te.cast(at[0] * step + start, dtype), "range")


def _range_from_data(start: Operand, limit: Operand, step: Operand, dtype: str) -> View:
    wide = "int64" if not is_float(dtype) else "float64" if dtype == "float64" else "float32"
    first, stride = te.cast(start, wide), te.cast(step, wide)
    back, divisor = first - te.cast(limit, wide), te.where(stride == 0, 1, stride)
    count = -te.floor(back / divisor) if is_float(dtype) else -(back // divisor)
    count = te.cast(te.minimum(te.maximum(count, 0), 2**62), "int64")
    size = measured(te.where(stride == 0, -1, count))  # That is no size, so the call fails.
    return compute(
        [size], lambda at: te.cast(te.cast(at[0], wide) * stride + first, dtype), "range"
    )
