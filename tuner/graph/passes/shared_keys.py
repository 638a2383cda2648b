"""Lets the beams of one source attend to one copy of its keys and values.

    softmax(q[b] k[b]) v[b]  ->  softmax(q[s] k[s]) v[s], where q[s] has all beams' queries

So a step reads an encoder's keys once for each source, and a session never repeats them.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

from registry.workload.scalar.index import Extent, as_index, product
from tuner.graph.builder import Builder
from tuner.graph.define import define
from tuner.graph.graph import Graph, Node
from tuner.graph.operators.beams import FoldBeams, ShapeByBeam, UnfoldBeams
from tuner.graph.operators.elementwise import Cast, Elementwise
from tuner.graph.operators.movement import Identity, ShapeOf, Transpose
from tuner.graph.operators.norms import Softmax
from tuner.graph.operators.weighted import MatMul
from tuner.graph.passes.sizes import unify_sizes
from tuner.graph.quantized import shape_of
from tuner.graph.sizes import Shape, dims_in
from tuner.graph.split import size_input
from tuner.serving.phases import BEAMS, BEAMS_INPUT, SOURCES

_Shapes = Mapping[str, Shape]
_RANK = 4  # [batch, heads, length, depth]


def share_keys(graph: Graph, kept: Collection[str]) -> Graph:
    """The `kept` inputs get a row for each source, if only attention reads them."""
    firsts = {graph.inputs[name].shape[:1] for name in kept}
    if len(firsts) != 1 or any(len(graph.inputs[name].shape) != _RANK for name in kept):
        return graph
    (batch,), dims = firsts.pop(), dims_in(n for x in graph.inputs.values() for n in x.shape)
    rows = [
        name for name, x in graph.inputs.items() if name not in kept and x.shape[:1] == (batch,)
    ]
    is_free = (var := as_index(batch).var) is not None and var.name not in graph.fixed
    if not is_free or dims & {SOURCES.name, BEAMS.name} or not rows:
        return graph
    defined = define(unified := unify_sizes(replace(graph, memo={})))
    if defined.problems or defined.fault:
        return graph
    shapes = {name: tuple(shape_of(x.held)) for name, x in defined.values.items() if x}
    if (keys := _keys(graph, kept, shapes, unified.size(batch))) is None:
        return graph
    folder = _Folder(keys, shapes, min(kept), rows[0])
    nodes = tuple(new for node in graph.nodes for new in folder.rewritten(node))
    inputs = {
        name: replace(x, shape=(SOURCES.index, *x.shape[1:])) if name in kept else x
        for name, x in graph.inputs.items()
    }
    return replace(graph, nodes=nodes, inputs=inputs | dict([size_input(BEAMS.name)]), memo={})


def _keys(graph: Graph, kept: Collection[str], shapes: _Shapes, batch: Extent) -> set[str] | None:
    """The kept values, also when turned or scaled. None if anything but a product needs them."""
    keys = set(kept)
    for node in (x for x in graph.nodes if not keys.isdisjoint(x.inputs)):
        others = [shapes[name] for name in node.inputs if name and name not in keys]
        match node.operator:
            case ShapeOf():
                continue
            case MatMul() if node.inputs[0] not in keys and len(node.inputs) == 2:
                if len(others[0]) != _RANK or others[0][0] != batch:
                    return None
                continue
            case Transpose() as turn if turn.axes(_RANK)[0] == 0:
                pass
            case Elementwise() | Cast() | Identity() if all(map(_is_scalar, others)):
                pass
            case _:
                return None
        keys.update(node.outputs)
    return keys if keys.isdisjoint(graph.outputs.values()) else None


def _is_scalar(shape: Shape) -> bool:
    return len(shape) <= _RANK and product(shape) == 1


class _Folder:
    """Each value keeps its name, and gains a folded form. What nobody then reads is dropped."""

    def __init__(self, keys: Collection[str], shapes: _Shapes, sources: str, rows: str) -> None:
        """The last two name inputs that have a row for each source, and for each beam."""
        self._keys, self._shapes, self._sources, self._rows = keys, shapes, sources, rows
        self._queries: dict[str, str] = {}  # For each value made of scores, where they came from
        self._folded: dict[tuple[str, Extent], str] = {}  # By name, and by a beam's queries

    def rewritten(self, node: Node) -> list[Node]:
        operator, scores = node.operator, [name for name in node.inputs if name in self._queries]
        if isinstance(operator, ShapeOf) and node.inputs[0] in self._keys:
            by_beam = ShapeByBeam(operator.start, operator.end)
            return [replace(node, operator=by_beam, inputs=(node.inputs[0], self._rows))]
        is_product = isinstance(operator, MatMul) and node.inputs[1] in self._keys
        if not (is_product or (scores and self._keeps_rows(node, scores[0]))):
            return [node]
        queries = self._queries[scores[0]] if scores else node.inputs[0]
        made = Builder(node.name, f"{node.outputs[0]}\0beams")
        operands = [self._fold(name, queries, made) for name in node.inputs]
        result, (name,) = made.emit(operator, *operands), node.outputs
        made.emit_as(name, UnfoldBeams(), result, queries)
        self._folded[name, self._shapes[queries][2]] = result
        if not (is_product and scores):  # Attention ends with its second product.
            self._queries[name] = queries
        return made.nodes()

    def _keeps_rows(self, node: Node, scores: str) -> bool:
        operator = node.operator
        along_keys = isinstance(operator, Softmax) and operator.axis in (-1, _RANK - 1)
        maps = along_keys or isinstance(operator, Elementwise | Cast | Identity)
        return maps and self._shapes[node.outputs[0]] == self._shapes[scores]

    def _fold(self, name: str, queries: str, made: Builder) -> str:
        if not name or name in self._keys or _is_scalar(self._shapes[name]):
            return name
        if (key := (name, self._shapes[queries][2])) not in self._folded:
            self._folded[key] = made.emit(FoldBeams(), name, queries, self._sources, BEAMS_INPUT)
        return self._folded[key]
