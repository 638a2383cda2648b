"""Matrix products."""

from __future__ import annotations

from registry.workload import ops
from tuner.frontends.onnx.node import Call, Converter
from tuner.graph.data import as_view
from tuner.graph.ops import precision, products
from tuner.graph.ops.precision import Tensor, real
from tuner.graph.ops.quantized import Quantized
from tuner.graph.view import View


def multiplied(call: Call, a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    left, right = _elements(a), _elements(b)
    if left.ndim and right.ndim:
        left = call.assume.sized(left, left.ndim - 1, right.shape[-2:][0])
    a = a._replace(values=left) if isinstance(a, Quantized) else left
    return precision.matmul(call.precision, a, b, bias, call.assume)


def gemm(call: Call, a: Tensor, b: Tensor, bias: Tensor | None, beta: float) -> Tensor:
    def operand(x: Tensor, flag: str) -> Tensor:
        rank = _elements(x).ndim
        if not call.attribute(flag, 0) or rank < 2:
            return x
        order = [*range(rank - 2), rank - 1, rank - 2]
        return x.transpose(order) if isinstance(x, Quantized) else as_view(x).transpose(order)

    a, b = operand(a, "transA"), operand(b, "transB")
    alpha = call.attribute("alpha", 1.0)
    if alpha == beta == 1:
        return multiplied(call, a, b, bias)
    result = as_view(real(multiplied(call, a, b)))
    return products.scaled_sum(result, None if bias is None else real(bias), alpha, beta)


def _elements(x: Tensor) -> View:
    return x.values if isinstance(x, Quantized) else as_view(x)


def _gemm(call: Call) -> Tensor:
    bias = call.given(2) if call.has(2) else None
    return gemm(call, call.given(0), call.given(1), bias, call.attribute("beta", 1.0))


def _einsum(call: Call) -> View:
    operands = [call.view(n).tensor() for n in range(len(call.operands))]
    return View.of(ops.einsum(call.attribute("equation"), *operands))


OPERATORS: dict[str, Converter] = {
    "Einsum": _einsum,
    "Gemm": _gemm,
    "MatMul": lambda call: multiplied(call, call.given(0), call.given(1)),
}
