"""Evens out the channels that a product reads, so that rounding them to bytes costs less.

    x · w  =  H S⁻¹ (x - m) · H S w  +  m · w

`m` is each channel's mean. `S` gives the activations and the weights of a channel one size. `H` is
a Hadamard matrix, which spreads an outlier over up to 64 channels in six additions an element.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from registry.schedule.rewrites.stages import select
from registry.workload.scalar.index import as_index
from registry.workload.scalar.value import Value
from tuner.graph.channels import Channels
from tuner.graph.data import sized
from tuner.graph.operators.base import Operator
from tuner.graph.sizes import axis_in, fixed
from tuner.graph.tensors import derived
from tuner.graph.view import View, axis_of, compute, inverse
from tuner.runtime.memory import Array

_RUN = 8  # Channels that are mixed lie a multiple of this apart, so no vector is shuffled.
_RADICES = {64: (8, 8), 32: (8, 4), 16: (4, 4), 8: (8,), 4: (4,), 2: (2,), 1: (1,)}
# Of the mean size. A channel that is silent in the samples may not be so later.
_LEAST_SIZE = 0.1


class Conditioned(NamedTuple):
    """`Condition` takes `factors` and `offsets`. `bias` is what centring leaves out."""

    factors: Array
    offsets: Array
    weights: View
    bias: Array


class Condition(Operator):
    """`H (x * factors + offsets)` along `axis`."""

    axis: int = -1

    def define(self, x: View, factors: View, offsets: View) -> View:
        axis, (count,) = axis_in(self.axis, x.ndim), fixed(factors.shape)
        order = [*(a for a in range(x.ndim) if a != axis), axis]
        # A kernel of its own goes row by row. In a product's, it would follow all of that.
        x = sized(x, axis, count).in_memory().transpose(order)
        radices, shape = _RADICES[_group(count)], x.shape
        channels = [*radices, count // _group(count)]
        rows = [digit.extent for digits in x.axes[:-1] for digit in digits] or shape[:-1]
        y, terms = x.reshape([*rows, *channels]).simple(), [factors, offsets]
        for side in range(len(rows), len(rows) + len(radices)):
            y, terms = _mixed(y, side, [each.reshape(channels) for each in terms], len(rows)), []
        return y.reshape(shape).transpose(inverse(order))


def _mixed(x: View, side: int, terms: list[View], rows: int) -> View:
    """Butterflies along one short axis, of `x` or of `x * terms[0] + terms[1]`."""
    (radix,) = fixed([x.shape[side]])

    def read(at: list[Value]) -> Value:
        return x[at] * terms[0][at[rows:]] + terms[1][at[rows:]] if terms else x[at]

    def element(at: list[Value]) -> Value:
        values = [read([*at[:side], Value(as_index(n)), *at[side + 1 :]]) for n in range(radix)]
        for gap in (1 << n for n in range(radix.bit_length() - 1)):
            values = [
                values[n ^ gap] - v if n & gap else v + values[n ^ gap]
                for n, v in enumerate(values)
            ]
        return (
            Value(select(axis_of(at[side]), [value.expr for value in values]))
            if radix > 1
            else values[0]
        )

    return compute(
        x.shape, element, "rotate", [*(a for a in x.order if a < rows), *range(rows, x.ndim)]
    )


def conditioned(w: View, axis: int, outputs: int, seen: Channels, centres: bool) -> Conditioned:
    """For weights with their channels along `axis`. Padding with zeros forbids centring."""
    shape, source = fixed(w.shape), derived(w.shape, "float32", [w.stored()], _single)
    count, rest = shape[axis], [a for a in range(w.ndim) if a not in (axis, outputs)]
    weights = source.read().reshape(shape).transpose(axis, outputs, *rest)
    weights = weights.reshape(count, shape[outputs], -1)
    mean = seen.mean if centres else np.zeros_like(seen.mean)
    theirs = np.sqrt(np.einsum("cft,cft->c", weights, weights))
    sizes = np.sqrt(_above_floor(np.hypot(seen.deviation, seen.mean - mean)) / _above_floor(theirs))
    # Without the signs, a shift of all channels would be gathered into a few.
    sizes = (sizes * (1 - 2 * (np.arange(count) ** 2 * 0x9E3779B1 >> 15 & 1))).astype(np.float32)
    hadamard = _hadamard(group := _group(count)) / group

    def rotated(array: Array) -> Array:
        front = np.moveaxis(array.reshape(shape), axis, 0)
        scaled = front.reshape(count, -1) * sizes[:, None]
        mixed = (hadamard @ scaled.reshape(group, -1)).reshape(front.shape)
        return np.ascontiguousarray(np.moveaxis(mixed, 0, axis))

    bias = np.einsum("c,cft->f", mean, weights)
    return Conditioned(
        1 / sizes, -mean / sizes, View.of(derived(shape, "float32", [source], rotated)), bias
    )


def _single(array: Array) -> Array:
    return array.astype(np.float32, copy=False)


def _above_floor(sizes: Array) -> Array:
    """Relative to their mean. If they have none, they count as even."""
    usual = sizes.mean(dtype=np.float64)
    return np.asarray(sizes / usual + _LEAST_SIZE if 0 < usual < np.inf else np.ones_like(sizes))


def _group(channels: int) -> int:
    return next(n for n in _RADICES if n == 1 or channels % (n * _RUN) == 0)


def _hadamard(size: int) -> Array:
    places = np.arange(size)
    return np.asarray(1 - 2 * (np.bitwise_count(places & places[:, None]) & 1).astype(np.float32))
