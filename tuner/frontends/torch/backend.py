"""`torch.compile(module, backend="tunebook")`.

A graph is compiled at its first call, since only that shows the weights and the open blocks.
"""

from __future__ import annotations

import threading
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._decomp import core_aten_decompositions
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch._guards import TracingContext
from torch.utils import _pytree as pytree

from registry.dispatch import Context, dispatch
from registry.errors import ArgumentError
from tuner.frontends.torch.bound import BoundGraph
from tuner.frontends.torch.importer import without_ours
from tuner.frontends.torch.site import like
from tuner.frontends.torch.values import is_plain
from tuner.frontends.torch.weights import Watch
from tuner.graph.external import FallbackWarning
from tuner.graph.ops.precision import checked_precision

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


class _Bound(BoundGraph):
    owners: list[weakref.ref[torch.Tensor]]

    def __init__(
        self, module: fx.GraphModule, static: list[int], weights: list[torch.Tensor], *rest: Any
    ) -> None:
        self.watch = Watch(weights)
        super().__init__(module, dict(zip(static, self.watch.held, strict=True)), *rest)


def _is_fixed(value: object) -> bool:
    return is_plain(value) and all(type(size) is int for size in getattr(value, "shape", ()))
