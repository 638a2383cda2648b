"""`torch.compile(module, backend="tunebook")`.

A graph is compiled at its first call, since only that shows the weights and the open blocks.
"""

from __future__ import annotations

import threading
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._decomp import core_aten_decompositions
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch._guards import TracingContext
from torch.utils import _pytree as pytree

from registry.dispatch import Context, dispatch
from registry.errors import ArgumentError, FallbackWarning
from tuner.frontends.torch.bound import BoundGraph, with_own_errors
from tuner.frontends.torch.importer import without_ours
from tuner.frontends.torch.threads import follow_thread_count
from tuner.frontends.torch.weights import Held, worth_holding
from tuner.graph.wishes import Wishes

_OPTIONS = ("db", "freeze", "max_error", "precision", "skip_padding")
_MOST_CHANGES = 3  # A constant that changes more often is taken as an input from then on.


class _Options(NamedTuple):
    block: Context | None
    wishes: Wishes
    freeze: bool


def _checked(options: Mapping[str, Any]) -> _Options:
    if unknown := [name for name in options if name not in _OPTIONS]:
        raise ArgumentError(f"there is no option {unknown[0]!r}: there are {', '.join(_OPTIONS)}")
    wishes = Wishes(**{name: x for name, x in options.items() if name not in ("db", "freeze")})
    freeze = options.get("freeze", wishes.is_lossy)
    if not isinstance(freeze, bool):
        raise ArgumentError(f"freeze is True or False, not {freeze!r}")
    if wishes.is_lossy and not freeze:
        name = "precision" if wishes.precision else "max_error"
        raise ArgumentError(
            f"{name}={options[name]!r} rounds the weights once, so it needs them frozen: "
            f"leave out freeze=False, or the {name}"
        )
    return _Options(None if options.get("db") is None else dispatch(options["db"]), wishes, freeze)


def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """`options` may have `db`, which is a source for `dispatch`, `freeze`, `max_error`,
    `precision` and `skip_padding`.

    A `mode` chooses among Inductor's settings, and means nothing here. Libraries pass one anyway.
    """
    checked = _checked(options or {})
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
        return CompiledGraph(graph, static, checked)

    compiler: Callable[..., Callable[..., Any]] = aot_autograd(
        fw_compiler=lambda graph, _: make_boxed_func(graph.forward),
        inference_compiler=for_inference,
        decompositions=without_ours(core_aten_decompositions()),
    )
    return with_own_errors(compiler(module, example_inputs), module)


class CompiledGraph:
    """PyTorch gives one graph to every module of a kind, so each set of constants has a model."""

    _boxed_call = True  # It takes its arguments as one list.

    def __init__(self, module: fx.GraphModule, static: Collection[int], options: _Options) -> None:
        self._module, self._options = module, options
        self._held = worth_holding(module.graph, static, options.freeze)
        self._parameters: list[int] = []  # Those of `_held` that tell one module from another
        self._bound: dict[tuple[int, ...], tuple[Held, BoundGraph]] = {}
        self._changes, self._lock = Counter[int](), threading.Lock()

    def __call__(self, args: list[Any]) -> Any:
        follow_thread_count()
        found = self._bound.get(self._key(args))
        held, bound = self._bind(args) if found is None or found[0].changed(args) else found
        return held.packings.around(bound, args) if held.tensors else bound(args)

    def _key(self, args: list[Any]) -> tuple[int, ...]:
        return tuple([args[n].data_ptr() for n in self._parameters])

    def _bind(self, args: list[Any]) -> tuple[Held, BoundGraph]:
        with self._lock:
            if found := self._bound.get(key := self._key(args)):
                if not (changed := found[0].changed(args)):
                    return found
                self._changes.update(changed)
                self._bound.pop(key, None)
            self._let_go_of_restless(args)
            key, known, changes = self._key(args), self._bound, self._changes

            def on_freed(position: int) -> None:
                changes[position] += 1
                known.pop(key, None)

            block, wishes, freeze = self._options
            held = Held({n: args[n] for n in self._held}, freeze, on_freed)
            made = known[key] = held, BoundGraph(self._module, held.tensors, block, wishes)
            return made

    def _let_go_of_restless(self, args: list[Any]) -> None:
        """Only a constant has its precision lowered, so with a precision parameters stay."""
        parameters = {n for n in self._held if isinstance(args[n], torch.nn.Parameter)}
        staying = parameters if self._options.wishes.is_lossy else set()
        kept = [n for n in self._held if self._changes[n] <= _MOST_CHANGES or n in staying]
        if kept != self._held:
            self._bound.clear()
        self._held, self._parameters = kept, [n for n in kept if n in parameters]
