"""Keeps the nodes that the outputs depend on, each after what it reads."""

from __future__ import annotations

import graphlib
import heapq
from collections.abc import Sequence
from dataclasses import replace

from registry.errors import ModelError
from tuner.graph.graph import External, Graph, Node, nodes_in
from tuner.graph.operators.movement import Identity


def drop_unread(graph: Graph, by_sources: bool = True) -> Graph:
    """Nodes that only give a constant another name go too. With `by_sources`, whatever another
    runtime would read in a node's place is kept."""
    wanted, kept = set(graph.outputs.values()), []
    for node in reversed(_in_order(graph.nodes)):
        is_needed = isinstance(node.operator, External) and node.operator.is_needed
        if is_needed or has_effects(node) or not wanted.isdisjoint(node.outputs):
            wanted.update(node.needs if by_sources else node.inputs)
            kept.append(node)
    nodes, constants = [], dict(graph.constants)
    for node in reversed(kept):
        source = node.inputs[0] if isinstance(node.operator, Identity) else None
        if source in constants and source not in graph.dtypes:
            constants[node.outputs[0]] = constants[source]
        else:
            nodes.append(node)
    return replace(graph, nodes=tuple(nodes), constants=constants)


def has_effects(node: Node) -> bool:
    return any(each.operator.has_effects for each in nodes_in([node]))


def _in_order(nodes: Sequence[Node]) -> list[Node]:
    """Otherwise they stay as they came. Converters to float16 append their casts to the file."""
    makers = {name: n for n, node in enumerate(nodes) for name in node.outputs if name}
    sorter = graphlib.TopologicalSorter(
        {n: [makers[x] for x in node.needs if x in makers] for n, node in enumerate(nodes)}
    )
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        raise ModelError(f"its node {nodes[error.args[1][0]].name!r} depends on itself") from None
    ready: list[int] = []
    ordered = []
    while sorter.is_active():
        for n in sorter.get_ready():
            heapq.heappush(ready, n)
        sorter.done(first := heapq.heappop(ready))
        ordered.append(nodes[first])
    return ordered
