"""Running sums and products along an axis."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import ClassVar

from registry.workload import Tensor, te
from registry.workload.scalar.dtypes import is_float
from registry.workload.scalar.index import ceil_div, product
from registry.workload.scalar.value import Operand, Value, arithmetic
from tuner.graph.operators.base import Numbers, Operator
from tuner.graph.pointwise import cast
from tuner.graph.sizes import axis_in
from tuner.graph.view import View, compute, inverse

_IDENTITIES = {"add": 0, "mul": 1}
_BLOCK = 32


def running(x: View, axis: int, how: str, reverse: bool = False) -> View:
    """Each element joined with all before it. The axis lies outermost in the result, so that each
    step reads and writes one row. Floats are `float64` there, or their error would grow."""
    order = [axis, *(n for n in x.order if n != axis)]
    dtype = "float64" if is_float(x.dtype) else x.dtype
    size, *others = [x.shape[n] for n in order]
    rows = x.transpose(order).tensor()
    if order != x.order and product(others) != 1:
        rows = View.of(rows).in_memory().tensor()  # A transposed copy is made in blocks.

    def step(t: Value, total: Tensor) -> Tensor:
        def element(*at: Value) -> Value:
            return arithmetic(how, total[at], te.cast(rows[t, *at], dtype))

        return te.compute(others, element, "running")

    first = te.compute(others, lambda *_: te.cast(_IDENTITIES[how], dtype), "identity")
    totals = te.scan(size, step, first, reverse=reverse, name="running")
    return View.of(totals).transpose(inverse(order))


def _in_blocks(x: View, axis: int, reverse: bool) -> View:
    """Running sums. Each element adds those before it in its block to the total of the earlier
    blocks, so only those totals take a step each."""
    x, size = x.simple(), x.shape[axis]
    is_short = isinstance(size, int) and size <= _BLOCK
    k = te.reduce_axis(size if is_short else _BLOCK)

    def total(at: list[Value], start: Operand, is_counted: Callable[[Value], Operand]) -> Value:
        place = start + k
        term = te.where((place < size) & is_counted(place), x[_moved(at, axis, place)], 0)
        return te.cast(te.sum(term, k), x.dtype)

    def within(at: list[Value]) -> Value:
        start = 0 if is_short else at[axis] // _BLOCK * _BLOCK
        return total(at, start, lambda place: place >= at[axis] if reverse else place <= at[axis])

    if is_short:
        return compute(x.shape, within, "cumsum", x.order)
    shape = [*x.shape[:axis], ceil_div(size, _BLOCK), *x.shape[axis + 1 :]]
    totals = compute(shape, lambda at: total(at, at[axis] * _BLOCK, lambda _: True), "sum", x.order)
    earlier = _shifted(running(totals, axis, "add", reverse), axis, "add", reverse, x.order)
    earlier = replace(earlier, assumed=frozenset(range(x.ndim)))

    def element(at: list[Value]) -> Value:
        return within(at) + te.cast(earlier[_moved(at, axis, at[axis] // _BLOCK)], x.dtype)

    return compute(x.shape, element, "cumsum", x.order)


def _shifted(totals: View, axis: int, how: str, reverse: bool, order: Sequence[int]) -> View:
    """Running totals that leave out their own elements."""

    def element(at: list[Value]) -> Value:
        place = at[axis] + (1 if reverse else -1)
        inside = (place >= 0) & (place < totals.shape[axis])
        return te.where(inside, totals[_moved(at, axis, place)], _IDENTITIES[how])

    return compute(totals.shape, element, "before", order)


def _moved(at: Sequence[Value], axis: int, place: Value) -> list[Value]:
    return [*at[:axis], place, *at[axis + 1 :]]


class CumulativeSum(Operator, onnx="CumSum"):
    """An `exclusive` one leaves each element out of its own total."""

    reverse: bool = False
    exclusive: bool = False
    how: ClassVar[str] = "add"

    def define(self, x: View, axes: Numbers) -> View:
        if not x.ndim:
            return self.define(x.reshape([1]), axes).reshape([])
        axis = axis_in(axes[0], x.ndim)
        width = product(size for n, size in enumerate(x.shape) if n != axis)
        if self.how == "add" and not (isinstance(width, int) and width >= _BLOCK):
            totals = _in_blocks(x, axis, self.reverse)
        else:
            totals = cast(running(x, axis, self.how, self.reverse), x.dtype)
        return _shifted(totals, axis, self.how, self.reverse, x.order) if self.exclusive else totals


class CumulativeProduct(CumulativeSum, onnx="CumProd"):
    how = "mul"
