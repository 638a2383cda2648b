"""Operators that copy elements from computed positions, or read between them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from registry.workload.scalar.index import Extent
from tuner.frontends.onnx.node import Call, Converter
from tuner.graph.errors import ModelError
from tuner.graph.ops import indexing, sampling
from tuner.graph.sizes import axis_in
from tuner.graph.view import View


def _axis(call: Call, default: Any = 0) -> int:
    return axis_in(call.attribute("axis", default), call.data(0).ndim)


def _one_hot(call: Call) -> View:
    indices, (depth,) = call.view(0), call.needed(1)
    axis = axis_in(call.attribute("axis", -1), indices.ndim + 1)
    depth = int(depth) if type(depth) is float else depth
    return indexing.one_hot(indices, depth, call.view(2), axis)


def _scatter_nd(call: Call) -> View:
    call.only("reduction", "none")
    return indexing.scatter(call.view(0), call.known(1), call.view(2))


def _pad(call: Call) -> View:
    x, amounts = call.view(0), call.needed(1)
    if all(n == 0 for n in amounts):
        call.ignore(2, 3, "mode")
        return x
    axes = call.sizes(3) or range(x.ndim)
    pads: list[Sequence[Extent]] = [(0, 0)] * x.ndim
    for axis, *pair in zip(axes, amounts[: len(axes)], amounts[len(axes) :], strict=True):
        pads[axis_in(axis, x.ndim)] = pair
    mode = call.only("mode", "constant", "edge", "reflect", "wrap")
    return indexing.pad(call.assume, x, pads, mode, call.optional(2))


def _trilu(call: Call) -> View:
    (k,) = call.sizes(1) or [0]
    return indexing.triangle(call.view(0), k, call.attribute("upper", 1))


def _resize(call: Call) -> View:
    x, factors = call.view(0), call.sizes(2)
    call.ignore(1, "extrapolation_value", "nearest_mode")  # Each serves one mode alone.
    call.only("antialias", 0)
    call.only("keep_aspect_ratio_policy", "stretch")
    mode = call.only("mode", "nearest", "linear", "cubic")
    how = sampling.Interpolation(
        mode,
        call.only("coordinate_transformation_mode", *sampling.ALIGNMENTS),
        call.only("nearest_mode", *sampling.ROUNDINGS) if mode == "nearest" else "floor",
        call.attribute("cubic_coeff_a", -0.75),
        call.attribute("exclude_outside", 0),
    )
    axes = [axis_in(axis, x.ndim) for axis in call.attribute("axes", range(x.ndim))]
    if factors and call.sizes(3):
        raise ModelError("it has both scales and sizes")
    wanted = dict(zip(axes, factors or call.needed(3), strict=True))
    return sampling.resize(x, wanted, how, factors=bool(factors))


def _grid_sample(call: Call) -> View:
    return sampling.grid_sample(
        call.view(0),
        call.view(1),
        nearest=call.only("mode", "linear", "bilinear", "nearest") == "nearest",
        zeros=call.only("padding_mode", "zeros", "border") == "zeros",
        align_corners=call.attribute("align_corners", 0),
    )


def _roi_align(call: Call) -> View:
    call.only("mode", "avg")
    modes = ("half_pixel", "output_half_pixel")[:: 1 if call.opset >= 16 else -1]
    how = sampling.RegionSampling(
        call.attribute("spatial_scale", 1.0),
        call.attribute("sampling_ratio", 0),
        call.only("coordinate_transformation_mode", *modes) == "half_pixel",
    )
    if not 1 <= how.samples <= 4:
        raise ModelError(f"sampling_ratio={how.samples} is not supported, only 1 to 4")
    # PyTorch's sizes may be dynamic, and so come as a fourth operand.
    bins = call.sizes(3) or [call.attribute(f"output_{side}", 1) for side in ("height", "width")]
    return sampling.roi_align(call.view(0), call.view(1), call.view(2), bins, how)


OPERATORS: dict[str, Converter] = {
    "Concat": lambda call: indexing.concat(call.assume, call.all, _axis(call, ...)),
    "Gather": lambda call: indexing.take(call.assume, call.data(0), call.data(1), _axis(call)),
    "GatherElements": lambda call: indexing.take_along_axis(
        call.view(0), call.view(1), _axis(call)
    ),
    "GatherND": lambda call: indexing.gather(
        call.view(0), call.view(1), call.attribute("batch_dims", 0)
    ),
    "GridSample": _grid_sample,
    "OneHot": _one_hot,
    "Pad": _pad,
    "Resize": _resize,
    "RoiAlign": _roi_align,
    "ScatterND": _scatter_nd,
    "Trilu": _trilu,
}
