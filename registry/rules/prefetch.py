"""Fetch an operand's vectors ahead of the reduction loop that streams them."""

from __future__ import annotations

import math

from registry.rules.chooser import Chooser
from registry.rules.view import view
from registry.schedule import Stage


def prefetch(stage: Stage, choose: Chooser) -> None:
    """The hardware's own prefetcher stops at each page, and reaches only a few lines ahead."""
    if stage.definition.tensor.reducer is None:
        return
    seen = view(stage, whole=True)
    rolled = [
        n for n in seen.marked(None) if seen.loops[n].kind == "reduce" and seen.extents[n] > 1
    ]
    if not rolled or not seen.marked("vectorize"):
        return
    packs = stage.steps.plan.loops[stage.handle].packs
    for slot in dict.fromkeys(read.slot for read in seen.reads):
        read = next(read for read in seen.reads if read.slot == slot)
        streams = read.strides[-1] != 0 and read.strides[rolled[-1]] != 0 and not read.from_data
        size = seen.size(read) * read.item_bytes
        if slot is None or not streams or size <= 2 * stage.target.caches.l1:
            continue
        inner = range(rolled[-1] + 1, len(seen.loops))
        step = read.item_bytes * math.prod(seen.extents[n] for n in inner if read.strides[n] != 0)
        worthwhile = slot in packs and read.constant and size > stage.target.caches.l2
        ahead = choose.one_of(
            f"prefetch{slot}", (2048, 0, 4096, 1024, 8192) if worthwhile else (0, 2048, 1024, 4096)
        )
        if ahead:
            stage.prefetch(stage.operands[slot], seen.loops[rolled[-1]], max(ahead // step, 1))
