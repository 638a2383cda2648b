"""Rotary position embeddings."""

from __future__ import annotations

from registry.workload import ops, te
from registry.workload.scalar.value import Value
from tuner.frontends.onnx.node import Call, Converter
from tuner.graph.sizes import fixed
from tuner.graph.view import View, compute


def _rotary_embedding(call: Call) -> View:
    given = call.view(0)
    if given.ndim == 4:
        x = given.transpose([0, 2, 1, 3]).simple()
    else:
        heads = call.attribute("num_heads")
        x = given.reshape([*given.shape[:2], heads, given.shape[2] // heads]).simple()
    (depth,) = fixed(x.shape[3:])
    half = (call.attribute("rotary_embedding_dim", 0) or depth) // 2
    tables = [call.view(1), call.view(2)]
    if call.has(3):
        tables = [View.of(ops.take(t.tensor(), call.view(3).tensor(), 0)) for t in tables]
    cos, sin = (t.simple().expand([*x.shape[:2], half]) for t in tables)

    def element(at: list[Value]) -> Value:
        *row, i = at
        j = te.minimum(i, 2 * half - 1) if 2 * half < depth else i
        if call.attribute("interleaved", 0):
            pair, side = j // 2, j % 2
            other = pair * 2 + 1 - side
        else:
            pair, side, other = j % half, j // half, (j + half) % (2 * half)
        across = x[[*row, other]] * sin[[*row[:2], pair]]
        turned = x[at] * cos[[*row[:2], pair]] + te.where(side == 0, -across, across)
        return te.where(i < 2 * half, turned, x[at]) if 2 * half < depth else turned

    result = compute(x.shape, element, "rotary", x.order)
    return result.transpose([0, 2, 1, 3]) if given.ndim == 4 else result.reshape(given.shape)


OPERATORS: dict[str, Converter] = {"RotaryEmbedding": _rotary_embedding}
