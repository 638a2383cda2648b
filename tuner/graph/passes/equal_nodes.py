"""Computes only once what equal nodes would compute several times."""

from __future__ import annotations

from dataclasses import replace

from tuner.graph.graph import Graph, Node
from tuner.graph.operators.elementwise import Cos, Sin
from tuner.graph.operators.movement import Identity


def merge_equal_nodes(graph: Graph) -> Graph:
    """cos(x), cos(x)  ->  cos(x), the same again

    Exporters repeat the rotary tables in every layer. Cheaper repeats are better left to fuse.
    """
    first: dict[object, Node] = {}
    replaced = {}
    for node in (x for x in graph.nodes if isinstance(x.operator, (Cos, Sin))):
        if (earlier := first.setdefault((node.operator, node.inputs), node)) is not node:
            replaced[node] = [replace(node, operator=Identity(), inputs=earlier.outputs)]
    return graph.replacing(replaced)
