"""The activations and normalisations into which ONNX Runtime's optimiser fuses several nodes."""

from __future__ import annotations

import operator
from collections.abc import Callable

from registry.workload import te
from registry.workload.ops.pointwise import gelu_of, silu_of
from registry.workload.scalar.value import Value
from tuner.frontends.onnx.node import Call, Converter
from tuner.graph.data import Data, as_view
from tuner.graph.ops import formulas, indexing, norms, reductions
from tuner.graph.ops.pointwise import pointwise
from tuner.graph.view import View


def _total(*terms: Data | None) -> View:
    total, *rest = (x for x in terms if x is not None)
    for term in rest:
        total = pointwise(operator.add, total, term, name="add")
    return as_view(total)


def _biased(function: Callable[[Value], Value]) -> Converter:
    return lambda call: pointwise(function, _total(call.data(0), call.optional(1)), name="gelu")


def _quick_gelu(call: Call) -> View:
    alpha = call.attribute("alpha", 1.702)
    return pointwise(lambda x: silu_of(x, alpha), call.data(0), name="swish")


def _skip_layer_norm(call: Call) -> list[View]:
    centre = "Simplified" not in call.node.op
    shift, bias = (call.optional(3), call.optional(4)) if centre else (None, call.optional(3))
    x, epsilon = _total(call.data(0), bias, call.data(1)), call.attribute("epsilon", 1e-12)
    return [*norms.layer_norm(x, x.ndim - 1, call.data(2), shift, epsilon, centre), x]


def _embed_layer_norm(call: Call) -> list[View]:
    def rows(table: int, places: int) -> Data:
        return indexing.take(call.assume, call.data(table), call.data(places), 0)

    batch, length = call.shape(0)
    call.ignore("mask_index_type")  # Only ONNX Runtime's inference of shapes reads it.
    if call.has(8):
        positions = rows(3, 8)
    else:
        call.assume.at_most(length, call.shape(3)[0])
        positions = call.view(3).slice(0, 0, length)
    x = _total(rows(2, 0), positions, rows(4, 1) if call.has(1) else None)
    result = norms.layer_norm(x, 2, call.data(5), call.data(6), call.attribute("epsilon", 1e-12))[0]
    mask = call.view(7 if call.has(7) else 0)
    ones = pointwise(lambda on: te.cast((on == 1) & call.has(7), "int32"), mask, name="cast")
    return [result, reductions.total(ones, [1]).reshape([batch]), x]


OPERATORS: dict[str, Converter] = {
    "com.microsoft.BiasGelu": _biased(gelu_of),
    "com.microsoft.EmbedLayerNormalization": _embed_layer_norm,
    "com.microsoft.FastGelu": _biased(formulas.tanh_gelu),
    "com.microsoft.Gelu": lambda call: pointwise(gelu_of, call.data(0), name="gelu"),
    "com.microsoft.QuickGelu": _quick_gelu,
    "com.microsoft.SkipLayerNormalization": _skip_layer_norm,
    "com.microsoft.SkipSimplifiedLayerNormalization": _skip_layer_norm,
}
