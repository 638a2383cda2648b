"""Operators that copy elements from computed positions: joins, gathers and pads."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np

from registry.workload import ops, te
from registry.workload.ops import joining
from registry.workload.scalar.index import Extent, as_extent
from registry.workload.scalar.ranges import bounds
from registry.workload.scalar.value import Operand, Value
from tuner.graph.data import SMALL, Data, as_array, as_view, size_array
from tuner.graph.errors import ModelError
from tuner.graph.graph import Assumptions
from tuner.graph.ops import movement
from tuner.graph.ops.pointwise import MOST_OPERANDS
from tuner.graph.sizes import agree, broadcast, fixed
from tuner.graph.tensors import derived, require_proportion
from tuner.graph.view import View, compute
from tuner.runtime.memory import Array

_MOST_JOINED = 1 << 20


def concat(assume: Assumptions, parts: Sequence[Data], axis: int) -> Data:
    given = assume.matched(parts, but=axis)
    arrays = [x for x in given if not isinstance(x, View)]
    if len(arrays) == len(given) and sum(x.size for x in arrays) <= _MOST_JOINED:
        return np.concatenate(arrays, axis)
    for x in given:
        for position, (a, b) in enumerate(zip(given[0].shape, x.shape, strict=True)):
            if position != axis:
                agree(a, b, f"the sizes of axis {position}")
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


def take(assume: Assumptions, x: Data, indices: Data, axis: int) -> Data:
    if not isinstance(indices, View) and indices.size == 1:
        place = size_array([indices.item()]).item()
        place = as_extent(place + x.shape[axis]) if bounds(place)[1] < 0 else place
        assume.at_most(0, place)
        assume.at_most(place + 1, x.shape[axis])
        shape = [*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]]
        return movement.reshaped(movement.sliced(x, axis, place, 1), shape)
    known = isinstance(indices, np.ndarray) and indices.dtype != object
    if known and not isinstance(x, View) and x.size * math.prod(fixed(indices.shape)) <= SMALL**2:
        places = as_array(indices)
        if places.size and not -x.shape[axis] <= places.min() <= places.max() < x.shape[axis]:
            raise ModelError(f"a constant index is out of range for an axis of {x.shape[axis]}")
        return np.asarray(x.take(places, axis))
    return View.of(ops.take(as_view(x).tensor(), as_view(indices).tensor(), axis))


def take_along_axis(source: View, indices: View, axis: int) -> View:
    x, indices = source.tensor(), indices.simple()

    def element(at: list[Value]) -> Value:
        # Read as data, a position that cannot be proved in range is checked at run time.
        places = [
            i if a == b or isinstance(a - b, int) else te.cast(te.cast(i, "int32"), "int64")
            for i, a, b in zip(at, x.shape, indices.shape, strict=True)
        ]
        return x[*places[:axis], indices[at], *places[axis + 1 :]]

    return compute(indices.shape, element, "gather")


def gather(source: View, indices: View, batch: int = 0) -> View:
    """The last axis of `indices` holds positions, along the axes after the first `batch`."""
    x, indices = source.tensor(), indices.simple()
    outer, (depth,) = indices.ndim - 1, fixed(indices.shape[-1:])

    def element(at: list[Value]) -> Value:
        return x[*at[:batch], *(indices[[*at[:outer], n]] for n in range(depth)), *at[outer:]]

    return compute([*indices.shape[:-1], *x.shape[batch + depth :]], element, "gather")


def pick(source: View, indices: Mapping[int, View]) -> View:
    """NumPy's indexing with an array for each of some axes."""
    x, axes = source.tensor(), sorted(indices)
    shape = broadcast(*(index.shape for index in indices.values()))
    places = {axis: index.simple().expand(shape) for axis, index in indices.items()}
    # Their common axes stand where they stood if they are neighbours, and otherwise come first.
    first = axes[0] if axes[-1] - axes[0] < len(axes) else 0
    kept = [size for axis, size in enumerate(x.shape) if axis not in indices]

    def element(at: list[Value]) -> Value:
        own, rest = at[first : first + len(shape)], iter([*at[:first], *at[first + len(shape) :]])
        return x[tuple(places[a][own] if a in places else next(rest) for a in range(source.ndim))]

    return compute([*kept[:first], *shape, *kept[first:]], element, "gather")


def one_hot(indices: View, depth: Extent, values: View, axis: int) -> View:
    """`values` has the cold one, then the hot one."""
    indices, values = indices.simple(), values.simple()

    def element(at: list[Value]) -> Value:
        hot = te.cast(indices[[*at[:axis], *at[axis + 1 :]]], "int64")
        return te.where((hot == at[axis]) | (hot == at[axis] - depth), values[[1]], values[[0]])

    return compute([*indices.shape[:axis], depth, *indices.shape[axis:]], element, "one_hot")


def scatter(x: View, indices: Array, values: View) -> View:
    """Assignment to a slice. Its indices are inverted here, so that the kernel only gathers."""
    x, depth = x.simple(), indices.shape[-1]
    rows = indices.reshape(-1, depth)
    if not len(rows):
        return x
    require_proportion(16 * math.prod(fixed(x.shape[:depth])), [])
    sources = np.full(fixed(x.shape[:depth]), -1, "int32")
    sources[tuple(np.array(fixed(rows.ravel().tolist())).reshape(rows.shape).T)] = range(len(rows))
    written, source = as_view(sources >= 0), as_view(np.maximum(sources, 0))
    updates = values.reshape([len(rows), *x.shape[depth:]]).tensor()

    def element(at: list[Value]) -> Value:
        return te.where(written[at[:depth]], updates[source[at[:depth]], *at[depth:]], x[at])

    return compute(x.shape, element, "scatter", x.order)


def padded(x: View, pads: Sequence[Sequence[Extent]], fill: Operand, order: Sequence[int]) -> View:
    """`x` with `fill` around it. `pads` has a pair for each axis."""
    shape = joining.padded_shape(x, pads)
    return compute(shape, lambda at: joining.filled(x, pads, fill, at), "pad", order)


def pad(
    assume: Assumptions,
    x: View,
    amounts: Sequence[Sequence[Extent]],
    mode: Literal["constant", "edge", "reflect", "wrap"] = "constant",
    value: Data | None = None,
) -> View:
    """`amounts` has a pair for each axis. `value` fills in the constant mode, by default 0."""
    if all(n == 0 for pair in amounts for n in pair):
        return x
    x, pads = x.simple(), list(amounts)
    if mode == "constant":
        given = np.zeros((), x.dtype) if value is None else value
        fill = given.reshape(()).simple()[[]] if isinstance(given, View) else given.item()
        return padded(x, pads, fill, x.order)
    # Negative amounts crop before anything is repeated.
    for axis, (first, last) in enumerate(pads):
        before, after = (-n if isinstance(n, int) and n < 0 else 0 for n in (first, last))
        x = x.slice(axis, before, x.shape[axis] - before - after)
        pads[axis] = (first + before, last + after)
        if any(n != 0 for n in pads[axis]):
            assume.at_most(1, x.shape[axis])
    shape = joining.padded_shape(x, pads)
    return compute(shape, lambda at: joining.repeated(x, pads, mode, at), "pad", x.order)


def triangle(x: View, k: Extent, upper: bool) -> View:
    x = x.simple()

    def element(at: list[Value]) -> Value:
        kept = at[-1] - at[-2] >= k if upper else at[-1] - at[-2] <= k
        return te.where(kept, x[at], te.cast(0, x.dtype))

    return compute(x.shape, element, "trilu", x.order)
