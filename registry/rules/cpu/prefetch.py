"""Fetch an operand's vectors ahead of the loops that stream them."""

from __future__ import annotations

from registry.analysis.view import AccessPattern, View, view
from registry.rules.common.chooser import Chooser
from registry.rules.common.traits import Traits
from registry.schedule import Stage


@Traits(kind="cpu")
def prefetch(stage: Stage, choose: Chooser) -> None:
    """The hardware's own prefetcher reaches only a few lines ahead, and rests while a panel of
    weights is reused. So the next panel is fetched meanwhile, a little at each step."""
    if stage.definition.tensor.reducer is None:
        return
    seen = view(stage, whole=True)
    rolled = [
        n for n in seen.marked(None) if seen.loops[n].kind == "reduce" and seen.extents[n] > 1
    ]
    if not rolled or not seen.marked("vectorize"):
        return
    packs, caches = stage.steps.plan.loops[stage.handle].packs, stage.target.caches
    for slot in dict.fromkeys(read.slot for read in seen.reads):
        read = next(read for read in seen.reads if read.slot == slot)
        size = seen.bytes(read)
        if slot is None or read.from_data or read.strides[rolled[-1]] == 0 or size <= 2 * caches.l1:
            continue
        whole = slot in packs and packs[slot] is None
        # Weights that are read where they lie, element by element, have panels of whole rows.
        in_place = slot not in packs and read.strides[-1] == 0 and size > caches.l2
        in_place = in_place and stage.operands[slot].tensor.body is None
        room = caches.l2 if in_place else caches.l2 // 2
        panel = _panel_loop(seen, read, room) if whole or in_place else None
        if in_place and panel is not None and not _is_contiguous(seen, read, panel):
            panel = None
        # For weights it is no decision: a trial finds them in the cache, but a model does not.
        if panel is not None and (read.constant or choose.whether(f"next_panel{slot}", True)):
            stage.prefetch(stage.operands[slot], seen.loops[panel], 1)
        if read.strides[-1] == 0:
            continue
        worthwhile = whole and panel is None and size > caches.l2 and seen.is_reused(read)
        # Each step of a scan streams its weights again, and has too little else to hide the wait.
        is_repeated = whole and stage.steps.plan.packs_ahead(stage.handle, slot)
        worthwhile |= is_repeated and panel is None and size > caches.l2 // 2
        ahead = choose.one_of(
            f"prefetch{slot}", (2048, 0, 4096, 1024, 8192) if worthwhile else (0, 2048, 1024, 4096)
        )
        if ahead:
            step = _bytes_inside(seen, read, rolled[-1])
            stage.prefetch(stage.operands[slot], seen.loops[rolled[-1]], max(ahead // step, 1))


def _panel_loop(seen: View, read: AccessPattern, room: int) -> int | None:
    """The innermost loop whose every iteration reads a new panel several times, if that fits."""
    wide = [n for n in seen.marked(None, "parallel") if seen.extents[n] > 1]
    reusing = max((n for n in wide if read.strides[n] == 0), default=0)
    loop = max((n for n in wide if n < reusing and read.strides[n] != 0), default=None)
    return loop if loop is not None and _bytes_inside(seen, read, loop) <= room else None


def _is_contiguous(seen: View, read: AccessPattern, loop: int) -> bool:
    return (read.strides[loop] or 0) * read.item_bytes == _bytes_inside(seen, read, loop)


def _bytes_inside(seen: View, read: AccessPattern, loop: int) -> int:
    return seen.bytes(read, range(loop + 1, len(seen.loops)))
