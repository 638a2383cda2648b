"""Fetch the operands of a tiled stage into shared memory, a slice of the reduction at a time."""

from __future__ import annotations

import math

from registry.analysis.footprint import extent
from registry.rules.common.chooser import Chooser
from registry.rules.common.stages import is_placed
from registry.rules.common.traits import Traits
from registry.rules.gpu.shape import has_reuse, if_it_fits, is_bound, of_kind
from registry.schedule import Loop, Stage
from registry.schedule.flow import is_regular
from registry.schedule.launch import geometry, packed_loops, shared_bytes, size_of

_MOST_UNREAD = 4  # A box with more elements than this for each that is read is packed instead.


@Traits(kind="cuda")
def cache_reads(stage: Stage, choose: Chooser) -> None:
    """for ko, ki: .. A[i, k]  ->  for ko: (the block copies a box of A; for ki: .. copy)

    Each consumer of a tensor gets a copy of its own.
    """
    definition, reduced = stage.definition, of_kind(stage, "reduce")
    if not has_reuse(definition) or is_placed(stage) or not is_bound(stage):
        return
    if stage.steps.plan.loops[stage.handle].core or any(x.mark == "threadIdx.x" for x in reduced):
        return
    at, copied = reduced[0], []
    for slot, read in enumerate(definition.operands):
        moves = not read.vars.isdisjoint(definition.tensor.reduce_axes)
        if is_regular(read) and moves and _copy(stage, slot, at):
            copied.append(slot)
    if copied and extent(at) > 1 and choose.whether("double_buffer", True):
        launch = geometry(stage.steps.plan, stage.definition)
        each = shared_bytes(stage.steps.plan, launch)
        most = min(stage.target.limits.shared_bytes // (2 * each) - 1, extent(at))
        ahead = choose.size("ahead", [n for n in (1, 2, 3, 5) if n <= max(most, 1)], 2)
        for slot in copied:
            stage.prefetch(stage.operands[slot], at, ahead)


def _copy(stage: Stage, slot: int, at: Loop) -> bool:
    """A box holds each element of overlapping windows once; a pack holds only what is read."""
    steps, operand = stage.steps, stage.operands[slot]
    before = len(steps.trace)
    if [other.tensor for other in stage.operands].count(operand.tensor) == 1:
        with if_it_fits(stage) as undo:
            copy = stage.cache_read(operand, at)
            held = math.prod(map(size_of, steps.plan.box(copy.handle).shape))
            read = packed_loops(steps.plan, stage.definition, slot, at.handle)
            if held > _MOST_UNREAD * math.prod(map(extent, read)):
                undo()
    if len(steps.trace) == before:
        with if_it_fits(stage):
            stage.pack(operand, at)
    return len(steps.trace) > before
