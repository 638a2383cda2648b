"""Rewrites of the model's nodes that change weights: batch norm, and products of one input."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tuner.cpu.memory import Array
from tuner.graph.file import Network
from tuner.graph.node import Data, Node, as_array, dtype_of
from tuner.graph.tensors import weight
from tuner.graph.view import View


def simplified(network: Network) -> Network:
    network = replace(network, constants=dict(network.constants))
    network = replace(network, nodes=_needed(network))
    network = replace(network, nodes=_fold_batch_norms(network))
    return replace(network, nodes=_merge_siblings(network))


def _needed(network: Network) -> list[Node]:
    """The nodes that the outputs depend on, less those that only rename a constant."""
    wanted, kept = set(network.outputs), []
    for node in reversed(network.nodes):
        if not wanted.isdisjoint(node.outputs):
            wanted.update(name for name in node.inputs if name)
            kept.append(node)
    nodes = []
    for node in reversed(kept):
        if node.op == "Identity" and node.inputs and node.inputs[0] in network.constants:
            network.constants[node.outputs[0]] = network.constants[node.inputs[0]]
        else:
            nodes.append(node)
    return nodes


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
        if not norm or len(norm.inputs) != 5 or len(norm.outputs) > 1 or len(conv.inputs) < 2:
            continue
        names = [name for name in (conv.inputs[1], *norm.inputs[1:], *conv.inputs[2:]) if name]
        if norm.attributes.get("training_mode") or not all(name in constants for name in names):
            continue
        w, *vectors = (constants[name] for name in names)
        if any(vector.shape != w.shape[:1] for vector in vectors):
            continue
        gamma, beta, mean, variance, *bias = (as_array(v).astype(np.float64) for v in vectors)
        scale = gamma / np.sqrt(variance + norm.attributes.get("epsilon", 1e-5))
        result = norm.outputs[0]
        constants[f"{result}\0w"] = _scaled(w, scale.astype(dtype_of(w)))
        constants[f"{result}\0b"] = (beta + (sum(bias) - mean) * scale).astype(dtype_of(w))
        inputs = (conv.inputs[0], f"{result}\0w", f"{result}\0b")
        replaced |= {id(conv): [replace(conv, inputs=inputs, outputs=(result,))], id(norm): []}
    return _with(network.nodes, replaced)


def _scaled(w: Data, scale: Array) -> View:
    column = scale.reshape(-1, *[1] * (w.ndim - 1))
    return View.of(weight(w.shape, dtype_of(w), lambda: as_array(w) * column))


def _merge_siblings(network: Network) -> list[Node]:
    """x @ q + a, x @ k + b, x @ v + c  ->  split(x @ [q k v] + [a b c])

    Only results that go on to be reshaped into heads: others would lose their fused consumers.
    """
    uses, constants = _Uses(network), network.constants
    families: dict[str, list[tuple[Node, Node, str]]] = defaultdict(list)
    for node in network.nodes:
        add = uses.only(node, "Add") if node.op == "MatMul" and len(node.inputs) == 2 else None
        bias = next((name for name in add.inputs if name in constants), None) if add else None
        if add and bias and node.inputs[1] in constants:
            shape = constants[node.inputs[1]].shape
            into_heads = {n.op for n in uses.readers[add.outputs[0]]} - {"Shape"} == {"Reshape"}
            if into_heads and len(shape) == 2 and constants[bias].shape == shape[1:]:
                families[node.inputs[0]].append((node, add, bias))

    replaced: dict[int, list[Node]] = {}
    for x, family in families.items():
        if len(family) < 2:
            continue
        products, adds, biases = zip(*family, strict=True)
        name = products[0].name
        w, b, y, z = (f"{products[0].outputs[0]}\0{part}" for part in "wbyz")
        parts = {"axis": -1, "split": [constants[bias].shape[0] for bias in biases]}
        replaced |= {id(node): [] for node in (*products, *adds)}
        replaced[id(products[0])] = [
            Node("Concat", name, tuple(node.inputs[1] for node in products), (w,), {"axis": 1}),
            Node("Concat", name, biases, (b,), {"axis": 0}),
            Node("MatMul", name, (x, w), (y,)),
            Node("Add", name, (y, b), (z,)),
            Node("Split", name, (z,), tuple(add.outputs[0] for add in adds), parts),
        ]
    return _with(network.nodes, replaced)


def _with(nodes: Sequence[Node], replaced: dict[int, list[Node]]) -> list[Node]:
    return [new for node in nodes for new in replaced.get(id(node), [node])]
