"""Whether some work is worth sharing among the threads, and among how many."""

from __future__ import annotations

import math
from collections.abc import Sequence

from registry.analysis.footprint import extent
from registry.analysis.operations import work
from registry.analysis.view import fixed_depth, lanes
from registry.rules.common.chooser import Chooser
from registry.rules.common.stages import PARALLEL_FROM, is_placed
from registry.rules.common.traits import Traits
from registry.schedule import Loop, Stage
from registry.schedule.flow import Definition

_TASKS_A_THREAD = 16
_LEAST_SHARE = 16 << 10  # Bytes that take a thread about as long to fetch as it takes to join


def may_fork(stage: Stage) -> bool:
    """Whether the stage runs outside any parallel loop, and is large enough to want one."""
    if is_placed(stage) or fixed_depth(stage):
        return False
    return work(stage.steps.plan.flow, [stage.definition], lanes(stage)) >= PARALLEL_FROM / 4


def wants_threads(stage: Stage, stages: Sequence[Definition], choose: Chooser) -> bool:
    """Near the threshold it is left to the search."""
    amount = work(stage.steps.plan.flow, stages, lanes(stage))
    if stage.target.threads == 1 or amount < PARALLEL_FROM / 4:
        return False
    return amount > PARALLEL_FROM * 8 or choose.whether("parallel", amount >= PARALLEL_FROM)


def parallelise_outermost(stage: Stage, loops: Sequence[Loop]) -> None:
    """As many of these loops as it takes to give every thread plenty of tasks."""
    tasks = 1
    for loop in loops:
        if tasks < _TASKS_A_THREAD * stage.target.threads:
            stage.parallel(loop)
            tasks *= extent(loop)


@Traits(kind="cpu", visits_updates=True)
def thread_count(stage: Stage, choose: Chooser) -> None:
    """parallel for i  ->  the same, on fewer threads

    Each thread that joins a small nest must fetch its operands from other cores' caches. The count
    is stored as a grain, so a larger size that takes this schedule gets more threads.
    """
    plan = stage.steps.plan
    tasks = math.prod(extent(loop) for loop in stage.loops if loop.mark == "parallel")
    most = min(stage.target.threads, tasks)
    if most <= 2 or is_placed(stage):
        return
    placed = (x for x in plan.flow.live if stage.handle in dict(plan.hosts(x.key)))
    stages = [stage.definition, *placed]
    touched = {stage.definition.writes, *(x.source for s in stages for x in plan.flow.reads(s))}
    size = sum(x.static_bytes for x in touched)
    worth = max(2 * work(plan.flow, stages, lanes(stage)) / PARALLEL_FROM, size / _LEAST_SHARE)
    if worth < 8 * most:
        fewer = (1 << n for n in range(1, (most - 1).bit_length()))
        if (threads := choose.size("threads", (most, *fewer), worth)) < most:
            stage.grain(tasks // threads)
