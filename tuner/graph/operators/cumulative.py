"""Running sums and products along an axis."""

from __future__ import annotations

from typing import ClassVar

from registry.workload import Tensor, te
from registry.workload.scalar.index import product
from registry.workload.scalar.value import Value, arithmetic
from tuner.graph.operators.base import Numbers, Operator
from tuner.graph.sizes import axis_in
from tuner.graph.view import View, compute, inverse

_IDENTITIES = {"add": 0, "mul": 1}


def running(x: View, axis: int, how: str, reverse: bool = False, dtype: str | None = None) -> View:
    """Each element joined with all before it, in `dtype`. The axis lies outermost in the result,
    so that each step reads and writes one row."""
    order, dtype = [axis, *(n for n in x.order if n != axis)], dtype or x.dtype
    size, *others = shape = [x.shape[n] for n in order]
    rows = x.transpose(order).tensor()
    if order != x.order and product(others) != 1:
        rows = View.of(rows).in_memory().tensor()  # A transposed copy is made in blocks.

    def step(t: Value, total: Tensor) -> Tensor:
        def element(*at: Value) -> Value:
            return arithmetic(how, total[at], te.cast(rows[t, *at], dtype))

        return te.compute(others, element, "running")

    first = te.compute(others, lambda *_: te.cast(_IDENTITIES[how], dtype), "identity")
    totals = te.scan(size, step, first, reverse=reverse, name="running")
    assert totals.shape == tuple(shape)
    return View.of(totals).transpose(inverse(order))


class RunningSum(Operator):
    """An `exclusive` one leaves each element out of its own total."""

    reverse: bool = False
    exclusive: bool = False
    how: ClassVar[str] = "add"

    def define(self, x: View, axes: Numbers) -> View:
        if not x.ndim:
            return self.define(x.reshape([1]), axes).reshape([])
        size = x.shape[axis := axis_in(axes[0], x.ndim)]
        wide = "float64" if x.dtype == "float32" else x.dtype  # Or the error grows with the length.
        totals = running(x, axis, self.how, self.reverse, wide)

        def element(at: list[Value]) -> Value:
            place = at[axis] + self.exclusive * (1 if self.reverse else -1)
            total = totals[[*at[:axis], place, *at[axis + 1 :]]]
            inside = (place >= 0) & (place < size) if self.exclusive else True
            return te.cast(te.where(inside, total, _IDENTITIES[self.how]), x.dtype)

        return compute(x.shape, element, "totals", x.order)


class CumulativeProduct(RunningSum, onnx="CumProd"):
    how = "mul"
