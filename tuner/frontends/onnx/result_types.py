"""The element type that ONNX gives each result of a node."""

from __future__ import annotations

from tuner.frontends.onnx.node import Call, dtype_named

_SET_THEIR_TYPE = """
    And ArgMax ArgMin Cast Constant ConstantOfShape ConvInteger DynamicQuantizeLinear Equal EyeLike
    Greater GreaterOrEqual IsInf IsNaN Less LessOrEqual MatMulInteger Or QLinearConv QLinearMatMul
    QuantizeLinear Shape Size Xor com.microsoft.QGemm com.microsoft.QLinearConcat
    com.microsoft.QuantizeLinear
"""
# The input whose type each result has, or None where the converter sets it. The last entry stands
# for all later results. Operators that are not here have the type of their first input.
_TYPED_BY: dict[str, tuple[int | None, ...]] = {
    **dict.fromkeys(_SET_THEIR_TYPE.split(), (None,)),
    "Attention": (0, 0, 2, 0),
    "BatchNormalization": (0, 3),
    "CastLike": (1,),
    "DequantizeLinear": (1,),
    "Dropout": (0, None),
    "LayerNormalization": (0, None),
    "MaxPool": (0, None),
    "OneHot": (2,),
    "RMSNormalization": (1,),
    "SimplifiedLayerNormalization": (1, None),
    "Where": (1,),
    "com.microsoft.DequantizeLinear": (1,),
    "com.microsoft.EmbedLayerNormalization": (2, None, 2),
    "com.microsoft.GatherBlockQuantized": (2,),
    "com.microsoft.GroupQueryAttention": (0, 3, 4, 0),
    "com.microsoft.MatMulIntegerToFloat": (2,),
    "com.microsoft.MultiHeadAttention": (0, 0, 0, None),
    "com.microsoft.SkipLayerNormalization": (0, None, None, 0),
    "com.microsoft.SkipSimplifiedLayerNormalization": (0, None, None, 0),
}


def typing_input(op: str, result: int) -> int | None:
    inputs = _TYPED_BY.get(op, (0,))
    return inputs[min(result, len(inputs) - 1)]


def result_type(call: Call, result: int) -> str | None:
    """None where it is whatever the converter made."""
    if code := call.node.attributes.get("output_dtype"):
        return dtype_named(code)
    position = None if call.node.converter else typing_input(call.node.op, result)
    if position is None:
        return None
    return call.dtypes[position if call.has(position) else 0]
