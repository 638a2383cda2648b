"""Operators that map, move or pick elements, where ONNX spells them otherwise than the graph."""

from __future__ import annotations

import numpy as np

from registry.errors import ModelError
from tuner.frontends.onnx.node import Call, Converter, any_dtype_named, dtype_named
from tuner.graph.operators import (
    elementwise,
    indexing,
    movement,
    products,
    sampling,
    weighted,
)
from tuner.graph.operators.base import Operator


def _cast(call: Call) -> str:
    how = bool(call.attribute("saturate", 1)), call.only("round_mode", "up", "down", "nearest")
    if call.node.op == "CastLike":
        return call.emit(elementwise.Cast(None, *how), call.input(0), call.input(1))
    return call.emit(elementwise.Cast(any_dtype_named(call.attribute("to")), *how), call.input(0))


def _dropout(call: Call) -> list[str]:
    call.ignore(1, "ratio", "seed")
    x, shape = call.emit(movement.Inference(), call.input(0), call.optional(2)), movement.ShapeOf()
    return [x, call.emit(movement.Expand(), call.constant(np.array(True)), call.emit(shape, x))]


def _constant(call: Call) -> str:
    for name in ("value_int", "value_ints", "value_float", "value_floats"):
        if (value := call.attribute(name, None)) is not None:
            return call.constant(np.array(value, "int64" if "int" in name else "float32"))
    raise ModelError("only dense numbers are supported")


def _constant_of_shape(call: Call) -> str:
    value = call.attribute("value", np.zeros((), "float32")).reshape(())
    return call.emit(movement.Expand(), call.constant(value), call.input(0))


def _eye_like(call: Call) -> str:
    code = call.attribute("dtype", None)
    return call.apply(movement.EyeLike(call.attribute("k", 0), dtype_named(code) if code else None))


def _range(call: Call) -> str:
    call.only("stash_type", 1)
    return call.apply(movement.Range())


def _split(call: Call) -> list[str]:
    count = call.only("num_outputs", len(call.node.outputs))
    split = movement.Split(call.attribute("axis", 0), count)
    return call.emit_several(count, split, call.input(0), call.numbers(1, "split"))


def _blocks(kind: type[movement.DepthToSpace]) -> Converter:
    return lambda call: call.apply(
        kind(call.attribute("blocksize"), call.only("mode", "DCR", "CRD") == "DCR")
    )


def _with_axes(operator: Operator) -> Converter:
    return lambda call: call.emit(operator, call.input(0), call.numbers(1, "axes"))


def _scatter(call: Call) -> str:
    call.only("reduction", "none")
    return call.apply(indexing.Scatter())


def _resize(call: Call) -> str:
    call.ignore(1, "extrapolation_value", "nearest_mode")  # Each serves one mode alone.
    call.only("antialias", 0)
    call.only("keep_aspect_ratio_policy", "stretch")
    mode = call.only("mode", "nearest", "linear", "cubic")
    resize = sampling.Resize(
        mode,
        call.only("coordinate_transformation_mode", *sampling.ALIGNMENTS),
        call.only("nearest_mode", *sampling.ROUNDINGS) if mode == "nearest" else "floor",
        call.attribute("cubic_coeff_a", -0.75),
        bool(call.attribute("exclude_outside", 0)),
        call.attribute("axes", None),
    )
    return call.emit(resize, call.input(0), call.optional(2), call.optional(3))


def _grid_sample(call: Call) -> str:
    nearest = call.only("mode", "linear", "bilinear", "nearest") == "nearest"
    zeros = call.only("padding_mode", "zeros", "border") == "zeros"
    return call.apply(sampling.GridSample(nearest, zeros, bool(call.attribute("align_corners", 0))))


def _roi_align(call: Call) -> str:
    call.only("mode", "avg")
    modes = ("half_pixel", "output_half_pixel")[:: 1 if call.opset >= 16 else -1]
    align = sampling.RoiAlign(
        call.attribute("spatial_scale", 1.0),
        call.attribute("sampling_ratio", 0),
        call.only("coordinate_transformation_mode", *modes) == "half_pixel",
    )
    bins = np.array([call.attribute(f"output_{side}", 1) for side in ("height", "width")])
    return call.emit(align, *map(call.input, range(3)), call.constant(bins))


def gemm(call: Call, a: str, b: str, bias: str, beta: float) -> str:
    a, b = (
        call.emit(movement.SwapLastAxes(), x) if call.attribute(flag, 0) else x
        for x, flag in ((a, "transA"), (b, "transB"))
    )
    if (alpha := call.attribute("alpha", 1.0)) == beta == 1:
        return call.emit(weighted.MatMul(), a, b, bias)
    return call.emit(products.ScaledSum(alpha, beta), call.emit(weighted.MatMul(), a, b), bias)


CONVERTERS: dict[str, Converter] = {
    "BitCast": lambda call: call.apply(elementwise.BitCast(dtype_named(call.attribute("to")))),
    "BitwiseAnd": lambda call: call.apply(elementwise.And()),
    "BitwiseNot": lambda call: call.apply(elementwise.Invert()),
    "BitwiseOr": lambda call: call.apply(elementwise.Or()),
    "BitwiseXor": lambda call: call.apply(elementwise.Xor()),
    "Cast": _cast,
    "CastLike": _cast,
    "Concat": lambda call: call.apply(indexing.Concat(call.attribute("axis"))),
    "Constant": _constant,
    "ConstantOfShape": _constant_of_shape,
    "DepthToSpace": _blocks(movement.DepthToSpace),
    "Div": lambda call: call.apply(elementwise.Div()),
    "Dropout": _dropout,
    "EyeLike": _eye_like,
    "Gather": lambda call: call.apply(indexing.Take(call.attribute("axis", 0))),
    "GatherElements": lambda call: call.apply(indexing.TakeAlongAxis(call.attribute("axis", 0))),
    "Gemm": lambda call: gemm(
        call, call.input(0), call.input(1), call.optional(2), call.attribute("beta", 1.0)
    ),
    "GridSample": _grid_sample,
    "MatMul": lambda call: call.emit(weighted.MatMul(), call.input(0), call.input(1)),
    "Pad": lambda call: call.apply(
        indexing.Pad(call.only("mode", "constant", "edge", "reflect", "wrap"))
    ),
    "Range": _range,
    "Reshape": lambda call: call.apply(movement.Reshape(not call.attribute("allowzero", 0))),
    "Resize": _resize,
    "RoiAlign": _roi_align,
    "ScatterND": _scatter,
    "Sign": lambda call: call.apply(elementwise.Sign()),
    "Softplus": lambda call: call.apply(elementwise.Softplus()),
    "SpaceToDepth": _blocks(movement.SpaceToDepth),
    "Split": _split,
    "Squeeze": _with_axes(movement.Squeeze()),
    "Transpose": lambda call: call.apply(movement.Transpose(call.attribute("perm", None))),
    "Unsqueeze": _with_axes(movement.Unsqueeze()),
}
