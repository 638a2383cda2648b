"""Operators that keep some elements, so that the size of their result comes from data."""

from __future__ import annotations

import numpy as np

from registry.workload import Tensor, te
from registry.workload.scalar.index import as_extent, ceil_div, maximum, product
from registry.workload.scalar.value import Value
from registry.workload.scans import zeros
from registry.workload.updates import Change
from tuner.graph.data import Data, as_array, as_view, folded
from tuner.graph.measured import size_from
from tuner.graph.operators.base import Operator
from tuner.graph.operators.indexing import Take
from tuner.graph.operators.reductions import total_of
from tuner.graph.pointwise import cast
from tuner.graph.view import View, compute

_BLOCK = 16  # The elements that one step takes


def places_of(x: View) -> View:
    """The row-major positions of the elements that are not 0."""
    size = product(x.shape)
    if size == 0:
        return as_view(np.zeros(0, "int64"))
    if x.base.constant and isinstance(size, int):
        return as_view(np.flatnonzero(as_array(x)))
    flags = cast(x, "bool").reshape([size]).simple().in_memory()
    blocks, k = as_extent(ceil_div(size, _BLOCK)), te.reduce_axis(_BLOCK)

    def padded(block: Value, i: Value) -> Value:
        return te.cast(
            te.where(block * _BLOCK + i < size, flags[[block * _BLOCK + i]], False), "int32"
        )

    def step(t: Value, count: Tensor, places: Tensor) -> tuple[Tensor, Tensor]:
        own = te.compute([_BLOCK], lambda i: rows[t, i], "flags")
        seen = te.compute([_BLOCK], lambda i: te.sum(te.where(k <= i, own[k], 0), k), "seen")

        def keep(i: Value) -> Change:
            # Those that are not kept all go to a spare element, which costs less than a branch.
            return te.where(own[i] != 0, count[()] + seen[i] - 1, size), t * _BLOCK + i

        total = te.compute((), lambda: count[()] + seen[_BLOCK - 1], "count")
        return total, te.update(places, [_BLOCK], keep, name="keep")

    rows = te.compute([blocks, _BLOCK], padded, "blocks")
    _, places = te.fold(
        blocks, step, (zeros((), "int64"), zeros([size + 1], "int64")), name="places"
    )
    count = size_from(total_of(lambda x: te.cast(x, "int64"), flags, [0], "count"), size)
    return View.of(places).in_memory().slice(0, 0, count)


class NonZero(Operator, onnx="NonZero"):
    """A row for each axis, with the positions along it of the elements that are not 0."""

    typed_by = (None,)

    def define(self, x: View) -> View:
        places = places_of(x)
        if x.ndim == 1:
            return places.reshape([1, *places.shape])

        def element(at: list[Value]) -> Value:
            rest, position = places[at[1:]], te.cast(0, "int64")
            for axis in reversed(range(x.ndim)):
                size = maximum(x.shape[axis], 1)
                position = te.where(at[0] == axis, rest % size if axis else rest, position)
                rest //= size
            return position

        return compute([x.ndim, *places.shape], element, "positions")


class Compress(Operator):
    """The slices along an `axis` for which a condition holds, or else the elements. Those beyond
    the condition's end are left out."""

    axis: int | None = None
    moves = True

    def define(self, x: View, condition: View) -> Data:
        x = x.reshape([product(x.shape)]) if self.axis is None else x
        return Take(self.axis or 0).define(x, folded(places_of(condition)))
