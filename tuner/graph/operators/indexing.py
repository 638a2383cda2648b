"""Operators that copy elements from computed positions: joins, gathers and pads."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal, TypeAlias

import numpy as np

from registry.errors import ModelError
from registry.workload import ops, te
from registry.workload.ops import joining
from registry.workload.scalar.dtypes import is_half
from registry.workload.scalar.index import Extent, as_extent
from registry.workload.scalar.ranges import bounds
from registry.workload.scalar.value import Operand, Value
from tuner.graph import assume
from tuner.graph.data import (
    SMALL,
    Data,
    as_array,
    as_view,
    folded,
    matched,
    reshaped,
    size_array,
    sliced,
)
from tuner.graph.operators import checks
from tuner.graph.operators.base import Numbers, Offsets, Operator, Typed
from tuner.graph.pointwise import MOST_OPERANDS, cast
from tuner.graph.quantized import Quantized, real
from tuner.graph.sizes import axis_in, fixed, greatest
from tuner.graph.tensors import derived
from tuner.graph.view import View, compute
from tuner.runtime.memory import Array

_MOST_JOINED = 1 << 20


class Concat(Operator):
    """If it `stays_narrow`, a join of 16 bits is made in them, so that a cache grows in place."""

    axis: int
    stays_narrow: bool = False
    picks = True

    def define(self, *parts: Typed) -> Data:
        held, dtype = [x.held for x in parts], parts[0].dtype
        is_stored = any(isinstance(x, View) and x.dtype == dtype for x in held)
        if self.stays_narrow and is_half(dtype) and is_stored:
            given = [folded(cast(real(x) if isinstance(x, Quantized) else x, dtype)) for x in held]
        else:
            given = list(map(real, held))
        return concat(given, axis_in(self.axis, given[0].ndim))


def concat(parts: Sequence[Data], axis: int) -> Data:
    given = matched(parts, but=axis)
    arrays = [x for x in given if not isinstance(x, View)]
    if len(arrays) == len(given) and sum(x.size for x in arrays) <= _MOST_JOINED:
        return np.concatenate(arrays, axis)
    for x in given:
        for position, (a, b) in enumerate(zip(given[0].shape, x.shape, strict=True)):
            if position != axis:
                assume.same(a, b, f"the sizes of axis {position}")
    filled = [as_view(x).simple() for x in given if x.shape[axis] != 0]
    return _joined(filled or [as_view(parts[0])], axis)


def _joined(parts: Sequence[View], axis: int) -> View:
    if len(parts) == 1:
        return parts[0]
    shape = joining.joined_shape(parts, axis)
    if all(x.base.constant and all(isinstance(size, int) for size in x.shape) for x in parts):

        def join(*arrays: Array) -> Array:
            shaped = (a.reshape(fixed(x.shape)) for a, x in zip(arrays, parts, strict=True))
            return np.concatenate(list(shaped), axis)

        return View.of(derived(shape, parts[0].dtype, [x.stored() for x in parts], join))
    if len(parts) > MOST_OPERANDS:
        groups = (parts[n : n + MOST_OPERANDS] for n in range(0, len(parts), MOST_OPERANDS))
        return _joined([_joined(group, axis) for group in groups], axis)

    lead = next((x for x in parts if not x.base.constant), parts[0])
    return compute(shape, lambda at: joining.joined(parts, axis, at), "concat", lead.order)


# Kernels count a negative index from the end, and check only those whose elements they need, as
# ONNX allows. PyTorch checks them all, and some of its operators refuse negative ones.
IndexCheck: TypeAlias = Literal["none", "in range", "not negative"]


def check_indices(indices: Data, size: Extent, how: IndexCheck) -> None:
    if how != "none":
        wraps, node = how == "in range", assume.current().node
        message = f"an index of {node!r} is out of range" + " or negative" * (not wraps)
        checks.require_all(message, lambda i: (i >= (-size if wraps else 0)) & (i < size), indices)


class Take(Operator):
    """As `numpy.take`."""

    axis: int = 0
    check: IndexCheck = "none"
    moves = True

    def define(self, x: Data, indices: Data) -> Data:
        check_indices(indices, x.shape[axis := axis_in(self.axis, x.ndim)], self.check)
        return _take(x, indices, axis)


def _take(x: Data, indices: Data, axis: int) -> Data:
    if not isinstance(indices, View) and indices.size == 1:
        place = size_array([indices.item()]).item()
        place = as_extent(place + x.shape[axis]) if bounds(place)[1] < 0 else place
        may_wrap = assume.is_late(place) and bounds(place)[0] < 0
        assume.at_most(-x.shape[axis] if may_wrap else 0, place)
        assume.at_most(place + 1, x.shape[axis])
        place = as_extent(place % greatest(x.shape[axis], 1)) if may_wrap else place
        shape = [*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]]
        return reshaped(sliced(x, axis, place, 1), shape)
    known = isinstance(indices, np.ndarray) and indices.dtype != object
    if known and not isinstance(x, View) and x.size * math.prod(fixed(indices.shape)) <= SMALL**2:
        places = as_array(indices)
        if places.size and not -x.shape[axis] <= places.min() <= places.max() < x.shape[axis]:
            raise ModelError(f"a constant index is out of range for an axis of {x.shape[axis]}")
        return np.asarray(x.take(places, axis))
    return View.of(ops.take(as_view(x).tensor(), as_view(indices).tensor(), axis))


class TakeAlongAxis(Take):
    def define(self, source: View, indices: View) -> View:  # type: ignore[override]
        check_indices(indices, source.shape[axis := axis_in(self.axis, source.ndim)], self.check)
        x, indices = source.tensor(), indices.simple()

        def element(at: list[Value]) -> Value:
            # Read as data, a position that cannot be proved in range is checked at run time.
            places = [
                i if a == b or isinstance(a - b, int) else te.cast(te.cast(i, "int32"), "int64")
                for i, a, b in zip(at, x.shape, indices.shape, strict=True)
            ]
            return x[*places[:axis], indices[at], *places[axis + 1 :]]

        return compute(indices.shape, element, "gather")


class Gather(Operator, onnx="GatherND"):
    """The last axis of the indices holds positions, along the axes after the first `batch_dims`."""

    batch_dims: int = 0
    moves = True

    def define(self, source: View, indices: View) -> View:
        x, indices, batch = source.tensor(), indices.simple(), self.batch_dims
        outer, (depth,) = indices.ndim - 1, fixed(indices.shape[-1:])

        def element(at: list[Value]) -> Value:
            return x[*at[:batch], *(indices[[*at[:outer], n]] for n in range(depth)), *at[outer:]]

        return compute([*indices.shape[:-1], *x.shape[batch + depth :]], element, "gather")


class Pick(Operator):
    """NumPy's indexing, with an operand for each of `axes` and its check."""

    axes: tuple[int, ...]
    checks: tuple[IndexCheck, ...]
    picks = True

    def define(self, source: View, *indices: View) -> View:
        for axis, index, how in zip(self.axes, indices, self.checks, strict=True):
            check_indices(index, source.shape[axis], how)
        x, axes = source.tensor(), self.axes
        shape = assume.broadcast(*(index.shape for index in indices))
        places = {a: index.simple().expand(shape) for a, index in zip(axes, indices, strict=True)}
        # Their common axes stand where they stood if they are neighbours, or else come first.
        first = axes[0] if axes[-1] - axes[0] < len(axes) else 0
        kept, end = [n for a, n in enumerate(x.shape) if a not in places], first + len(shape)

        def element(at: list[Value]) -> Value:
            own, rest = at[first:end], iter([*at[:first], *at[end:]])
            return x[*(places[a][own] if a in places else next(rest) for a in range(source.ndim))]

        return compute([*kept[:first], *shape, *kept[first:]], element, "gather")


