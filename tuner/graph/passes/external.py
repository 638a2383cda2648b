"""Cuts out what another runtime has to compute."""

from __future__ import annotations

from dataclasses import replace

from tuner.graph.define import define
from tuner.graph.graph import External, Graph
from tuner.graph.operators.containers import OnContainers
from tuner.graph.passes.sizes import unify_sizes
from tuner.graph.passes.unread import drop_unread


def cut_out_external(graph: Graph) -> Graph:
    """An `External` node takes the place of all that came from a source that cannot be defined.

    Such steps cut the model into parts, which pass tensors whose sizes are known as each starts. So
    once there is one, the other runtime also takes all sequences, and what data controls.
    """
    if graph.fallback is None or (defined := define(graph)).fault:
        return graph
    nodes, constants = (
        tuple(x.node for x in defined.steps),
        {**graph.constants, **defined.constants},
    )
    cut = drop_unread(replace(graph, nodes=nodes, constants=constants), by_sources=False)
    is_split = defined.problems or any(isinstance(x.operator, External) for x in cut.nodes)
    if is_split and (
        defined.controls
        or any(isinstance(x.node.operator, OnContainers) for x in defined.all_steps)
    ):
        return cut_out_external(unify_sizes(replace(graph, is_straight=True)))
    return graph if defined.problems else cut
