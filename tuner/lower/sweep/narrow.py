"""The nests of attention in one pass for a few queries, as in decoding.

They would not fill a vector, so vectors run along a head's width instead. Nor would they keep the
threads busy, so the keys are dealt into parts, whose results a second nest merges. Memory is
read in long runs, which the hardware fetches ahead better than hints do.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

from registry.schedule.plan import undecided
from registry.target import Target
from registry.workload.scalar.expr import Expr, Load, loads, op, swapped
from registry.workload.scalar.index import Index, Kind, Var, as_index, ceil_div, minimum
from registry.workload.scalar.ranges import simplify
from tuner.lower.ir import Block, Buffer, For, Scope, Store
from tuner.lower.levels import Guards, Level, holds, nest, vector_level
from tuner.lower.reduction import Reduction
from tuner.lower.sweep.common import SweepLowering

_MOST_UNROLLED = 8  # Vectors of a key.


class NarrowSweep(SweepLowering):
    def _prepare(self, target: Target) -> None:
        self.lane, self.keys = Var("query", self.sweep.queries), self.sweep.keys
        self.part = Var("part", self.sweep.parts)
        self.vectors = max((target.tile_registers - 1) // (self.sweep.queries + 1), 1)

    def build(self, outer: Sequence[Var], scope: Scope, guards: Guards) -> tuple[Block, Block]:
        """The body for each of `outer` and `part`, and that for each of `outer` afterwards.

        What passes between them is in `scope`. `guards` are those that name the row or the column.
        """
        sweep = self.sweep
        shape = (*(Level(var).extent for var in outer), sweep.parts, sweep.queries)
        results = Buffer("results", (*shape, Level(sweep.column).copies), self.dtype, scope)
        summaries = Buffer("summaries", (*shape, 2), self.dtype, scope)

        def kept(buffer: Buffer, part: Index | int, row: Index, last: Index | int) -> Load:
            return buffer.at([*(var.index for var in outer), as_index(part), row, as_index(last)])

        # Parts are written once, at their end: neighbours share cache lines.
        column, row, part = self._like(sweep.column), self.lane.index, self.part.index
        result = self._rows("result", Level(column).copies)
        largest, total = (self._rows(name).at([row]) for name in ("largest", "total"))
        first = [
            *self._swept(result, largest, total),
            *self._vectors(
                column, lambda at: Store(kept(results, part, row, at), result.at([row, at]))
            ),
            *self._each(
                *(Store(kept(summaries, part, row, n), x) for n, x in enumerate((largest, total)))
            ),
        ]

        parts, weights = range(sweep.parts), self._rows("weights", sweep.parts)
        tops: list[Expr] = [kept(summaries, n, row, 0) for n in parts]
        top = functools.reduce(functools.partial(op, "max"), tops)
        shares = [op("exp", op("sub", each, self._shift(top))) for each in tops]
        scale = self._rows("scale")

        def merged(buffer: Buffer, row: Index, last: Index | int) -> Expr:
            terms = (
                op("mul", weights.at([row, as_index(n)]), kept(buffer, n, row, last)) for n in parts
            )
            return functools.reduce(functools.partial(op, "add"), terms)

        def finished(row: Var, column: Var) -> Expr:
            return self._scaled(merged(results, row.index, column.index), scale.at([row.index]))

        second = [
            *self._each(
                *(Store(weights.at([row, as_index(n)]), x) for n, x in enumerate(shares)),
                Store(scale.at([row]), self._scale(top, merged(summaries, row, 1))),
            ),
            *self._stored(finished, guards),
        ]
        return first, second

    def _swept(self, result: Buffer, largest: Load, total: Load) -> Block:
        sweep, row, inner = self.sweep, self.lane.index, self._like(self.sweep.inner)
        score, zero = self.expand(sweep.score), self._number(0)
        visible = self._visible(score)
        share = as_index(ceil_div(visible, sweep.parts * self.width)) * self.width
        own = simplify(minimum(visible - self.part.index * share, share))
        block = Var("keys", ceil_div(Level(sweep.key).extent, self.keys), "reduce")
        start = self.part.index * share + block.index * self.keys
        count = simplify(minimum(own - block.index * self.keys, self.keys))

        query, scores = self._rows("query", Level(inner).copies), self._rows("scores", self.keys)
        decay = self._rows("decay").at([row])
        each_block = [
            *self._products(query, scores, start, count),
            For(
                self.lane,
                as_index(sweep.queries),
                "serial",
                self._powers(score, scores, start, count, largest, total, decay),
            ),
            *self._values(result, scores, start, count, decay),
        ]
        first = self._flat(self.expand(sweep.factors[0]), {sweep.inner: inner.index})
        return [
            *self._copy(query, [self.lane, inner], first),
            *self._vectors(self._like(sweep.column), lambda at: Store(result.at([row, at]), zero)),
            *self._each(Store(largest, self._number(-math.inf)), Store(total, zero)),
            For(block, as_index(ceil_div(own, self.keys)), "serial", each_block),
        ]

    def _products(self, query: Buffer, scores: Buffer, start: Index, count: Index) -> Block:
        """With vectors along whichever way the keys lie in memory."""
        sweep, row, depth = self.sweep, self.lane.index, Level(self.sweep.inner).copies
        keyed, rows = self.expand(sweep.factors[1]), Level(self.lane, "unroll")

        def product(key: Index, inner: Index, levels: list[Level], guards: Guards) -> Reduction:
            read = self._flat(keyed, {sweep.key: start + key, sweep.inner: inner})
            term, slot = op("mul", read, query.at([row, inner])), scores.at([row, key])
            return Reduction(levels, "sum", term, guards, (), slot, lambda x: x, self.scope)

        offsets = (read.indices[0] for read in loads(self._flat(keyed, {})))
        if any(isinstance(x, Index) and x.stride(sweep.key) == 1 for x in offsets):
            tile, vector, key = self._split(self.keys, self.vectors)
            whole = product(key, sweep.inner.index, [Level(sweep.inner), rows, vector], ())
            return nest([tile], undecided([count - 1 - key]), whole.build, whole.levels)
        steps, vector, inner = self._split(depth, 1, "reduce")
        steps = steps._replace(kind="unroll") if steps.copies <= _MOST_UNROLLED else steps
        one = Var("key", self.keys)
        whole = product(one.index, inner, [steps, rows, vector], undecided([depth - 1 - inner]))
        return [For(one, count, "serial", whole.build(()))]

    def _powers(
        self,
        score: Expr,
        scores: Buffer,
        start: Index,
        count: Index,
        largest: Load,
        total: Load,
        decay: Load,
    ) -> Block:
        """For one query: its products become scores, and those their powers."""
        top, shift = (
            Buffer(name, (1,), self.dtype, self.scope).at([as_index(0)])
            for name in ("top", "shift")
        )

        def changed(change: Callable[[Load, Index], Expr]) -> Block:
            *levels, key = self._split(self.keys, 1)
            slot = scores.at([self.lane.index, key])
            guards = undecided([count - 1 - key])
            return nest(levels, guards, lambda left: [Store(slot, change(slot, key), holds(left))])

        def reduced(reducer: str, target: Load, finish: Callable[[Expr], Expr]) -> Block:
            *levels, key = self._split(self.keys, 1, "reduce")
            term, guards = scores.at([self.lane.index, key]), undecided([count - 1 - key])
            return Reduction(levels, reducer, term, guards, (), target, finish, self.scope).build(
                ()
            )

        def scored(slot: Load, key: Index) -> Expr:
            flat = self._flat(score, {self.sweep.key: start + key})
            return swapped(flat, self.sweep.product, slot)

        return [
            *changed(scored),
            *reduced("max", top, lambda x: op("max", largest, x)),
            Store(shift, self._shift(top)),
            Store(decay, op("exp", op("sub", largest, shift))),
            Store(largest, top),
            *changed(lambda slot, _: op("exp", op("sub", slot, shift))),
            *reduced("sum", total, lambda x: op("fma", total, decay, x)),
        ]

    def _values(
        self, result: Buffer, scores: Buffer, start: Index, count: Index, decay: Load
    ) -> Block:
        sweep, row, columns = self.sweep, self.lane.index, Level(self.sweep.column).copies
        tile, vector, column = self._split(columns, self.vectors)
        key = Var("key", self.keys, "reduce")
        at = {sweep.key: start + key.index, sweep.column: column}
        term = op("mul", self._flat(self.expand(sweep.value), at), scores.at([row, key.index]))
        slot = result.at([row, column])
        finish, guards = op("fma", slot, decay, sweep.product), undecided([count - 1 - key.index])
        whole = self._sum(key, [Level(self.lane, "unroll"), vector], term, slot, finish, guards)
        return nest([tile], undecided([columns - 1 - column]), whole.build, whole.levels)

    def _split(self, extent: int, most: int, kind: Kind = "spatial") -> tuple[Level, Level, Index]:
        """Loops over even tiles of at most so many vectors, and the position that they give."""
        vectors = -(-extent // self.width)
        tiles = -(-vectors // most)
        size = min(-(-vectors // tiles) * self.width, extent)
        tile, lane = Var("tile", tiles, kind), Var("lane", size, kind)
        return Level(tile), vector_level(lane, self.width), tile.index * size + lane.index

    def _vectors(self, along: Var, store: Callable[[Index], Store]) -> Block:
        """For each query, and each position along a row."""
        *levels, at = self._split(extent := Level(along).copies, self.vectors)
        made, guards = store(at), undecided([extent - 1 - at])
        return nest(
            [Level(self.lane), *levels],
            guards,
            lambda left: [Store(made.target, made.value, holds(left))],
        )

    def _each(self, *stores: Store) -> Block:
        return nest([Level(self.lane)], (), lambda _: stores)

    def _rows(self, name: str, *columns: int) -> Buffer:
        return Buffer(name, (self.sweep.queries, *columns), self.dtype, self.scope)

    @staticmethod
    def _like(var: Var) -> Var:
        return Var(var.name, var.extent)
