"""Softmax and the normalisations."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

from registry.workload import ops, te
from registry.workload.ops import attending
from registry.workload.ops.builder import Builder
from registry.workload.ops.norms import affine, standardised
from registry.workload.scalar.index import Extent, product
from registry.workload.scalar.value import Value
from tuner.graph.data import (
    Data,
    as_view,
    by_channel,
    folded,
    reshaped,
    sized,
)
from tuner.graph.operators import reductions
from tuner.graph.operators.base import Operator, Typed
from tuner.graph.pointwise import cast, mapped, pointwise
from tuner.graph.sizes import axis_in
from tuner.graph.view import View, compute, inverse


def softmax(x: View, axis: int) -> View:
    if x.shape[axis] == 0:
        return x
    order = x.order
    result = View.of(ops.softmax(x.transpose(order).tensor(), order.index(axis)))
    return result.transpose(inverse(order))


def masked_softmax(x: View, axis: int) -> View:
    """A row in which everything is minus infinity gives zeros."""
    return attending.masked_softmax(VIEWS, x, axis)


def _by_position(function: Callable[[Value, Sequence[Value]], Value], x: View, name: str) -> View:
    x = x.simple()
    return compute(x.shape, lambda at: function(x[at], at), name, x.order)


VIEWS = Builder[View](pointwise, _by_position, reductions.total, reductions.largest, softmax)


def log_softmax(x: View, axis: int) -> View:
    shifted = pointwise(operator.sub, x, reductions.largest(x, [axis]), name="sub")
    total = mapped(te.log, reductions.total(mapped(te.exp, shifted, "exp"), [axis]), "log")
    return pointwise(operator.sub, shifted, total, name="log_softmax")


def layer_norm(
    x: View, axis: int, scale: Data, shift: Data | None, epsilon: float, centre: bool = True
) -> list[View]:
    """From `axis` on, with its mean and inverse deviation. Without `centre` it is RMS norm."""
    result, *statistics = standardised(VIEWS, x, x.shape, range(axis, x.ndim), epsilon, centre)
    return [affine(VIEWS, result, scale, shift, name="layer_norm"), *statistics]


def group_norm(x: View, groups: Extent, scale: Data, shift: Data, epsilon: float) -> View:
    """`scale` and `shift` have an element for each channel, or for each group."""
    batch, channels, *sizes = x.shape
    grouped = x.reshape([batch, groups, 1 if groups == channels else channels // groups, *sizes])
    result = standardised(VIEWS, grouped, grouped.shape, range(2, grouped.ndim), epsilon, True)[0]
    shape = [groups, 1 if scale.shape[0] == groups else grouped.shape[2], *[1] * len(sizes)]
    scale, shift = (reshaped(values, shape) for values in (scale, shift))
    return affine(VIEWS, result, scale, shift, name="group_norm").reshape(x.shape)


class Softmax(Operator):
    """With `flattens`, it runs over every axis from `axis` on. If `masked`, a row in which
    everything is minus infinity gives zeros."""

    axis: int = -1
    flattens: bool = False
    masked: bool = False

    def along(self, x: View, axis: int) -> View:
        return (masked_softmax if self.masked else softmax)(x, axis)

    def define(self, x: View) -> View:
        axis = axis_in(self.axis, x.ndim)
        rows = x.reshape([*x.shape[:axis], product(x.shape[axis:])]) if self.flattens else x
        return self.along(rows, axis).reshape(x.shape)


class LogSoftmax(Softmax):
    def along(self, x: View, axis: int) -> View:
        return log_softmax(x, axis)


class Hardmax(Softmax):
    """1 at the first of the largest elements, and 0 elsewhere."""

    def along(self, x: View, axis: int) -> View:
        first = as_view(reductions.Position(True, axis).define(x)).simple().expand(x.shape)
        return compute(x.shape, lambda at: te.cast(first[at] == at[axis], x.dtype), "hardmax")


class Normalize(Operator):
    """To a norm of 1, of the `order` 1 or 2."""

    order: int
    axis: int

    def define(self, x: View) -> View:
        norm = reductions.l2_norm if self.order == 2 else reductions.l1_norm
        size = norm(x, [axis_in(self.axis, x.ndim)])
        return pointwise(lambda v, n: te.where(n == 0, 0, v / n), x, size, name="normalize")


class LayerNorm(Operator):
    """From `axis` on. Further results are the mean and the inverse deviation, in the type of the
    `statistics`. Without `centre` it is RMS norm, which has the type of its scale."""

    axis: int
    epsilon: float
    centre: bool = True
    statistics: str = "float32"

    def result_type(self, result: int, operands: Sequence[Typed | None]) -> str | None:
        typed = operands[0 if self.centre else 1]
        return self.statistics if result else typed and typed.dtype

    def define(self, x: View, scale: Data, shift: Data | None = None) -> list[View]:
        x, axis = _at_least(x, self.statistics), axis_in(self.axis, x.ndim)
        return layer_norm(x, axis, scale, shift, self.epsilon, self.centre)


class GroupNorm(Operator):
    """Without `groups`, each channel is one."""

    groups: int | None
    epsilon: float
    statistics: str = "float32"

    def define(self, x: View, scale: Data, shift: Data) -> View:
        x = _at_least(x, self.statistics)
        x = sized(x, 1, scale.shape[0]) if self.groups is None else x
        return group_norm(x, self.groups or x.shape[1], scale, shift, self.epsilon)


def _at_least(x: View, dtype: str) -> View:
    return cast(x, dtype) if dtype == "float64" else x


class BatchNorm(Operator):
    epsilon: float

    def define(self, x: View, gamma: Data, beta: Data, mean: Data, variance: Data) -> View:
        scale = pointwise(lambda g, v: g / te.sqrt(v + self.epsilon), gamma, variance, name="scale")
        shift = pointwise(lambda b, m, s: b - m * s, beta, mean, scale, name="shift")
        factor, term = (by_channel(folded(each), x.ndim) for each in (scale, shift))
        return affine(VIEWS, x, factor, term, name="norm")
