"""Where a dot-product instruction can sum a stage's narrow products."""

from __future__ import annotations

from registry.analysis.footprint import extent
from registry.rules.common.chooser import Chooser
from registry.rules.common.stages import is_unscheduled
from registry.rules.common.traits import Traits
from registry.schedule import Loop, Stage
from registry.schedule.primitives.factors import can_group, factors_of
from registry.schedule.primitives.tensorize import best_use
from registry.schedule.rewrites import narrow
from registry.target.instructions import DOTS
from registry.workload.scalar.expr import Expr, Op, walk

_MOST_DOTS = 128  # They nest in one expression, through which lowering recurses.


def dot_product(stage: Stage) -> tuple[Loop, str] | None:
    """The longest loop that a dot-product instruction can sum, and that instruction's name."""
    definition = stage.definition
    factors = factors_of(definition) if is_unscheduled(stage) else None
    if factors is None or (use := best_use(factors, stage.target)) is None:
        return None
    loops = [
        loop
        for loop, axis in zip(stage.loops, definition.axes, strict=True)
        if axis.kind == "reduce"
        and extent(axis) > 1
        and all(can_group(factor, axis, use.step) for factor in factors)
    ]
    return (max(loops, key=extent), use.instruction.name) if loops else None


@Traits()
def absorb_blocks(stage: Stage, choose: Chooser) -> None:
    """It is no decision: stored, the blocks' sums would take more memory than both operands."""
    made = is_unscheduled(stage) and narrow.absorb_blocks(stage.steps.plan.flow, stage.definition)
    if made and _dots(made.last.body) <= _MOST_DOTS:
        stage.rewrite("absorb_blocks")


def _dots(body: Expr | None) -> int:
    return 0 if body is None else sum(isinstance(x, Op) and x.op in DOTS for x in walk(body))
