"""The activations and normalisations into which ONNX Runtime's optimiser fuses several nodes."""

from __future__ import annotations

import numpy as np

from tuner.frontends.onnx.node import Call, Converter
from tuner.graph.operators import (
    elementwise,
    heads,
    indexing,
    movement,
    norms,
)
from tuner.graph.operators.base import Operator


def total(call: Call, *terms: str) -> str:
    """Of those that are given, if any is."""
    result, *rest = [x for x in terms if x] or [""]
    for term in rest:
        result = call.emit(elementwise.Add(), result, term)
    return result


def _biased(operator: Operator) -> Converter:
    return lambda call: call.emit(operator, total(call, call.input(0), call.optional(1)))


def _skip_layer_norm(call: Call) -> list[str]:
    centre = "Simplified" not in call.node.op
    shift, bias = (call.optional(3), call.optional(4)) if centre else ("", call.optional(3))
    x = total(call, call.input(0), bias, call.input(1))
    norm = norms.LayerNorm(-1, call.attribute("epsilon", 1e-12), centre)
    return [*call.emit_several(3, norm, x, call.input(2), shift), x]


def _embed_layer_norm(call: Call) -> list[str]:
    def rows(table: int, places: int) -> str:
        return call.emit(indexing.Take(), call.input(table), call.input(places))

    call.ignore("mask_index_type")  # Only ONNX Runtime's inference of shapes reads it.
    if call.has(8):
        positions = rows(3, 8)
    else:
        ends = call.constant(np.array([0])), call.emit(movement.ShapeOf(1, 2), call.input(0))
        positions = call.emit(movement.Slice(), call.input(3), *ends)
    x = total(call, rows(2, 0), positions, rows(4, 1) if call.has(1) else "")
    norm = norms.LayerNorm(2, call.attribute("epsilon", 1e-12))
    lengths = call.emit(heads.CountOnes(call.has(7)), call.optional(7) or call.input(0))
    return [call.emit(norm, x, call.input(5), call.input(6)), lengths, x]


CONVERTERS: dict[str, Converter] = {
    "com.microsoft.BiasGelu": _biased(elementwise.Gelu()),
    "com.microsoft.EmbedLayerNormalization": _embed_layer_norm,
    "com.microsoft.FastGelu": _biased(elementwise.Gelu("tanh")),
    "com.microsoft.Gelu": lambda call: call.apply(elementwise.Gelu()),
    "com.microsoft.QuickGelu": lambda call: call.apply(
        elementwise.Swish(call.attribute("alpha", 1.702))
    ),
    "com.microsoft.SkipLayerNormalization": _skip_layer_norm,
    "com.microsoft.SkipSimplifiedLayerNormalization": _skip_layer_norm,
}
