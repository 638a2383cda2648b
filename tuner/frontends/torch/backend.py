"""`torch.compile(module, backend="tunebook")`.

A graph is compiled at its first call, since only that shows the weights and the open blocks.
"""

from __future__ import annotations

import functools
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import fx
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch._dynamo.symbolic_convert import TensorifyState
from torch._guards import CompileContext, TracingContext, tracing
from torch._subclasses import FakeTensorMode
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.utils import _pytree as pytree

from registry.dispatch import Context, context, dispatch
from registry.errors import ArgumentError, FallbackWarning
from tuner.frontends.torch import stored
from tuner.frontends.torch.blocks import trace_by_blocks
from tuner.frontends.torch.bound import BoundGraph, Captured
from tuner.frontends.torch.keys import example, graph_key, shape_env, weights_of
from tuner.frontends.torch.site import like
from tuner.frontends.torch.stored import Facts
from tuner.frontends.torch.threads import follow_thread_count
from tuner.frontends.torch.tracing import trace, without_gaps
from tuner.frontends.torch.values import picker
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

    key = graph_key(module, example_inputs, checked.wishes, checked.freeze)
    # A dispatch block is to be told of every layer, so under one the graph is traced anyway.
    found = stored.recall(key) if key and not context.open_blocks() else None
    if found is None:
        return _traced(module, example_inputs, key, checked)
    known = shape_env(), set(TensorifyState.force_specializations)
    again = functools.cache(functools.partial(_traced_later, module, *known))
    return _alone(Captured(again, _forward(module), found.facts, _function(), found), checked)


def _traced(
    source: fx.GraphModule, inputs: Sequence[Any], key: str | None, options: _Options
) -> Callable[..., Any]:
    def between_steps(module: fx.GraphModule, weights: Sequence[int]) -> CompiledGraph:
        facts = _facts(module, weights, (), options)
        return CompiledGraph(Captured(lambda: module, _forward(module), facts), options)

    guards = len(shape_env().guards)
    inputs = without_gaps(source, inputs) if key else inputs
    try:
        traced = (key and trace_by_blocks(source, inputs)) or trace(source, inputs, between_steps)
    except TensorifyScalarRestartAnalysis:
        if key:
            stored.note_restart(key)
        raise
    if (module := traced.module) is None or not traced.stands_alone:
        return _with_own_errors(traced.wrapped, _forward(source))
    facts = _facts(module, weights_of(source), traced.written, options)
    added = [guard.expr for guard in shape_env().guards[guards:]]
    entry = stored.traced_now(key, facts, added) if key else None
    return _alone(Captured(lambda: module, _forward(source), facts, _function(), entry), options)


def _traced_later(source: fx.GraphModule, known: Any, floats: set[str]) -> fx.GraphModule:
    """After Dynamo has finished. The guards that it needs came from the cache, so it adds none
    to what is `known` of sizes. Dynamo has made constants of these `floats`."""
    inputs = list(map(example, source.graph.find_nodes(op="placeholder")))
    with (
        compile_lock,
        mock.patch.object(TensorifyState, "force_specializations", floats),
        tracing(TracingContext(FakeTensorMode(shape_env=known))),
    ):
        inputs = without_gaps(source, inputs)
        module = (trace_by_blocks(source, inputs) or trace(source, inputs)).module
    assert module is not None
    return module


def _facts(
    module: fx.GraphModule, weights: Sequence[int], written: Sequence[int], options: _Options
) -> Facts:
    given = enumerate(module.graph.find_nodes(op="placeholder"))
    integers = [n for n, node in given if isinstance(like(node), torch.SymInt)]
    return Facts(
        worth_holding(module.graph, {*weights} - {*written}, options.freeze), integers, written
    )


def _function() -> object:
    """It is the same for all the graphs that Dynamo makes of one stretch of the user's code."""
    return getattr(CompileContext.current_compile_id(), "frame_id", None)


def _alone(graph: Captured, options: _Options) -> Callable[..., Any]:
    compiled = CompiledGraph(graph, options)
    return lambda *args: compiled(args)


def _forward(module: fx.GraphModule) -> Callable[..., Any]:
    """Calling the module itself would print its code at an error."""

    def call(*args: Any) -> Any:
        _LazyGraphModule.force_recompile(module)
        return module.forward(*args)

    return call


def _with_own_errors(compiled: Callable[..., Any], whole: Callable[..., Any]) -> Callable[..., Any]:
    """An operator that PyTorch has taken apart fails in other words than it does whole. So a call
    that fails is repeated with the graph as it was before that."""

    def call(*args: Any) -> Any:
        try:
            return compiled(*args)
        except (RuntimeError, IndexError) as error:
            failure = error
        whole(*args)
        raise failure

    return call


class CompiledGraph:
    """PyTorch gives one graph to every module of a kind, so each set of constants has a model."""

    _boxed_call = True  # It takes its arguments as one list.

    def __init__(self, graph: Captured, options: _Options) -> None:
        self._graph, self._options, self._held = graph, options, list(graph.facts.held)
        self._parameters = picker([])  # Of `_held`, those that tell one module from another
        self._bound: dict[tuple[int, ...], tuple[Held, BoundGraph]] = {}
        self._changes, self._lock = Counter[int](), threading.Lock()

    def __call__(self, args: Sequence[Any]) -> Any:
        follow_thread_count()
        # With one set of constants, the look for changes is the only pass over them.
        known = list(self._bound.values())
        found = known[0] if len(known) == 1 else self._bound.get(self._key(args))
        held, bound = self._bind(args) if found is None or found[0].changed(args) else found
        return held.packings.around(bound, args)

    def _key(self, args: Sequence[Any]) -> tuple[int, ...]:
        return tuple(map(torch.Tensor.data_ptr, self._parameters(args)))

    def _bind(self, args: Sequence[Any]) -> tuple[Held, BoundGraph]:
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
            made = known[key] = held, BoundGraph(self._graph, held.tensors, block, wishes)
            return made

    def _let_go_of_restless(self, args: Sequence[Any]) -> None:
        """Only a constant has its precision lowered, so with a precision parameters stay."""
        parameters = {n for n in self._held if isinstance(args[n], torch.nn.Parameter)}
        staying = parameters if self._options.wishes.is_lossy else set()
        kept = [n for n in self._held if self._changes[n] <= _MOST_CHANGES or n in staying]
        if kept != self._held:
            self._bound.clear()
        self._held, self._parameters = kept, picker([n for n in kept if n in parameters])
