"""Mixes the channels of an image before it is enlarged, where it has fewer pixels."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

from registry.workload.scalar.index import product
from tuner.graph.builder import Builder
from tuner.graph.data import Data, size_array
from tuner.graph.define import define
from tuner.graph.graph import Graph, Node
from tuner.graph.operators.elementwise import Add
from tuner.graph.operators.indexing import Concat
from tuner.graph.operators.movement import Identity, Split
from tuner.graph.operators.resizing import Resize
from tuner.graph.operators.weighted import Conv
from tuner.graph.passes.uses import Uses
from tuner.graph.quantized import Quantized, shape_of
from tuner.graph.sizes import Shape, typical

_LEAST_SAVING = 0.3
_LEAST_CHANNELS = 16  # With fewer, enlarging the results costs as much as the products save.


def convolve_before_resizing(graph: Graph) -> Graph:
    """conv1x1(concat(resize(a), b), w)  ->  resize(conv1x1(a, w[:n])) + conv1x1(b, w[n:])

    Decoders for segmentation spend most of their time there.
    """
    if not any(isinstance(node.operator, Resize) for node in graph.nodes):
        return graph
    values, uses = define(graph).values, Uses(graph)
    shapes = {
        name: shape_of(x.held)
        for name, x in values.items()
        if x and x.dtype == "float32" and not isinstance(x.held, Quantized)
    }

    def only_maker(name: str, reader: Node) -> Node | None:
        node = uses.makers.get(name)
        return node if node and uses.only_reader(node, type(reader.operator)) else None

    replaced, constants = dict[Node, list[Node]](), dict[str, Data]()
    for conv in (
        x for x in graph.nodes if _is_pointwise(x, shapes) and x.inputs[1] in graph.constants
    ):
        join = only_maker(conv.inputs[0], conv)
        if not join or not isinstance(join.operator, Concat) or join.operator.axis != 1:
            join = None
        parts = join.inputs if join else conv.inputs[:1]
        if not all(x in shapes and isinstance(shapes[x][1], int) for x in parts):
            continue
        makers = (only_maker(name, join or conv) for name in parts)
        resizes = [x if x and _enlarges(x, shapes) else None for x in makers]
        read = [x.inputs[0] if x else name for x, name in zip(resizes, parts, strict=True)]
        if sum(_size(shapes[x]) for x in read) <= (1 - _LEAST_SAVING) * _size(
            shapes[conv.inputs[0]]
        ):
            made = _rewritten(conv, read, resizes, shapes)
            replaced |= {x: [] for x in (join, *resizes) if x} | {conv: _named_apart(made.nodes())}
            constants |= made.constants
    return graph.replacing(replaced, **constants)


def _rewritten(
    conv: Node, read: Sequence[str], resizes: Sequence[Node | None], shapes: dict[str, Shape]
) -> Builder:
    made, (_, w, *bias) = Builder(conv.name, f"{conv.outputs[0]}\0before"), conv.inputs
    widths = made.constant(size_array([shapes[x][1] for x in read]))
    terms, weights = [], made.emit_several(len(read), Split(axis=1), w, widths)
    for x, own, resize in zip(read, weights, resizes, strict=True):
        term, bias = made.emit(conv.operator, x, own, *bias), []
        if resize and isinstance(how := resize.operator, Resize) and any(resize.inputs[2:]):
            shape = shapes[resize.outputs[0]]
            sizes = made.constant(size_array(shape[2:]))
            term = made.emit(replace(how, axes=tuple(range(2, len(shape)))), term, "", sizes)
        elif resize:
            term = made.emit(resize.operator, term, *resize.inputs[1:])
        terms.append(term)
    made.emit_as(
        conv.outputs[0], Identity(), functools.reduce(functools.partial(made.emit, Add()), terms)
    )
    return made


def _named_apart(nodes: Sequence[Node]) -> list[Node]:
    return [replace(node, name=f"{node.name}.{n}") for n, node in enumerate(nodes)]


def _is_pointwise(node: Node, shapes: dict[str, Shape]) -> bool:
    conv = node.operator
    if (
        not isinstance(conv, Conv)
        or conv.groups != 1
        or conv.precision
        or not shapes.keys() >= {*node.inputs[:2], *node.outputs}
    ):
        return False
    steps = {*shapes[node.inputs[1]][2:], *(conv.window.strides or ())}
    return steps == {1} and not any(conv.window.pads or ())


def _enlarges(node: Node, shapes: dict[str, Shape]) -> bool:
    if not isinstance(node.operator, Resize) or node.inputs[0] not in shapes:
        return False
    if node.operator.aspect != "stretch" or any(node.inputs[3:]):  # Sizes alone do not say those.
        return False
    before, after = shapes[node.inputs[0]], shapes[node.outputs[0]]
    return (
        before[:2] == after[:2]
        and _size(after) > _size(before)
        and typical(before[1]) >= _LEAST_CHANNELS
    )


def _size(shape: Shape) -> int:
    return typical(product(shape))
