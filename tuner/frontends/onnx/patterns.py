"""Rewrites that look at several nodes, before any is converted."""

from __future__ import annotations

import graphlib
import heapq
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from registry.workload.scalar.dtypes import is_half
from tuner.frontends.onnx.file import Network
from tuner.frontends.onnx.node import Node
from tuner.graph.data import Data, as_array, dtype_of
from tuner.graph.errors import ModelError
from tuner.graph.ops.norms import fold_batch_norm
from tuner.graph.sizes import fixed


def simplified(network: Network) -> Network:
    network = replace(network, constants=dict(network.constants))
    network = replace(network, nodes=_in_order(network.nodes))
    network = replace(network, nodes=_needed(network))
    network = replace(network, nodes=_allow_reciprocals(network))
    network = replace(network, nodes=_share_repeats(network))
    network = replace(network, nodes=_fold_batch_norms(network))
    return replace(network, nodes=_merge_siblings(network))


def _is(node: Node, op: str, inputs: int, *attributes: str) -> bool:
    """Whether it has no more than a pattern knows of. What a pattern removes, no converter sees."""
    fits = (node.op, len(node.inputs), len(node.outputs)) == (op, inputs, 1)
    return fits and not node.converter and node.attributes.keys() <= {*attributes}


def _in_order(nodes: Sequence[Node]) -> list[Node]:
    """Each after what it reads, and otherwise as they came: float16 converters append casts."""
    makers = {name: n for n, node in enumerate(nodes) for name in node.outputs if name}
    sorter = graphlib.TopologicalSorter(
        {n: [makers[x] for x in node.inputs if x in makers] for n, node in enumerate(nodes)}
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


def _needed(network: Network) -> list[Node]:
    """The nodes that the outputs depend on, less those that only rename a constant."""
    wanted, kept = set(network.outputs), []
    for node in reversed(network.nodes):
        if not wanted.isdisjoint(node.outputs):
            wanted.update(name for name in node.inputs if name)
            kept.append(node)
    nodes = []
    for node in reversed(kept):
        renames = _is(node, "Identity", 1) and node.inputs[0] not in network.unread
        if renames and node.inputs[0] in network.constants:
            network.constants[node.outputs[0]] = network.constants[node.inputs[0]]
        else:
            nodes.append(node)
    return nodes


def _allow_reciprocals(network: Network) -> list[Node]:
    """Mark the divisions that are part of a GELU, of attention or of a normalisation.

    Dividing is slow, and there a last digit is already lost to a sum's order or to `erf`.
    Anywhere else it may decide something: 41 × (1 / 41) is below 1.
    """
    uses = _Uses(network)
    makers = {name: node for node in network.nodes for name in node.outputs}

    def comes_from(name: str, op: str, *before: str) -> bool:
        node = makers.get(name)
        if node is None or node.op != op:
            return False
        return not before or any(comes_from(source, *before) for source in node.inputs)

    def is_marked(node: Node) -> bool:
        masked = uses.only(node, "Add") or uses.only(node, "Where") or node
        return bool(
            uses.only(node, "Erf")
            or (uses.only(masked, "Softmax") and comes_from(node.inputs[0], "MatMul"))
            or comes_from(node.inputs[1], "Sqrt", "Add", "ReduceMean")
        )

    divisions = (node for node in network.nodes if _is(node, "Div", 2))
    marked = {id(node): [replace(node, inexact=is_marked(node))] for node in divisions}
    return _with(network.nodes, marked)


def _share_repeats(network: Network) -> list[Node]:
    """cos(x), cos(x)  ->  cos(x), the same again

    Exporters repeat the rotary tables in every layer. Cheaper repeats are better left to fuse.
    """
    first: dict[tuple[str, tuple[str, ...]], Node] = {}
    replaced: dict[int, list[Node]] = {}
    for node in network.nodes:
        if _is(node, "Cos", 1) or _is(node, "Sin", 1):
            earlier = first.setdefault((node.op, node.inputs), node)
            if earlier is not node:
                replaced[id(node)] = [replace(node, op="Identity", inputs=earlier.outputs)]
    return _with(network.nodes, replaced)


class _Uses:
    def __init__(self, network: Network) -> None:
        self.outputs = network.outputs
        self.readers: dict[str, list[Node]] = defaultdict(list)
        for node in network.nodes:
            for name in node.inputs:
                self.readers[name].append(node)

    def only(self, node: Node, op: str) -> Node | None:
        """The one reader of the node's result, if it is an `op`."""
        readers = self.readers[node.outputs[0]]
        alone = len(readers) == 1 and node.outputs[0] not in self.outputs
        return readers[0] if alone and readers[0].op == op else None


def _fold_batch_norms(network: Network) -> list[Node]:
    """norm(conv(x, w) + b)  ->  conv(x, w * scale) + shift"""
    uses, constants = _Uses(network), network.constants
    replaced: dict[int, list[Node]] = {}
    for conv in network.nodes:
        norm = uses.only(conv, "BatchNormalization") if conv.op == "Conv" else None
        if not norm or len(conv.inputs) not in (2, 3) or len(conv.outputs) > 1:
            continue
        if not _is(norm, "BatchNormalization", 5, "epsilon", "momentum", "training_mode"):
            continue
        names = [name for name in (conv.inputs[1], *norm.inputs[1:], *conv.inputs[2:]) if name]
        if norm.attributes.get("training_mode") or not all(name in constants for name in names):
            continue
        w, *vectors = (constants[name] for name in names)
        if any(vector.shape != w.shape[:1] for vector in vectors) or is_half(dtype_of(w)):
            continue
        result, epsilon = norm.outputs[0], norm.attributes.get("epsilon", 1e-5)
        constants[f"{result}\0w"], constants[f"{result}\0b"] = fold_batch_norm(w, vectors, epsilon)
        inputs = (conv.inputs[0], f"{result}\0w", f"{result}\0b")
        replaced |= {id(conv): [replace(conv, inputs=inputs, outputs=(result,))], id(norm): []}
    return _with(network.nodes, replaced)


class _Projection(NamedTuple):
    """`last` adds the bias, or is the product itself if there is none."""

    product: Node
    last: Node
    bias: str | None


def _merge_siblings(network: Network) -> list[Node]:
    """x @ q + a, x @ k + b, x @ v + c  ->  split(x @ [q k v] + [a b c])

    Only results that go on to be reshaped into heads: others would lose their fused consumers.
    """
    uses, constants = _Uses(network), network.constants
    families: dict[str, list[_Projection]] = defaultdict(list)
    for node in network.nodes:
        if not _is(node, "MatMul", 2) or node.inputs[1] not in constants:
            continue
        shape, add = constants[node.inputs[1]].shape, uses.only(node, "Add")
        bias = next((name for name in add.inputs if name in constants), None) if add else None
        adds_bias = add and _is(add, "Add", 2) and bias and constants[bias].shape == shape[1:]
        last = add if add and adds_bias else node
        into_heads = {n.op for n in uses.readers[last.outputs[0]]} - {"Shape"} == {"Reshape"}
        if into_heads and len(shape) == 2:
            families[node.inputs[0]].append(_Projection(node, last, None if last is node else bias))

    replaced: dict[int, list[Node]] = {}
    for family in families.values():
        if len(family) > 1:
            replaced |= {id(node): [] for each in family for node in (each.product, each.last)}
            replaced[id(family[0].product)] = _merged(family, constants)
    return _with(network.nodes, replaced)


def _merged(family: Sequence[_Projection], constants: dict[str, Data]) -> list[Node]:
    first = family[0].product
    name, matrices = first.name, tuple(each.product.inputs[1] for each in family)
    w, b, y, z = (f"{first.outputs[0]}\0{part}" for part in "wbyz")
    widths = fixed([constants[matrix].shape[1] for matrix in matrices])
    nodes = [
        Node("Concat", name, matrices, (w,), {"axis": 1}),
        Node("MatMul", name, (first.inputs[0], w), (y,)),
    ]
    if any(each.bias for each in family):
        dtype = dtype_of(constants[matrices[0]])
        constants[b] = np.concatenate(
            [
                as_array(constants[each.bias]) if each.bias else np.zeros(width, dtype)
                for each, width in zip(family, widths, strict=True)
            ]
        )
        nodes.append(Node("Add", name, (y, b), (z,)))
    results = tuple(each.last.outputs[0] for each in family)
    return [*nodes, Node("Split", name, nodes[-1].outputs, results, {"axis": -1, "split": widths})]


def _with(nodes: Sequence[Node], replaced: dict[int, list[Node]]) -> list[Node]:
    return [new for node in nodes for new in replaced.get(id(node), [node])]
