"""Operators that keep some elements, so that the size of their result comes from data."""

from __future__ import annotations

import numpy as np

from registry.workload import Tensor, te
from registry.workload.scalar.index import maximum, product
from registry.workload.scalar.value import Value
from registry.workload.scans import zeros
from tuner.graph.data import Data, as_array, as_view, folded
from tuner.graph.measured import size_from
from tuner.graph.operators.base import Operator
from tuner.graph.operators.indexing import Take
from tuner.graph.operators.reductions import total_of
from tuner.graph.pointwise import cast
from tuner.graph.view import View, compute


def places_of(x: View) -> View:
    """The row-major positions of the elements that are not 0."""
    size = product(x.shape)
    if x.base.constant and isinstance(size, int):
        return as_view(np.flatnonzero(as_array(x)))
    flags = cast(x, "bool").reshape([size]).simple().in_memory()
    source = flags.tensor()

    def step(t: Value, count: Tensor, places: Tensor) -> tuple[Tensor, Tensor]:
        # One that is not kept is overwritten by the next, which costs less than a branch.
        return (
            te.compute((), lambda: count[()] + source[t], "count"),
            te.update(places, (), lambda: (count[()], t), name="keep"),
        )

    _, places = te.fold(size, step, (zeros((), "int64"), zeros((size,), "int64")), name="places")
    count = total_of(lambda flag: te.cast(flag, "int64"), flags, [0], "count")
    return View.of(places).in_memory().slice(0, 0, size_from(count.reshape([]), size))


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
