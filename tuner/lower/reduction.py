"""The nest of a reduction: accumulators in registers, a tile in memory if need be, write-back.

The *band* is the innermost run of loops that reduce, or are unrolled or vectorised. Its spatial
loops span the register tile. When the band holds the whole reduction the registers are written
straight back; otherwise they are added to a tile in memory, which is written back in the end.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from registry.workload.scalar.dtypes import is_float
from registry.workload.scalar.expr import (
    BY_LANES,
    TRANSCENDENTAL,
    Expr,
    Load,
    Op,
    const,
    loads,
    op,
    walk,
)
from registry.workload.scalar.index import Index, Var, as_index, ceil_div
from registry.workload.scalar.ranges import bounds
from registry.workload.scalar.reducers import REDUCERS
from tuner.lower.accumulate import (
    RUN,
    WIDE,
    accumulate,
    added,
    additions,
    find_runs,
    identity,
    is_product,
)
from tuner.lower.ir import Block, Buffer, Fold, Lanes, Scope, Store
from tuner.lower.levels import Guards, Level, holds, is_dynamic, nest, versions, when

# The steps of a turn, for up to so many statements. With more, a full tile's registers spill.
_STEPS = {6: 4, 28: 2}
# Emptying a tile of products costs as much as eight terms, so it is done later and less often.
_MOST_PRODUCTS, _PRODUCTS_A_RUN = 4096, 512


@dataclass(frozen=True)
class Reduction:
    """`target = finish(reducer(term))`, over `levels`: the loops inside the accumulator tile.

    The buffers that are `filled` hold zeros where the last vector passes a dynamic edge.
    """

    levels: Sequence[Level]
    reducer: str
    term: Expr
    term_guards: Guards
    hints: Block
    target: Load
    finish: Callable[[Expr], Expr]
    scope: Scope
    filled: frozenset[Buffer] = field(default=frozenset(), kw_only=True)

    def build(self, guards: Guards) -> Block:
        start = self._band_start()
        outside, band = self.levels[:start], self.levels[start:]
        whole = bool(band) and not any(level.reduces for level in outside)
        alone = whole and all(x.extent == 1 and not x.head for x in outside)
        if alone and self._is_short_finish(band):
            return self._band(band, guards, self.term_guards, self._write)

        spatial = [level for level in self.levels if not level.reduces]
        shape = tuple(level.extent for level in spatial)
        own = self.term.dtype
        long = self.reducer == "sum" and is_float(own) and bounds(additions(outside))[1] > RUN
        tile = Buffer("tile", shape, WIDE if long else own, self.scope)
        slot = tile.at([x.var.index for x in spatial])

        def keep(value: Expr, left: Guards) -> Block:
            if not whole:
                value = added(slot, value) if long else accumulate(self.reducer, slot, value)
            return [Store(slot, value, holds(left))]

        def take_in(left: Guards) -> Block:
            if not band:
                return [*self.hints, *keep(self.term, left)]
            terms = tuple(guard for guard in left if guard not in guards)
            return self._band(band, tuple(g for g in left if g in guards), terms, keep)

        rolled = [_rolled(level) for level in spatial]
        if whole:
            # Every element is written once, even one for which no term passes its guards.
            clear: Block = ()
            fill = nest(
                outside, guards, lambda g: self._band(band, g, self.term_guards, keep), band
            )
        else:
            clear = nest(rolled, (), lambda _: [Store(slot, identity(self.reducer, slot.dtype))])
            fill = nest(outside, (*guards, *self.term_guards), take_in, band)
        back = [x._replace(head=()) if x.static else _rolled(x) for x in spatial]
        total = op("cast", slot, dtype=own)
        written = nest(back if self._scatters else rolled, guards, lambda g: self._write(total, g))
        return [*clear, *fill, *written]

    def _band_start(self) -> int:
        start = len(self.levels)
        for position, level in reversed(list(enumerate(self.levels))):
            if level.head or not (level.reduces or level.static):
                break
            if level.reduces:
                start = position
        return start

    def _band(
        self,
        band: Sequence[Level],
        guards: Guards,
        term_guards: Guards,
        deliver: Callable[[Expr, Guards], Block],
    ) -> Block:
        spatial = [level for level in band if not level.reduces]
        across = band[-1] if band[-1].reduces and band[-1].lane else None
        held = [*spatial, across] if across else spatial

        def version(left: Guards) -> Block:
            registers = Buffer("acc", tuple(map(_padded, held)), self.term.dtype, "register")
            acc = registers.at([level.var.index for level in held])
            masks = tuple(guard for guard in left if not self._reads_zeros_beyond(guard))

            def update(terms: Guards) -> Block:
                keep = bool(terms) or across is not None
                total = accumulate(self.reducer, acc, self.term)
                return [*self.hints, Store(acc, total, holds((*masks, *terms)), keep)]

            def result(_: Guards) -> Block:
                if across is None:
                    return deliver(acc, left)
                folded, value = self._fold(registers, spatial, across)
                return [folded, *deliver(value, left)]

            before, loops, after = self._in_runs(band if left else self._in_steps(band), held, acc)
            return [
                *nest(held, (), lambda _: [Store(acc, self._identity)]),
                *before,
                *nest(loops, term_guards, update),
                *after,
                *nest(spatial, (), result),
            ]

        return versions(spatial, guards, version, held=True)

    def _reads_zeros_beyond(self, guard: Index) -> bool:
        """If so, the sum needs no mask for it. On AVX2, masks make a tile three times as slow."""
        lanes = self.levels[-1].var
        if lanes not in guard.vars or not is_dynamic(guard):
            return False
        sources = {read.source for read in loads(self.term) if lanes in read.vars}
        rows = {level.var for level in self.levels[:-1] if level.static and level.extent != 1}
        return bool(sources) and sources <= self.filled and rows.isdisjoint(guard.vars)

    def _in_runs(
        self, band: Sequence[Level], held: Sequence[Level], acc: Load
    ) -> tuple[Block, Sequence[Level], Block]:
        """for k: acc += x  ->  wide = 0; for run: (wide += acc; acc = 0; for k: ..); acc += wide"""
        tiled = is_product(self.term) and not any(level.reduces for level in held)
        sizes = (_MOST_PRODUCTS, _PRODUCTS_A_RUN) if tiled else (RUN, RUN)
        if (cut := find_runs(self.reducer, acc.dtype, band, *sizes)) is None:
            return (), band, ()
        wide = Buffer("runs", acc.source.shape, WIDE, self._private).at([x.var.index for x in held])

        def if_long(*stores: Store) -> Block:
            return when(cut.needed, lambda: nest(held, (), lambda _: stores))

        empty = if_long(Store(wide, added(wide, acc)), Store(acc, self._identity))
        loop = band[cut.position]
        runs = Var(loop.var.name, ceil_div(loop.extent, cut.turns), "reduce")
        split = Level(runs, head=empty), loop._replace(part=(runs.index * cut.turns, cut.turns))
        return (
            if_long(Store(wide, const(0, WIDE))),
            [*band[: cut.position], *split, *band[cut.position + 1 :]],
            if_long(Store(acc, op("cast", added(wide, acc), dtype=acc.dtype), keep=True)),
        )

    def _in_steps(self, band: Sequence[Level]) -> Sequence[Level]:
        """Counting and branching take a sixth of a short body's instructions, so the innermost
        loop takes several steps a turn. Tails are spared the longer code."""
        rolled = [n for n, level in enumerate(band) if not level.static and level.extent != 1]
        operations = sum(isinstance(node, Op) for node in walk(self.term))
        if not rolled or operations > 3 or len(loads(self.term)) < 2:
            return band  # It is bound by its arithmetic, or by memory.
        at, inside = rolled[-1], band[rolled[-1] + 1 :]
        statements = math.prod(_padded(level) // _width(level) for level in inside)
        steps = next((n for most, n in _STEPS.items() if statements <= most), 1)
        if steps < 2 or bounds(band[at].extent)[1] < 4 * steps or band[at].head:
            return band
        return [*band[:at], band[at]._replace(steps=steps), *inside]

    def _fold(self, registers: Buffer, spatial: list[Level], across: Level) -> tuple[Fold, Load]:
        assert across.lane is not None
        width = _width(across)
        place = [level.var.index for level in spatial]
        starts = range(0, across.copies, width)
        parts: list[Expr] = [registers.at([*place, across.lane.index + at]) for at in starts]
        scalar = Buffer("total", (1,), self.term.dtype, "register").at([as_index(0)])
        total = functools.reduce(functools.partial(accumulate, self.reducer), parts)
        return Fold(scalar, REDUCERS[self.reducer].op, total, Lanes(across.lane, width)), scalar

    def _write(self, value: Expr, guards: Guards) -> Block:
        return [Store(self.target, self.finish(value), holds(guards))]

    @property
    def _private(self) -> Scope:
        """The scope of a buffer inside the band."""
        return "thread" if any(x.kind == "parallel" for x in self.levels) else self.scope

    @property
    def _identity(self) -> Expr:
        return identity(self.reducer, self.term.dtype)

    @property
    def _scatters(self) -> bool:
        """Whether vectors are written across the target's rows: they must then be transposed
        together, so the write-back stays unrolled."""
        last, (offset,) = self.levels[-1], self.target.indices
        assert isinstance(offset, Index)
        return last.kind == "vectorize" and not last.reduces and offset.stride(last.var) != 1

    def _is_short_finish(self, band: Sequence[Level]) -> bool:
        """Whether the write-back may be repeated for every register: a long one would only slow
        the compiler and spill the accumulators."""
        nodes = walk(self.finish(self._identity))
        if not any(isinstance(node, Op) and node.op in TRANSCENDENTAL | BY_LANES for node in nodes):
            return True
        return math.prod(_padded(x) // _width(x) for x in band if not x.reduces) <= 4


def _rolled(level: Level) -> Level:
    return level._replace(head=()) if level.kind == "vectorize" else Level(level.var)


def _width(level: Level) -> int:
    return Level(level.lane).copies if level.lane else 1


def _padded(level: Level) -> int:
    return -(-level.copies // _width(level)) * _width(level)
