"""Activations rounded to bytes as they come, with a scale for each row or image.

No row of a batch affects another, and what is not finite reaches only the results that read it.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from registry.workload import te
from registry.workload.scalar.value import Value, as_value
from tuner.graph.data import (
    Data,
    as_view,
    by_channel,
    folded,
    sized,
)
from tuner.graph.operators import products, windows
from tuner.graph.operators.narrow import integer_products
from tuner.graph.operators.narrow.integer_products import SEVEN_BITS
from tuner.graph.operators.windows import Window
from tuner.graph.pointwise import pointwise
from tuner.graph.quantized import Quantized, computed, extremes, operand
from tuner.graph.sizes import Shape, fixed
from tuner.graph.tensors import derived
from tuner.graph.view import View, compute
from tuner.runtime.memory import Array

LEAST_SCALE = 2.0**-126  # A smaller one has no reciprocal.


def of_weights(w: View, axis: int, seven_bits: bool = False) -> Quantized | None:
    """In `int8`, with a scale for each place along `axis`. None if its sums are too long."""
    others, most = tuple(a for a in range(w.ndim) if a != axis), SEVEN_BITS if seven_bits else 127

    def step(array: Array) -> Array:
        return np.asarray(np.abs(array.astype(np.float32)).max(others, keepdims=True) / most)

    codes = rounded_weights(w, others, "int8", step)
    return codes if integer_products.sums_fit(codes, integer_products.depth_of(w, axis)) else None


def rounded_weights(
    w: View, summed: Sequence[int], dtype: str, step: Callable[[Array], Array]
) -> Quantized:
    """`step` gives the scales from the weights: one for each stretch along the `summed` axes."""
    shape, source = fixed(w.shape), w.stored()

    def scales(array: Array) -> Array:
        own = step(array.reshape(shape))
        return np.where(own == 0, 1, np.maximum(own, LEAST_SCALE)).astype(np.float32)

    def values(array: Array) -> Array:
        with np.errstate(invalid="ignore"):  # The scale carries what is not finite.
            return np.rint(np.nan_to_num(array.reshape(shape) / scales(array))).astype(dtype)

    kept = [1 if a in summed else n for a, n in enumerate(shape)]
    scale = folded(View.of(derived(kept, "float32", [source], scales)))
    return Quantized(View.of(derived(shape, dtype, [source], values)), scale)


def matmul(x: View, w: Quantized, again: View | None = None, *, seven_bits: bool = False) -> View:
    """A row that is not finite gets a scale that is not, and with it all of its results. The scales
    are found from `again`, if that is given: another view of the same elements."""
    rows = _rows(products.as_rows(x), products.as_rows(again or x))
    codes = integer_products.in_seven_bits(w.values) if seven_bits else w.values
    total, columns = products.matmul(rows.values, codes), integer_products.summed(w.values, [0])
    result = pointwise(_scaled, total, *_factors(rows, columns, w.scale), name="dequantize")
    return result.reshape([*x.shape[:-1], result.shape[-1]])


def conv(x: View, w: Quantized, moves: Sequence[Window], groups: int) -> View:
    x, rank = sized(x, 1, w.values.shape[1] * groups), x.ndim
    images, alarm = _images(x)
    source, unpadded = integer_products.padded(images, moves)
    total = windows.conv(source, w.values, None, unpadded, groups)

    def place(i: Value, tap: Value, move: Window) -> tuple[Value, Value]:
        return i * move.stride + tap * move.dilation - move.before, as_value(True)

    scales = _damaged(images.scale, alarm, x, total.shape, moves, groups, place)
    filters = by_channel(integer_products.summed(w.values, range(1, rank)), rank)
    factors = _factors(images._replace(scale=scales), filters, by_channel(w.scale, rank))
    return pointwise(_scaled, total, *factors, name="dequantize")


def conv_transpose(x: View, w: Quantized, moves: Sequence[Window], extras: Sequence[int]) -> View:
    """With one group."""
    x = sized(x, 1, w.values.shape[0])
    images, alarm = _images(x)
    total, phases = integer_products.transposed(images, w.values, moves, extras)

    def place(i: Value, tap: Value, move: Window) -> tuple[Value, Value]:
        spread = i + move.before - tap * move.dilation
        return spread // move.stride, spread % move.stride == 0

    scales = _damaged(images.scale, alarm, x, total.shape, moves, 1, place)
    factors = _factors(images._replace(scale=scales), phases, by_channel(w.scale, x.ndim))
    return integer_products.by_phase(_scaled, total, *factors, name="dequantize")


def _factors(x: Quantized, sums_of_w: Data, scale_of_w: Data) -> list[View]:
    """What `_scaled` takes after the total."""
    assert x.zero is not None
    sums = computed(lambda value: te.cast(value, "float32"), sums_of_w)
    return [operand(each) for each in (sums, x.zero, scale_of_w, x.scale)]


def _scaled(total: Value, sum_of_w: Value, zero: Value, scale_of_w: Value, scale: Value) -> Value:
    """One stage, so that no product of a row's number with a column's is ever stored."""
    return (te.cast(total, "float32") - zero * sum_of_w) * scale_of_w * scale


@functools.lru_cache(maxsize=4)  # Products that read one tensor share its bytes.
def _rows(x: View, again: View) -> Quantized:
    return _rounded(x, extremes(again, x.ndim - 1))


@functools.lru_cache(maxsize=4)
def _images(x: View) -> tuple[Quantized, View]:
    """Each over the range of its finite values, and an alarm that is NaN if any has others.

    A kernel skips a reduction whose terms all hang on one false condition. So the second search
    here, and the sums of `_damaged`, cost nothing while the whole batch is finite.
    """
    ends = extremes(x, 1)
    every = [te.reduce_axis(size) for size in ends.shape]
    alarm = compute([], lambda _: te.sum(_damage(ends[every]), every), "alarm")

    def if_finite(value: Value) -> Value:
        return te.where(_damage(value) == 0, value, 0)

    again = extremes(x, 1, lambda value: te.where(_is_raised(alarm), if_finite(value), -math.inf))
    finite = compute(ends.shape, lambda at: te.maximum(if_finite(ends[at]), again[at]), "range")
    return _rounded(x, finite), alarm


def _rounded(x: View, ends: View) -> Quantized:
    """To `uint8`, over the `extremes` of each row and 0. The zeros are floats."""
    rows = ends.shape[:-1]

    def parameter(at: list[Value]) -> Value:
        above, below = (te.maximum(ends[[*at[:-1], n]], 0) * (1 / 255) for n in (0, 1))
        scale = te.maximum(above + below, LEAST_SCALE)
        zero = te.round(below / scale * 255)
        return te.where(at[-1] == 0, scale, te.where(at[-1] == 1, zero, 1 / scale))

    # In one tensor, they come from the kernel that finds the range.
    order = [*(axis for axis in ends.order if axis < len(rows)), len(rows)]
    table, shape = (
        compute([*rows, 3], parameter, "scale", order),
        [*rows, *[1] * (x.ndim - len(rows))],
    )
    scale, zero, factor = (table.slice(len(rows), n, 1).reshape(shape) for n in range(3))

    def element(value: Value, by: Value, offset: Value) -> Value:
        return te.cast(te.round(value * by) + offset, "uint8")

    return Quantized(pointwise(element, x, factor, zero, name="quantize"), scale, zero)


def _damaged(
    scale: Data,
    alarm: View,
    x: View,
    shape: Shape,
    moves: Sequence[Window],
    groups: int,
    place: Callable[[Value, Value, Window], tuple[Value, Value]],
) -> View:
    """The scale for each result of a convolution: its image's, or NaN if it reads what is not
    finite. `place` tells where a result's tap falls in `x`, and whether it meets an element."""
    (batch, outputs, *sizes), width, x = shape, x.shape[1] // groups, x.simple()
    taps, channel = [te.reduce_axis(move.taps) for move in moves], te.reduce_axis(width)

    def element(at: list[Value]) -> Value:
        places, inside = [], as_value(True)
        for i, tap, move, size in zip(at[1:-1], taps, moves, x.shape[2:], strict=True):
            position, meets = place(i, tap, move)
            inside &= meets & (position >= 0) & (position < size)
            places.append(position)
        read = te.where(inside, _damage(x[[at[0], at[-1] * width + channel, *places]]), 0)
        return te.sum(te.where(_is_raised(alarm), read, 0), [*taps, channel])

    damage, own = compute([batch, *sizes, groups], element, "damage"), as_view(scale)
    scales = compute(
        damage.shape, lambda at: damage[at] + own[[at[0], *[0] * (x.ndim - 1)]], "scale"
    )
    scales = scales.transpose([0, x.ndim - 1, *range(1, x.ndim - 1)])
    return integer_products.by_group(scales, outputs)


def _damage(value: Value) -> Value:
    """0, or NaN for what is not finite."""
    return value - value


def _is_raised(alarm: View) -> Value:
    return alarm[[]] != alarm[[]]
