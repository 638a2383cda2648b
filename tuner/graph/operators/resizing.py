"""Resizes images and signals."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from dataclasses import replace
from fractions import Fraction
from typing import Literal

import numpy as np

from registry.errors import ModelError
from registry.workload import te
from registry.workload.scalar.dtypes import is_float
from registry.workload.scalar.index import Extent, as_extent
from registry.workload.scalar.value import Operand, Value, as_value
from tuner.graph import assume
from tuner.graph.operators import reductions
from tuner.graph.operators.base import Numbers, Operator
from tuner.graph.operators.sampling import cubic_weights, keys_kernel, total_of
from tuner.graph.pointwise import cast, mapped, pointwise
from tuner.graph.sizes import axis_in, fixed, greatest, quotient
from tuner.graph.view import View, compute, inverse

ALIGNMENTS = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "asymmetric",
    "align_corners",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
)
ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")

_LARGEST_DIVISOR = 4096  # Of a factor that a dynamic size is multiplied by
_LONGEST = 1 << 24  # Beyond this, float32 does not hold a size.


class Resize(Operator):
    """To new `sizes` of some `axes`, by default all, or by `factors`.

    `alignment` places the new elements among the old, and `rounding` picks the nearest:
    "by_scale" goes down where an axis grows, and up where it shrinks. To `antialias` is to widen
    the kernel where an axis shrinks. With an `aspect`, all axes get one scale. A `box` has the
    starts and then the ends of the part to resize, from 0 to 1, and beyond the edges lies `fill`.
    """

    mode: Literal["nearest", "linear", "cubic"]
    alignment: str = ALIGNMENTS[0]
    rounding: str = ROUNDINGS[0]
    cubic_slope: float = -0.75
    exclude_outside: bool = False
    axes: tuple[int, ...] | None = None
    antialias: bool = False
    aspect: Literal["stretch", "not_larger", "not_smaller"] = "stretch"
    fill: float = 0.0
    picks = True

    def define(
        self,
        x: View,
        factors: Numbers | None = None,
        sizes: Numbers | None = None,
        box: View | None = None,
    ) -> View:
        if bool(factors) == bool(sizes):
            raise ModelError(f"it has {'both scales and' if sizes else 'neither scales nor'} sizes")
        axes = [axis_in(axis, x.ndim) for axis in self.axes or range(x.ndim)]
        wanted = dict(zip(axes, factors or sizes or (), strict=True))
        shape, scales = list(x.shape), dict[int, float | None]()
        if sizes and self.aspect != "stretch":
            before = fixed([x.shape[axis] for axis in axes])
            ratios = (new / old for new, old in zip(fixed(sizes), before, strict=True))
            scale = (min if self.aspect == "not_larger" else max)(ratios)
            for axis, size in zip(axes, before, strict=True):
                shape[axis], scales[axis] = int(size * scale + 0.5), scale
        else:
            for axis, given in wanted.items():
                shape[axis] = _scaled(x.shape[axis], given) if factors else given
                if shape[axis] != x.shape[axis] or (factors and given != 1) or box:
                    scales[axis] = given if factors else None
        if self.antialias and box:
            raise ModelError("antialiasing a part of an image is not supported")
        if self.antialias:
            return _filtered(x, shape, scales, self)
        ends = box.reshape([2, len(axes)]).simple() if box else None
        spans = {a: (ends[[0, n]], ends[[1, n]]) for n, a in enumerate(axes)} if ends else {}
        return _resize(x, shape, scales, self, spans)


def _scaled(size: Extent, factor: float) -> Extent:
    """Their product in float32, rounded down."""
    if (float(factor) * 16).is_integer():  # Floats multiply by these exactly.
        over, under = float(factor).as_integer_ratio()
        return as_extent(size * over // under)
    if not isinstance(size, int):
        # The fraction that the factor stands for serves up to the first size at which they differ.
        ratio = Fraction(factor).limit_denominator(_LARGEST_DIVISOR)
        step = math.gcd(size.const, *size.terms.values())
        each = np.arange(0, min(_LONGEST, step << 18), step)
        rounded = (each.astype(np.float32) * np.float32(factor)).astype(np.int64)
        differ = each[rounded != each * ratio.numerator // ratio.denominator]
        if (most := int(differ[0] - 1 if differ.size else each[-1])) > step * _LARGEST_DIVISOR:
            assume.at_most(size, most)
            return as_extent(size * ratio.numerator // ratio.denominator)
    return int(np.float32(fixed([size])[0]) * np.float32(factor))


def _resize(
    x: View,
    shape: list[Extent],
    factors: Mapping[int, float | None],
    resize: Resize,
    spans: Mapping[int, tuple[Value, Value]],
) -> View:
    """Along the axes of `factors`. Where one is None, the sizes give it."""
    real = functools.partial(te.cast, dtype="float32" if x.dtype == "float32" else "float64")
    scales = {a: n or real(shape[a]) / real(x.shape[a]) for a, n in factors.items()}
    order = x.order
    source, back = x.transpose(order).tensor(), inverse(order)

    def sample(at: list[Value], todo: list[int]) -> Value:
        if not todo:
            return source[tuple(at[back.index(n)] for n in range(x.ndim))]
        axis, size, how = todo[0], x.shape[todo[0]], resize
        if how.rounding == "by_scale":
            how = replace(how, rounding="ceil" if (factors[axis] or 1) < 1 else "floor")

        def near(place: Value) -> Value:
            clamped = te.minimum(te.maximum(te.cast(place, "int64"), 0), size - 1)
            return sample([*at[:axis], clamped, *at[axis + 1 :]], todo[1:])

        if how.mode == "nearest" and (times := _repeats(how, size, shape[axis], scales[axis])):
            return sample([*at[:axis], at[axis] // times, *at[axis + 1 :]], todo[1:])
        if how.mode == "nearest" and factors[axis] is None and not spans:
            return near(_nearest(how, at[axis], size, shape[axis]))
        # A scale is a float32, and which element is nearest follows its rounding.
        kind = functools.partial(te.cast, dtype="float32") if how.mode == "nearest" else real
        i, old, new = kind(at[axis]), kind(size), kind(shape[axis])
        place = (
            _in_span(i, old, new, *spans[axis])
            if spans
            else _coordinate(how, i, old, new, scales[axis])
        )
        below = te.floor(place)
        if how.mode == "nearest":
            value = near(_rounded(how, place))
        elif how.mode == "linear":
            value = near(below) * (below + 1 - place) + near(below + 1) * (place - below)
        else:
            weights = _cubic_weights(how, place, real(size))
            value = total_of(near(below + n) * w for n, w in weights.items())
        if not spans:
            return value
        return te.where((place < 0) | (place > old - 1), te.cast(how.fill, value.dtype), value)

    def element(at: list[Value]) -> Value:
        value = sample(at, list(scales))
        for axis in scales:  # A clamped position is in range only if the axis has an element.
            if factors[axis] is None and quotient(shape[axis], x.shape[axis]) is None:
                value = te.where(as_value(x.shape[axis]) > 0, value, 0)
        return te.cast(value if is_float(x.dtype) else te.round(value), x.dtype)

    return compute(shape, element, "resize", order)


def _filtered(
    x: View, shape: list[Extent], factors: Mapping[int, float | None], how: Resize
) -> View:
    """One axis after the other, since the kernel may be wide."""
    result = x if is_float(x.dtype) else cast(x, "float64")
    for axis, factor in factors.items():
        result = _filtered_along(result, axis, shape[axis], factor, how)
    return result if is_float(x.dtype) else cast(mapped(te.round, result, "round"), x.dtype)


def _filtered_along(x: View, axis: int, count: Extent, factor: float | None, how: Resize) -> View:
    size, radius, order = x.shape[axis], 1 if how.mode == "linear" else 2, x.order
    assume.at_most(1, size)
    real = functools.partial(te.cast, dtype="float64")
    scale = real(factor) if factor else real(count) / real(size)
    widened = math.ceil(radius / factor) if factor else size * radius // greatest(count, 1) + 1
    reach = greatest(as_extent(widened), radius)

    def place(i: Value) -> Value:
        return _coordinate(how, real(i), real(size), real(count), scale)

    def tap(i: Value, n: Value) -> Value:
        return te.cast(te.floor(place(i)), "int64") + (n + 1 - reach)

    def weight(at: list[Value]) -> Value:
        d = abs(real(tap(*at)) - place(at[0])) * te.minimum(scale, 1)
        inner, outer = keys_kernel(d, how.cubic_slope)
        value = 1 - d if how.mode == "linear" else te.where(d <= 1, inner, outer)
        counts = (tap(*at) >= 0) & (tap(*at) < size) if how.exclude_outside else True
        return te.where((d < radius) & counts, value, 0)

    raw = compute([count, 2 * reach], weight, "weights")
    weights = pointwise(
        lambda w, total: te.cast(w / total, x.dtype), raw, reductions.total(raw, [1]), name="div"
    ).in_memory()
    source, k = x.transpose(order).tensor(), te.reduce_axis(2 * reach)

    def element(at: list[Value]) -> Value:
        near = te.minimum(te.maximum(tap(at[axis], k), 0), size - 1)
        value, share = (
            source[*(near if a == axis else at[a] for a in order)],
            weights[[at[axis], k]],
        )
        return te.sum(te.where(share == 0, 0, value * share), k)

    return compute([*x.shape[:axis], count, *x.shape[axis + 1 :]], element, "resize", order)


def _repeats(how: Resize, size: Extent, resized: Extent, scale: Operand) -> int | None:
    """How often each element is repeated, if the nearest element comes to just that."""
    times = quotient(resized, size)
    mode, rounding = how.alignment, how.rounding
    centred = mode in ("half_pixel", "pytorch_half_pixel") and rounding.startswith("round")
    even = centred or (mode, rounding) == ("asymmetric", "floor")
    whole = isinstance(scale, Value) or scale == times
    return times if even and whole and isinstance(times, int) else None


def _cubic_weights(how: Resize, place: Value, size: Value) -> dict[int, Value]:
    weights, below = cubic_weights(place, how.cubic_slope), te.floor(place)
    if not how.exclude_outside:
        return weights
    weights = {n: te.where((below + n >= 0) & (below + n < size), w, 0) for n, w in weights.items()}
    total = total_of(weights.values())
    return {n: w / total for n, w in weights.items()}


def _nearest(how: Resize, i: Value, size: Extent, resized: Extent) -> Value:
    """`_rounded` of `_coordinate`, in whole numbers, which leave no doubt about a tie."""
    match how.alignment:
        case "asymmetric":
            over, under = i * size, resized
        case "half_pixel" | "half_pixel_symmetric" | "pytorch_half_pixel":
            over, under = (2 * i + 1) * size - resized, 2 * resized
        case "tf_half_pixel_for_nn":
            over, under = (2 * i + 1) * size, 2 * resized
        case _:
            over, under = i * (size - 1), resized - 1
    rounding, under = how.rounding, greatest(under, 1)
    lift = {"floor": 0, "ceil": 2 * under - 1, "round_prefer_ceil": under}.get(rounding, under - 1)
    place = (2 * over + lift) // (2 * under)
    if how.alignment == "pytorch_half_pixel":
        return te.where(as_value(resized) > 1, place, 0)
    return place


def _coordinate(how: Resize, i: Value, size: Value, resized: Value, scale: Operand) -> Value:
    """Where in the input an element of the output lies."""
    match how.alignment:
        case "asymmetric":
            return i / scale
        case "half_pixel":
            return (i + 0.5) / scale - 0.5
        case "tf_half_pixel_for_nn":
            return (i + 0.5) / scale
        case "half_pixel_symmetric":
            return (size - resized / scale) * 0.5 + (i + 0.5) / scale - 0.5
        case "pytorch_half_pixel":
            return te.where(resized > 1, (i + 0.5) / scale - 0.5, 0)
    return i * (size - 1) / te.maximum(resized - 1, 1)


def _in_span(i: Value, size: Value, resized: Value, start: Value, end: Value) -> Value:
    first, last = (te.cast(share, i.dtype) for share in (start, end))
    spread = first * (size - 1) + i * (last - first) * (size - 1) / (resized - 1)
    return te.where(resized > 1, spread, (first + last) * 0.5 * (size - 1))


def _rounded(how: Resize, place: Value) -> Value:
    mode = how.rounding
    half = 0.5 if mode.startswith("round") else 0.0
    up = mode in ("ceil", "round_prefer_floor")
    return -te.floor(half - place) if up else te.floor(place + half)
