"""One of `torch.compile`'s graphs with one set of weights: from the cache, or else translated."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from registry.dispatch import Context, context
from registry.dispatch.recompiler import Recompiler
from registry.dispatch.sources import StoredSource
from registry.errors import ArgumentError, FallbackWarning, ModelError, WorkloadError
from registry.target import Target
from tuner.backends.choice import backend_for
from tuner.backends.trust import is_trusted
from tuner.build.compile import compile
from tuner.build.compiled import CompiledModel
from tuner.frontends.torch import trial
from tuner.frontends.torch.caller import Caller
from tuner.frontends.torch.convention import convention_of, signature_of
from tuner.frontends.torch.importer import imported
from tuner.frontends.torch.stored import Facts, StoredGraph
from tuner.frontends.torch.threads import share_threads
from tuner.frontends.torch.weights import digest_of
from tuner.graph.wishes import Wishes
from tuner.planning.recording import is_recording, record
from tuner.serving.executor import SizeError


class Captured(NamedTuple):
    """A graph that PyTorch has captured from the user's `function`.

    `functional` gives it in ATen's operators, which may take a trace. `in_pytorch` does all that a
    call does. Without `stored`, it cannot be kept in the cache.
    """

    functional: Callable[[], fx.GraphModule]
    in_pytorch: Callable[..., Any]
    facts: Facts
    function: object = None
    stored: StoredGraph | None = None


class BoundGraph:
    """A dimension is never negative, but an integer argument may be. So there is a model for each
    set of negative arguments, which nearly always is the empty one."""

    def __init__(
        self,
        graph: Captured,
        constants: Mapping[int, torch.Tensor],
        block: Context | None,
        wishes: Wishes,
    ) -> None:
        """`constants` has some of the graph's arguments by position. All others are inputs."""
        self._settings, self._integers = (graph, constants, block, wishes), graph.facts.integers
        self._models: dict[tuple[int, ...], _Model] = {}

    def __call__(self, args: Sequence[Any]) -> Any:
        negative = tuple([n for n in self._integers if args[n] < 0])
        if (model := self._models.get(negative)) is None:
            model = self._models.setdefault(negative, _Model(*self._settings, negative))
        return model(args)


class _Model:
    """What comes from the cache has no layers to tell a dispatch block of, and no graph to adapt to
    unusual sizes. The first call that needs either translates the graph after all."""

    def __init__(
        self,
        graph: Captured,
        constants: Mapping[int, torch.Tensor],
        block: Context | None,
        wishes: Wishes,
        negative: Sequence[int],
    ) -> None:
        self._graph, self._constants, self._block, self._wishes = graph, constants, block, wishes
        self._negative, self._has_warned = negative, False
        self._caller: Caller | None = None
        self._recompiler: Recompiler[Caller] | None = None
        self._compared: Caller | None = None
        self._is_translated, self._is_trusted = False, True
        self._sought = None if _is_watched() else self._circumstances()
        if graph.stored and self._sought and (found := graph.stored.find(self._sought)):
            self._caller = Caller(*found, graph.function)

    def __call__(self, args: Sequence[Any]) -> Any:
        if not self._is_translated and (self._caller is None or _is_watched()):
            self._translate()
        recompiler = self._recompiler
        if (caller := recompiler.current(self._block) if recompiler else self._caller) is None:
            return self._graph.in_pytorch(*args)
        if not self._is_trusted and caller is not self._compared:
            return self._on_trial(caller, args)
        try:
            results = caller(args, self._record if is_recording() else None)
        except (ArgumentError, RuntimeError, IndexError) as error:
            failure = error
        else:
            if recompiler:
                recompiler.log_answers()
            return results
        return self._after(failure, caller, args)

    def _after(self, failure: Exception, caller: Caller, args: Sequence[Any]) -> Any:
        """If the arguments are wrong, PyTorch says how."""
        is_unusual = isinstance(failure, SizeError)
        if is_unusual and not self._is_translated:
            self._translate()
            return self(args)
        results = self._graph.in_pytorch(*args)
        # After a write in place, PyTorch has not had the caller's arguments.
        if not isinstance(failure, ArgumentError) or (caller.overwritten and not is_unusual):
            raise failure
        if not self._has_warned:
            self._warn(f"a call of a graph runs in PyTorch, since {failure}")
        return results

    def _translate(self) -> None:
        graph, module = self._graph, self._graph.functional()
        signature = signature_of(module.graph, self._constants, self._negative)
        try:
            made = imported("graph", module, signature, self._wishes)
        except (ModelError, WorkloadError) as error:
            self._warn(f"a graph runs in PyTorch, since {error}")
        else:
            if made.model.layers:
                share_threads()
                convention = convention_of(module.graph, signature, made, graph.facts.written)

                def make() -> Caller:
                    return Caller(convention, compile(made.model, made.target), graph.function)

                self._record = functools.partial(record, made.model)
                self._is_trusted, self._recompiler = is_trusted(made.target), Recompiler(make)
                if self._sought and not _is_watched():
                    self._store(self._recompiler.current(self._block))
        self._is_translated, self._caller = True, None

    def _circumstances(self) -> object:
        """What its program depends on, beside the graph. None if that cannot be told."""
        sources: Sequence[object] = ()
        if self._block:
            with self._block:
                sources = scope.sources if (scope := context.open_scope()) else ()
        stores = [x.registry for x in sources if isinstance(x, StoredSource)]
        if self._graph.stored is None or len(stores) < len(sources):
            return None
        share_threads()
        return (
            (str(target := Target.host()), backend_for(target).toolchain(target)),
            [(x.location, x.last_change()) for x in stores],
            self._negative,
            digest_of(self._constants),
        )

    def _store(self, caller: Caller) -> None:
        """Not if something has changed while it was compiled. Nor if it lacks the plan that it was
        to have, since each process should be told that."""
        run, stored = caller.run, self._graph.stored
        if stored and isinstance(run, CompiledModel) and self._is_trusted:
            lacks_plan = self._wishes.max_error is not None and run.plan.kind == "default"
            if not lacks_plan and self._circumstances() == self._sought:
                stored.store(caller.convention, run, self._sought)

    def _on_trial(self, caller: Caller, args: Sequence[Any]) -> Any:
        """Our kernels get copies of what the graph writes to, and PyTorch has the last word."""
        graph, wishes = self._graph, self._wishes
        copies = [x.clone() if n in graph.facts.written else x for n, x in enumerate(args)]
        try:
            results = trial.repeatably(caller, copies)
        except ArgumentError as error:
            return self._after(error, caller, args)
        expected = graph.in_pytorch(*args)
        pairs = (
            (results, [copies[n] for n in graph.facts.written]),
            (expected, [args[n] for n in graph.facts.written]),
        )
        precision = wishes.precision or ("int8" if wishes.max_error else None)
        if trial.agrees(graph.functional(), precision, *pairs):
            self._compared = caller
        else:
            self._recompiler = None
            self._warn(
                "a graph runs in PyTorch, since its first result on this GPU differed from "
                "PyTorch's. Please run scripts/gpu-check, and report what it finds"
            )
        return expected

    def _warn(self, message: str) -> None:
        self._has_warned = True
        warnings.warn(message, FallbackWarning, stacklevel=1)


def _is_watched() -> bool:
    """Whether a dispatch block or a search for a plan is to be told of this call."""
    return bool(context.open_blocks()) or is_recording()
