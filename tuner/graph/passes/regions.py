"""Lets a pass that looks only at nodes and constants work inside regions too."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace

from tuner.graph.graph import Graph, Region, with_regions


def through_regions(each: Callable[[Graph], Graph]) -> Callable[[Graph], Graph]:
    """To the pass, a region is a graph that also has the constants around it."""

    @functools.wraps(each)
    def run(graph: Graph) -> Graph:
        graph = each(graph)
        return graph.replacing(
            {
                node: [with_regions(node, {a: inside(b, graph) for a, b in node.regions.items()})]
                for node in graph.nodes
                if node.regions
            }
        )

    def inside(region: Region, graph: Graph) -> Region:
        outer = {name: graph.constants[name] for name in region.captured if name in graph.constants}
        outputs = {name: name for name in region.outputs}
        own = run(Graph("", {}, outer | {**region.constants}, region.nodes, outputs, graph.dtypes))
        read = {*region.outputs, *(name for node in own.nodes for name in node.inputs)} - {*outer}
        constants = {name: x for name, x in own.constants.items() if name in read}
        return replace(region, constants=constants, nodes=own.nodes)

    return run
