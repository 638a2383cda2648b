"""Quantised tensors, and the ways into and out of them."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from registry.workload import te
from registry.workload.scalar.dtypes import ITEM_BYTES, is_float, is_half
from registry.workload.scalar.index import product
from registry.workload.scalar.value import Operand, Value
from tuner.graph.data import (
    SMALL,
    Data,
    as_view,
    dtype_of,
    folded,
    reshaped,
    sliced,
)
from tuner.graph.pointwise import cast, pointwise
from tuner.graph.sizes import Shape, axis_in
from tuner.graph.view import View, compute


class Quantized(NamedTuple):
    """It stands for `(values - zero) * scale`, where no `zero` is 0.

    Those two have one element, or else all the axes of `values`. Along `axis` they may have one
    for each `block`. The values need only `bits` of their type.
    """

    values: View
    scale: Data
    zero: Data | None = None
    axis: int = 0
    block: int = 1
    bits: int = 8

    @property
    def is_bytes(self) -> bool:
        return ITEM_BYTES[self.values.dtype] == 1 and self.block == 1

    @property
    def is_whole(self) -> bool:
        """Whether it stands for integers, as in `MatMulInteger`. Their sums wrap at 32 bits."""
        return dtype_of(self.scale) == "int32"

    @property
    def has_one_scale(self) -> bool:
        return not self.scale.ndim and self.block == 1 and self.varies_only_along()

    def varies_only_along(self, *axes: int) -> bool:
        """Whether the scale and the zero are the same all along every other axis."""
        shapes = (x.shape for x in (self.scale, self.zero) if x is not None)
        return all(n == 1 or a in axes for shape in shapes for a, n in enumerate(shape))

    def transpose(self, order: Sequence[int]) -> Quantized:
        scale, zero = (x.transpose(order) if x is not None and x.ndim else x for x in self[1:3])
        assert scale is not None
        axis = list(order).index(self.axis) if order else 0
        return Quantized(self.values.transpose(order), scale, zero, axis, self.block, self.bits)


Held: TypeAlias = Data | Quantized  # A value in whatever form it lies between operators


def real(x: Held) -> Data:
    """As a float32 if it is quantised or has 16 bits. Each reader gets a stage of its own, so that
    what lies in memory between them is narrow."""
    if isinstance(x, Quantized):
        return folded(dequantize(x))
    return x if (wide := widened(x)) is x else folded(wide)


def elements(x: Held) -> View:
    """As they are stored: of a quantised tensor, its integers."""
    return x.values if isinstance(x, Quantized) else as_view(x)


def shape_of(x: Held) -> Shape:
    return (x.values if isinstance(x, Quantized) else x).shape


def with_scales(
    values: View, scale: Data, zero: Data | None, axis: int, block: int = 0
) -> Quantized:
    """A scale or a zero that is a vector lies along `axis`."""

    def placed(x: Data) -> Data:
        if block:
            return x
        if product(x.shape) == 1:
            return reshaped(x, [])
        if x.ndim > 1:
            return reshaped(x, [*[1] * (values.ndim - x.ndim), *x.shape])
        along = axis_in(axis, values.ndim)
        return reshaped(x, [x.shape[0] if a == along else 1 for a in range(values.ndim)])

    along = axis_in(axis, values.ndim) if block else 0
    return Quantized(
        values, placed(scale), None if zero is None else placed(zero), along, block or 1
    )


def computed(function: Callable[..., Operand], *operands: Data) -> Data:
    """Arithmetic on scales or zeros, which is done at once if they are known."""
    return folded(pointwise(function, *map(widened, operands), name="scale"))


def widened(x: Data) -> Data:
    """A 16-bit float as float32. Anything else stays as it is."""
    if not is_half(dtype_of(x)):
        return x
    return cast(x, "float32") if isinstance(x, View) or x.size > SMALL else x.astype(np.float32)


def unless_zero(zero: Data | None) -> Data | None:
    return None if isinstance(zero, np.ndarray) and not zero.any() else zero


def operand(x: Data) -> View:
    """Never a literal, so that layers which differ only in their scales are one workload."""
    return as_view(x if isinstance(x, View) else x.squeeze()).reshape(x.shape)


def dequantize(x: Quantized) -> View:
    scale = _spread(x.scale, x)
    if (zero := unless_zero(x.zero)) is None:
        return pointwise(lambda v, s: _single(v) * s, x.values, scale, name="dequantize")

    def element(v: Value, z: Value, s: Value) -> Value:
        return (_single(v) - _single(z) if ITEM_BYTES[v.dtype] < 4 else _single(v - z)) * s

    return pointwise(element, x.values, _spread(zero, x), scale, name="dequantize")


def quantize(x: Data | Quantized, like: Quantized, dtype: str, *, inexact: bool = False) -> View:
    """With the scale and the zero of `like`. To integers, halves go to even and values saturate.

    If `inexact`, as for what is already rounded, a multiplication may cost the last digit.
    """
    if isinstance(x, Quantized) and (
        x.block > 1
        or like.block > 1
        or unless_zero(x.zero) is not None
        or x.values.dtype != "int32"
    ):
        if (
            x.values.dtype == dtype
            and x.block == like.block == 1
            and _same(x.scale, like.scale)
            and _same(x.zero, like.zero)
        ):
            return x.values
        x = dequantize(x)
    if isinstance(x, Quantized):  # The sums of a product
        source, factor, scaled = (
            x.values,
            computed(operator.truediv, x.scale, like.scale),
            operator.mul,
        )
    elif inexact:
        source, factor, scaled = as_view(x), computed(lambda s: 1 / s, like.scale), operator.mul
    else:
        source, factor, scaled = as_view(x), like.scale, operator.truediv
    like = like._replace(values=source)
    zero = np.zeros((), np.float32) if like.zero is None else computed(_single, like.zero)

    def element(v: Value, by: Value, z: Value) -> Value:
        steps = scaled(_single(v), by)
        return steps + z if is_float(dtype) else te.cast(te.round(steps) + z, dtype)

    return pointwise(element, source, _spread(factor, like), _spread(zero, like), name="quantize")


@functools.lru_cache(maxsize=4)  # Products that read one tensor share its bytes.
def quantize_dynamically(x: View, inexact: bool = False) -> Quantized:
    """To `uint8`, over the range of all of `x` and 0. The zero is a float."""
    ends = extremes(x)
    above, below = (te.maximum(ends[[n]], 0) for n in (0, 1))
    scale = compute([], lambda _: te.where(above + below == 0, 1, (above + below) / 255), "scale")
    zero = compute([], lambda _: te.round(te.minimum(below / scale[[]], 255)), "zero")
    like = Quantized(x, scale, zero)
    return like._replace(values=quantize(x, like, "uint8", inexact=inexact))


def extremes(x: View, kept: int = 0, term: Callable[[Value], Value] = lambda x: x) -> View:
    """For each place along the first `kept` axes, the largest element and the largest negated one,
    each taken through `term`. Both are found in one pass, and are 0 where there is no element."""
    leading = x.transpose(range(kept))
    parts, count = x.split_digits(), sum(map(len, leading.axes))
    order = [axis for axis in parts.order if axis < count]
    reduced = [axis for axis in parts.order if axis >= count]
    ks = {axis: te.reduce_axis(parts.shape[axis], f"k{n}") for n, axis in enumerate(reduced)}

    def extreme(at: list[Value]) -> Value:
        if 0 in x.shape[kept:]:
            return te.cast(0, x.dtype)
        value = parts[[*at[:-1], *(ks[axis] for axis in sorted(ks))]]
        signed = term(te.where(at[-1] == 0, value, -value))
        return te.max(signed, list(ks.values())) if ks or not kept else signed

    ends = compute([*parts.shape[:count], 2], extreme, "range", [*order, count])
    return ends.reshape([*leading.shape, 2]).simple()


def _single(value: Value) -> Value:
    return te.cast(value, "float32")


def _same(a: Data | None, b: Data | None) -> bool:
    a, b = unless_zero(a), unless_zero(b)
    return a is b or (
        isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and np.array_equal(a, b)
    )


def _spread(each: Data, x: Quantized) -> View:
    """A scale or a zero, with its element for a block repeated."""
    view, axis = operand(each), x.axis
    if x.block == 1 or not view.ndim:
        return view
    before, blocks, after = view.shape[:axis], view.shape[axis], view.shape[axis + 1 :]
    view = view.reshape([*before, blocks, 1, *after]).expand([*before, blocks, x.block, *after])
    return as_view(
        sliced(view.reshape([*before, blocks * x.block, *after]), axis, 0, x.values.shape[axis])
    )
