"""Quantised operators. `DequantizeLinear` only notes a scale, so its readers may use integers."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from registry.workload.scalar.dtypes import is_half
from registry.workload.scalar.index import product
from tuner.frontends.onnx.node import NIBBLES, Call, Converter, dtype_code, dtype_named
from tuner.frontends.onnx.operators import indexing, pointwise, products, reductions, windows
from tuner.graph.data import Data, as_array, as_view, dtype_of
from tuner.graph.errors import ModelError
from tuner.graph.ops import blocked, movement
from tuner.graph.ops.pointwise import cast, pointwise as mapped
from tuner.graph.ops.precision import Tensor
from tuner.graph.ops.quantized import (
    Quantized,
    computed,
    dequantize,
    quantize,
    quantize_dynamically,
)
from tuner.graph.sizes import axis_in
from tuner.graph.view import View

_ONE = np.ones((), np.int32)  # A whole scale marks arithmetic in integers, whose sums wrap.


def _with(values: View, scale: Data, zero: Data | None, axis: int, block: int = 0) -> Quantized:
    """A scale or a zero that is a vector lies along `axis`."""

    def placed(x: Data) -> Data:
        if block:
            return x
        if product(x.shape) == 1:
            return movement.reshaped(x, [])
        if x.ndim > 1:
            return movement.reshaped(x, [*[1] * (values.ndim - x.ndim), *x.shape])
        return movement.reshaped(
            x, [x.shape[0] if a == axis_in(axis, values.ndim) else 1 for a in range(values.ndim)]
        )

    along = axis_in(axis, values.ndim) if block else 0
    return Quantized(
        values, placed(scale), None if zero is None else placed(zero), along, block or 1
    )


def _triple(call: Call, first: int, axis: int = 1) -> Quantized:
    """From the inputs for values, a scale and a zero."""
    return _with(call.view(first), call.data(first + 1), call.optional(first + 2), axis)


def _dequantize(call: Call) -> Tensor:
    narrow = replace(call, as_given=True)
    axis, block = call.attribute("axis", 1), call.attribute("block_size", 0)
    x = _with(call.view(0), narrow.data(1), call.optional(2), axis, block)
    x = x._replace(bits=4 if call.dtypes[0] in NIBBLES.values() else 8)
    code = call.attribute("output_dtype", 0)
    return cast(dequantize(x), dtype_named(code)) if code and is_half(dtype_named(code)) else x


def _quantize(call: Call) -> View:
    if call.has(2) and call.dtypes[2] in NIBBLES.values():
        raise ModelError("quantising to four bits is not supported")
    call.only("precision", 0, dtype_code("float32"))
    call.ignore("saturate")  # It is for floats of eight bits.
    code, x = call.attribute("output_dtype", 0), call.given(0)
    dtype = dtype_named(code) if code else dtype_of(call.data(2)) if call.has(2) else "uint8"
    values = x.values if isinstance(x, Quantized) else call.view(0)
    axis, block = call.attribute("axis", 1), call.attribute("block_size", 0)
    like = _with(values, call.data(1), call.optional(2), axis, block)
    return quantize(x if isinstance(x, Quantized) else values, like, dtype, inexact=call.rounded)


def _requantized(call: Call, x: Tensor, first: int, dtype: str) -> View:
    """With the scale and the zero from input `first` on."""
    values = x.values if isinstance(x, Quantized) else as_view(x)
    like = _with(values, call.data(first), call.optional(first + 1), 1)
    dtype = dtype_of(call.data(first + 1)) if call.has(first + 1) else dtype
    return quantize(x, like, dtype, inexact=True)


def _dynamic_quantize(call: Call) -> list[Data]:
    x = quantize_dynamically(call.view(0), call.rounded)
    assert x.zero is not None
    return [x.values, x.scale, cast(x.zero, "uint8")]


def _sums(x: Tensor) -> View:
    if not isinstance(x, Quantized):
        raise ModelError("these types, or zero points of this shape, are not supported")
    return x.values


def _matmul_integer(call: Call) -> View:
    a, b = call.view(0), call.view(1)
    left = a.reshape([1, *a.shape]) if a.ndim == 1 else a
    right = b.reshape([*b.shape, 1]) if b.ndim == 1 else b
    pair = _with(left, _ONE, call.optional(2), -2), _with(right, _ONE, call.optional(3), -1)
    total = _sums(products.multiplied(call, *pair))
    return total.reshape([*total.shape[:-2], *a.shape[-2:-1], *b.shape[1:][-1:]])


def _conv_integer(call: Call) -> View:
    x, w = (
        _with(call.view(0), _ONE, call.optional(2), 1),
        _with(call.view(1), _ONE, call.optional(3), 0),
    )
    return _sums(windows.convolved(call, x, w, None))


def _bias(call: Call, position: int, x: Quantized, w: Quantized) -> Quantized | None:
    """One in `int32`, whose scale is that of the sums."""
    if not call.has(position):
        return None
    scale = computed(operator.mul, x.scale, w.scale)
    return Quantized(call.view(position), movement.reshaped(scale, [product(scale.shape)]))


def _qlinear_conv(call: Call) -> View:
    x, w = _triple(call, 0), _triple(call, 3, 0)
    return _requantized(call, windows.convolved(call, x, w, _bias(call, 8, x, w)), 6, "uint8")


def _qlinear_matmul(call: Call) -> View:
    result = products.multiplied(call, _triple(call, 0, -2), _triple(call, 3, -1))
    return _requantized(call, result, 6, "uint8")


def _qgemm(call: Call) -> Tensor:
    a, b = _triple(call, 0), _triple(call, 3, 0 if call.attribute("transB", 0) else 1)
    result = products.gemm(call, a, b, _bias(call, 6, a, b), call.attribute("alpha", 1.0))
    return _requantized(call, result, 7, "uint8") if call.has(7) else result


def _twin(op: str, table: Mapping[str, Converter], operands: int) -> Converter:
    """A float operator on so many triples, with the scale and the zero of its result after them."""

    def convert(call: Call) -> View:
        call.only("channels_last", 0)
        first, last = (2, 0) if op == "Concat" else (0, 3 * operands)
        given = [_triple(call, n) for n in range(first, last or len(call.operands), 3)]
        node, opset = replace(call.node, op=op), call.attribute("opset", call.opset)
        result = table[op](replace(call, node=node, opset=opset, operands=given))
        assert not isinstance(result, list)
        return _requantized(call, result, last, given[0].values.dtype)

    return convert


def _matmul_n_bits(call: Call) -> View:
    if call.has(4):
        raise ModelError("an order of groups (g_idx) is not supported")
    call.only("weight_prepacked", 0)
    bits, size = call.only("bits", 4, 2, 8), call.attribute("block_size")
    columns, depth = call.attribute("N"), call.attribute("K")
    count, narrow = -(-depth // size), replace(call, as_given=True)
    codes = call.view(1).reshape([columns, count, size * bits // 8])
    zeros = narrow.optional(3)
    if zeros is not None and dtype_of(zeros) == "uint8":
        packed = as_array(zeros).reshape(columns, -1)
        zeros = np.ascontiguousarray(blocked.unpacked(packed, bits)[:, :count])
    scales = narrow.view(2).reshape([columns, count])
    w = blocked.Blocks(
        codes, scales, None if zeros is None else as_view(zeros).reshape(scales.shape), bits
    )
    x = call.view(0)
    if (x := call.assume.sized(x, x.ndim - 1, depth)).shape[-1] != depth:
        raise ModelError(f"the inner sizes differ: {x.shape[-1]} and {depth}")
    allowed = call.attribute("accuracy_level", 0) == 4 or call.precision in ("int8", "int4")
    result = blocked.matmul(x, w, in_integers=allowed)
    return mapped(operator.add, result, call.data(5), name="add") if call.has(5) else result


def _gather_blocks(call: Call) -> View:
    """Bytes hold several codes along the last axis. Types of four bits come with one in each."""
    narrow, codes = replace(call, as_given=True), call.view(0)
    bits, is_packed = call.only("bits", 4, 2, 8), call.dtypes[0] == "uint8"
    if not is_packed and call.dtypes[0] not in NIBBLES.values():
        raise ModelError(f"a table of {call.dtypes[0]} is not supported")
    table = blocked.Table(
        codes,
        narrow.view(2),
        call.view(3) if call.has(3) else 1 << bits - 1 if is_packed else 0,
        bits if is_packed else 8,
        axis_in(call.attribute("quantize_axis", 1), codes.ndim),
        call.attribute("block_size", 128),
    )
    return blocked.take(table, call.view(1), axis_in(call.attribute("gather_axis", 0), codes.ndim))


def _dynamic_quantize_matmul(call: Call) -> Tensor:
    w = _with(call.view(1), call.data(2), call.optional(3), -1)
    return products.multiplied(call, quantize_dynamically(call.view(0), True), w, call.optional(4))


def _matmul_integer_to_float(call: Call) -> Tensor:
    a, b = (_with(call.view(n), call.data(2 + n), call.optional(4 + n), n - 2) for n in (0, 1))
    return products.multiplied(call, a, b, call.optional(6))


OPERATORS: dict[str, Converter] = {
    "ConvInteger": _conv_integer,
    "DequantizeLinear": _dequantize,
    "DynamicQuantizeLinear": _dynamic_quantize,
    "MatMulInteger": _matmul_integer,
    "QLinearConv": _qlinear_conv,
    "QLinearMatMul": _qlinear_matmul,
    "QuantizeLinear": _quantize,
    "com.microsoft.DequantizeLinear": _dequantize,
    "com.microsoft.DynamicQuantizeMatMul": _dynamic_quantize_matmul,
    "com.microsoft.GatherBlockQuantized": _gather_blocks,
    "com.microsoft.MatMulIntegerToFloat": _matmul_integer_to_float,
    "com.microsoft.MatMulNBits": _matmul_n_bits,
    "com.microsoft.QGemm": _qgemm,
    "com.microsoft.QLinearAdd": _twin("Add", pointwise.OPERATORS, 2),
    "com.microsoft.QLinearAveragePool": _twin("AveragePool", windows.OPERATORS, 1),
    "com.microsoft.QLinearConcat": _twin("Concat", indexing.OPERATORS, 0),
    "com.microsoft.QLinearGlobalAveragePool": _twin("GlobalAveragePool", reductions.OPERATORS, 1),
    "com.microsoft.QLinearLeakyRelu": _twin("LeakyRelu", pointwise.OPERATORS, 1),
    "com.microsoft.QLinearMul": _twin("Mul", pointwise.OPERATORS, 2),
    "com.microsoft.QLinearSigmoid": _twin("Sigmoid", pointwise.OPERATORS, 1),
    "com.microsoft.QLinearSoftmax": _twin("Softmax", reductions.OPERATORS, 1),
    "com.microsoft.QuantizeLinear": _quantize,
}
