"""Give several threads the work of a schedule that was made for one."""

from __future__ import annotations

import dataclasses
import math

from registry.analysis.operations import work
from registry.analysis.view import lanes
from registry.rules.common.stages import PARALLEL_FROM, is_placed
from registry.rules.space import derive
from registry.schedule import Schedule, Stage

_TASKS_A_THREAD = 4


def spread(schedule: Schedule) -> Schedule:
    """A schedule from the rules is derived again. Any other gets parallel outer loops."""
    workload, target = schedule.workload, schedule.target
    alone = dataclasses.replace(target, threads=1)
    if derive(workload, alone, schedule.decisions).steps.trace == schedule.steps.trace:
        return derive(workload, target, schedule.decisions)
    shared = schedule.copy()
    for stage in shared.stages:
        if not (stage.inlined or is_placed(stage) or _is_parallel(stage)):
            _share_outer_loops(stage)
    return shared


def _is_parallel(stage: Stage) -> bool:
    return any(loop.mark == "parallel" for loop in stage.loops)


def _share_outer_loops(stage: Stage) -> None:
    """for i, j, k  ->  parallel for i, j: for k"""
    plan, tasks = stage.steps.plan, 1.0
    stages = [plan.flow.stages[key] for key in plan.launch_of(stage.handle)]
    if not plan.flow.workload.dims and work(plan.flow, stages, lanes(stage)) < PARALLEL_FROM:
        return
    for loop in stage.loops:
        if loop.kind != "reduce" and loop.mark is None:
            stage.parallel(loop)
            tasks *= loop.extent if isinstance(loop.extent, int) else math.inf
        if tasks >= _TASKS_A_THREAD * stage.target.threads:
            return
