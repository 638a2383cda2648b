"""`torch.compile(module, backend="tunebook")`.

A graph is compiled at its first call, since only that shows the weights and the open blocks.
"""

from __future__ import annotations

import operator
import threading
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import fx
from torch._decomp import core_aten_decompositions
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch._guards import TracingContext
from torch.utils import _pytree as pytree

from registry.dispatch import Context, dispatch
from registry.dispatch.following import Follower
from registry.errors import ArgumentError, WorkloadError
from tuner.frontends.torch.fallback import for_pytorch
from tuner.frontends.torch.importer import imported, share_threads, without_ours
from tuner.frontends.torch.site import like
from tuner.frontends.torch.translate import Signature
from tuner.frontends.torch.values import is_dense, is_plain, order_of, to_array
from tuner.frontends.torch.weights import Watch
from tuner.graph.compile import compile
from tuner.graph.errors import ModelError
from tuner.graph.external import FallbackWarning
from tuner.graph.ops.precision import checked_precision
from tuner.graph.split import SIZE_OF

_OPTIONS = ("db", "precision")
_MOST_CHANGES = 3  # A weight that changes more often is taken as an input from then on.


def backend(
    module: fx.GraphModule, example_inputs: Sequence[Any], options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """`options` may have `db`, which is a source for `dispatch`, and `precision`."""
    options = options or {}
    if unknown := [name for name in options if name not in _OPTIONS]:
        raise ArgumentError(f"there is no option {unknown[0]!r}: there are {', '.join(_OPTIONS)}")
    precision = checked_precision(options.get("precision"))
    block = None if options.get("db") is None else dispatch(options["db"])
    results = (
        node.meta.get("example_value") for node in module.graph.output_node().all_input_nodes
    )
    if torch.is_grad_enabled() and any(
        getattr(x, "requires_grad", False) for x in pytree.tree_leaves(list(results))
    ):
        warnings.warn(
            "this call needs gradients, so it runs in PyTorch. tunebook is for inference: "
            "call it under torch.no_grad() or torch.inference_mode()",
            FallbackWarning,
            stacklevel=1,
        )
        return module.forward

    def for_inference(graph: fx.GraphModule, _: Sequence[Any]) -> CompiledGraph:
        facts: Any = TracingContext.get().fw_metadata
        static = set(facts.static_input_indices) - set(facts.mutated_inp_runtime_indices)
        return CompiledGraph(graph, sorted(static), block, precision)

    compiler: Callable[..., Callable[..., Any]] = aot_autograd(
        fw_compiler=lambda graph, _: make_boxed_func(graph.forward),
        inference_compiler=for_inference,
        decompositions=without_ours(core_aten_decompositions()),
    )
    return compiler(module, example_inputs)


class CompiledGraph:
    """PyTorch gives one graph to every module of a kind, so each set of weights has a model."""

    _boxed_call = True  # It takes its arguments as one list.

    def __init__(
        self,
        module: fx.GraphModule,
        static: list[int],
        block: Context | None,
        precision: str | None,
    ) -> None:
        self._module, self._block, self._precision = module, block, precision
        self._inputs = module.graph.find_nodes(op="placeholder")
        self._static = [n for n in static if _is_fixed(like(self._inputs[n]))]
        self._bound: dict[tuple[int, ...], _Bound] = {}
        self._changes, self._lock = Counter[int](), threading.Lock()

    def __call__(self, args: list[Any]) -> Any:
        weights = [args[n] for n in self._static]
        bound = self._bound.get(tuple(map(id, weights)))
        if bound is None or bound.watch.changed(weights):
            bound = self._bind(args)
        return bound(args)

    def _bind(self, args: list[Any]) -> _Bound:
        with self._lock:
            weights = [args[n] for n in self._static]
            if bound := self._bound.get(key := tuple(map(id, weights))):
                if not (changed := bound.watch.changed(weights)):
                    return bound
                self._changes.update(self._static[n] for n in changed)
                self._static = [n for n in self._static if self._changes[n] <= _MOST_CHANGES]
                del self._bound[key]
            weights = [args[n] for n in self._static]
            key, known = tuple(map(id, weights)), self._bound
            made = known[key] = _Bound(
                self._module, self._static, weights, self._block, self._precision
            )
            made.owners = [weakref.ref(w, lambda _: known.pop(key, None)) for w in weights]
            return made


class _Bound:
    """A graph with one set of weights. Outputs that must be views are taken afterwards."""

    owners: list[weakref.ref[torch.Tensor]]

    def __init__(
        self,
        module: fx.GraphModule,
        static: Sequence[int],
        weights: Sequence[torch.Tensor],
        block: Context | None,
        precision: str | None,
    ) -> None:
        self._module, self._block, self.watch = module, block, Watch(weights)
        self._nodes = {node: n for n, node in enumerate(module.graph.find_nodes(op="placeholder"))}
        self._results = module.graph.output_node().args[0]
        self._computed = {f"output_{n}": node for n, node in enumerate(_computed(module))}
        held = {
            node: self.watch.held[static.index(n)] for node, n in self._nodes.items() if n in static
        }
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


def _is_fixed(value: object) -> bool:
    return is_plain(value) and all(type(size) is int for size in getattr(value, "shape", ()))
