"""Replaces the nodes that read only constants by their results."""

from __future__ import annotations

from dataclasses import replace

from tuner.graph.data import Data, dtype_of
from tuner.graph.define import define
from tuner.graph.graph import External, Graph, Node
from tuner.graph.operators.base import Typed
from tuner.graph.passes.unread import has_effects
from tuner.graph.quantized import Quantized
from tuner.graph.tensors import Weight
from tuner.graph.view import View


def fold_constants(graph: Graph) -> Graph:
    """Arithmetic on sizes stays in the graph, which must hold at other sizes too."""
    known = {name for name, x in graph.constants.items() if x.dtype != object} | {""}
    reachable, candidates = set(known), []
    for node in graph.nodes:
        may_fold = not (has_effects(node) or isinstance(node.operator, External))
        if may_fold and reachable.issuperset(node.inputs):
            reachable.update(node.outputs)
            candidates.append(node)
    alone = replace(graph, nodes=tuple(candidates), inputs={}, fallback=None, memo={})
    constants: dict[str, Data] = {}
    gone: dict[Node, list[Node]] = {}
    for step in define(alone).steps:
        found = {name: x for name, each in step.results.items() if (x := _plain(each)) is not None}
        if len(found) == len(step.results) and known.issuperset(step.node.inputs):
            known.update(found)
            constants |= found
            gone[step.node] = []
    return graph.replacing(gone, **constants)


def _plain(value: Typed | None) -> Data | None:
    """Weights that are quantised or narrow are better widened by the kernel that reads them."""
    if value is None or value.is_rounded or value.parts or isinstance(x := value.held, Quantized):
        return None
    is_stored = not isinstance(x, View) or isinstance(x.base, Weight)
    return x if is_stored and dtype_of(x) == value.dtype else None
