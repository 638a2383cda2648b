"""Cuts out what another runtime has to compute."""

from __future__ import annotations

from dataclasses import replace

from tuner.graph.define import define
from tuner.graph.graph import Graph


def cut_out_external(graph: Graph) -> Graph:
    """An `External` node takes the place of all that came from a source that cannot be defined."""
    if graph.fallback is None or (defined := define(graph)).problems or defined.fault:
        return graph
    return replace(graph, nodes=tuple(step.node for step in defined.steps))
