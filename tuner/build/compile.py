"""The public `compile`: a workload becomes a kernel, and a model a kernel for each layer."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, overload

from registry.errors import ArgumentError
from registry.schedule import Schedule, Task
from registry.target import Target
from registry.workload import Workload
from tuner.backends.choice import backend_for
from tuner.build.alternating import AlternatingModel
from tuner.build.build import build
from tuner.build.compiled import CompiledModel
from tuner.build.mistakes import refuse_unloaded
from tuner.build.packings import Packings, open_packings
from tuner.build.phased import CompiledPhases
from tuner.build.plans import served
from tuner.graph.assemble import model_of
from tuner.graph.model import Model
from tuner.graph.phases import PhasedModel
from tuner.graph.split import SplitModel
from tuner.kernel.compile import compile as compile_workload
from tuner.kernel.expected import expecting


@overload
def compile(workload: Model, target: Target | str = "cpu") -> CompiledModel: ...


@overload
def compile(
    workload: Workload | Task | str,
    target: Target | str = "cpu",
    *,
    constants: Mapping[str, object] | None = None,
    schedule: Schedule | None = None,
) -> Any: ...


def compile(
    workload: Model | Workload | Task | str,
    target: Target | str = "cpu",
    *,
    constants: Mapping[str, object] | None = None,
    schedule: Schedule | None = None,
) -> Any:
    """A kernel for a workload, or a function for a model, scheduled as the open `dispatch` says.

    `constants` maps constant inputs' names to their values, which are copied; one that is left out
    stays an argument. A `schedule` bypasses dispatch, and keeps its target unless one is named.
    """
    if not isinstance(workload, Model):
        refuse_unloaded(workload)
        return compile_workload(workload, target, constants=constants, schedule=schedule)
    if constants is not None or schedule is not None:
        raise ArgumentError(
            "a model has its own constants and a schedule for each task: "
            "give schedules through dispatch or commit_manual"
        )
    if isinstance(workload, PhasedModel):
        packings = open_packings.get() or Packings()
        # The later phase runs more often, so it goes first, and chooses the weights' layouts.
        later, first = (
            packings.around(compile, x, target) for x in (workload.later, workload.first)
        )
        return CompiledPhases(first, later, workload.signature)
    model, plan, sizes = served(workload, machine := Target.parse(target))
    source = workload.source
    if model.wiring.routine and not backend_for(machine).is_native and source and source.fallback:
        model, plan, sizes = served(model_of(replace(source, is_straight=True, memo={})), machine)
    with expecting([sizes]):
        if isinstance(model, SplitModel):
            return AlternatingModel(model, machine, plan)
        return build(model, machine, plan=plan)
