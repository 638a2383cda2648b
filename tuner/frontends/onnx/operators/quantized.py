"""Quantised operators. Most are a float operator between `Dequantize` and `Quantize`."""

from __future__ import annotations

from collections.abc import Callable

from registry.errors import ModelError
from tuner.frontends.onnx.node import Call, Converter, any_dtype_named, dtype_code
from tuner.frontends.onnx.operators.reductions import softmax
from tuner.frontends.onnx.operators.standard import gemm
from tuner.frontends.onnx.operators.windows import conv, pool, sliding
from tuner.graph.operators import (
    elementwise,
    indexing,
    reductions,
    weighted,
)
from tuner.graph.operators.base import Operator
from tuner.graph.operators.narrow import blocked, scaling


def _form(call: Call) -> tuple[int, int, str | None]:
    code = call.attribute("output_dtype", 0)
    axis, block = call.attribute("axis", 1), call.attribute("block_size", 0)
    return axis, block, any_dtype_named(code) if code else None


def _quantize(call: Call) -> str:
    call.only("precision", 0, dtype_code("float32"))
    quantize = scaling.Quantize(*_form(call), bool(call.attribute("saturate", 1)))
    return call.emit(quantize, *map(call.optional, range(3)))


def _triple(call: Call, first: int, axis: int = 1) -> str:
    """From the inputs for values, a scale and a zero."""
    return call.emit(scaling.Dequantize(axis), *map(call.optional, range(first, first + 3)))


def _requantized(call: Call, x: str, first: int, like: str = "") -> str:
    """With the scale and the zero from input `first` on."""
    return call.emit(scaling.Quantize(), x, call.input(first), call.optional(first + 1), like)


def _bias(call: Call, position: int, x: str, w: str) -> str:
    return call.optional(position) and call.emit(scaling.BiasOfSums(), call.input(position), x, w)


def _qlinear_conv(call: Call) -> str:
    x, w = _triple(call, 0), _triple(call, 3, 0)
    return _requantized(call, call.emit(conv(call), x, w, _bias(call, 8, x, w)), 6)


def _qlinear_matmul(call: Call) -> str:
    result = call.emit(weighted.MatMul(), _triple(call, 0, -2), _triple(call, 3, -1))
    return _requantized(call, result, 6)


def _qgemm(call: Call) -> str:
    a, b = _triple(call, 0), _triple(call, 3, 0 if call.attribute("transB", 0) else 1)
    result = gemm(call, a, b, _bias(call, 6, a, b), call.attribute("alpha", 1.0))
    return _requantized(call, result, 7) if call.has(7) else result


def _in_floats(operator: Callable[[Call], Operator], operands: int) -> Converter:
    """So many triples, and then the scale and the zero of the result. Without a number, those two
    come first."""

    def convert(call: Call) -> str:
        call.only("channels_last", 0)
        first, last = (0, 3 * operands) if operands else (2, 0)
        given = [_triple(call, n) for n in range(first, last or len(call.node.inputs), 3)]
        return _requantized(call, call.emit(operator(call), *given), last, call.input(first))

    return convert


def _matmul_n_bits(call: Call) -> str:
    if call.has(4):
        raise ModelError("an order of groups (g_idx) is not supported")
    call.only("weight_prepacked", 0)
    product = blocked.BlockMatMul(
        call.attribute("K"),
        call.attribute("N"),
        call.only("bits", 4, 2, 8),
        call.attribute("block_size"),
        in_integers=call.attribute("accuracy_level", 0) == 4,
    )
    return call.emit(product, *map(call.optional, (0, 1, 2, 3, 5)))


def _gather_blocks(call: Call) -> str:
    axes = call.attribute("gather_axis", 0), call.attribute("quantize_axis", 1)
    block, bits = call.attribute("block_size", 128), call.only("bits", 4, 2, 8)
    return call.apply(blocked.TakeFromBlocks(*axes, block, bits))


def _dynamic_quantize_matmul(call: Call) -> str:
    x = call.emit(scaling.RoundDynamically(), call.input(0))
    return call.emit(weighted.MatMul(), x, _triple(call, 1, -1), call.optional(4))


def _matmul_integer_to_float(call: Call) -> str:
    a, b = (
        call.emit(scaling.Dequantize(n - 2), *map(call.optional, (n, 2 + n, 4 + n))) for n in (0, 1)
    )
    return call.emit(weighted.MatMul(), a, b, call.optional(6))


CONVERTERS: dict[str, Converter] = {
    "ConvInteger": lambda call: call.apply(
        weighted.IntegerConv(sliding(call), call.attribute("group", 1))
    ),
    "DynamicQuantizeLinear": lambda call: call.emit_several(
        3, scaling.QuantizeDynamically(), call.input(0)
    ),
    "QLinearConv": _qlinear_conv,
    "QLinearMatMul": _qlinear_matmul,
    **dict.fromkeys(("QuantizeLinear", "com.microsoft.QuantizeLinear"), _quantize),
    **dict.fromkeys(
        ("DequantizeLinear", "com.microsoft.DequantizeLinear"),
        lambda call: call.apply(scaling.Dequantize(*_form(call))),
    ),
    "com.microsoft.DynamicQuantizeMatMul": _dynamic_quantize_matmul,
    "com.microsoft.GatherBlockQuantized": _gather_blocks,
    "com.microsoft.MatMulIntegerToFloat": _matmul_integer_to_float,
    "com.microsoft.MatMulNBits": _matmul_n_bits,
    "com.microsoft.QGemm": _qgemm,
    "com.microsoft.QLinearAdd": _in_floats(lambda _: elementwise.Add(), 2),
    "com.microsoft.QLinearAveragePool": _in_floats(pool, 1),
    "com.microsoft.QLinearConcat": _in_floats(lambda x: indexing.Concat(x.attribute("axis")), 0),
    "com.microsoft.QLinearGlobalAveragePool": _in_floats(lambda _: reductions.GlobalMean(), 1),
    "com.microsoft.QLinearLeakyRelu": _in_floats(
        lambda call: elementwise.LeakyRelu(call.attribute("alpha", 0.01)), 1
    ),
    "com.microsoft.QLinearMul": _in_floats(lambda _: elementwise.Mul(), 2),
    "com.microsoft.QLinearSigmoid": _in_floats(lambda _: elementwise.Sigmoid(), 1),
    "com.microsoft.QLinearSoftmax": _in_floats(
        lambda call: softmax(call, call.attribute("opset", call.opset)), 1
    ),
}
