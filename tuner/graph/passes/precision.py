"""Lowers the precision of products and convolutions, and rounds their weights."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from tuner.graph.builder import Builder
from tuner.graph.channels import Channels
from tuner.graph.data import Data, as_view
from tuner.graph.define import Values, define
from tuner.graph.graph import Graph, Node
from tuner.graph.operators.attention import Attention
from tuner.graph.operators.base import Operator
from tuner.graph.operators.elementwise import Add
from tuner.graph.operators.narrow import blocked, by_norms, by_rows, convolutions
from tuner.graph.operators.narrow.blocked import BlockMatMul
from tuner.graph.operators.narrow.conditioning import Condition, conditioned
from tuner.graph.operators.narrow.convolutions import PatchConv, TiledConv
from tuner.graph.operators.weighted import Conv, MatMul, Weighted, in_half
from tuner.graph.quantized import Held, Quantized, shape_of
from tuner.graph.sizes import fixed
from tuner.graph.view import View

BLOCK = 32


class Narrowing(NamedTuple):
    """`arithmetic` is a precision, or "int8x7": `int8` whose weights keep to seven bits, which is
    faster where the CPU has no dot product of whole bytes. A plan adds what it has `seen` of the
    channels, and may have an outlier or a NaN reach a whole tile of an image."""

    arithmetic: str
    seen: Channels | None = None
    is_planned: bool = False


def lower_precision(graph: Graph) -> Graph:
    """matmul(x, w)  ->  matmul[int8](x, codes, scales)

    The graph then holds the rounded weights alone.
    """
    if graph.precision is None:
        return graph
    return narrowed(graph, dict.fromkeys(graph.nodes, Narrowing(graph.precision)))


def narrowed(graph: Graph, chosen: Mapping[Node, Narrowing]) -> Graph:
    replaced, constants, defined = {}, dict[str, Data](), define(graph)
    for node in (step.node for step in defined.steps if step.node in chosen):
        made = Builder(node.name, f"{node.outputs[0] if node.outputs else ''}\0narrow")
        operator, inputs = _narrowed(node, chosen[node], defined.values, made)
        if operator is not node.operator:
            own = replace(node, operator=operator, inputs=tuple(inputs))
            replaced[node] = [*made.nodes(), own]
            constants |= made.constants
    return graph.replacing(replaced, **constants)


def _narrowed(
    node: Node, how: Narrowing, values: Values, made: Builder
) -> tuple[Operator, list[str]]:
    """Its operator and its operands."""
    operator, precision, inputs = node.operator, how.arithmetic, list(node.inputs)
    if isinstance(operator, BlockMatMul) and precision in ("int8", "int4"):
        return replace(operator, in_integers=True), inputs
    # Attention gains from `int16` only if it is long, which a plan measures.
    kept = None if precision == "int16" and not how.is_planned else precision
    if isinstance(operator, Attention):
        return replace(operator, precision=kept if kept in ("bfloat16", "int16") else None), inputs
    if not isinstance(operator, Weighted):
        return operator, inputs
    first, second, bias = (*inputs, "")[:3]
    x, w = values[first], values[second]
    assert x is not None and w is not None
    if isinstance(w.held, Quantized) or not operator.may_round(x.held, w.held):
        return replace(operator, precision=kept), inputs
    weight = as_view(w.held)
    if precision == "bfloat16":
        halves = made.constant(in_half(weight, precision))
        return replace(operator, precision=precision), [first, halves, bias]
    found = None
    if operator.axis_of_outputs(x.held, weight) is not None:
        found = _in_integers(operator, x.held, weight, [first, bias], how, made)
    return found or (replace(operator, precision=None), inputs)


def _in_integers(
    operator: Weighted, x: Held, w: View, names: list[str], how: Narrowing, made: Builder
) -> tuple[Operator, list[str]] | None:
    """`names` are those of `x` and the bias."""
    (first, bias), precision = names, how.arithmetic
    if precision == "int4":
        if not isinstance(operator, MatMul):
            return None
        blocks, (depth, columns) = blocked.of_matrix(w, BLOCK, how.seen), fixed(w.shape)
        product = BlockMatMul(depth, columns, bits=4, block=BLOCK, in_integers=True)
        return product, [first, *map(made.constant, blocks[:2]), "", bias]

    is_conv = isinstance(operator, Conv) and operator.groups == 1
    moves = operator.window.over(shape_of(x), fixed(w.shape[2:])) if is_conv else []
    by_rows_too = is_conv and (how.is_planned or all(move.taps == 1 for move in moves))
    window = is_conv and replace(operator.window, kernel=fixed(w.shape[2:]))
    if precision == "int16":
        if isinstance(operator, MatMul):
            codes, scale = map(made.constant, by_norms.of_weights(w, [0])[:2])
            return replace(operator, precision=precision), [first, codes, bias, scale]
        if not by_rows_too:
            return None
        tiled = convolutions.takes_tiles(moves)
        rows = convolutions.as_tiles(w) if tiled else convolutions.as_matrix(w)
        codes, scale = map(made.constant, by_norms.of_weights(rows, [rows.ndim - 2])[:2])
        return (TiledConv if tiled else PatchConv)(window), [first, codes, scale, bias]

    outputs, seven_bits = operator.axis_of_outputs(x, w), precision == "int8x7"
    if how.seen and (is_conv or isinstance(operator, MatMul)):
        is_padded = any(move.before or move.after for move in moves)
        factors, offsets, w, shift = conditioned(w, 1 - outputs, outputs, how.seen, not is_padded)
        terms, extra = map(made.constant, (factors, offsets)), made.constant(shift)
        first = made.emit(Condition(1 if is_conv else -1), first, *terms)
        bias = made.emit(Add(), extra, bias) if bias else extra
    if by_rows_too:
        w, outputs = convolutions.as_matrix(w), 1
    if (rounded := by_rows.of_weights(w, outputs, seven_bits)) is None:
        return None
    codes, scale = map(made.constant, rounded[:2])
    if by_rows_too:
        return PatchConv(window, seven_bits), [first, codes, scale, bias]
    return replace(operator, precision=precision), [first, codes, bias, scale]
