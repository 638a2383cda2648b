"""The placement for a few queries on a CPU, as in decoding.

They would not fill a vector, so vectors run along a head's width instead. Nor would they keep the
threads busy, so the keys are dealt into parts, whose results a second nest merges. Memory is
read in long runs, which the hardware fetches ahead better than hints do.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from registry.schedule.plan import undecided
from registry.schedule.rewrites.stages import fold
from registry.workload.scalar.expr import Expr, Load, loads, op
from registry.workload.scalar.index import Index, Kind, Var, as_index, ceil_div, minimum
from registry.workload.scalar.ranges import simplify
from tuner.lower.copies import copy_nest
from tuner.lower.ir import Block, Buffer, For, Scope, Store
from tuner.lower.levels import Guards, Level, holds, nest, vector_level
from tuner.lower.reduction import Reduction
from tuner.lower.sweep.cpu import CpuSweep
from tuner.lower.sweep.softmax import SweepContext

_MOST_UNROLLED = 8  # Vectors of a key.


class NarrowSweep(CpuSweep):
    queries_last = False

    def __init__(self, context: SweepContext) -> None:
        sweep = context.sweep
        super().__init__(context, sweep.queries, sweep.keys)
        self.tile_vectors = max((context.target.tile_registers - 1) // (sweep.queries + 1), 1)
        scalars = (Buffer(name, (1,), self.dtype, self.scope) for name in ("top", "shift"))
        self.top, self.shift = (scalar.at([as_index(0)]) for scalar in scalars)
        self.part = Var("part", sweep.parts)
        share = as_index(ceil_div(self.length, sweep.parts * self.lanes)) * self.lanes
        self.start = self.part.index * share + self.start
        self.length = simplify(minimum(self.length - self.part.index * share, share))

    def build(self, outer: Sequence[Var], scope: Scope, guards: Guards) -> tuple[Block, Block]:
        """The body for each of `outer` and `part`, and the one that then merges the parts for each
        of `outer`. What passes between them is in `scope`."""
        query, column, part = self.query.index, self.column.index, self.part.index
        shape = (*(Level(var).extent for var in outer), self.sweep.parts, self.sweep.queries)
        results = Buffer("results", (*shape, self.columns), self.dtype, scope)
        summaries = Buffer("summaries", (*shape, 2), self.dtype, scope)  # `largest` and `total`

        def kept(buffer: Buffer, *at: Index | int) -> Load:
            return buffer.at([*(var.index for var in outer), *map(as_index, at)])

        # A part is written there only at its end, since neighbours share cache lines.
        target, result = kept(results, part, query, column), self._at(self.result, column)
        summary = (kept(summaries, part, query, n) for n in range(2))
        each_part = [
            *self._over_keys(),
            *copy_nest([self.query, self.column], target, result, (), self.lanes, may_fork=False),
            *self._each_query([*map(Store, summary, (self.largest, self.total))]),
        ]

        parts = [as_index(n) for n in range(self.sweep.parts)]
        weights, scale = self._buffer("weights", len(parts)), self._buffer("scale")
        top = fold("max", tops := [kept(summaries, n, query, 0) for n in parts])
        shares = (self._weight(each, self._shift_for(top)) for each in tops)

        def merged(buffer: Buffer, row: Index, last: Index | int) -> Expr:
            terms = (op("mul", weights.at([row, n]), kept(buffer, n, row, last)) for n in parts)
            return fold("add", terms)

        def scaled(row: Index) -> Expr:
            return self._scaled(merged(results, row, column), scale.at([row]))

        weigh = [*map(Store, (self._at(weights, n) for n in parts), shares)]
        weigh.append(Store(self._at(scale), self._scale(top, merged(summaries, query, 1))))
        return each_part, [*self._each_query(weigh), *self._write_out(scaled, guards)]

    def _each_query(self, body: Block) -> Block:
        if self.sweep.queries == 1 and all(isinstance(statement, Store) for statement in body):
            return body
        return [For(self.query, as_index(self.sweep.queries), "serial", body)]

    def _tiles(self, extent: int) -> tuple[Level, list[Level], Index]:
        tile, vector, position = self._split(extent, self.tile_vectors)
        return tile, [Level(self.query, "unroll"), vector], position

    def _start(self) -> Block:
        cleared = self._fill(self.result, [self.query, self.column], self.zero)
        return [*self._copy_queries(), *cleared]

    def _scores(self) -> Block:
        """With vectors along whichever way the keys lie in memory."""
        sweep = self.sweep

        def product(key: Index, inner: Index, levels: list[Level], guards: Guards) -> Reduction:
            term, slot = self._score_term(key, inner), self._at(self.scores, key)
            return Reduction(levels, "sum", term, guards, (), slot, lambda x: x, self.scope)

        offsets = (read.indices[0] for read in loads(self._flat(self.k, {})))
        if any(isinstance(x, Index) and x.stride(sweep.key) == 1 for x in offsets):
            outer, tile, key = self._tiles(self.keys)
            whole = product(key, sweep.inner.index, [Level(sweep.inner), *tile], ())
            return nest([outer], undecided([self.count - 1 - key]), whole.build, whole.levels)
        steps, vector, inner = self._split(self.depth, 1, "reduce")
        steps = steps._replace(kind="unroll") if steps.copies <= _MOST_UNROLLED else steps
        one, levels = Var("key", self.keys), [steps, Level(self.query, "unroll"), vector]
        whole = product(one.index, inner, levels, undecided([self.depth - 1 - inner]))
        return [For(one, self.count, "serial", whole.build(()))]

    def _maximum(self) -> tuple[Block, Expr]:
        scored = self._map_scores(lambda product, key: self._scoring(self.score, key)(product))
        top = self._reduce_scores("max", self.top, lambda x: op("max", self.largest, x))
        return [*scored, *top], self.top

    def _weights(self) -> Block:
        return [
            *self._map_scores(lambda score, _: self._weight(score)),
            *self._reduce_scores("sum", self.total, lambda x: self._decayed(self.total, x)),
        ]

    def _map_scores(self, change: Callable[[Load, Index], Expr]) -> Block:
        *levels, key = self._split(self.keys, 1)
        slot, guards = self._at(self.scores, key), undecided([self.count - 1 - key])
        return nest(levels, guards, lambda left: [Store(slot, change(slot, key), holds(left))])

    def _reduce_scores(self, reducer: str, into: Load, finish: Callable[[Expr], Expr]) -> Block:
        *levels, key = self._split(self.keys, 1, "reduce")
        term, guards = self._at(self.scores, key), undecided([self.count - 1 - key])
        return Reduction(levels, reducer, term, guards, (), into, finish, self.scope).build(())

    def _split(self, extent: int, most: int, kind: Kind = "spatial") -> tuple[Level, Level, Index]:
        """Loops over even tiles of at most so many vectors, and the position that they give."""
        vectors = -(-extent // self.lanes)
        tiles = -(-vectors // most)
        size = min(-(-vectors // tiles) * self.lanes, extent)
        tile, lane = Var("tile", tiles, kind), Var("lane", size, kind)
        return Level(tile), vector_level(lane, self.lanes), tile.index * size + lane.index
