"""Lets the divisions in a GELU, in attention and in a normalisation become multiplications."""

from __future__ import annotations

from dataclasses import replace

from tuner.graph.graph import Graph, Node
from tuner.graph.operators.elementwise import Add, Div, Erf, Sqrt, Where
from tuner.graph.operators.norms import Softmax
from tuner.graph.operators.reductions import Mean
from tuner.graph.operators.weighted import MatMul
from tuner.graph.passes.uses import Uses


def allow_reciprocals(graph: Graph) -> Graph:
    """Dividing is slow, and there a last digit is already lost to a sum's order or to `erf`.
    Anywhere else it may decide something: 41 × (1 / 41) is below 1."""
    uses = Uses(graph)

    def may_be_inexact(node: Node) -> bool:
        masked = uses.only_reader(node, Add) or uses.only_reader(node, Where) or node
        return bool(
            uses.only_reader(node, Erf)
            or (uses.only_reader(masked, Softmax) and uses.comes_from(node.inputs[0], MatMul))
            or uses.comes_from(node.inputs[-1], Sqrt, Add, Mean)
        )

    found = (x for x in graph.nodes if isinstance(x.operator, Div) and may_be_inexact(x))
    return graph.replacing({x: [replace(x, operator=Div(inexact=True))] for x in found})
