"""Offer Winograd's algorithm for a convolution with windows of three taps."""

from __future__ import annotations

from registry.analysis.footprint import extent
from registry.rules.common.chooser import Chooser
from registry.rules.common.traits import Traits
from registry.schedule import Stage
from registry.schedule.rewrites import REWRITES

_LEAST_CHANNELS = 8


@Traits(changes_rounding=True, needs_fixed_sizes=True, layout_decisions=("winograd",))
def winograd(stage: Stage, choose: Chooser) -> None:
    """It is never the default, which no measurement has checked: it rounds more coarsely."""
    if not REWRITES["winograd"].build(stage.steps.plan.flow, stage.definition):
        return
    # With few channels the transforms cost more than the products that they save.
    if max(map(extent, stage.definition.tensor.reduce_axes)) >= _LEAST_CHANNELS:
        form = choose.one_of("winograd", ("direct", "tile 4", "tile 2"))
        if form != "direct":
            stage.rewrite("winograd", tile=int(form[-1]))
