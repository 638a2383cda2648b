"""Calls one of `torch.compile`'s graphs as a model."""

from __future__ import annotations

import operator
import warnings
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import fx

from registry.dispatch import Context
from registry.dispatch.following import Follower
from registry.errors import ArgumentError, WorkloadError
from tuner.frontends.torch.fallback import for_pytorch
from tuner.frontends.torch.importer import imported
from tuner.frontends.torch.site import like
from tuner.frontends.torch.threads import share_threads
from tuner.frontends.torch.translate import Signature
from tuner.frontends.torch.values import is_dense, order_of, to_array
from tuner.graph.compile import compile
from tuner.graph.errors import ModelError
from tuner.graph.external import FallbackWarning
from tuner.graph.split import SIZE_OF


class BoundGraph:
    """A graph with one set of weights. Outputs that must be views are taken afterwards."""

    def __init__(
        self,
        module: fx.GraphModule,
        constants: Mapping[int, torch.Tensor],
        block: Context | None,
        precision: str | None,
    ) -> None:
        """`constants` has some of the graph's arguments by position. All others are inputs."""
        self._module, self._block = module, block
        self._nodes = {node: n for n, node in enumerate(module.graph.find_nodes(op="placeholder"))}
        self._results = module.graph.output_node().args[0]
        self._computed = {f"output_{n}": node for n, node in enumerate(_computed(module))}
        held = {node: constants[n] for node, n in self._nodes.items() if n in constants}
        inputs = {node.name: node for node in self._nodes if node not in held}
        signature = Signature(inputs, held, self._computed, {}, in_memory_order=True)
        self._follower: Follower[Any] | None = None
        try:
            model, crossings, self._outputs, target = imported(
                "graph", module, signature, precision
            )
        except (ModelError, WorkloadError) as error:
            warnings.warn(f"a graph runs in PyTorch, since {error}", FallbackWarning, stacklevel=1)
            return
        if model.layers:
            share_threads()
            self._follower = Follower(lambda: compile(model, target))
        self._tensors = [
            (name, self._nodes[inputs[name]], x.order) for name, x in crossings.items()
        ]
        told = (name for name in model.inputs if name.startswith(SIZE_OF))
        self._sizes = [(name, self._nodes[inputs[name.removeprefix(SIZE_OF)]]) for name in told]

    def __call__(self, args: list[Any]) -> Any:
        if self._follower is None:
            return self._module(*args)
        run = self._follower.current(self._block)
        feeds = {name: to_array(args[n], order or ()) for name, n, order in self._tensors}
        feeds |= {name: np.empty((0, args[n]), bool) for name, n in self._sizes}
        try:
            results = run(feeds)
        except ArgumentError:  # PyTorch takes these sizes or indices, or says why not.
            return self._module(*args)
        self._follower.report()
        known = {
            self._computed[x]: for_pytorch(results[x], own) for x, own in self._outputs.items()
        }

        def value(node: fx.Node) -> Any:
            if node in self._nodes:
                return args[self._nodes[node]]
            if node not in known:
                given, keywords = fx.map_arg((node.args, node.kwargs), value)
                known[node] = node.target(*given, **keywords)  # type: ignore[operator]
            return known[node]

        return fx.map_arg(self._results, value)


def _computed(module: fx.GraphModule) -> list[fx.Node]:
    """The nodes from which the graph's outputs are taken as views, or that are outputs themselves.

    A view is left to the end if it shares memory with another output or an input, or has gaps.
    """
    outputs = module.graph.output_node().all_input_nodes
    tensors = [
        x
        for x in (*module.graph.find_nodes(op="placeholder"), *outputs)
        if isinstance(like(x), torch.Tensor)
    ]
    sharing = Counter(_memory(node) for node in set(tensors))
    found: dict[fx.Node, None] = {}

    def visit(node: fx.Node, as_view: bool) -> None:
        if as_view and _is_view(node):
            for source in node.all_input_nodes:
                visit(source, True)
        elif node.op != "placeholder":
            found[node] = None

    for node in outputs:
        value = like(node)
        is_tensor = isinstance(value, torch.Tensor)
        visit(
            node, is_tensor and (sharing[_memory(node)] > 1 or not is_dense(value, order_of(value)))
        )
    return list(found)


def _is_view(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return _is_view(node.all_input_nodes[0])
    return bool(getattr(node.target, "is_view", False))


def _memory(node: fx.Node) -> int:
    return int(like(node).untyped_storage()._cdata)
