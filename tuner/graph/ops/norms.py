"""Softmax and the normalisations."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence

import numpy as np

from registry.workload import ops, te
from registry.workload.scalar.index import Extent
from tuner.graph.data import Data, as_array, as_view, dtype_of, folded
from tuner.graph.ops import movement, reductions
from tuner.graph.ops.pointwise import mapped, pointwise
from tuner.graph.sizes import fixed
from tuner.graph.tensors import derived
from tuner.graph.view import View, inverse
from tuner.runtime.memory import Array


def softmax(x: View, axis: int) -> View:
    if x.shape[axis] == 0:
        return x
    order = x.order
    result = View.of(ops.softmax(x.transpose(order).tensor(), order.index(axis)))
    return result.transpose(inverse(order))


def masked_softmax(x: View, axis: int) -> View:
    """A row in which everything is minus infinity gives zeros."""
    largest = reductions.largest(x, [axis])
    shift = mapped(lambda top: te.where(top == -math.inf, 0, top), largest, "shift")
    powers = pointwise(lambda v, by: te.exp(v - by), x, shift, name="exp")
    scale = mapped(lambda n: te.where(n == 0, 0, 1 / n), reductions.total(powers, [axis]), "scale")
    return pointwise(operator.mul, powers, scale, name="softmax")


def log_softmax(x: View, axis: int) -> View:
    shifted = pointwise(operator.sub, x, reductions.largest(x, [axis]), name="sub")
    total = mapped(te.log, reductions.total(mapped(te.exp, shifted, "exp"), [axis]), "log")
    return pointwise(operator.sub, shifted, total, name="log_softmax")


def normalized(x: View, norm: View) -> View:
    return pointwise(lambda v, size: te.where(size == 0, 0, v / size), x, norm, name="normalize")


def _standardised(x: View, axes: Sequence[int], epsilon: float, centre: bool = True) -> list[View]:
    """`x` with a mean of 0 and a deviation of 1, then its mean and its inverse deviation."""
    mean = reductions.mean(x, axes)
    centred = pointwise(operator.sub, x, mean, name="sub") if centre else x
    variance = reductions.mean(reductions.squares(centred), axes)
    scale = mapped(lambda v: te.rsqrt(v + epsilon), variance, "rstd")
    return [pointwise(operator.mul, centred, scale, name="mul"), mean, scale]


def _affine(x: View, scale: Data, shift: Data | None, name: str) -> View:
    if shift is None:
        return pointwise(operator.mul, x, scale, name=name)
    return pointwise(lambda v, a, b: v * a + b, x, scale, shift, name=name)


def layer_norm(
    x: View, axis: int, scale: Data, shift: Data | None, epsilon: float, centre: bool = True
) -> list[View]:
    """From `axis` on, with its mean and inverse deviation. Without `centre` it is RMS norm."""
    result, *statistics = _standardised(x, range(axis, x.ndim), epsilon, centre)
    return [_affine(result, scale, shift, "layer_norm"), *statistics]


def group_norm(x: View, groups: Extent, scale: Data, shift: Data, epsilon: float) -> View:
    """`scale` and `shift` have an element for each channel, or for each group."""
    batch, channels, *sizes = x.shape
    grouped = x.reshape([batch, groups, 1 if groups == channels else channels // groups, *sizes])
    result = _standardised(grouped, range(2, grouped.ndim), epsilon)[0]
    shape = [groups, 1 if scale.shape[0] == groups else grouped.shape[2], *[1] * len(sizes)]
    scale, shift = (movement.reshaped(values, shape) for values in (scale, shift))
    return _affine(result, scale, shift, "group_norm").reshape(x.shape)


def batch_norm(x: View, statistics: Sequence[Data], epsilon: float) -> View:
    """`statistics` are the scale, the shift, the mean and the variance."""
    gamma, beta, mean, variance = statistics
    scale = pointwise(lambda g, v: g / te.sqrt(v + epsilon), gamma, variance, name="scale")
    shift = pointwise(lambda b, m, s: b - m * s, beta, mean, scale, name="shift")
    factor, term = (movement.by_channel(folded(each), x.ndim) for each in (scale, shift))
    return _affine(x, factor, term, "norm")


def fold_batch_norm(w: Data, statistics: Sequence[Data], epsilon: float) -> tuple[View, Array]:
    """The weight and the bias of a convolution that includes the batch norm after it.

    `statistics` are as for `batch_norm`, and then the convolution's own bias if it has one.
    """
    gamma, beta, mean, variance, *bias = (as_array(v).astype(np.float64) for v in statistics)
    scale, shape, dtype = gamma / np.sqrt(variance + epsilon), fixed(w.shape), dtype_of(w)
    column = scale.astype(dtype).reshape(-1, *[1] * (w.ndim - 1))
    scaled = derived(shape, dtype, [as_view(w).stored()], lambda x: x.reshape(shape) * column)
    return View.of(scaled), (beta + (sum(bias) - mean) * scale).astype(dtype)
