"""Softmax and the normalisations."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

import numpy as np

from registry.workload import ops, te
from registry.workload.ops import attending
from registry.workload.ops.builder import Builder
from registry.workload.ops.norms import affine, standardised
from registry.workload.scalar.index import Extent
from registry.workload.scalar.value import Value
from tuner.graph.data import Data, as_array, as_view, dtype_of, folded
from tuner.graph.ops import movement, reductions
from tuner.graph.ops.pointwise import mapped, pointwise
from tuner.graph.sizes import fixed
from tuner.graph.tensors import derived
from tuner.graph.view import View, compute, inverse
from tuner.runtime.memory import Array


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


def normalized(x: View, norm: View) -> View:
    return pointwise(lambda v, size: te.where(size == 0, 0, v / size), x, norm, name="normalize")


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
    scale, shift = (movement.reshaped(values, shape) for values in (scale, shift))
    return affine(VIEWS, result, scale, shift, name="group_norm").reshape(x.shape)


def batch_norm(x: View, statistics: Sequence[Data], epsilon: float) -> View:
    """`statistics` are the scale, the shift, the mean and the variance."""
    gamma, beta, mean, variance = statistics
    scale = pointwise(lambda g, v: g / te.sqrt(v + epsilon), gamma, variance, name="scale")
    shift = pointwise(lambda b, m, s: b - m * s, beta, mean, scale, name="shift")
    factor, term = (movement.by_channel(folded(each), x.ndim) for each in (scale, shift))
    return affine(VIEWS, x, factor, term, name="norm")


def fold_batch_norm(w: Data, statistics: Sequence[Data], epsilon: float) -> tuple[View, Array]:
    """The weight and the bias of a convolution that includes the batch norm after it.

    `statistics` are as for `batch_norm`, and then the convolution's own bias if it has one.
    """
    gamma, beta, mean, variance, *bias = (as_array(v).astype(np.float64) for v in statistics)
    scale, shape, dtype = gamma / np.sqrt(variance + epsilon), fixed(w.shape), dtype_of(w)
    column = scale.astype(dtype).reshape(-1, *[1] * (w.ndim - 1))
    scaled = derived(shape, dtype, [as_view(w).stored()], lambda x: x.reshape(shape) * column)
    return View.of(scaled), (beta + (sum(bias) - mean) * scale).astype(dtype)
