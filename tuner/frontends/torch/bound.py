"""Calls one of `torch.compile`'s graphs as a model."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import fx
from torch.fx._lazy_graph_module import _LazyGraphModule

from registry.dispatch import Context
from registry.dispatch.recompiler import Recompiler
from registry.errors import ArgumentError, FallbackWarning, ModelError, WorkloadError
from tuner.backends.trust import is_trusted
from tuner.build.compile import compile
from tuner.frontends.torch import trial
from tuner.frontends.torch.fallback import for_pytorch
from tuner.frontends.torch.importer import imported
from tuner.frontends.torch.site import like
from tuner.frontends.torch.threads import share_threads
from tuner.frontends.torch.translate import Boundary, Signature, has_effects
from tuner.frontends.torch.values import Order, new_array, to_array
from tuner.frontends.torch.views import computed_results, reads_storage, views_behind
from tuner.graph.wishes import Wishes
from tuner.planning.recording import record
from tuner.runtime.outputs import allocator
from tuner.serving.external import SIZE_OF


def with_own_errors(compiled: Callable[..., Any], source: fx.GraphModule) -> Callable[..., Any]:
    """An operator that PyTorch has taken apart fails in other words than it does whole. So a call
    that fails is repeated with the graph as it was before that."""

    def call(*args: Any) -> Any:
        try:
            return compiled(*args)
        except (RuntimeError, IndexError) as error:
            failure = error
        _call(source, args)
        raise failure

    return call


class BoundGraph:
    """A graph with one set of weights.

    A dimension is never negative, but an integer argument may be. So there is a model for each set
    of negative arguments, which nearly always is the empty one.
    """

    def __init__(
        self,
        module: fx.GraphModule,
        constants: Mapping[int, torch.Tensor],
        block: Context | None,
        wishes: Wishes,
    ) -> None:
        """`constants` has some of the graph's arguments by position. All others are inputs."""
        self._settings = module, constants, block, wishes
        given = enumerate(module.graph.find_nodes(op="placeholder"))
        self._integers = [n for n, node in given if isinstance(like(node), torch.SymInt)]
        self._models: dict[tuple[int, ...], _Model] = {}

    def __call__(self, args: list[Any]) -> Any:
        negative = tuple([n for n in self._integers if args[n] < 0])
        if (model := self._models.get(negative)) is None:
            model = self._models.setdefault(negative, _Model(*self._settings, negative))
        return model(args)


