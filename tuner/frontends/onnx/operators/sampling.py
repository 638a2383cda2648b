"""Operators that read between elements."""

from __future__ import annotations

import numpy as np

from tuner.frontends.onnx.node import Call, Converter
from tuner.graph.operators import resizing, sampling


def _resize(call: Call) -> str:
    if call.opset < 11:
        return _upsample(call)
    call.ignore(1, "extrapolation_value", "nearest_mode")  # Each serves one mode alone.
    mode = call.only("mode", "nearest", "linear", "cubic")
    alignment = call.only("coordinate_transformation_mode", *resizing.ALIGNMENTS)
    crops = alignment == "tf_crop_and_resize"
    resize = resizing.Resize(
        mode,
        alignment,
        call.only("nearest_mode", *resizing.ROUNDINGS) if mode == "nearest" else "floor",
        call.attribute("cubic_coeff_a", -0.75),
        bool(call.attribute("exclude_outside", 0)),
        call.attribute("axes", None),
        bool(call.attribute("antialias", 0)) and mode != "nearest",
        call.only("keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller"),
        call.attribute("extrapolation_value", 0.0) if crops else 0.0,
    )
    box = call.input(1) if crops else ""
    return call.emit(resize, call.input(0), call.optional(2), call.optional(3), box)


def _upsample(call: Call) -> str:
    """Also the first version of `Resize`."""
    is_nearest = call.only("mode", "nearest", "linear", "bilinear") == "nearest"
    resize = resizing.Resize("nearest" if is_nearest else "linear", "asymmetric", "by_scale")
    return call.emit(resize, call.input(0), call.numbers(1, "scales", "float32"))


def _grid_sample(call: Call) -> str:
    mode = call.only("mode", "linear", "bilinear", "nearest", "cubic", "bicubic")
    padding = call.only("padding_mode", "zeros", "border", "reflection")
    sample = sampling.GridSample(
        mode == "nearest",
        padding == "zeros",
        bool(call.attribute("align_corners", 0)),
        cubic=mode.endswith("cubic"),
        reflects=padding == "reflection",
    )
    return call.apply(sample)


def _roi_align(call: Call) -> str:
    modes = ("half_pixel", "output_half_pixel")[:: 1 if call.opset >= 16 else -1]
    align = sampling.RoiAlign(
        call.attribute("spatial_scale", 1.0),
        call.attribute("sampling_ratio", 0),
        call.only("coordinate_transformation_mode", *modes) == "half_pixel",
        call.only("mode", "avg", "max") == "max",
    )
    bins = np.array([call.attribute(f"output_{side}", 1) for side in ("height", "width")])
    return call.emit(align, *map(call.input, range(3)), call.constant(bins))


CONVERTERS: dict[str, Converter] = {
    "GridSample": _grid_sample,
    "Resize": _resize,
    "RoiAlign": _roi_align,
    "Upsample": _upsample,
}
