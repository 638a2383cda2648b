"""What the GPU rules ask about a stage, and the steps that they have in common."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence

from registry.errors import ScheduleError
from registry.rules.view import extent
from registry.schedule import Loop, Stage
from registry.schedule.flow import Definition
from registry.schedule.launch import check_launches


def results(stage: Definition) -> int:
    return math.prod(map(extent, stage.tensor.axes))


def terms(stage: Definition) -> int:
    return math.prod(map(extent, stage.tensor.reduce_axes))


def has_reuse(stage: Definition) -> bool:
    """Whether it is a reduction in which an operand of the terms serves several results.

    What stands still along the reduction, as a row's mean does in its variance, does not count.
    """
    wide = {axis for axis in stage.tensor.axes if extent(axis) > 1}
    reduced = set(stage.tensor.reduce_axes)
    return any(wide - read.vars and reduced & read.vars for read in stage.operands)


def is_bound(stage: Stage) -> bool:
    loops = stage.steps.plan.loops[stage.handle]
    return any(map(loops.is_bound, loops.order))


def of_kind(stage: Stage, kind: str) -> list[Loop]:
    return [loop for loop in stage.loops if loop.kind == kind]


def fused(stage: Stage, loops: Sequence[Loop]) -> Loop:
    return stage.fuse(*loops) if len(loops) > 1 else loops[0]


def require_fit(stage: Stage) -> None:
    check_launches(stage.steps.plan, stage.target.limits)


@contextlib.contextmanager
def if_it_fits(stage: Stage) -> Iterator[None]:
    """Undoes the steps taken inside, if one is illegal or the device has no room for them."""
    steps = stage.steps
    plan, length = steps.plan, len(steps.trace)
    try:
        yield
        require_fit(stage)
    except ScheduleError:
        steps.plan = plan
        del steps.trace[length:]
