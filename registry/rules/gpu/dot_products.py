"""Sum 8-bit products four at a time, where tensor cores would stand mostly idle."""

from __future__ import annotations

from registry.analysis.operations import terms
from registry.rules.common.chooser import Chooser
from registry.rules.common.dot_products import dot_product
from registry.rules.common.traits import Traits
from registry.rules.gpu.shape import has_reuse
from registry.rules.gpu.tensor_cores import suits_tensor_cores
from registry.schedule import Stage

_LONGEST_BLOCK = 256


@Traits(kind="cuda")
def dot_products(stage: Stage, choose: Chooser) -> None:
    """It also takes the short sums of quantised blocks, which then stay in registers."""
    definition, plan = stage.definition, stage.steps.plan
    if plan.loops[stage.handle].core or not (found := dot_product(stage)):
        return
    in_blocks = terms(definition) <= _LONGEST_BLOCK and any(
        reader.tensor.reducer for reader in plan.flow.consumers(definition)
    )
    preferred = has_reuse(definition) and (in_blocks or not suits_tensor_cores(stage))
    if choose.whether("dot_products", preferred):
        stage.tensorize(*found)
