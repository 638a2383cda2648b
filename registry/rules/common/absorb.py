"""Keep narrow constants narrow."""

from __future__ import annotations

from registry.rules.common.chooser import Chooser
from registry.rules.common.stages import left_alone
from registry.rules.common.traits import Traits
from registry.schedule import Stage
from registry.schedule.rewrites import narrow


# A slice of a weight is a constant only where its size is fixed.
@Traits(needs_fixed_sizes=True)
def absorb_constants(stage: Stage, choose: Chooser) -> None:
    """There is nothing to choose: trials, which find weights in the cache, would widen them."""
    is_open = stage.definition.tensor.reducer and left_alone(stage)
    if is_open and narrow.absorb_constants(stage.steps.plan.flow, stage.definition):
        stage.rewrite("absorb_constants")
