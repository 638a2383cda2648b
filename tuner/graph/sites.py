"""The places in a graph for which a plan chooses a precision."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from tuner.graph.data import as_view, dtype_of
from tuner.graph.define import define
from tuner.graph.graph import Graph, Node
from tuner.graph.operators.attention import Attention
from tuner.graph.operators.movement import ShapeOf
from tuner.graph.operators.narrow.blocked import BlockMatMul
from tuner.graph.operators.narrow.convolutions import PatchConv, TiledConv
from tuner.graph.operators.norms import Softmax
from tuner.graph.operators.weighted import Conv, MatMul, Weighted
from tuner.graph.passes.precision import BYTES
from tuner.graph.quantized import Quantized
from tuner.graph.sizes import fixed
from tuner.graph.values import Values

_IN_ATTENTION = ("int16", "bfloat16")
_MOST_BETWEEN = 12  # Nodes from the scores of attention to their product with the values


class Site(NamedTuple):
    """A product with weights, or attention, which may be spelt in several `nodes`. The last gives
    its result. If it reads `channels` whose statistics help it, they lie along `axis`."""

    name: str
    nodes: tuple[Node, ...]
    arithmetics: tuple[str, ...]
    channels: int = 0
    axis: int = -1

    def narrow_nodes(self, arithmetic: str) -> tuple[Node, ...]:
        """In `int16`, attention multiplies only its queries and keys."""
        return self.nodes[:1] if arithmetic == "int16" else self.nodes


def sites_of(graph: Graph) -> list[Site]:
    """In the graph's order. Their names are their nodes', made distinct."""
    found, counts = [], Counter[str]()
    for site in _sites(graph):
        counts[site.name] += 1
        suffix = f" #{counts[site.name]}" * (counts[site.name] > 1)
        found.append(site._replace(name=site.name + suffix))
    return found


def _sites(graph: Graph) -> Iterator[Site]:
    defined = define(graph)
    scores: dict[str, tuple[Node, ...]] = {}  # The nodes that lead to each from a product
    for node in (step.node for step in defined.steps):
        operator, behind = node.operator, [x for name in node.inputs for x in scores.get(name, ())]
        path = (*dict.fromkeys(behind), node)
        if isinstance(operator, Attention) and not operator.precision:
            yield Site(node.name, (node,), _IN_ATTENTION)
        elif not isinstance(operator, Weighted):
            if behind and len(path) < _MOST_BETWEEN and not isinstance(operator, ShapeOf):
                scores |= dict.fromkeys(node.outputs, path)
        elif site := _weighted(node, operator, defined.values):
            yield site
        elif isinstance(operator, MatMul) and not operator.precision:
            if any(isinstance(x.operator, Softmax) for x in behind):
                yield Site(node.name, path, _IN_ATTENTION)
            else:
                scores[node.outputs[0]] = (node,)


def _weighted(node: Node, operator: Weighted, values: Values) -> Site | None:
    x, w = (values[name] for name in node.inputs[:2])
    assert x is not None and w is not None
    if isinstance(w.held, Quantized) or not operator.may_round(x.held, w.held):
        return None
    weight = as_view(w.held)
    if operator.axis_of_outputs(x.held, weight) is None:
        return Site(node.name, (node,), ("bfloat16",))
    shape, by_rows = fixed(weight.shape), ("int16", "bfloat16", *BYTES)
    if isinstance(operator, MatMul):
        return Site(node.name, (node,), (*by_rows, "int4"), shape[0])
    if isinstance(operator, Conv) and operator.groups == 1:
        return Site(node.name, (node,), by_rows, shape[1], 1)
    return Site(node.name, (node,), ("bfloat16", *BYTES))


def precisions_in(graph: Graph) -> dict[str, str]:
    """Of its sites, and of the nodes that are narrow already."""
    found = {site.name: "float32" for site in sites_of(graph)}
    for node in graph.nodes:
        operator = node.operator
        weights = graph.constants.get(node.inputs[1]) if node.inputs[1:] else None
        if isinstance(operator, BlockMatMul):
            found[node.name] = f"int{operator.bits}"
        elif isinstance(operator, Weighted | PatchConv | TiledConv) and weights is not None:
            if dtype_of(weights) in ("int16", "bfloat16", "int8"):
                found[node.name] = dtype_of(weights)
        elif isinstance(operator, Attention) and operator.precision:
            found[node.name] = operator.precision
    return found
