"""Gives one name to the dimensions that must be equal."""

from __future__ import annotations

from dataclasses import replace

from registry.workload.scalar.index import as_extent, as_index
from tuner.graph.define import define
from tuner.graph.graph import Graph


def unify_sizes(graph: Graph) -> Graph:
    """x: [n], y: [m], x + y  ->  m is n"""
    while tie := define(graph).tie:
        new = dict([tie])
        old = {var: as_extent(as_index(n).substitute(new)) for var, n in graph.settled.items()}
        graph = replace(graph, settled=old | new)
    return graph
