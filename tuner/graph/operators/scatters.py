"""Operators that change some elements of a tensor, at positions that come from data."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import ClassVar, Literal, TypeAlias

import numpy as np

from registry.errors import ModelError
from registry.workload import te
from registry.workload.scalar.dtypes import is_float, is_half
from registry.workload.scalar.index import maximum
from registry.workload.scalar.value import Operand, Value, as_value
from registry.workload.updates import Change, define_update
from tuner.graph import assume
from tuner.graph.data import Data, as_array, as_view, folded, of_shape
from tuner.graph.operators.base import Operator, Typed
from tuner.graph.operators.indexing import IndexCheck, check_indices
from tuner.graph.pointwise import cast, pointwise
from tuner.graph.quantized import real
from tuner.graph.sizes import axis_in, fixed
from tuner.graph.tensors import alias, require_proportion
from tuner.graph.view import View, compute, inverse
from tuner.runtime.memory import Array

# The mean is of the old element and all that go to it. That of integers is rounded down.
How: TypeAlias = Literal["set", "add", "mul", "min", "max", "mean"]
Placing: TypeAlias = Callable[[list[Value]], Sequence[Operand]]

_MOST_INVERTED = 1 << 20


def updated(x: View, values: View, place: Placing, how: How = "set") -> View:
    """`x` with each of `values` put at the `place` that its position gives. It lies as `x` does.

    An index that is not from data must be assumed to be in range: it is not reported otherwise.
    """
    if how == "mean":
        return _averaged(x, values, place)
    order, values = x.order, values.readable()
    lying = x.transpose(order)
    # An argument is taken as it lies, so that its caller can have it changed in place.
    is_reshaped = lying.shape != x.base.shape and x.base.body is None and lying.stored() is x.base
    base = alias(x.base, lying.shape) if is_reshaped else lying.tensor()

    def change(*at: Value) -> Change:
        given, inside = [as_value(index) for index in place(list(at))], as_value(True)
        for index, size in zip(given, x.shape, strict=True):
            inside &= index < size if index.weak else True
        return tuple(given[axis] for axis in order), te.cast(values[at], x.dtype), inside

    stage = define_update(base, values.shape, change, how, "scatter")
    return View.of(stage).transpose(inverse(order))


def _averaged(x: View, values: View, place: Placing) -> View:
    def total(term: Callable[[Value], Operand], dtype: str) -> View:
        terms = (pointwise(lambda v: te.cast(term(v), dtype), y, name="term") for y in (x, values))
        return updated(next(terms), next(terms), place, "add")

    def floored(n: Value, high: Value, low: Value) -> Value:
        return te.cast((high // n << 32) + ((high % n << 32) + low) // n, x.dtype)

    counts = total(lambda _: 1, "int64")
    if is_float(x.dtype):
        sums = total(lambda v: v, "float64")
        return pointwise(lambda v, n: te.cast(v / n, x.dtype), sums, counts, name="mean")
    # The sums of their halves cannot overflow.
    wide = "uint64" if x.dtype == "uint64" else "int64"
    high = total(lambda v: te.cast(v, wide) >> 32, "int64")
    low = total(lambda v: te.cast(v, "int64") & 0xFFFFFFFF, "int64")
    return pointwise(floored, counts, high, low, name="mean")


class Scattering(Operator):
    """Its first operand is changed by its `values`-th, as `how` says. A subclass has a method
    `scatter` from those two, and then its other operands, to the result.

    Where a place comes twice, the later value is set.
    """

    how: How = "set"
    values: ClassVar[int] = 2
    scatter: ClassVar[Callable[..., View]]
    picks = True

    def define(self, x: Typed, *rest: Typed) -> View:
        if len(rest) < self.values:
            raise ModelError(f"it lacks input {len(rest) + 1}")
        others = [real(each.held) for each in rest]
        values = others.pop(self.values - 1)
        # A cache of 16 bits stays in them, or all of it would be converted at every call.
        is_narrow = isinstance(x.held, View) and is_half(x.held.dtype) and self.how == "set"
        target = x.held if isinstance(x.held, View) and is_narrow else as_view(real(x.held))
        return self.scatter(target, as_view(folded(cast(values, target.dtype))), *others)


class Scatter(Scattering):
    """The last axis of the indices holds positions along the first axes of the tensor."""

    def scatter(self, x: View, values: View, indices: Data) -> View:
        outer, (depth,) = indices.shape[:-1], fixed(indices.shape[-1:])
        if depth > x.ndim:
            raise ModelError(f"its indices have {depth} parts, and its data {x.ndim} axes")
        values = of_shape(values, [*outer, *x.shape[depth:]])
        sizes = x.shape[:depth]
        is_known = indices.base.constant if isinstance(indices, View) else indices.dtype != object
        is_small = all(type(n) is int for n in sizes) and math.prod(fixed(sizes)) <= _MOST_INVERTED
        if is_known and is_small and depth and self.how == "set" and x.base.body is not None:
            return _gathered(x, as_array(indices).reshape(-1, depth), values)
        positions, rank = as_view(indices).readable(), len(outer)

        def place(at: list[Value]) -> list[Value]:
            return [*(positions[[*at[:rank], n]] for n in range(depth)), *at[rank:]]

        return updated(x, values, place, self.how)


def _gathered(x: View, rows: Array, values: View) -> View:
    """Constant indices are inverted, so that the stage only gathers, and fuses with others."""
    x, depth = x.simple(), rows.shape[1]
    if not len(rows):
        return x
    require_proportion(16 * math.prod(sizes := fixed(x.shape[:depth])), [])
    if (rows < np.negative(sizes)).any() or (rows >= sizes).any():
        raise ModelError(f"a constant index is out of range for axes of {list(sizes)}")
    sources = np.full(sizes, -1, "int32")
    sources[tuple(rows.T)] = range(len(rows))
    written, source = as_view(sources >= 0), as_view(np.maximum(sources, 0))
    updates = values.reshape([len(rows), *x.shape[depth:]]).tensor()

    def element(at: list[Value]) -> Value:
        return te.where(written[at[:depth]], updates[source[at[:depth]], *at[depth:]], x[at])

    return compute(x.shape, element, "scatter", x.order)


class ScatterAlongAxis(Scattering):
    """The inverse of `TakeAlongAxis`. Values beyond the shape of the indices are left out."""

    axis: int = 0
    check: IndexCheck = "none"

    def scatter(self, x: View, values: View, indices: Data) -> View:
        if not x.ndim == values.ndim == indices.ndim:
            raise ModelError("its data, indices and updates differ in their numbers of axes")
        check_indices(indices, x.shape[axis := axis_in(self.axis, x.ndim)], self.check)
        for n, size in enumerate(indices.shape):
            assume.at_most(size, values.shape[n])
            assume.at_most(size, size if n == axis else x.shape[n])
            values = values.slice(n, 0, size)
        positions = as_view(indices).readable()
        return updated(x, values, lambda at: [*at[:axis], positions[at], *at[axis + 1 :]], self.how)


class Put(Scattering):
    """NumPy's `x[indices] = values`, and the inverse of `Pick`: after the values come indices for
    each of `axes`, which have their checks."""

    axes: tuple[int, ...] = ()
    checks: tuple[IndexCheck, ...] = ()
    values = 1

    def scatter(self, x: View, values: View, *indices: Data) -> View:
        for axis, index, how in zip(self.axes, indices, self.checks, strict=True):
            check_indices(index, x.shape[axis], how)
        shape = assume.broadcast(*(index.shape for index in indices))
        pairs = zip(self.axes, indices, strict=True)
        places = {axis: as_view(index).readable().expand(shape) for axis, index in pairs}
        first = self.axes[0] if self.axes[-1] - self.axes[0] < len(self.axes) else 0
        kept, end = [n for a, n in enumerate(x.shape) if a not in places], first + len(shape)
        whole = [*kept[:first], *shape, *kept[first:]]
        values = values.reshape(values.shape[max(values.ndim - len(whole), 0) :])

        def place(at: list[Value]) -> list[Value]:
            own, rest = at[first:end], iter([*at[:first], *at[end:]])
            return [places[a][own] if a in places else next(rest) for a in range(x.ndim)]

        return updated(x, values.expand(whole), place, self.how)


class WriteAlongAxis(Scattering):
    """Each row of the batch takes its values from its own start on, or from 0. With `wraps`, those
    beyond the end go to the beginning."""

    axis: int = -2
    wraps: bool = False
    values = 1

    def scatter(self, x: View, values: View, starts: Data | None = None) -> View:
        if (axis := axis_in(self.axis, x.ndim)) == 0 or values.ndim != x.ndim:
            raise ModelError(
                "it needs an axis after the batch, in a cache and an update of one rank"
            )
        assume.at_most(values.shape[axis], x.shape[axis])
        values = of_shape(values, [*x.shape[:axis], values.shape[axis], *x.shape[axis + 1 :]])
        firsts = None if starts is None else of_shape(as_view(starts), x.shape[:1]).readable()

        def place(at: list[Value]) -> list[Value]:
            position = at[axis] if firsts is None else firsts[at[:1]] + at[axis]
            if firsts is not None and self.wraps:
                position %= maximum(x.shape[axis], 1)
            return [*at[:axis], position, *at[axis + 1 :]]

        return updated(x, values, place, self.how)
