"""A compiled decoder that has one program for its first call and another for the later ones."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from tuner.build.compiled import CompiledModel, LayerTime
from tuner.build.contents import Contents
from tuner.runtime.program import sized_shape
from tuner.serving.phases import Signature
from tuner.serving.session import Session

if TYPE_CHECKING:
    from tuner.build.served import ServedPlan
    from tuner.graph.model import Model


class CompiledPhases:
    """As a `CompiledModel`. The two programs share their packed weights."""

    def __init__(self, first: CompiledModel, later: CompiledModel, signature: Signature) -> None:
        self.first, self.later, self.signature = first, later, signature
        self.target, self.arguments = later.target, (signature.inputs, signature.outputs)
        self._taken = {run: run.phase.inputs for run in (first, later)}

    def __call__(
        self, inputs: Mapping[str, object], /, *, out: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        run, given = self._chosen(inputs)
        results, signature = run(given, out=out), self.signature
        if run is self.later:
            results |= {
                x.name: np.empty(sized_shape(x.shape, {}), x.dtype) for x in signature.empty
            }
            results |= {name: inputs[past] for name, past in signature.echoed.items()}
        return {x.name: results[x.name] for x in signature.outputs if x.name in results}

    @functools.cached_property
    def model(self) -> Model:
        from tuner.graph.phases import PhasedModel  # A loaded model is spared the compiler.

        return PhasedModel.of(self.first.model, self.later.model, self.signature)

    @property
    def plan(self) -> ServedPlan:
        """That of the later calls."""
        return self.later.plan

    def session(
        self, state: Mapping[str, str] | None = None, *, dims: Mapping[str, int] | None = None
    ) -> Session:
        return Session(self.later.device, self.later.phase, self.first.phase, state, dims)

    @property
    def contents(self) -> Contents:
        phases = self.later.contents.phases + self.first.contents.phases
        return Contents(phases, self.arguments, self.signature)

    def limit_threads(self, count: int) -> None:
        for run in (self.first, self.later):
            run.limit_threads(count)

    save = CompiledModel.save

    def profile(self, inputs: Mapping[str, object], /, *, runs: int = 10) -> list[LayerTime]:
        run, given = self._chosen(inputs)
        return run.profile(given, runs=runs)

    def __repr__(self) -> str:
        return f"{repr(self.later)[:-1]}, after a first call of its own>"

    __reduce__ = CompiledModel.__reduce__

    def _chosen(self, inputs: object) -> tuple[CompiledModel, Mapping[str, object]]:
        run = self.later if self.signature.is_later(inputs) else self.first
        return run, self.signature.inputs_for(self._taken[run], inputs)
