"""Compute a cheap stage wherever it is read: on a GPU, memory and launches cost more than sums."""

from __future__ import annotations

from registry.analysis.operations import operations
from registry.analysis.view import body
from registry.rules.common.chooser import Chooser
from registry.rules.common.inline import keeps_indices_small
from registry.rules.common.stages import feeds_tensor_cores, is_unclaimed
from registry.rules.common.traits import Traits
from registry.schedule import Stage
from registry.workload.scalar.expr import loads

_MOST_OPERATIONS = 24
_MOST_LOADS = 3
_MOST_READS = 4


@Traits(kind="cuda", producers_first=True)
def recompute(stage: Stage, choose: Chooser) -> None:
    """Padding, above all, then happens on the way into shared memory."""
    definition, flow = stage.definition, stage.steps.plan.flow
    if definition.tensor.reducer or flow.is_output(definition) or not is_unclaimed(stage):
        return
    if feeds_tensor_cores(stage):
        return
    consumers, value = flow.consumers(definition), body(stage)
    if any(consumer.writes.constant != definition.writes.constant for consumer in consumers):
        return
    reads = [read for c in consumers for read in flow.reads(c) if read.source is definition.writes]
    cheap = operations(value) <= _MOST_OPERATIONS and len(loads(value)) <= _MOST_LOADS
    movable = definition.epilogue is None and len(reads) <= _MOST_READS
    if cheap and movable and keeps_indices_small(stage) and choose.whether("recompute", True):
        stage.inline()
