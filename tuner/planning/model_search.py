"""What each part of a model's search needs: the registry, a compiler, the clock and a voice."""

from __future__ import annotations

import functools
import math
import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from registry.dispatch import context, dispatch
from registry.dispatch.context import MissWarning
from registry.dispatch.plans import PlanResolution
from registry.store import Record, Registry
from registry.store.model_plan import ModelPlan
from registry.target import Target
from registry.workload.model_key import ModelKey
from tuner.backends.choice import backend_for
from tuner.build import plans
from tuner.build.compile import compile
from tuner.build.compiled import CompiledModel
from tuner.graph.model import Model
from tuner.kernel.expected import expecting
from tuner.planning.times import total
from tuner.search.settings import Settings


class ModelSearch:
    """`model` is as its front end gave it. `end` is a value of `time.monotonic()`."""

    def __init__(
        self, model: Model, db: Registry, settings: Settings, say: Callable[[str], object]
    ) -> None:
        self.model, self.db, self.target = model, db, Target.parse(settings.target)
        self.end, self._settings, self._say = math.inf, settings, say
        self.compile_seconds = 0.0  # Of the latest model
        self.sizes: Sequence[Mapping[str, int]] = ()  # At which its models are timed

    @functools.cached_property
    def key(self) -> ModelKey:
        return plans.key_of(self.model)

    @property
    def seconds_left(self) -> float:
        return self.end - time.monotonic()

    def say(self, text: str) -> None:
        self._say(f"{self.key.name}: {text}")

    def compile(self, model: Model) -> CompiledModel:
        """As it is, with the schedules that the registry has."""
        started = time.monotonic()
        block = dispatch(self.db, strict=self._settings.strict)
        with context.only(block), expecting(self.sizes, trial=True):
            run = compile(replace(model, source=None), self.target)
        self.compile_seconds = time.monotonic() - started
        return run

    def served(self) -> PlanResolution:
        with (
            context.only(dispatch(self.db)),
            warnings.catch_warnings(action="ignore", category=MissWarning),
        ):
            return plans.resolved(self.model, self.target, lambda: self.key.weights)

    def served_model(self) -> Model:
        return plans.planned(self.model, self.served().plan) if self.model.source else self.model

    def stored(self) -> list[Record]:
        """The sound plans on this target that a search may replace."""
        found = self.db.plans.stored(self.key, self.target)
        return [x for x in found if x.origin != "manual" and not x.pinned and not x.damage()]

    def commit(self, plan: ModelPlan, replacing: Iterable[Record] = ()) -> Record:
        """Its time is that of its layers."""
        seconds = max(total(plan.layers), 1e-9)
        return self.db.plans.commit(
            self.key, self.target, plan, seconds, run=self._run, replacing=replacing
        )

    @functools.cached_property
    def _run(self) -> str:
        compiler, settings = backend_for(self.target).compiler, self._settings
        return self.db.plans.start_run(self.target, compiler, settings.seed, settings.note)
