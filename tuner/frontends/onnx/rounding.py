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

from tuner.frontends.onnx.file import Network
from tuner.frontends.onnx.node import Branch, Node, dtype_code

# These pick among the elements of their first input, and so need not widen it.
MOVES = frozenset(
    "DepthToSpace Expand Flatten Gather GatherElements GatherND Identity Reshape Slice "  # noqa: SIM905
    "SpaceToDepth Split Squeeze Tile Transpose Unsqueeze".split()
)
# Some results of these hold elements of their inputs, up to the sign. Attention's do so in a cache.
_PICKS = MOVES | frozenset(
    "Abs Attention Cast Clip Concat Dropout GlobalMaxPool LeakyRelu Max MaxPool Min Neg PRelu Pad "  # noqa: SIM905
    "ReduceMax ReduceMin Relu Resize ScatterND Trilu Where "
    "com.microsoft.GroupQueryAttention com.microsoft.MultiHeadAttention".split()
)
_HALVES = (dtype_code("float16"), dtype_code("bfloat16"))


class Rounding(NamedTuple):
    """Some reader sees the `exposed` values rounded. Those that are `shared` have other readers."""

    exposed: frozenset[str]
    shared: frozenset[str]


def rounding_of(network: Network) -> Rounding:
    nodes = list(_flattened(network.nodes))
    exposed, readers = {*network.outputs, *network.leaving}, Counter(network.outputs)
    for node in reversed(nodes):
        if node.op in ("Shape", "Size"):
            continue
        inputs = set(node.inputs[:1] if node.op == "CastLike" else node.inputs)
        readers.update(inputs)
        picks = node.op in _PICKS or node.converter is not None
        if _may_round(node) or (picks and not exposed.isdisjoint(node.outputs)):
            exposed |= inputs - {""}
    return Rounding(frozenset(exposed), frozenset(x for x in exposed if readers[x] > 1))


def _may_round(node: Node) -> bool:
    to_half = node.op == "Cast" and node.attributes.get("to") in _HALVES
    return to_half or node.op == "CastLike"


def _flattened(nodes: Iterable[Node]) -> Iterator[Node]:
    """With the nodes of both branches in the place of each `If`."""
    for node in nodes:
        branches = [x for x in node.attributes.values() if isinstance(x, Branch)]
        for branch in branches:
            yield from _flattened(branch.nodes)
            yield Node("Identity", node.name, tuple(branch.outputs), node.outputs)
        if not branches:
            yield node
