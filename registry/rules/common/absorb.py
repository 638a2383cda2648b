"""Keep quantised constants narrow in memory, and widen them where they are used."""

from __future__ import annotations

from registry.rules.common.chooser import Chooser
from registry.rules.common.stages import is_unscheduled
from registry.rules.common.traits import Traits
from registry.schedule import Stage
from registry.schedule.rewrites import narrow


# A slice of a weight is a constant only where its size is fixed.
@Traits(needs_fixed_sizes=True)
def absorb_constants(stage: Stage, choose: Chooser) -> None:
    """It is no decision: a trial has its weights in the cache, so it would favour wide ones."""
    is_open = stage.definition.tensor.reducer and is_unscheduled(stage)
    if is_open and narrow.absorb_constants(stage.steps.plan.flow, stage.definition):
        stage.rewrite("absorb_constants")
