"""Attention as one operator, which exporters write from opset 23 on."""

from __future__ import annotations

import math
import operator

from registry.workload import te
from registry.workload.scalar.index import Extent
from registry.workload.scalar.value import Value
from tuner.frontends.onnx.node import Call, Converter
from tuner.frontends.onnx.operators.pointwise import pointwise
from tuner.frontends.onnx.operators.products import product
from tuner.frontends.onnx.operators.reductions import masked_softmax, softmax
from tuner.graph.errors import ModelError
from tuner.graph.sizes import fixed
from tuner.graph.view import View, compute


def _attention(call: Call) -> View:
    if any(map(call.has, (4, 5, 6))):
        raise ModelError("a cache of keys and values is not supported")
    call.only("left_window_size", -1)
    call.only("right_window_size", -1)
    q, k, v = (_heads(call, n, name) for n, name in enumerate(("q", "kv", "kv")))
    batch, heads, length, depth = q.shape
    groups = k.shape[1]
    # Heads that share their keys get an axis of their own, along which the keys are broadcast.
    outer = [batch, heads] if groups == heads else [batch, groups, heads // groups]
    if groups != heads:
        q = q.reshape([*outer, length, depth])
        k, v = (x.reshape([batch, groups, 1, *x.shape[2:]]) for x in (k, v))

    scale = call.attribute("scale", None)
    scale = fixed([depth])[0] ** -0.5 if scale is None else scale
    cap = call.attribute("softcap", 0.0)
    scores = pointwise(
        lambda x: te.tanh(x * (scale / cap)) * cap if cap else x * scale,
        product(q, k.transpose([*range(len(outer)), k.ndim - 1, k.ndim - 2])),
        name="mul",
    )
    if call.has(3):
        mask = call.view(3)
        if mask.dtype == "bool":
            zero = te.cast(0, q.dtype)
            mask = pointwise(lambda on: te.where(on, zero, -math.inf), mask, name="mask")
        mask = mask.expand([batch, heads, *scores.shape[-2:]]).reshape(scores.shape)
        scores = pointwise(operator.add, scores, mask, name="add")
    if call.attribute("is_causal", 0):
        scores = _causal(scores.simple())
    # A query that may attend to nothing gives zeros.
    weights = (masked_softmax if call.has(3) else softmax)(scores, scores.ndim - 1)
    result = product(weights, v).reshape([batch, heads, length, v.shape[-1]])
    if call.data(0).ndim == 4:
        return result
    return result.transpose([0, 2, 1, 3]).reshape([batch, length, heads * v.shape[-1]])


def _heads(call: Call, position: int, name: str) -> View:
    """[batch, heads, length, depth]"""
    x = call.view(position)
    if x.ndim == 4:
        return x
    heads: Extent = call.attribute(f"{name}_num_heads")
    return x.reshape([*x.shape[:2], heads, x.shape[2] // heads]).transpose([0, 2, 1, 3])


def _causal(scores: View) -> View:
    def element(at: list[Value]) -> Value:
        return te.where(at[-1] <= at[-2], scores[at], -math.inf)

    return compute(scores.shape, element, "causal", scores.order)


OPERATORS: dict[str, Converter] = {"Attention": _attention}
