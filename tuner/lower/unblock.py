"""Lays out a packed constant as if its loops had not been cut into cache blocks.

The variants of a dynamic kernel share their packed constants. Without the blocks in the layout,
they need only agree on the register tile's width, and each size keeps the blocks that suit it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from registry.schedule.loops import Loops, Split, ravel, unravel
from registry.workload.scalar.index import Extent, Index, Var
from registry.workload.scalar.ranges import simplify
from tuner.lower.levels import Level


class PackLayout(NamedTuple):
    """A copy's own `loops`. `place` gives them in the stage's loops, and `back` is the inverse."""

    loops: list[Var]
    place: list[Index]
    back: dict[Var, Index]

    @staticmethod
    def of(levels: Sequence[Level]) -> PackLayout:
        return PackLayout([x.var for x in levels], [x.var.index for x in levels], {})


def unblocked(
    levels: Sequence[Level], loops: Loops, named: Mapping[str, Var], extents: Mapping[str, Extent]
) -> PackLayout:
    """for joo, ko, joi, ki, ji  ->  for jo, k, ji

    `levels` are those that index the constant, and `named` has their variables by handle.
    """
    order, place, back = PackLayout.of(levels)
    rolled = {level.var for level in levels if not level.static or level.extent == 1}
    whole = {loop: var for loop, var in named.items() if var in rolled}
    for split in reversed(loops.relations):
        if not isinstance(split, Split) or not all(child in whole for child in split.children):
            continue
        parts = [whole[child] for child in split.children]
        if not all(isinstance(part.extent, int) and part.extent for part in parts):
            continue
        joined = whole[split.parent] = Var(parts[0].name, extents[split.parent], parts[0].kind)
        sizes = [Level(part).extent for part in parts]
        position = ravel(zip((place[order.index(part)] for part in parts), sizes, strict=True))
        values = dict(zip(parts, unravel(joined.index, sizes), strict=True))
        back = {var: simplify(index.substitute(values)) for var, index in back.items()} | values

        # Blocking hoists a reduction's outer part, and sinks a spatial loop's inner part.
        stays = parts[-1 if joined.kind == "reduce" else 0]
        kept = [n for n, var in enumerate(order) if var is stays or var not in parts]
        place = [position if order[n] is stays else place[n] for n in kept]
        order = [joined if order[n] is stays else order[n] for n in kept]
    return PackLayout(order, place, back)
