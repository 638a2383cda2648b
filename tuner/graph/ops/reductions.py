"""Reductions along axes. The reduced axes stay, with one element each."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

from registry.workload import te
from registry.workload.ops.reductions import place_if_equal
from registry.workload.scalar.dtypes import is_float, limits
from registry.workload.scalar.index import ceil_div, product
from registry.workload.scalar.value import Operand, Value
from tuner.graph.ops.pointwise import cast, mapped, pointwise
from tuner.graph.view import View, compute

Reducer = Callable[[Value, Sequence[Value]], Value]
Reduction = Callable[[View, Sequence[int]], View]

_SCAN_BLOCK = 32


def _reduced(x: View, axes: Iterable[int], reducer: Reducer, name: str) -> View:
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
        return te.cast(reducer(x[[places[a] for a in range(x.ndim)]], list(ks.values())), x.dtype)

    order = [kept.index(axis) for axis in x.order if axis not in over]
    return compute([x.shape[axis] for axis in kept], element, name, order).reshape(shape)


total: Reduction = partial(_reduced, reducer=te.sum, name="sum")
largest: Reduction = partial(_reduced, reducer=te.max, name="max")
smallest: Reduction = partial(_reduced, reducer=te.min, name="min")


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


def l2_norm(x: View, axes: Sequence[int]) -> View:
    return mapped(te.sqrt, total(squares(x), axes), "sqrt")


def log_sum_exp(x: View, axes: Sequence[int]) -> View:
    # An infinite largest element is left out of the shift, where it would make a NaN.
    shift = mapped(lambda top: te.where(top - top == 0, top, 0), largest(x, axes), "shift")
    summed = total(pointwise(lambda v, by: te.exp(v - by), x, shift, name="exp"), axes)
    return pointwise(lambda v, by: te.log(v) + by, summed, shift, name="log")


def position_of(extreme: Reduction, x: View, axis: int, last: bool = False) -> View:
    """Where the first or `last` element lies that `extreme` gives, or a NaN."""
    size = x.shape[axis]
    places = compute([size], lambda at: at[0], "range")
    hits = pointwise(
        lambda v, best, i: place_if_equal(v, best, i, -1 if last else size),
        x,
        extreme(x, [axis]),
        places.reshape([size, *[1] * (x.ndim - 1 - axis)]),
        name="hits",
    )
    return (largest if last else smallest)(hits, [axis])


def cumulative_sum(x: View, axis: int, reverse: int, exclusive: int, levels: int = 2) -> View:
    """Each element sums those before it in its block, and adds the total of the earlier blocks.

    That takes time in proportion to the length, where summing all before it takes its square.
    """
    x, size = x.simple(), x.shape[axis]
    is_short = size <= _SCAN_BLOCK**2 // 4 if isinstance(size, int) else not levels
    k = te.reduce_axis(size if is_short else _SCAN_BLOCK)

    def term(at: list[Value], place: Value, counted: Operand = True) -> Value:
        value = x[[*at[:axis], place, *at[axis + 1 :]]]
        inside = counted if is_short else (place < size) & counted
        return te.cast(te.sum(te.where(inside, value, te.cast(0, x.dtype)), k), x.dtype)

    def within(at: list[Value]) -> Value:
        place = k if is_short else at[axis] // _SCAN_BLOCK * _SCAN_BLOCK + k
        return term(at, place, (place - at[axis] if reverse else at[axis] - place) >= exclusive)

    if is_short:
        return compute(x.shape, within, "cumsum", x.order)
    shape = [*x.shape[:axis], ceil_div(size, _SCAN_BLOCK), *x.shape[axis + 1 :]]
    totals = compute(shape, lambda at: term(at, at[axis] * _SCAN_BLOCK + k), "sum", x.order)
    earlier = cumulative_sum(totals, axis, reverse, 1, levels - 1)
    earlier = replace(earlier, assumed=frozenset(range(x.ndim)))

    def element(at: list[Value]) -> Value:
        return within(at) + earlier[[*at[:axis], at[axis] // _SCAN_BLOCK, *at[axis + 1 :]]]

    return compute(x.shape, element, "cumsum", x.order)
