"""Lowers the precision of products and convolutions, and rounds their weights."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from tuner.graph.builder import Builder
from tuner.graph.channels import Channels
from tuner.graph.data import Data, as_view
from tuner.graph.define import define
from tuner.graph.graph import Graph, Node, nodes_in
from tuner.graph.operators.attention import Attention
from tuner.graph.operators.base import Operator
from tuner.graph.operators.elementwise import Add
from tuner.graph.operators.narrow import blocked, by_norms, by_rows, convolutions
from tuner.graph.operators.narrow.blocked import BlockMatMul
from tuner.graph.operators.narrow.conditioning import Condition, conditioned
from tuner.graph.operators.narrow.convolutions import PatchConv, TiledConv
from tuner.graph.operators.weighted import Conv, MatMul, Weighted, in_half
from tuner.graph.operators.windows import Sliding
from tuner.graph.quantized import Quantized, shape_of
from tuner.graph.sizes import Shape, fixed
from tuner.graph.values import Values
from tuner.graph.view import View

BLOCK = 32
BYTES = ("int8", "int8x7")

_Lowered: TypeAlias = tuple[Operator, list[str]]  # An operator, and its operands


class Narrowing(NamedTuple):
    """`arithmetic` is a precision, or "int8x7": `int8` whose weights keep to seven bits, which is
    faster where the CPU has no dot product of whole bytes. A plan adds what it has `seen` of the
    channels. If it `may_tile`, an outlier or a NaN can reach a whole tile of an image."""

    arithmetic: str
    seen: Channels | None = None
    is_planned: bool = False
    may_tile: bool = False


def lower_precision(graph: Graph) -> Graph:
    """matmul(x, w)  ->  matmul[int8](x, codes, scales)

    The graph then holds the rounded weights alone.
    """
    if graph.precision is None:
        return graph
    return narrowed(graph, dict.fromkeys(nodes_in(graph.nodes), Narrowing(graph.precision)))


def narrowed(graph: Graph, chosen: Mapping[Node, Narrowing]) -> Graph:
    replaced, constants, defined = {}, dict[str, Data](), define(graph)
    for n, step in enumerate(step for step in defined.all_steps if step.node in chosen):
        node = step.node  # Those in different regions may have results of one name.
        made = Builder(node.name, f"{node.outputs[0] if node.outputs else ''}\0narrow {n}")
        operator, inputs = _narrowed(node, chosen[node], step.visible, made)
        if operator is not node.operator:
            own = replace(node, operator=operator, inputs=tuple(inputs))
            replaced[node] = [*made.nodes(), own]
            constants |= made.constants
    return graph.replacing(replaced, **constants)


def _narrowed(node: Node, how: Narrowing, values: Values, made: Builder) -> _Lowered:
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
    found, own = None, _Product(first, weight, bias)
    if (outputs := operator.axis_of_outputs(x.held, weight)) is not None:
        if isinstance(operator, Conv) and operator.groups == 1:
            found = _by_rows(operator.window, shape_of(x.held), own, how, made)
        found = found or _as_it_is(operator, outputs, own, how, made)
    return found or (replace(operator, precision=None), inputs)


class _Product(NamedTuple):
    """Its weights, and the names of its other operands."""

    x: str
    w: View
    bias: str


def _as_it_is(
    operator: Weighted, outputs: int, own: _Product, how: Narrowing, made: Builder
) -> _Lowered | None:
    """Any matrix product. A convolution only in bytes, with a scale for each image."""
    precision, is_matrix = how.arithmetic, isinstance(operator, MatMul)
    if precision == "int4" and is_matrix:
        blocks, (depth, columns) = blocked.of_matrix(own.w, BLOCK, how.seen), fixed(own.w.shape)
        product = BlockMatMul(depth, columns, bits=4, block=BLOCK, in_integers=True)
        return product, [own.x, *map(made.constant, blocks[:2]), "", own.bias]
    rounded = None
    if precision == "int16" and is_matrix:
        rounded = by_norms.of_weights(own.w, [0])
    elif precision in BYTES:
        own = _conditioned(own, how.seen, made) if is_matrix else own
        rounded = by_rows.of_weights(own.w, outputs, precision == "int8x7")
    if rounded is None:
        return None
    codes, scale = map(made.constant, rounded[:2])
    return replace(operator, precision=precision), [own.x, codes, own.bias, scale]


def _by_rows(
    window: Sliding, shape: Shape, own: _Product, how: Narrowing, made: Builder
) -> _Lowered | None:
    """A convolution. With several taps, only a plan can tell whether this is faster."""
    window = replace(window, kernel=(kernel := fixed(own.w.shape[2:])))
    moves, precision = window.over(shape, kernel), how.arithmetic
    if precision == "int4" or not (how.is_planned or set(kernel) == {1}):
        return None
    operator: Operator = PatchConv(window, seven_bits=precision == "int8x7")
    rounded: Quantized | None
    if precision != "int16":
        is_padded = any(move.before or move.after for move in moves)
        own = _conditioned(own, how.seen, made, is_image=True, centres=not is_padded)
        rounded = by_rows.of_weights(convolutions.as_matrix(own.w), 1, precision == "int8x7")
    elif how.may_tile and convolutions.takes_tiles(moves):
        operator, rounded = (
            TiledConv(window),
            by_norms.of_weights(convolutions.as_tiles(own.w), [1]),
        )
    else:
        rounded = by_norms.of_weights(convolutions.as_matrix(own.w), [0])
    return rounded and (operator, [own.x, *map(made.constant, rounded[:2]), own.bias])


def _conditioned(
    own: _Product,
    seen: Channels | None,
    made: Builder,
    is_image: bool = False,
    centres: bool = True,
) -> _Product:
    if seen is None:
        return own
    factors, offsets, w, shift = conditioned(own.w, int(is_image), int(not is_image), seen, centres)
    x = made.emit(Condition(1 if is_image else -1), own.x, *map(made.constant, (factors, offsets)))
    extra = made.constant(shift)
    return _Product(x, w, made.emit(Add(), extra, own.bias) if own.bias else extra)
