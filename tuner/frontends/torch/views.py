"""Which of a graph's values share memory, and which operators look at memory beyond a view."""

from __future__ import annotations

import operator
from collections import Counter
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils import _pytree as pytree

from tuner.frontends.torch.site import like
from tuner.frontends.torch.values import is_dense, order_of

# Their results depend on how the first operand lies in its storage, and on what else lies there.
_READ_STORAGE = ("as_strided", "as_strided_copy", "as_strided_scatter", "resize")


def reads_storage(node: fx.Node) -> bool:
    return getattr(getattr(node.target, "overloadpacket", None), "__name__", "") in _READ_STORAGE


def views_behind(node: fx.Node) -> list[fx.Node]:
    """The tensor that owns the storage of its first operand, and each view from there to that."""
    chain = [node.all_input_nodes[0]]
    while _is_view(chain[0]):
        chain.insert(0, chain[0].all_input_nodes[0])
    return chain


def fills_storage(value: torch.Tensor) -> bool:
    return is_dense(value, order_of(value)) and statically_known_true(value.storage_offset() == 0)


def shares_memory(value: Any, node: fx.Node) -> bool:
    """Whether this result of the node lies in the storage of one of its operands."""
    operands = pytree.tree_leaves([like(source) for source in node.all_input_nodes])
    return memory_of(value) in {memory_of(x) for x in operands if _has_storage(x)}


def computed_results(graph: fx.Graph) -> list[fx.Node]:
    """The nodes from which the graph's outputs are taken as views, or that are outputs themselves.

    A view is left to the end if it shares memory with another output or an input, or has gaps.
    """
    outputs = graph.output_node().all_input_nodes
    values = map(like, {*graph.find_nodes(op="placeholder"), *outputs})
    sharing = Counter(memory_of(value) for value in values if _has_storage(value))
    found: dict[fx.Node, None] = {}

    def visit(node: fx.Node, as_view: bool) -> None:
        if as_view and _is_view(node):
            for source in node.all_input_nodes:
                visit(source, True)
        elif node.op != "placeholder":
            found[node] = None

    for node in outputs:
        has_storage = _has_storage(value := like(node))
        visit(
            node,
            has_storage and (sharing[memory_of(value)] > 1 or not is_dense(value, order_of(value))),
        )
    return list(found)


def _is_view(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return _is_view(node.all_input_nodes[0])
    return bool(getattr(node.target, "is_view", False))


def _has_storage(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.layout is torch.strided


def memory_of(value: torch.Tensor) -> int:
    return int(value.untyped_storage()._cdata)
