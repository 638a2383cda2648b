"""Reductions along axes. In the functions, the reduced axes stay, with one element each."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import ClassVar

from registry.workload import te
from registry.workload.ops.reductions import place_if_equal
from registry.workload.scalar.dtypes import is_float, limits
from registry.workload.scalar.index import product
from registry.workload.scalar.value import Value
from tuner.graph import size_arithmetic
from tuner.graph.data import (
    Data,
    as_view,
    dtype_of,
)
from tuner.graph.operators.base import Numbers, Operator
from tuner.graph.pointwise import cast, mapped, pointwise
from tuner.graph.sizes import axis_in
from tuner.graph.view import View, compute

Reducer = Callable[[Value, Sequence[Value]], Value]
Reduction = Callable[[View, Sequence[int]], View]


def _reduced(
    x: View,
    axes: Iterable[int],
    reducer: Reducer,
    name: str,
    term: Callable[[Value], Value] = lambda x: x,
) -> View:
    over = set(axes)
    shape = [1 if axis in over else size for axis, size in enumerate(x.shape)]
    if any(len(digits) > 1 for digits in x.axes):
        # Axes that a reshape merged are taken one by one, as they lie, rather than copied.
        owners = [axis for axis, digits in enumerate(x.axes) for _ in digits]
        x, over = x.split_digits(), {n for n, axis in enumerate(owners) if axis in over}
    ks = {axis: te.reduce_axis(x.shape[axis]) for axis in x.order if axis in over}
    kept = [axis for axis in range(x.ndim) if axis not in over]

    def element(at: list[Value]) -> Value:
        if reducer is not te.sum and any(x.shape[axis] == 0 for axis in over):
            return te.cast(limits(x.dtype)[reducer is te.min], x.dtype)
        places = ks | dict(zip(kept, at, strict=True))
        value = term(x[[places[a] for a in range(x.ndim)]])
        return te.cast(reducer(value, list(ks.values())), value.dtype)

    order = [kept.index(axis) for axis in x.order if axis not in over]
    return compute([x.shape[axis] for axis in kept], element, name, order).reshape(shape)


total: Reduction = partial(_reduced, reducer=te.sum, name="sum")
largest: Reduction = partial(_reduced, reducer=te.max, name="max")
smallest: Reduction = partial(_reduced, reducer=te.min, name="min")


def total_of(term: Callable[[Value], Value], x: View, axes: Sequence[int], name: str) -> View:
    """The sum of a term of each element, in the term's type."""
    return _reduced(x, axes, te.sum, name, term)


