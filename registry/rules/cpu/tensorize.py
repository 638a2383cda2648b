"""Sum products of bytes with the target's dot-product instruction."""

from __future__ import annotations

import math

from registry.analysis.footprint import extent
from registry.analysis.operations import iterations
from registry.rules.common.chooser import Chooser
from registry.rules.common.stages import left_alone
from registry.rules.common.traits import Traits
from registry.schedule import Stage
from registry.schedule.primitives.tensorize import byte_operands, can_group
from registry.target.instructions import available

_LEAST_REUSE = 3


@Traits(kind="cpu")
def tensorize(stage: Stage, choose: Chooser) -> None:
    """It is preferred where each byte that a call must gather into words is used several times."""
    definition, offered = stage.definition, available(stage.target)
    operands = byte_operands(definition)
    if operands is None or not offered or not left_alone(stage):
        return
    terms = max(instruction.terms for instruction in offered)
    loops = [
        loop
        for loop, axis in zip(stage.loops, definition.axes, strict=True)
        if axis.kind == "reduce"
        and extent(axis) > 1
        and all(can_group(operand, axis, terms) for operand in operands)
    ]
    if not loops:
        return
    gathered = sum(math.prod(x.source.shape) for x in operands if not x.source.constant)
    if choose.whether("tensorize", iterations(definition) >= _LEAST_REUSE * gathered):
        stage.tensorize(max(loops, key=extent))
