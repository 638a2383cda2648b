"""Sum narrow products with the target's dot-product instruction, or do without it."""

from __future__ import annotations

from registry.analysis.operations import iterations
from registry.rules.common.chooser import Chooser
from registry.rules.common.dot_products import dot_product
from registry.rules.common.stages import is_unscheduled
from registry.rules.common.traits import Traits
from registry.schedule import Stage
from registry.schedule.rewrites import narrow
from registry.workload.scalar.dtypes import is_half

_LEAST_REUSE = 3


@Traits(kind="cpu", layout_decisions=("tensorize",))
def tensorize(stage: Stage, choose: Chooser) -> None:
    """It is preferred where what a call must gather into words is used several times."""
    if (found := dot_product(stage)) and choose.whether("tensorize", _is_reused(stage)):
        stage.tensorize(found[0])


@Traits(kind="cpu")
def widen(stage: Stage, choose: Chooser) -> None:
    """Without an instruction for them, 16-bit operands that are used often are widened once."""
    definition = stage.definition
    if not definition.tensor.reducer or not any(is_half(x.dtype) for x in definition.operands):
        return
    possible = is_unscheduled(stage) and narrow.widen(stage.steps.plan.flow, definition)
    if possible and choose.whether("widen", _is_reused(stage)):
        stage.rewrite("widen")


def _is_reused(stage: Stage) -> bool:
    sources = (x.source for x in stage.definition.operands if not x.source.constant)
    gathered = sum(x.static_elements for x in sources)
    return iterations(stage.definition) >= _LEAST_REUSE * gathered