class _Model:
    """PyTorch takes the views that depend on the caller's storage first, and the outputs that must
    be views last."""

    def __init__(
        self,
        module: fx.GraphModule,
        constants: Mapping[int, torch.Tensor],
        block: Context | None,
        wishes: Wishes,
        negative: Sequence[int],
    ) -> None:
        self._module, self._block, self._precision = module, block, wishes.precision
        self._precision = self._precision or ("int8" if wishes.max_error else None)
        given = module.graph.find_nodes(op="placeholder")
        self._positions = {node: n for n, node in enumerate(given)}
        self._results = module.graph.output_node().args[0]
        self._computed = {f"output_{n}": x for n, x in enumerate(computed_results(module.graph))}
        held = {node: constants[n] for node, n in self._positions.items() if n in constants}
        held |= dict.fromkeys(filter(_is_token, given), torch.empty(0))
        strided = (node for node in module.graph.nodes if _views_storage_of(node, self._positions))
        inputs = {node.name: node for node in (*given, *strided) if node not in held}
        signature = Signature(
            inputs, held, self._computed, {}, True, frozenset(given[n] for n in negative)
        )
        self._recompiler: Recompiler[Any] | None = None
        self._has_warned = False
        try:
            model, boundaries, self._outputs, target = imported("graph", module, signature, wishes)
        except (ModelError, WorkloadError) as error:
            self._warn(f"a graph runs in PyTorch, since {error}")
            return
        if not model.layers:
            return
        share_threads()
        self._model = model
        self._recompiler = Recompiler(lambda: compile(model, target))
        self._is_trusted, self._compared = is_trusted(target), None
        fixed = {n: x for n, x in boundaries.items() if inputs[n].op == "placeholder" and _stays(x)}
        self._fixed = _FixedInputs(
            [(name, self._positions[inputs[name]], x.order or ()) for name, x in fixed.items()]
        )
        self._varying = [
            (n, inputs[n], x.order or ()) for n, x in boundaries.items() if n not in fixed
        ]
        told = (name for name in model.inputs if name.startswith(SIZE_OF))
        self._sizes = [(name, self._positions[inputs[name.removeprefix(SIZE_OF)]]) for name in told]

    def __call__(self, args: list[Any]) -> Any:
        if (recompiler := self._recompiler) is None:
            return _call(self._module, args)
        run = recompiler.current(self._block)
        on_trial = not self._is_trusted and run is not self._compared
        expected = trial.expected_of(self._module, args) if on_trial else None
        try:
            results = self._run(run, args)
        except ArgumentError as error:
            reason = str(error)
        else:
            recompiler.log_answers()
            return self._judged(run, results, expected) if on_trial else results
        results = _call(self._module, args)  # If the arguments are wrong, it says how.
        if not self._has_warned:
            self._warn(f"a call of a graph runs in PyTorch, since {reason}")
        return results

    def _run(self, run: Callable[..., Any], args: list[Any]) -> Any:
        known: dict[fx.Node, Any] = {}
        feeds = self._fixed.arrays(args)
        for name, node, order in self._varying:
            feeds[name] = to_array(self._value(node, args, known), order)
        for name, n in self._sizes:
            feeds[name] = np.empty((0, max(args[n], -1 - args[n])), bool)
        record(self._model, feeds)
        token = allocator.set(new_array)
        try:
            results = run(feeds)
        finally:
            allocator.reset(token)
        for name, boundary in self._outputs.items():
            known[self._computed[name]] = for_pytorch(results[name], boundary)
        return fx.map_arg(self._results, lambda node: self._value(node, args, known))

    def _value(self, node: fx.Node, args: list[Any], known: dict[fx.Node, Any]) -> Any:
        if node in self._positions:
            return args[self._positions[node]]
        if node not in known:
            given, keywords = fx.map_arg(
                (node.args, node.kwargs), lambda source: self._value(source, args, known)
            )
            known[node] = node.target(*given, **keywords)  # type: ignore[operator]
        return known[node]

    def _judged(self, run: Any, results: Any, expected: Any) -> Any:
        if trial.agrees(self._module, self._precision, results, expected):
            self._compared = run
            return results
        self._recompiler = None
        self._warn(
            "a graph runs in PyTorch, since its first result on this GPU differed from PyTorch's. "
            "Please run scripts/gpu-check, and report what it finds"
        )
        return expected

    def _warn(self, message: str) -> None:
        self._has_warned = True
        warnings.warn(message, FallbackWarning, stacklevel=1)


class _FixedInputs:
    """The arguments whose shapes and strides PyTorch guards, such as a model's hundreds of weights.

    Only the address of each can change, so its array is made again only then. The arrays keep no
    tensor alive, and are read only while a caller has one at that address.
    """

    def __init__(self, inputs: Sequence[tuple[str, int, Order]]) -> None:
        self._inputs, self._positions = inputs, [n for _, n, _ in inputs]
        self._last: tuple[list[int], dict[str, Any]] = [-1] * len(inputs), {}

    def arrays(self, args: list[Any]) -> dict[str, Any]:
        addresses, (before, arrays) = [args[n].data_ptr() for n in self._positions], self._last
        if addresses != before:
            arrays = arrays | {
                name: to_array(args[n], order, borrowed=True)
                for (name, n, order), now, then in zip(self._inputs, addresses, before, strict=True)
                if now != then
            }
            self._last = addresses, arrays
        return arrays.copy()


def _call(module: fx.GraphModule, args: Sequence[Any]) -> Any:
    """Calling the module itself would print its code at an error."""
    _LazyGraphModule.force_recompile(module)
    return module.forward(*args)


def _is_token(node: fx.Node) -> bool:
    """Such an argument only orders the operators that have effects. A call gives None for it."""
    return any(has_effects(user) and user.args[0] is node for user in node.users)


def _stays(boundary: Boundary) -> bool:
    """Whether one array stands for every tensor that a call can have at some address."""
    x = boundary.like
    return x.is_cpu and not x.is_neg() and all(type(n) is int for n in (*x.shape, *x.stride()))


def _views_storage_of(node: fx.Node, arguments: Mapping[fx.Node, int]) -> bool:
    is_scatter = node.target is torch.ops.aten.as_strided_scatter.default
    return reads_storage(node) and not is_scatter and views_behind(node)[0] in arguments
