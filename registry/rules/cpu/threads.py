"""Whether some work is worth sharing among the threads."""

from __future__ import annotations

from collections.abc import Sequence

from registry.analysis.operations import work
from registry.analysis.view import fixed_depth, lanes
from registry.rules.common.chooser import Chooser
from registry.rules.common.stages import PARALLEL_FROM, is_placed
from registry.schedule import Stage
from registry.schedule.flow import Definition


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