class OneHot(Operator, onnx="OneHot"):
    """`values` has the cold one, then the hot one."""

    axis: int = -1
    typed_by = (2,)

    def define(self, indices: View, depths: Numbers, values: View) -> View:
        (depth,) = (int(n) if type(n) is float else n for n in depths)
        indices, values, axis = (
            indices.simple(),
            values.simple(),
            axis_in(self.axis, indices.ndim + 1),
        )

        def element(at: list[Value]) -> Value:
            hot = te.cast(indices[[*at[:axis], *at[axis + 1 :]]], "int64")
            return te.where((hot == at[axis]) | (hot == at[axis] - depth), values[[1]], values[[0]])

        return compute([*indices.shape[:axis], depth, *indices.shape[axis:]], element, "one_hot")


def padded(x: View, pads: Sequence[Sequence[Extent]], fill: Operand, order: Sequence[int]) -> View:
    """`x` with `fill` around it. `pads` has a pair for each axis."""
    shape = joining.padded_shape(x, pads)
    return compute(shape, lambda at: joining.filled(x, pads, fill, at), "pad", order)


class Pad(Operator):
    """`amounts` has those before each of `axes`, and then those after. `value` is by default 0."""

    mode: Literal["constant", "edge", "reflect", "wrap"] = "constant"
    picks = True

    def define(
        self, x: View, amounts: Offsets, value: Data | None = None, axes: Numbers | None = None
    ) -> View:
        if all(n == 0 for n in amounts):
            return x
        x, axes = x.simple(), axes or list(range(x.ndim))
        pads: list[Sequence[Extent]] = [(0, 0)] * x.ndim
        for axis, *pair in zip(axes, amounts[: len(axes)], amounts[len(axes) :], strict=True):
            pads[axis_in(axis, x.ndim)] = pair
        if self.mode == "constant":
            given = np.zeros((), x.dtype) if value is None else value
            fill = given.reshape(()).simple()[[]] if isinstance(given, View) else given.item()
            return padded(x, pads, fill, x.order)
        # Negative amounts crop before anything is repeated.
        for axis, (first, last) in enumerate(pads):
            before, after = (greatest(as_extent(-n), 0) for n in (first, last))
            x = x.slice(axis, before, as_extent(x.shape[axis] - before - after))
            pads[axis] = (as_extent(first + before), as_extent(last + after))
            if any(n != 0 for n in pads[axis]):
                assume.at_most(1, x.shape[axis])
        shape = joining.padded_shape(x, pads)
        return compute(shape, lambda at: joining.repeated(x, pads, self.mode, at), "pad", x.order)


class ReverseSequences(Operator, onnx="ReverseSequence"):
    """The first so many elements of each sequence, as its length says."""

    batch_axis: int = 1
    time_axis: int = 0
    picks = True

    def define(self, source: View, lengths: View) -> View:
        batch, time = (axis_in(axis, source.ndim) for axis in (self.batch_axis, self.time_axis))
        assume.same(source.shape[batch], lengths.shape[0], "the batch sizes")
        x, lengths = source.tensor(), lengths.simple()

        def element(at: list[Value]) -> Value:
            length, i = lengths[[at[batch]]], at[time]
            return x[*at[:time], te.where(i < length, length - 1 - i, i), *at[time + 1 :]]

        return compute(x.shape, element, "gather")


class Triangle(Operator, onnx="Trilu"):
    upper: bool = True
    picks = True

    def define(self, x: View, diagonal: Offsets | None = None) -> View:
        x, (k,) = x.simple(), diagonal or [0]

        def element(at: list[Value]) -> Value:
            kept = at[-1] - at[-2] >= k if self.upper else at[-1] - at[-2] <= k
            return te.where(kept, x[at], te.cast(0, x.dtype))

        return compute(x.shape, element, "trilu", x.order)
