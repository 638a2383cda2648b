"""Builds a loop nest from its levels, and keeps guards out of the innermost loops.

A guard is an index that must be at least 0. The remainder policy, in order of preference:

- *clamp*: a serial loop just stops early;
- *version*: unrolled and vector loops get an unguarded copy for full tiles, and an exact copy for
  the tail where its size is known;
- *trim*: a dynamic tail that fills only some of a tile's vectors gets a copy without the others;
- *mask*: what is left guards the statement itself.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from registry.workload.scalar.decide import at_least_zero
from registry.workload.scalar.expr import FALSE, TRUE, Expr, Op, all_of, op
from registry.workload.scalar.index import Extent, Index, Var, as_index, minimum
from registry.workload.scalar.ranges import bounds, simplify
from tuner.lower.ir import Block, Buffer, For, If, LoopKind, Parallel, Store

Guards: TypeAlias = tuple[Index, ...]
Body: TypeAlias = Callable[[Guards], Block]

_MOST_TAILS = 2
_MOST_DYNAMIC_TAILS = 15
_MOST_TRIMMED = 3  # Vectors
_MOST_VERSIONED_GUARDS = 3


class Level(NamedTuple):
    """One loop. `head` is what runs first in each iteration; a vector loop has a `lane`.

    With a `part`, a serial loop starts at that value and takes at most that many turns.
    """

    var: Var
    kind: LoopKind = "serial"
    head: Block = ()
    lane: Var | None = None
    steps: int = 1
    part: tuple[Index, int] | None = None
    grain: int = 1

    @property
    def extent(self) -> Extent:
        assert self.var.extent is not None
        return self.var.extent

    @property
    def copies(self) -> int:
        """The extent of a loop that is known to be static."""
        assert isinstance(self.var.extent, int)
        return self.var.extent

    @property
    def static(self) -> bool:
        return self.kind in ("unroll", "vectorize")

    @property
    def reduces(self) -> bool:
        return self.var.kind == "reduce"


@functools.lru_cache(maxsize=1024)  # The same lane for the same loop, in every candidate.
def vector_level(var: Var, lanes: int) -> Level:
    """A loop in vectors of `lanes`, or of the least power of two that holds it."""
    level = Level(var, "unroll")
    if level.copies <= 1:
        return level
    width = min(lanes, 1 << (level.copies - 1).bit_length())
    return Level(var, "vectorize", lane=Var("lane", width, var.kind))


def holds(guards: Guards) -> Expr:
    return all_of([at_least_zero(guard) for guard in guards])


def as_guard(test: Expr) -> Index | None:
    """The index that is at least 0 where `test` holds, if it compares two indices."""
    match test:
        case Op("le", (Index() as small, Index() as large)):
            return large - small
    return None


def nest(levels: Sequence[Level], guards: Guards, body: Body, later: Sequence[Level] = ()) -> Block:
    """`body` inside the loops, given the guards that they could not absorb.

    `later` lists the loops that `body` itself will open.
    """
    unbound = {level.var for level in (*levels, *later)}
    ready = tuple(guard for guard in guards if guard.vars.isdisjoint(unbound))
    if ready:
        rest = tuple(guard for guard in guards if guard not in ready)
        return when(holds(ready), lambda: nest(levels, rest, body, later))
    if not levels:
        return body(guards)
    if not later and all(level.static for level in levels):
        return versions(levels, guards, lambda left: _static_nest(levels, body(left)))

    level = levels[0]
    if level.extent == 0:
        return ()
    if level.kind == "parallel":
        count = 1
        while (
            not levels[count - 1].head and count < len(levels) and levels[count].kind == "parallel"
        ):
            count += 1
        inner = (*levels[count - 1].head, *nest(levels[count:], guards, body, later))
        return [Parallel(tuple(each.var for each in levels[:count]), inner, level.grain)]

    extent = as_index(level.extent)
    if level.kind == "serial":
        extent, guards = _clamp(level, guards, unbound - {level.var})
    inner = (*level.head, *nest(levels[1:], guards, body, later))
    if level.extent == 1:
        return inner
    start = None
    if level.part:
        start, turns = level.part
        extent = simplify(minimum(extent - start, turns))
    return [For(level.var, extent, level.kind, inner, level.lane, level.steps, start)]


def _static_nest(levels: Sequence[Level], body: Block) -> Block:
    for level in reversed(levels):
        body = [For(level.var, as_index(level.extent), level.kind, body, level.lane)]
    return body


def _clamp(level: Level, guards: Guards, inner: set[Var]) -> tuple[Index, Guards]:
    extent, kept = as_index(level.extent), []
    for guard in guards:
        outer, deeper = guard.partition(inner)
        step = -(outer.stride(level.var) or 0)
        most = bounds(deeper)[1]
        if math.isinf(most):
            step = 0
        if step > 0:
            room = outer + level.var.index * step + int(most)
            extent = simplify(minimum(extent, room // step + 1))
        if step <= 0 or deeper.terms:
            kept.append(guard)
    return extent, tuple(kept)


def versions(tile: Sequence[Level], guards: Guards, body: Body, held: bool = False) -> Block:
    """`body` for the full tile and for each tail. The guards name no loop that is not yet open,
    but for those of the tile. A tile that is `held` runs many times in each version."""
    inner = {level.var for level in tile}
    lanes = {level.var for level in tile if level.lane}
    rows_guard = next((g for g in guards if g.vars.isdisjoint(lanes) and is_dynamic(g)), None)

    # A tail in both directions is rare, so only whole rows are trimmed.
    guards = tuple(sorted(guards, key=lambda g: is_dynamic(g) and not g.vars.isdisjoint(lanes)))

    def trimmed(guard: Index, settled: Guards) -> Block:
        whole, (outer, within) = body((*settled, guard)), guard.partition(inner)
        level = next((x for x in tile if x.lane and within == -x.var.index), None)
        if settled or not level or not level.lane or not is_dynamic(guard):
            return whole
        width = Level(level.lane).copies
        for end in reversed(range(width, min(level.copies, _MOST_TRIMMED * width + 1), width)):
            whole = [If(at_least_zero(end - 1 - outer), body((within + end - 1, guard)), whole)]
        return whole

    def choose(pending: Guards, settled: Guards, budget: int) -> Block:
        if not pending:
            return body(settled)
        if not budget and not settled:  # However many guards it has, the full tile needs none.
            parts = [each.partition(inner) for each in pending]
            if all(within.vars <= inner for _, within in parts):
                full = holds(tuple(outer + int(bounds(within)[0]) for outer, within in parts))
                return when(full, lambda: body(()), body(pending))
        guard, rest = pending[0], pending[1:]
        outer, within = guard.partition(inner)
        if not budget or outer.is_const or not within.vars <= inner:
            return choose(rest, (*settled, guard), budget)
        least, most = map(int, bounds(within))
        low, high = bounds(outer)
        step = math.gcd(*outer.terms.values())
        first = int(max(low, -most))
        tails = range(first + (outer.const - first) % step, int(min(high + 1, -least)), step)

        tail: Block = ()
        # A dynamic size can leave any tail. Rows cannot be masked, so each count gets its copy.
        if len(tails) > (_MOST_DYNAMIC_TAILS if held and guard is rows_guard else _MOST_TAILS):
            tail = choose(rest, (*settled, guard), budget - 1) if rest else trimmed(guard, settled)
        else:
            for value in tails:
                exact = choose(rest, (*settled, within + value), budget - 1)
                tail = [If(op("eq", outer, as_index(value)), exact, tail)]
        return when(at_least_zero(outer + least), lambda: choose(rest, settled, budget - 1), tail)

    return choose(guards, (), _MOST_VERSIONED_GUARDS)


def is_dynamic(guard: Index) -> bool:
    return any(var.kind == "dim" for var in guard.vars)


def only_if(test: Expr, body: Block) -> Block:
    """A branch on data. The test is stored first, since passes look for reads in stores alone."""
    verdict = Buffer("verdict", (1,), "bool", "register").at([as_index(0)])
    return [Store(verdict, test), If(verdict, body)]


def when(condition: Expr, then: Callable[[], Block], otherwise: Block = ()) -> Block:
    if condition is FALSE:
        return otherwise
    return then() if condition is TRUE else [If(condition, then(), otherwise)]
