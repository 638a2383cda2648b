"""Operators that map, move or pick elements, where ONNX spells them otherwise than the graph."""

from __future__ import annotations

import zlib

import numpy as np

from registry.errors import ModelError
from tuner.frontends.onnx.node import Call, Converter, any_dtype_named, dtype_named
from tuner.graph.operators import (
    elementwise,
    indexing,
    movement,
    noise,
    products,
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
    kept = call.constant(np.array(True))
    kept = kept if call.opset >= 10 else call.emit(elementwise.Cast(), kept, x)
    return [x, call.emit(movement.Expand(), kept, call.emit(shape, x))]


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


def _seed(call: Call) -> int | None:
    seed = call.attribute("seed", None)
    return None if seed is None else zlib.crc32(np.float32(seed).tobytes())


def _bernoulli(call: Call) -> str:
    """The body that ONNX gives it has 1 where its definition says 0."""
    chances, code = call.input(0), call.attribute("dtype", None)
    draws = call.emit(noise.Noise(False, (0.0, 1.0), "float64", _seed(call)), chances)
    hits = call.emit(elementwise.Less(), draws, chances)
    return call.emit(elementwise.Cast(code and dtype_named(code)), hits, chances)


def _random(call: Call) -> str:
    is_normal, is_like = "Normal" in call.node.op, call.node.op.endswith("Like")
    first, second = ("mean", "scale") if is_normal else ("low", "high")
    code = call.attribute("dtype", None if is_like else 1)
    operator = noise.Noise(
        is_normal,
        (call.attribute(first, 0.0), call.attribute(second, 1.0)),
        code and dtype_named(code),
        _seed(call),
    )
    if is_like:
        return call.apply(operator)
    shape = call.constant(np.array(call.attribute("shape"), np.int64))
    return call.emit(operator, call.emit(movement.Expand(), call.constant(np.array(False)), shape))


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


def _like_first(call: Call, position: int, attribute: str) -> str:
    """An optional scalar of the first input's type, which older opsets give as an attribute."""
    given = call.numbers(position, attribute, "float32")
    if call.has(position) or not given:
        return given
    return call.emit(elementwise.Cast(), given, call.input(0))


def _clip(call: Call) -> str:
    ends = _like_first(call, 1, "min"), _like_first(call, 2, "max")
    return call.emit(elementwise.Clip(), call.input(0), *ends)


def _pad(call: Call) -> str:
    pad = indexing.Pad(call.only("mode", "constant", "edge", "reflect", "wrap"))
    amounts, value = call.numbers(1, "pads"), _like_first(call, 2, "value")
    return call.emit(pad, call.input(0), amounts, value, call.optional(3))


def _slice(call: Call) -> str:
    given = (call.numbers(*each) for each in enumerate(("starts", "ends", "axes"), 1))
    return call.emit(movement.Slice(), call.input(0), *given, call.optional(4))


def gemm(call: Call, a: str, b: str, bias: str, beta: float) -> str:
    a, b = (
        call.emit(movement.SwapLastAxes(), x) if call.attribute(flag, 0) else x
        for x, flag in ((a, "transA"), (b, "transB"))
    )
    if (alpha := call.attribute("alpha", 1.0)) == beta == 1:
        return call.emit(weighted.MatMul(), a, b, bias)
    return call.emit(products.ScaledSum(alpha, beta), call.emit(weighted.MatMul(), a, b), bias)


CONVERTERS: dict[str, Converter] = {
    "Bernoulli": _bernoulli,
    "BitCast": lambda call: call.apply(elementwise.BitCast(dtype_named(call.attribute("to")))),
    "BitwiseAnd": lambda call: call.apply(elementwise.And()),
    "BitwiseNot": lambda call: call.apply(elementwise.Invert()),
    "BitwiseOr": lambda call: call.apply(elementwise.Or()),
    "BitwiseXor": lambda call: call.apply(elementwise.Xor()),
    "Cast": _cast,
    "CastLike": _cast,
    "Clip": _clip,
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
    "MatMul": lambda call: call.emit(weighted.MatMul(), call.input(0), call.input(1)),
    "Pad": _pad,
    "RandomNormal": _random,
    "RandomNormalLike": _random,
    "RandomUniform": _random,
    "RandomUniformLike": _random,
    "Range": _range,
    "Reshape": lambda call: call.apply(movement.Reshape(not call.attribute("allowzero", 0))),
    "Sign": lambda call: call.apply(elementwise.Sign()),
    "Slice": _slice,
    "Softplus": lambda call: call.apply(elementwise.Softplus()),
    "SpaceToDepth": _blocks(movement.SpaceToDepth),
    "Split": _split,
    "Squeeze": _with_axes(movement.Squeeze()),
    "Transpose": lambda call: call.apply(movement.Transpose(call.attribute("perm", None))),
    "Unsqueeze": _with_axes(movement.Unsqueeze()),
}