def mean(x: View, axes: Sequence[int]) -> View:
    count = product(x.shape[axis] for axis in axes)
    if is_float(x.dtype):
        return mapped(lambda summed: summed / count, total(x, axes), "mean")
    # The sum of the elements may overflow, but those of their quotients and remainders cannot.
    n, wide = te.maximum(count, 1), cast(x, "int64")
    parts = (
        total(mapped(part, wide, "part"), axes) for part in (lambda v: v // n, lambda v: v % n)
    )

    def truncated(whole: Value, rest: Value) -> Value:
        floor = whole + rest // n
        return te.cast(floor + te.cast((floor < 0) & (rest % n != 0), "int64"), x.dtype)

    return pointwise(truncated, *parts, name="mean")


def in_floats(reduce: Reduction) -> Reduction:
    """For a reduction whose steps leave the integers, or their range, though its result may not."""
    return lambda x, axes: cast(
        reduce(x if is_float(x.dtype) else cast(x, "float64"), axes), x.dtype
    )


def squares(x: View) -> View:
    return mapped(lambda value: value * value, x, "square")


def l1_norm(x: View, axes: Sequence[int]) -> View:
    return total(mapped(te.abs, x, "abs"), axes)


def _sum_of_squares(x: View, axes: Sequence[int]) -> View:
    return total(squares(x), axes)


def l2_norm(x: View, axes: Sequence[int]) -> View:
    return mapped(te.sqrt, _sum_of_squares(x, axes), "sqrt")


def log_sum_exp(x: View, axes: Sequence[int]) -> View:
    # An infinite largest element is left out of the shift, where it would make a NaN.
    shift = mapped(lambda top: te.where(top - top == 0, top, 0), largest(x, axes), "shift")
    summed = total(pointwise(lambda v, by: te.exp(v - by), x, shift, name="exp"), axes)
    return pointwise(lambda v, by: te.log(v) + by, summed, shift, name="log")


class Reduce(Operator):
    """Over `axes`. If there are none, that is over all of them, or with `none_is_nothing` none."""

    keeps_axes: bool = True
    none_is_nothing: bool = False
    reduce: ClassVar[Reduction]

    def define(self, x: View, given: Numbers | None = None) -> Data:
        everything = [] if self.none_is_nothing else range(x.ndim)
        axes = sorted({axis_in(axis, x.ndim) for axis in given or everything})
        return _without(type(self).reduce(x, axes), () if self.keeps_axes else axes)


def _without(x: View, axes: Sequence[int]) -> View:
    return x.reshape([size for axis, size in enumerate(x.shape) if axis not in axes])


class Sum(Reduce):
    reduce = total


class Mean(Reduce):
    reduce = mean


class Largest(Reduce):
    reduce, picks = largest, True


class Smallest(Reduce):
    reduce, picks = smallest, True


class L1Norm(Reduce):
    reduce = l1_norm


class L2Norm(Reduce):
    reduce = in_floats(l2_norm)


class LogSumExp(Reduce):
    reduce = in_floats(log_sum_exp)


class SumOfSquares(Reduce):
    reduce = _sum_of_squares


def _product(x: View, axes: Sequence[int]) -> View:
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    shape, count = [x.shape[axis] for axis in kept], product(x.shape[axis] for axis in axes)
    rows = x.transpose([*kept, *axes]).reshape([*shape, count]).tensor()
    (result,) = te.reduce(
        shape, count, lambda *at: [rows[at]], lambda a, b: [a[0] * b[0]], [1], lanes=8, name="prod"
    )
    return View.of(result).reshape([1 if a in axes else n for a, n in enumerate(x.shape)])


class Product(Reduce):
    reduce = _product

    def define(self, x: Data, given: Numbers | None = None) -> Data:
        dtype = dtype_of(x)
        sizes = size_arithmetic.known(x) if dtype in ("int32", "int64") else None
        if sizes is None or sizes.ndim != 1 or (self.none_is_nothing and not given):
            return super().define(as_view(x), given)
        return size_arithmetic.typed([product(sizes.tolist())], [1] * self.keeps_axes, dtype)


class GlobalMean(Operator, onnx="GlobalAveragePool"):
    def define(self, x: View) -> View:
        return mean(x, range(2, x.ndim))


class GlobalSum(Operator):
    def define(self, x: View) -> View:
        return total(x, range(2, x.ndim))


class GlobalLargest(Operator, onnx="GlobalMaxPool"):
    picks = True

    def define(self, x: View) -> View:
        return largest(x, range(2, x.ndim))


class Position(Operator):
    """Where the first or `last` of the largest elements lies, or of the smallest; or a NaN."""

    of_largest: bool
    axis: int
    keeps_axis: bool = True
    last: bool = False
    typed_by = (None,)

    def define(self, x: View) -> View:
        size = x.shape[axis := axis_in(self.axis, x.ndim)]
        places = compute([size], lambda at: at[0], "range")
        hits = pointwise(
            lambda v, best, i: place_if_equal(v, best, i, -1 if self.last else size),
            x,
            (largest if self.of_largest else smallest)(x, [axis]),
            places.reshape([size, *[1] * (x.ndim - 1 - axis)]),
            name="hits",
        )
        found = (largest if self.last else smallest)(hits, [axis])
        return _without(found, () if self.keeps_axis else [axis])
