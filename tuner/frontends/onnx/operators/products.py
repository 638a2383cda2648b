"""Matrix products, and attention."""

from __future__ import annotations

from registry.workload import ops
from tuner.frontends.onnx.node import Call, Converter
from tuner.graph.errors import ModelError
from tuner.graph.ops import attention, products
from tuner.graph.view import View


def _product(call: Call, a: View, b: View) -> View:
    a = call.assume.sized(a, a.ndim - 1, b.shape[-2:][0]) if a.ndim and b.ndim else a
    return products.matmul(a, b)


def _gemm(call: Call) -> View:
    def operand(x: View, flag: str) -> View:
        swapped = call.attribute(flag, 0) and x.ndim > 1
        return x.transpose([*range(x.ndim - 2), x.ndim - 1, x.ndim - 2]) if swapped else x

    a, b = operand(call.view(0), "transA"), operand(call.view(1), "transB")
    alpha, beta = call.attribute("alpha", 1.0), call.attribute("beta", 1.0)
    return products.scaled_sum(_product(call, a, b), call.optional(2), alpha, beta)


def _einsum(call: Call) -> View:
    operands = [call.view(n).tensor() for n in range(len(call.operands))]
    return View.of(ops.einsum(call.attribute("equation"), *operands))


def _attention(call: Call) -> View:
    if any(map(call.has, (4, 5, 6))):
        raise ModelError("a cache of keys and values is not supported")
    call.only("left_window_size", -1)
    call.only("right_window_size", -1)
    result = attention.attention(
        _heads(call, 0, "q_num_heads"),
        _heads(call, 1, "kv_num_heads"),
        _heads(call, 2, "kv_num_heads"),
        call.view(3) if call.has(3) else None,
        causal=call.attribute("is_causal", 0),
        scale=call.attribute("scale", None),
        cap=call.attribute("softcap", 0.0),
    )
    if call.data(0).ndim == 4:
        return result
    batch, heads, length, depth = result.shape
    return result.transpose([0, 2, 1, 3]).reshape([batch, length, heads * depth])


def _heads(call: Call, position: int, name: str) -> View:
    """[batch, heads, length, depth]"""
    x = call.view(position)
    if x.ndim == 4:
        return x
    heads = call.attribute(name)
    return x.reshape([*x.shape[:2], heads, x.shape[2] // heads]).transpose([0, 2, 1, 3])


def _rotary_embedding(call: Call) -> View:
    cos, sin = call.view(1), call.view(2)
    if call.has(3):
        cos, sin = (View.of(ops.take(t.tensor(), call.view(3).tensor(), 0)) for t in (cos, sin))
    result = attention.rotary(
        _heads(call, 0, "num_heads").transpose([0, 2, 1, 3]),
        cos,
        sin,
        rotated=call.attribute("rotary_embedding_dim", 0),
        interleaved=call.attribute("interleaved", 0),
    )
    given = call.view(0)
    return result.transpose([0, 2, 1, 3]) if given.ndim == 4 else result.reshape(given.shape)


OPERATORS: dict[str, Converter] = {
    "Attention": _attention,
    "Einsum": _einsum,
    "Gemm": _gemm,
    "MatMul": lambda call: _product(call, call.view(0), call.view(1)),
    "RotaryEmbedding": _rotary_embedding,
}
