"""Cuts out what another runtime has to compute."""

from __future__ import annotations

from dataclasses import replace

from tuner.graph.define import define
from tuner.graph.graph import Graph
from tuner.graph.passes.unread import drop_unread


def cut_out_external(graph: Graph) -> Graph:
    """An `External` node takes the place of all that came from a source that cannot be defined."""
    if graph.fallback is None or (defined := define(graph)).problems or defined.fault:
        return graph
    nodes, constants = (
        tuple(x.node for x in defined.steps),
        {**graph.constants, **defined.constants},
    )
    return drop_unread(replace(graph, nodes=nodes, constants=constants), by_sources=False)
