"""Skip the zeros that a transposed convolution puts between its inputs."""

from __future__ import annotations

from registry.rules.common.chooser import Chooser
from registry.rules.common.traits import Traits
from registry.schedule import Stage
from registry.schedule.rewrites import REWRITES


@Traits(needs_fixed_sizes=True)
def stride_phases(stage: Stage, choose: Chooser) -> None:
    """There is nothing to choose: the plain form does stride² times the work."""
    if REWRITES["stride_phases"].build(stage.steps.plan.flow, stage.definition):
        stage.rewrite("stride_phases")
