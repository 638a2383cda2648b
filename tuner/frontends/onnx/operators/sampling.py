"""Operators that read between elements, and interpolate."""

from __future__ import annotations

import functools
import operator
from typing import Any

import numpy as np

from registry.workload import te
from registry.workload.scalar.dtypes import is_float
from registry.workload.scalar.index import Extent, as_extent
from registry.workload.scalar.value import Operand, Value, as_value
from tuner.frontends.onnx.node import Call, Converter, axis_in
from tuner.graph.errors import ModelError
from tuner.graph.sizes import agree, fixed, greatest, quotient
from tuner.graph.view import View, compute, inverse

_ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")


def _resize(call: Call) -> View:
    x = call.view(0)
    mode = call.only("mode", "nearest", "linear", "cubic")
    call.only("antialias", 0)
    call.only("keep_aspect_ratio_policy", "stretch")
    shape, scales = list(x.shape), dict[int, Any]()
    real = functools.partial(te.cast, dtype="float32" if x.dtype == "float32" else "float64")
    axes = [axis_in(axis, x.ndim) for axis in call.attribute("axes", range(x.ndim))]
    factors = call.sizes(2)
    for axis, given in zip(axes, factors or call.needed(3), strict=True):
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

        if mode == "nearest" and (times := _repeats(call, size, shape[axis], scales[axis])):
            return sample([*at[:axis], at[axis] // times, *at[axis + 1 :]], todo[1:])
        if mode == "nearest" and not factors:
            return near(_nearest(call, at[axis], size, shape[axis]))
        # A scale is a float32, and which element is nearest follows its rounding.
        kind = functools.partial(te.cast, dtype="float32") if mode == "nearest" else real
        place = _coordinate(call, kind(at[axis]), kind(size), kind(shape[axis]), scales[axis])
        if mode == "nearest":
            return near(_rounded(call, place))
        below = te.floor(place)
        if mode == "linear":
            return near(below) * (below + 1 - place) + near(below + 1) * (place - below)
        weights = _cubic_weights(call, place, real(size))
        return functools.reduce(operator.add, (near(below + n) * w for n, w in weights.items()))

    def element(at: list[Value]) -> Value:
        value = sample(at, list(scales))
        for axis in scales:  # A clamped position is in range only if the axis has an element.
            if not factors and quotient(shape[axis], x.shape[axis]) is None:
                value = te.where(as_value(x.shape[axis]) > 0, value, 0)
        return te.cast(value if is_float(x.dtype) else te.round(value), x.dtype)

    return compute(shape, element, "resize", order)


def _repeats(call: Call, size: Extent, resized: Extent, scale: Operand) -> int | None:
    """How often each element is repeated, if the nearest element comes to just that."""
    times = quotient(resized, size)
    rounding = call.attribute("nearest_mode", "round_prefer_floor")
    mode = call.attribute("coordinate_transformation_mode", "half_pixel")
    centred = mode in ("half_pixel", "pytorch_half_pixel") and rounding.startswith("round")
    even = centred or (mode, rounding) == ("asymmetric", "floor")
    whole = isinstance(scale, Value) or scale == times
    return times if even and whole and isinstance(times, int) else None


def _cubic_weights(call: Call, place: Value, size: Value) -> dict[int, Value]:
    """Keys' kernel at the four elements around `place`, by their offsets from its floor."""
    a, below = call.attribute("cubic_coeff_a", -0.75), te.floor(place)
    weights = {}
    for offset in (-1, 0, 1, 2):
        d = abs(below + offset - place)
        inner, outer = (d * (a + 2) - (a + 3)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * a
        weights[offset] = inner if offset in (0, 1) else outer
    if not call.attribute("exclude_outside", 0):
        return weights
    weights = {n: te.where((below + n >= 0) & (below + n < size), w, 0) for n, w in weights.items()}
    total = functools.reduce(operator.add, weights.values())
    return {n: w / total for n, w in weights.items()}


def _nearest(call: Call, i: Value, size: Extent, resized: Extent) -> Value:
    """`_rounded` of `_coordinate`, in whole numbers, which leave no doubt about a tie."""
    match mode := call.attribute("coordinate_transformation_mode", "half_pixel"):
        case "asymmetric":
            over, under = i * size, resized
        case "half_pixel" | "half_pixel_symmetric" | "pytorch_half_pixel":
            over, under = (2 * i + 1) * size - resized, 2 * resized
        case "align_corners":
            over, under = i * (size - 1), resized - 1
        case _:
            raise ModelError(f"coordinate_transformation_mode={mode!r} is not supported")
    rounding = call.only("nearest_mode", *_ROUNDINGS)
    under = greatest(under, 1)
    lift = {"floor": 0, "ceil": 2 * under - 1, "round_prefer_ceil": under}.get(rounding, under - 1)
    place = (2 * over + lift) // (2 * under)
    return te.where(as_value(resized) > 1, place, 0) if mode == "pytorch_half_pixel" else place


def _coordinate(call: Call, i: Value, size: Value, resized: Value, scale: Operand) -> Value:
    """Where in the input an element of the output lies."""
    match mode := call.attribute("coordinate_transformation_mode", "half_pixel"):
        case "asymmetric":
            return i / scale
        case "half_pixel":
            return (i + 0.5) / scale - 0.5
        case "half_pixel_symmetric":
            return (size - resized / scale) * 0.5 + (i + 0.5) / scale - 0.5
        case "pytorch_half_pixel":
            return te.where(resized > 1, (i + 0.5) / scale - 0.5, 0)
        case "align_corners":
            return i * (size - 1) / te.maximum(resized - 1, 1)
    raise ModelError(f"coordinate_transformation_mode={mode!r} is not supported")


def _rounded(call: Call, place: Value) -> Value:
    mode = call.only("nearest_mode", *_ROUNDINGS)
    half = 0.5 if mode.startswith("round") else 0.0
    up = mode in ("ceil", "round_prefer_floor")
    return -te.floor(half - place) if up else te.floor(place + half)


def _grid_sample(call: Call) -> View:
    x, grid = call.view(0), call.view(1).simple()
    mode = call.only("mode", "linear", "bilinear", "nearest")
    padding = call.only("padding_mode", "zeros", "border")
    order = [0, *range(2, x.ndim), 1]
    source, sizes = x.transpose(order).tensor(), x.shape[2:]

    def sample(at: list[Value], places: list[Value]) -> Value:
        if (axis := len(places)) == len(sizes):
            return source[at[0], *places, at[1]]
        size = te.cast(sizes[axis], grid.dtype)
        share = (grid[[at[0], *at[2:], len(sizes) - 1 - axis]] + 1) * 0.5
        place = share * (size - 1) if call.attribute("align_corners", 0) else share * size - 0.5
        # Far outside, floats are too coarse for the weights to add up to 1.
        margin = 2 if padding == "zeros" else 0
        place = te.minimum(te.maximum(place, -margin), size - 1 + margin)

        def near(whole: Value) -> Value:
            clamped = te.minimum(te.maximum(te.cast(whole, "int64"), 0), sizes[axis] - 1)
            value = sample(at, [*places, clamped])
            return (
                te.where((whole >= 0) & (whole < size), value, 0) if padding == "zeros" else value
            )

        if mode == "nearest":
            return near(te.round(place))
        below = te.floor(place)
        return near(below) * (below + 1 - place) + near(below + 1) * (place - below)

    shape = [*x.shape[:2], *grid.shape[1:-1]]
    agree(x.shape[0], grid.shape[0], "the batch sizes")
    return compute(shape, lambda at: te.cast(sample(at, []), x.dtype), "resize", order)


OPERATORS: dict[str, Converter] = {"GridSample": _grid_sample, "Resize": _resize}
