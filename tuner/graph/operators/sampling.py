"""Operators that read between elements, and interpolate."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal

import numpy as np

from registry.errors import ModelError
from registry.workload import te
from registry.workload.scalar.dtypes import is_float
from registry.workload.scalar.index import Extent, as_extent
from registry.workload.scalar.value import Operand, Value, as_value
from tuner.graph import assume
from tuner.graph.operators.base import Numbers, Operator
from tuner.graph.sizes import axis_in, fixed, greatest, quotient
from tuner.graph.view import View, compute, inverse

ALIGNMENTS = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "asymmetric",
    "align_corners",
)
ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")


class Resize(Operator):
    """To new `sizes` of some `axes`, by default all, or by `factors`.

    `alignment` places the new elements among the old, and `rounding` picks the nearest.
    """

    mode: Literal["nearest", "linear", "cubic"]
    alignment: str = ALIGNMENTS[0]
    rounding: str = ROUNDINGS[0]
    cubic_slope: float = -0.75
    exclude_outside: bool = False
    axes: tuple[int, ...] | None = None
    picks = True

    def define(self, x: View, factors: Numbers | None = None, sizes: Numbers | None = None) -> View:
        if bool(factors) == bool(sizes):
            raise ModelError(f"it has {'both scales and' if sizes else 'neither scales nor'} sizes")
        axes = [axis_in(axis, x.ndim) for axis in self.axes or range(x.ndim)]
        wanted = dict(zip(axes, factors or sizes or (), strict=True))
        return _resize(x, wanted, self, factors=bool(factors))


def _resize(x: View, wanted: Mapping[int, Any], how: Resize, *, factors: bool) -> View:
    """`wanted` has the new size of some axes, or with `factors`, what multiplies their sizes."""
    shape, scales = list(x.shape), dict[int, Any]()
    real = functools.partial(te.cast, dtype="float32" if x.dtype == "float32" else "float64")
    for axis, given in wanted.items():
        size = x.shape[axis]
        if not factors:
            shape[axis] = given
        elif (float(given) * 16).is_integer():  # Floats multiply by these exactly.
            over, under = float(given).as_integer_ratio()
            shape[axis] = as_extent(size * over // under)
        else:
            shape[axis] = int(np.float32(fixed([size])[0]) * np.float32(given))
        if shape[axis] != size or (factors and given != 1):
            scales[axis] = given if factors else real(given) / real(size)
    order = x.order
    source, back = x.transpose(order).tensor(), inverse(order)

    def sample(at: list[Value], todo: list[int]) -> Value:
        if not todo:
            return source[tuple(at[back.index(n)] for n in range(x.ndim))]
        axis, size = todo[0], x.shape[todo[0]]

        def near(place: Value) -> Value:
            clamped = te.minimum(te.maximum(te.cast(place, "int64"), 0), size - 1)
            return sample([*at[:axis], clamped, *at[axis + 1 :]], todo[1:])

        if how.mode == "nearest" and (times := _repeats(how, size, shape[axis], scales[axis])):
            return sample([*at[:axis], at[axis] // times, *at[axis + 1 :]], todo[1:])
        if how.mode == "nearest" and not factors:
            return near(_nearest(how, at[axis], size, shape[axis]))
        # A scale is a float32, and which element is nearest follows its rounding.
        kind = functools.partial(te.cast, dtype="float32") if how.mode == "nearest" else real
        place = _coordinate(how, kind(at[axis]), kind(size), kind(shape[axis]), scales[axis])
        if how.mode == "nearest":
            return near(_rounded(how, place))
        below = te.floor(place)
        if how.mode == "linear":
            return near(below) * (below + 1 - place) + near(below + 1) * (place - below)
        weights = _cubic_weights(how, place, real(size))
        return _total(near(below + n) * w for n, w in weights.items())

    def element(at: list[Value]) -> Value:
        value = sample(at, list(scales))
        for axis in scales:  # A clamped position is in range only if the axis has an element.
            if not factors and quotient(shape[axis], x.shape[axis]) is None:
                value = te.where(as_value(x.shape[axis]) > 0, value, 0)
        return te.cast(value if is_float(x.dtype) else te.round(value), x.dtype)

    return compute(shape, element, "resize", order)


def _repeats(how: Resize, size: Extent, resized: Extent, scale: Operand) -> int | None:
    """How often each element is repeated, if the nearest element comes to just that."""
    times = quotient(resized, size)
    mode, rounding = how.alignment, how.rounding
    centred = mode in ("half_pixel", "pytorch_half_pixel") and rounding.startswith("round")
    even = centred or (mode, rounding) == ("asymmetric", "floor")
    whole = isinstance(scale, Value) or scale == times
    return times if even and whole and isinstance(times, int) else None


def _cubic_weights(how: Resize, place: Value, size: Value) -> dict[int, Value]:
    """Keys' kernel at the four elements around `place`, by their offsets from its floor."""
    a, below = how.cubic_slope, te.floor(place)
    weights = {}
    for offset in (-1, 0, 1, 2):
        d = abs(below + offset - place)
        inner, outer = (d * (a + 2) - (a + 3)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * a
        weights[offset] = inner if offset in (0, 1) else outer
    if not how.exclude_outside:
        return weights
    weights = {n: te.where((below + n >= 0) & (below + n < size), w, 0) for n, w in weights.items()}
    total = _total(weights.values())
    return {n: w / total for n, w in weights.items()}


def _nearest(how: Resize, i: Value, size: Extent, resized: Extent) -> Value:
    """`_rounded` of `_coordinate`, in whole numbers, which leave no doubt about a tie."""
    match how.alignment:
        case "asymmetric":
            over, under = i * size, resized
        case "half_pixel" | "half_pixel_symmetric" | "pytorch_half_pixel":
            over, under = (2 * i + 1) * size - resized, 2 * resized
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
        case "half_pixel_symmetric":
            return (size - resized / scale) * 0.5 + (i + 0.5) / scale - 0.5
        case "pytorch_half_pixel":
            return te.where(resized > 1, (i + 0.5) / scale - 0.5, 0)
    return i * (size - 1) / te.maximum(resized - 1, 1)


def _rounded(how: Resize, place: Value) -> Value:
    mode = how.rounding
    half = 0.5 if mode.startswith("round") else 0.0
    up = mode in ("ceil", "round_prefer_floor")
    return -te.floor(half - place) if up else te.floor(place + half)


class GridSample(Operator):
    """`x` at the places in `grid`, from -1 to 1. Outside lie `zeros`, or else its border.

    With `once`, the last element is not read again with a weight of 0, which would make a NaN of
    an infinity.
    """

    nearest: bool
    zeros: bool
    align_corners: bool
    once: bool = False

    def define(self, x: View, grid: View) -> View:
        grid, order = grid.simple(), [0, *range(2, x.ndim), 1]
        source, sizes = x.transpose(order).tensor(), x.shape[2:]

        def sample(at: list[Value], places: list[Value]) -> Value:
            if (axis := len(places)) == len(sizes):
                return source[at[0], *places, at[1]]
            size = te.cast(sizes[axis], grid.dtype)
            share = (grid[[at[0], *at[2:], len(sizes) - 1 - axis]] + 1) * 0.5
            place = share * (size - 1) if self.align_corners else share * size - 0.5
            # Far outside, floats are too coarse for the weights to add up to 1.
            margin = 2 if self.zeros else 0
            place = te.minimum(te.maximum(place, -margin), size - 1 + margin)

            def near(whole: Value) -> Value:
                clamped = te.minimum(te.maximum(te.cast(whole, "int64"), 0), sizes[axis] - 1)
                value = sample(at, [*places, clamped])
                inside = (whole >= 0) & (whole < size)
                return (
                    te.where(inside, value, 0)
                    if self.zeros or (self.once and not self.nearest)
                    else value
                )

            if self.nearest:
                return near(te.round(place))
            below = te.floor(place)
            return near(below) * (below + 1 - place) + near(below + 1) * (place - below)

        shape = [*x.shape[:2], *grid.shape[1:-1]]
        assume.same(x.shape[0], grid.shape[0], "the batch sizes")
        return compute(shape, lambda at: te.cast(sample(at, []), x.dtype), "resize", order)


class RoiAlign(Operator):
    """The mean of a grid of `samples` in each bin of each box. A box is left, top, right and
    bottom, and `images` says which of the batch it lies in.

    `scale` takes a box to the map's units. If `aligned`, an element lies at its centre.
    """

    scale: float
    samples: int
    aligned: bool

    def define(self, x: View, boxes: View, images: View, bins: Numbers) -> View:
        if not 1 <= self.samples <= 4:
            raise ModelError(f"sampling_ratio={self.samples} is not supported, only 1 to 4")
        boxes, images, order = boxes.simple(), images.simple(), [0, 2, 3, 1]
        source, real = x.transpose(order).tensor(), functools.partial(te.cast, dtype=x.dtype)
        assume.same(boxes.shape[0], images.shape[0], "the numbers of boxes")

        def taps(at: list[Value], axis: int) -> Iterator[tuple[Value, Value]]:
            """Two elements for each sample along the axis, with their weights."""
            size = x.shape[2 + axis]
            start, end = (
                boxes[[at[0], n - axis]] * self.scale - 0.5 * self.aligned for n in (1, 3)
            )
            step = (end - start if self.aligned else te.maximum(end - start, 1)) / real(bins[axis])
            for n in range(self.samples):
                place = start + real(at[2 + axis]) * step + step * ((n + 0.5) / self.samples)
                share = te.where((place >= -1) & (place <= real(size)), real(1 / self.samples), 0)
                place = te.minimum(te.maximum(place, 0), real(size) - 1)
                below = te.floor(place)
                for whole, weight in ((below, below + 1 - place), (below + 1, place - below)):
                    yield (
                        te.minimum(te.maximum(te.cast(whole, "int64"), 0), size - 1),
                        weight * share,
                    )

        def element(at: list[Value]) -> Value:
            image, across = te.cast(images[at[:1]], "int64"), list(taps(at, 1))
            rows = (
                _total(source[image, i, j, at[1]] * weight for j, weight in across) * share
                for i, share in taps(at, 0)
            )
            return _total(rows)

        return compute([boxes.shape[0], x.shape[1], *bins], element, "resize", order)


def _total(terms: Iterable[Value]) -> Value:
    return functools.reduce(operator.add, terms)
