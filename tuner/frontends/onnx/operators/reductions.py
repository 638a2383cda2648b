"""Reductions along axes, and the normalisations that are made of them."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from registry.workload import ops, te
from registry.workload.scalar.dtypes import is_float, limits
from registry.workload.scalar.index import ceil_div, product
from registry.workload.scalar.value import Operand, Value
from tuner.frontends.onnx.node import Call, Converter, Data, axis_in, dtype_named, folded
from tuner.frontends.onnx.operators.movement import reshaped
from tuner.frontends.onnx.operators.pointwise import pointwise
from tuner.graph.view import View, compute, inverse

Reducer = Callable[[Value, Sequence[Value]], Value]
Reduction = Callable[[View, Sequence[int]], View]

_SCAN_BLOCK = 32


def _reduced(x: View, axes: Iterable[int], reducer: Reducer, name: str) -> View:
    """The reduced axes stay, with one element each."""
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


def _map(function: Callable[[Value], Value], x: View, name: str) -> View:
    return pointwise(lambda value: te.cast(function(value), x.dtype), x, name=name)


def _sum(x: View, axes: Sequence[int]) -> View:
    return _reduced(x, axes, te.sum, "sum")


def _max(x: View, axes: Sequence[int]) -> View:
    return _reduced(x, axes, te.max, "max")


def _min(x: View, axes: Sequence[int]) -> View:
    return _reduced(x, axes, te.min, "min")


def _mean(x: View, axes: Sequence[int]) -> View:
    count = product(x.shape[axis] for axis in axes)
    if is_float(x.dtype):
        return _map(lambda total: total / count, _sum(x, axes), "mean")
    # The sum of the elements may overflow, but those of their quotients and remainders cannot.
    n, wide = te.maximum(count, 1), _as(x, "int64")
    parts = (_sum(_map(part, wide, "part"), axes) for part in (lambda v: v // n, lambda v: v % n))

    def truncated(whole: Value, rest: Value) -> Value:
        floor = whole + rest // n
        return te.cast(floor + te.cast((floor < 0) & (rest % n != 0), "int64"), x.dtype)

    return pointwise(truncated, *parts, name="mean")


def _as(x: View, dtype: str) -> View:
    return x if x.dtype == dtype else pointwise(lambda v: te.cast(v, dtype), x, name="cast")


def _in_floats(reduce: Reduction) -> Reduction:
    """For a reduction whose steps leave the integers, or their range, though its result may not."""
    return lambda x, axes: _as(reduce(x if is_float(x.dtype) else _as(x, "float64"), axes), x.dtype)


def _squares(x: View) -> View:
    return _map(lambda value: value * value, x, "square")


def _l1(x: View, axes: Sequence[int]) -> View:
    return _sum(_map(te.abs, x, "abs"), axes)


def _l2(x: View, axes: Sequence[int]) -> View:
    return _map(te.sqrt, _sum(_squares(x), axes), "sqrt")


def _reduction(reduce: Reduction) -> Converter:
    def convert(call: Call) -> View:
        x, given = call.view(0), call.sizes(1, "axes")
        everything = [] if call.attribute("noop_with_empty_axes", 0) else range(x.ndim)
        axes = sorted({axis_in(axis, x.ndim) for axis in given or everything})
        return _kept(call, reduce(x, axes), axes)

    return convert


def _kept(call: Call, result: View, axes: Sequence[int]) -> View:
    if call.attribute("keepdims", 1):
        return result
    return result.reshape([size for axis, size in enumerate(result.shape) if axis not in axes])


def _log_sum_exp(x: View, axes: Sequence[int]) -> View:
    # An infinite largest element is left out of the shift, where it would make a NaN.
    shift = _map(lambda top: te.where(top - top == 0, top, 0), _max(x, axes), "shift")
    total = _sum(pointwise(lambda v, by: te.exp(v - by), x, shift, name="exp"), axes)
    return pointwise(lambda v, by: te.log(v) + by, total, shift, name="log")


def _lp_normalization(call: Call) -> View:
    x = call.view(0)
    norm = (_l2 if call.only("p", 2, 1) == 2 else _l1)(
        x, [axis_in(call.attribute("axis", -1), x.ndim)]
    )
    return pointwise(lambda v, size: te.where(size == 0, 0, v / size), x, norm, name="normalize")


def _global(reduce: Reduction) -> Converter:
    return lambda call: reduce(call.view(0), range(2, call.data(0).ndim))


def _position_of(extreme: Reduction) -> Converter:
    def convert(call: Call) -> View:
        x = call.view(0)
        axis = axis_in(call.attribute("axis", 0), x.ndim)
        size, last = x.shape[axis], call.attribute("select_last_index", 0)
        places = compute([size], lambda at: at[0], "range")
        hits = pointwise(
            lambda v, best, i: te.where((v == best) | (v != v), i, -1 if last else size),
            x,
            extreme(x, [axis]),
            places.reshape([size, *[1] * (x.ndim - 1 - axis)]),
            name="hits",
        )
        return _kept(call, (_max if last else _min)(hits, [axis]), [axis])

    return convert


def _cumulative_sum(call: Call) -> View:
    x = call.view(0).simple()
    axis = axis_in(call.needed(1)[0], x.ndim)
    return _scan(x, axis, call.attribute("reverse", 0), call.attribute("exclusive", 0))


def _scan(x: View, axis: int, reverse: int, exclusive: int, levels: int = 2) -> View:
    """Each element sums those before it in its block, and adds the total of the earlier blocks.

    That takes time in proportion to the length, where summing all before it takes its square.
    """
    size = x.shape[axis]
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
    earlier = _scan(totals, axis, reverse, 1, levels - 1)
    earlier = replace(earlier, assumed=frozenset(range(x.ndim)))

    def element(at: list[Value]) -> Value:
        return within(at) + earlier[[*at[:axis], at[axis] // _SCAN_BLOCK, *at[axis + 1 :]]]

    return compute(x.shape, element, "cumsum", x.order)


def masked_softmax(x: View, axis: int) -> View:
    """A row in which everything is minus infinity gives zeros."""
    shift = _map(lambda top: te.where(top == -math.inf, 0, top), _max(x, [axis]), "shift")
    powers = pointwise(lambda v, by: te.exp(v - by), x, shift, name="exp")
    scale = _map(lambda total: te.where(total == 0, 0, 1 / total), _sum(powers, [axis]), "scale")
    return pointwise(operator.mul, powers, scale, name="softmax")


def softmax(x: View, axis: int) -> View:
    if x.shape[axis] == 0:
        return x
    order = x.order
    result = View.of(ops.softmax(x.transpose(order).tensor(), order.index(axis)))
    return result.transpose(inverse(order))


def _softmax(call: Call) -> View:
    given = call.view(0)
    axis = axis_in(call.attribute("axis", -1 if call.opset >= 13 else 1), given.ndim)
    x = given
    if call.opset < 13:  # It then ran over every axis from this one on.
        x = given.reshape([*given.shape[:axis], product(given.shape[axis:])])
    if call.node.op == "Softmax":
        return softmax(x, axis).reshape(given.shape)
    shifted = pointwise(operator.sub, x, _max(x, [axis]), name="sub")
    total = _map(te.log, _sum(_map(te.exp, shifted, "exp"), [axis]), "log")
    return pointwise(operator.sub, shifted, total, name="log_softmax").reshape(given.shape)


def _standardised(call: Call, x: View, axes: Sequence[int], centre: bool = True) -> list[View]:
    """`x` with a mean of 0 and a deviation of 1, then its mean and its inverse deviation."""
    epsilon, mean = call.attribute("epsilon", 1e-5), _mean(x, axes)
    centred = pointwise(operator.sub, x, mean, name="sub") if centre else x
    scale = _map(lambda v: 1 / te.sqrt(v + epsilon), _mean(_squares(centred), axes), "rstd")
    return [pointwise(operator.mul, centred, scale, name="mul"), mean, scale]


def _affine(x: View, scale: Data, shift: Data | None, name: str) -> View:
    if shift is None:
        return pointwise(operator.mul, x, scale, name=name)
    return pointwise(lambda v, a, b: v * a + b, x, scale, shift, name=name)


def by_channel(values: Data, rank: int) -> Data:
    return reshaped(values, [product(values.shape), *[1] * (rank - 2)])


def _layer_norm(call: Call) -> list[View]:
    x = call.view(0)
    axes = range(axis_in(call.attribute("axis", -1), x.ndim), x.ndim)
    result, *statistics = _standardised(call, x, axes, call.node.op == "LayerNormalization")
    shift = call.data(2) if call.has(2) else None
    stash = dtype_named(call.attribute("stash_type", 1)) if call.node.outputs[1:] else x.dtype
    return [
        _affine(result, call.data(1), shift, "layer_norm"),
        *(_as(s, stash) for s in statistics),
    ]


def _group_norm(call: Call) -> View:
    x = call.view(0)
    if call.node.op == "InstanceNormalization":
        x = call.sized(x, 1, call.data(1).shape[0])
    batch, channels, *sizes = x.shape
    groups = call.attribute("num_groups") if call.node.op == "GroupNormalization" else channels
    grouped = x.reshape([batch, groups, 1 if groups == channels else channels // groups, *sizes])
    result = _standardised(call, grouped, range(2, grouped.ndim))[0]
    # Before opset 21 there was a scale for each group rather than each channel.
    each = 1 if call.data(1).shape[0] == groups else grouped.shape[2]
    scale, shift = (reshaped(call.data(n), [groups, each, *[1] * len(sizes)]) for n in (1, 2))
    return _affine(result, scale, shift, "group_norm").reshape(x.shape)


def _batch_norm(call: Call) -> View:
    call.only("training_mode", 0)
    epsilon = call.attribute("epsilon", 1e-5)
    gamma, beta, mean, variance = map(call.data, range(1, 5))
    scale = pointwise(lambda g, v: g / te.sqrt(v + epsilon), gamma, variance, name="scale")
    shift = pointwise(lambda b, m, s: b - m * s, beta, mean, scale, name="shift")
    x = call.view(0)
    return _affine(x, by_channel(folded(scale), x.ndim), by_channel(folded(shift), x.ndim), "norm")


OPERATORS: dict[str, Converter] = {
    "ArgMax": _position_of(_max),
    "ArgMin": _position_of(_min),
    "BatchNormalization": _batch_norm,
    "CumSum": _cumulative_sum,
    "GlobalAveragePool": _global(_mean),
    "GlobalMaxPool": _global(_max),
    "GroupNormalization": _group_norm,
    "InstanceNormalization": _group_norm,
    "LayerNormalization": _layer_norm,
    "LogSoftmax": _softmax,
    "LpNormalization": _lp_normalization,
    "RMSNormalization": _layer_norm,
    "ReduceL1": _reduction(_l1),
    "ReduceL2": _reduction(_in_floats(_l2)),
    "ReduceLogSumExp": _reduction(_in_floats(_log_sum_exp)),
    "ReduceMax": _reduction(_max),
    "ReduceMean": _reduction(_mean),
    "ReduceMin": _reduction(_min),
    "ReduceSum": _reduction(_sum),
    "ReduceSumSquare": _reduction(lambda x, axes: _sum(_squares(x), axes)),
    "Softmax": _softmax,
}
