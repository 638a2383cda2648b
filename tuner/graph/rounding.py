"""Finds the values of 16 bits that must be rounded where they are made.

Between operators such values are held in float32, but an output, an external step or a cast sees
them rounded. Another reader must then see the same, or `x < topk(x)` would hold for the largest
element itself. Rounding all values would cost time and accuracy, so only those are rounded that
get to such a reader unchanged.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from registry.workload.scalar.dtypes import is_half
from tuner.graph.graph import External, Graph, If, Loop, Node
from tuner.graph.operators.elementwise import BitCast, Cast
from tuner.graph.operators.movement import Identity, ShapeOf, SizeOf


class Rounding(NamedTuple):
    """Some reader sees the `exposed` values rounded. Those that are `shared` have other readers."""

    exposed: frozenset[str]
    shared: frozenset[str]


def rounding_of(graph: Graph) -> Rounding:
    exposed, readers = set(graph.outputs.values()), Counter(graph.outputs.values())
    for node in reversed(list(_flattened(graph.nodes))):
        operator, inputs = node.operator, set(node.inputs)
        if isinstance(operator, ShapeOf | SizeOf):
            continue
        rounds = isinstance(operator, External | BitCast)
        if isinstance(operator, Cast):
            rounds, inputs = operator.to is None or is_half(operator.to), set(node.inputs[:1])
        readers.update(inputs)
        if rounds or ((operator.picks or operator.moves) and not exposed.isdisjoint(node.outputs)):
            exposed |= inputs - {""}
    return Rounding(frozenset(exposed), frozenset(x for x in exposed if readers[x] > 1))


def _flattened(nodes: Iterable[Node]) -> Iterator[Node]:
    """With the nodes of both branches in the place of each `If`. What a loop carries is stored."""
    for node in nodes:
        if isinstance(node.operator, Loop):
            yield from _flattened((body := node.operator.body).nodes)
            yield Node(External("", ""), (*node.inputs[: len(body.inputs)], *body.outputs), (), "")
            continue
        if not isinstance(node.operator, If):
            yield node
            continue
        for branch in (node.operator.then, node.operator.otherwise):
            yield from _flattened(branch.nodes)
            yield Node(Identity(), branch.outputs, node.outputs, node.name)
