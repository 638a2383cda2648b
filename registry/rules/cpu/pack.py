"""Copy a reduction's operands into the order in which its loops read them."""

from __future__ import annotations

import math

from registry.analysis.view import AccessPattern, View, view
from registry.rules.common.chooser import Chooser
from registry.rules.common.stages import is_placed
from registry.rules.common.traits import Traits
from registry.schedule import Loop, Stage

_LEAST_REUSE, _AMPLE_REUSE = 8, 256


@Traits(kind="cpu")
def pack(stage: Stage, choose: Chooser) -> None:
    """A constant is packed ahead of all calls. Any other operand is packed where it is then read
    often enough to pay for the copy."""
    if stage.definition.tensor.reducer is None:
        return
    seen = view(stage, whole=True)
    packed = set(stage.steps.plan.loops[stage.handle].packs)
    for read in seen.reads:
        if read.slot is None or read.slot in packed or not seen.loops:
            continue
        packed.add(read.slot)
        operand = stage.operands[read.slot]
        if read.from_data:
            continue
        if operand.tensor.constant and not stage.definition.writes.constant:
            # Windows that overlap would be stored many times over.
            if seen.size(read) > 4 * operand.tensor.static_elements:
                continue
            # Rows that are read once, as they lie, make several streams, which memory may favour.
            large = seen.bytes(read) > stage.target.caches.l3
            optional = read.strides[-1] == 1 and not seen.is_reused(read)
            if not optional or choose.whether(f"pack{read.slot}", not large):
                stage.pack(operand)
        elif places := _places(stage, seen, read):
            options = [*places, "no"] if _needs_packing(stage, seen, read) else ["no", *places]
            place = choose.one_of(f"pack{read.slot}", options)
            if place != "no":
                stage.pack(operand, places[place])


def _places(stage: Stage, seen: View, read: AccessPattern) -> dict[str, Loop | None]:
    """Where a copy would be reused enough: innermost first, unless it is made too often there."""
    plan = stage.steps.plan
    own = plan.loops[stage.handle]
    hosts = [x for x in plan.loops[stage.handle].order if plan.attached(stage.handle, x)]
    first = max(map(own.depth, hosts), default=0)
    tile = seen.marked("unroll", "vectorize")
    still = [n for n, stride in enumerate(read.strides) if stride == 0 and seen.extents[n] > 1]
    places: dict[str, Loop | None] = {}
    costly, total = set(), math.prod(seen.extents[n] for n in still)
    # Just outside a loop that reads it again; further in, the same copy would be made again.
    for depth in reversed([n for n in still if n not in tile and n >= first]):
        reuse = math.prod(seen.extents[n] for n in still if n >= depth)
        size = seen.bytes(read, range(depth, len(seen.loops)))
        inside_region = seen.loops[depth].mark == "parallel"
        if reuse >= _LEAST_REUSE and not inside_region and size <= 4 * stage.target.caches.l2:
            if reuse < min(total / 2, _AMPLE_REUSE):
                costly.add(f"{len(places)} out")
            places[f"{len(places)} out"] = seen.loops[depth - 1] if depth else None
    whole = not hosts and not is_placed(stage) and None not in places.values()
    fits = seen.bytes(read) <= 4 * stage.target.caches.l3
    if whole and fits and total >= _LEAST_REUSE:
        places["whole"] = None
    return dict(sorted(places.items(), key=lambda place: place[0] in costly))


def _needs_packing(stage: Stage, seen: View, read: AccessPattern) -> bool:
    """Whether its vectors must be gathered, or lie so far apart that they evict each other."""
    if read.strides[-1] not in (0, 1):
        return True
    steps = [
        abs(s or 0)
        for loop, s in zip(seen.loops, read.strides, strict=True)
        if loop.kind == "reduce"
    ]
    step = min(filter(None, steps), default=0) * read.item_bytes
    l1 = stage.target.caches.l1
    if step < 1024 or seen.bytes(read) <= 2 * l1:
        return False
    # Scalars are still found again in the cache, unless their lines crowd into a few of its sets.
    terms = math.prod(
        e for e, x in zip(seen.extents, seen.loops, strict=True) if x.kind == "reduce"
    )
    return read.strides[-1] == 1 or terms * math.gcd(step, 4096) > max(l1, 128 * terms)
