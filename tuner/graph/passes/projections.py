"""Makes one product of the query, key and value projections."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tuner.graph.data import Data, as_array, dtype_of
from tuner.graph.graph import Graph, Node
from tuner.graph.operators.base import Operator
from tuner.graph.operators.elementwise import Add
from tuner.graph.operators.indexing import Concat
from tuner.graph.operators.movement import Reshape, ShapeOf, Split
from tuner.graph.operators.weighted import MatMul
from tuner.graph.passes.uses import Uses, sources_of
from tuner.graph.sizes import fixed


class _Projection(NamedTuple):
    """`last` adds the bias, or is the product itself if there is none."""

    product: Node
    last: Node
    bias: Data | None


def merge_projections(graph: Graph) -> Graph:
    """x @ q + a, x @ k + b, x @ v + c  ->  split(x @ [q k v] + [a b c])

    Only results that go on to be reshaped into heads: others would lose their fused consumers.
    """
    uses, constants = Uses(graph), graph.constants
    families: dict[str, list[_Projection]] = defaultdict(list)
    for node in (x for x in graph.nodes if isinstance(x.operator, MatMul)):
        if len(node.inputs) != 2 or (w := constants.get(node.inputs[1])) is None or w.ndim != 2:
            continue
        add = uses.only_reader(node, Add)
        biases = [constants[name] for name in (add.inputs if add else ()) if name in constants]
        bias = biases[0] if biases and biases[0].shape == w.shape[1:] else None
        last = add if add and bias is not None else node
        if {type(x.operator) for x in uses.readers[last.outputs[0]]} - {ShapeOf} == {Reshape}:
            families[node.inputs[0]].append(_Projection(node, last, bias))

    replaced: dict[Node, list[Node]] = {}
    made: dict[str, Data] = {}
    for family in (each for each in families.values() if len(each) > 1):
        replaced |= {node: [] for each in family for node in each[:2]}
        replaced[family[0].product] = _merged(family, graph, made)
    return graph.replacing(replaced, **made)


def _merged(family: Sequence[_Projection], graph: Graph, constants: dict[str, Data]) -> list[Node]:
    first, matrices = family[0].product, [each.product.inputs[1] for each in family]
    w, b, y, z, sizes = (f"{first.outputs[0]}\0{part}" for part in "wbyzs")
    sources = sources_of(*(node for each in family for node in each[:2]))

    def node(operator: Operator, inputs: Sequence[str], *outputs: str) -> Node:
        return Node(operator, tuple(inputs), outputs, first.name, sources)

    widths = fixed([graph.constants[matrix].shape[1] for matrix in matrices])
    constants[sizes] = np.array(widths, np.int64)
    nodes = [node(Concat(axis=1), matrices, w), node(MatMul(), [first.inputs[0], w], y)]
    if any(each.bias is not None for each in family):
        dtype = dtype_of(graph.constants[matrices[0]])
        constants[b] = np.concatenate(
            [
                np.zeros(width, dtype) if each.bias is None else as_array(each.bias)
                for each, width in zip(family, widths, strict=True)
            ]
        )
        nodes.append(node(Add(), [y, b], z))
    results = (each.last.outputs[0] for each in family)
    return [*nodes, node(Split(axis=-1), [*nodes[-1].outputs, sizes], *results)]
