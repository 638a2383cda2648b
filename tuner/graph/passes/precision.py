"""Lowers the precision of products and convolutions, and rounds their weights."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tuner.graph.data import Data, as_view
from tuner.graph.define import Values, define
from tuner.graph.graph import Graph, Node
from tuner.graph.operators.attention import Attention
from tuner.graph.operators.base import Operator
from tuner.graph.operators.narrow import blocked, by_norms, by_rows
from tuner.graph.operators.narrow.blocked import BlockMatMul
from tuner.graph.operators.weighted import MatMul, Weighted, in_half
from tuner.graph.quantized import Quantized
from tuner.graph.sizes import fixed

BLOCK = 32


def lower_precision(graph: Graph) -> Graph:
    """matmul(x, w)  ->  matmul[int8](x, codes, scales)

    The graph then holds the rounded weights alone.
    """
    if graph.precision is None:
        return graph
    replaced, constants, defined = {}, dict[str, Data](), define(graph)
    for node in (step.node for step in defined.steps):
        operator, inputs = _lowered(node, graph.precision, defined.values)
        named = [
            x if isinstance(x, str) else f"{node.outputs[0]}\0{graph.precision} {n}"
            for n, x in enumerate(inputs)
        ]
        constants |= {a: x for a, x in zip(named, inputs, strict=True) if not isinstance(x, str)}
        if operator is not node.operator:
            replaced[node] = [replace(node, operator=operator, inputs=tuple(named))]
    return graph.replacing(replaced, **constants)


def _lowered(node: Node, precision: str, values: Values) -> tuple[Operator, Sequence[str | Data]]:
    """Its operator, and its operands by name or as new constants."""
    operator, is_half = node.operator, precision == "bfloat16"
    if isinstance(operator, BlockMatMul) and precision in ("int8", "int4"):
        return replace(operator, in_integers=True), node.inputs
    if isinstance(operator, Attention):
        return replace(operator, precision=precision if is_half else None), node.inputs
    if not isinstance(operator, Weighted):
        return operator, node.inputs
    first, second, bias = (*node.inputs, "")[:3]
    x, w = values[first], values[second]
    assert x is not None and w is not None
    lowered = replace(operator, precision=precision)
    if isinstance(w.held, Quantized) or not operator.may_round(x.held, w.held):
        return lowered, node.inputs
    weight = as_view(w.held)
    if is_half:
        return lowered, [first, in_half(weight, precision), bias]
    if (axis := operator.axis_of_outputs(x.held, weight)) is not None:
        if precision == "int16" and operator.takes_rows(x.held, weight):
            wide = by_norms.of_weights(weight, axis)
            return lowered, [first, wide.values, bias, wide.scale]
        if precision == "int8" and (codes := by_rows.of_weights(weight, axis)):
            return lowered, [first, codes.values, bias, codes.scale]
        if precision == "int4" and isinstance(operator, MatMul):
            blocks, shape = blocked.of_matrix(weight, BLOCK), fixed(weight.shape)
            product = BlockMatMul(shape[0], shape[1], bits=4, block=BLOCK, in_integers=True)
            return product, [first, blocks.codes, blocks.scales, "", bias]
    return replace(operator, precision=None), node.inputs
