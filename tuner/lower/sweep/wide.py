"""The nest of attention in one pass, for one block of queries.

Vectors run along the queries. So keys and values are only ever broadcast, from wherever they lie,
and the running maximum and sum of a row are one lane, which no other lane meets.
"""

from __future__ import annotations

import math

from registry.analysis.sweep import tile_of
from registry.schedule.plan import undecided
from registry.schedule.warp_tile import padded
from registry.target import CACHE_LINE, Target
from registry.workload.scalar.dtypes import ITEM_BYTES
from registry.workload.scalar.expr import (
    Expr,
    Load,
    Op,
    all_of,
    const,
    load,
    loads,
    op,
    substitute,
)
from registry.workload.scalar.index import Index, Var, as_index, ceil_div, minimum
from registry.workload.scalar.ranges import bounds, simplify
from tuner.lower.ir import Block, Buffer, Fold, For, Hint, If, Lanes, Statement, Store
from tuner.lower.levels import Guards, Level, nest, vector_level
from tuner.lower.sweep.common import SweepLowering

# From here down, `exp` gives 0.
_UNDERFLOW = {"float32": -104.0, "float64": -746.0}


class WideSweep(SweepLowering):
    terms = 1  # That one step of a product takes in.

    def _prepare(self, target: Target) -> None:
        sweep = self.sweep
        lanes, vectors, self.rows = tile_of(sweep, target)
        self.lane = Var("query", lanes * vectors)
        self.vector = vector_level(self.lane, self.width)
        self.keys = padded(sweep.keys, math.lcm(self.rows, self.terms))
        self.block = Var("keys", ceil_div(Level(sweep.key).extent, self.keys), "reduce")
        self.start = self.block.index * self.keys

        self.query = self._buffer("query", Level(sweep.inner).copies)
        self.scores = self._buffer("scores", self.keys)
        self.result = self._buffer("result", Level(sweep.column).copies)
        names = ("largest", "in_block", "shift", "decay", "total")
        self.largest, self.in_block, self.shift, self.decay, self.total = (
            self._buffer(name).at([self.lane.index]) for name in names
        )

    def build(self, guards: Guards) -> Block:
        """`guards` are those that name the sweep's row or column."""
        sweep, score = self.sweep, self.expand(self.sweep.score)
        visible = self._visible(score)
        count = simplify(minimum(visible - self.start, self.keys))
        score, packs = self._with_packs(score, count)
        each_block = [
            *packs,
            *self._keys(count),
            *self._each(Store(self.in_block, self._number(-math.inf))),
            *self._scores(score, count),
            *self._if_it_counts([*self._powers(count), *self._values(count)]),
        ]
        column = Var(sweep.column.name, sweep.column.extent)
        cleared = Store(self.result.at([column.index, self.lane.index]), self._number(0))
        return [
            *self._queries(),
            *nest([Level(column), self.vector], (), lambda _: [cleared]),
            *self._each(
                Store(self.largest, self._number(-math.inf)), Store(self.total, self._number(0))
            ),
            For(self.block, as_index(ceil_div(visible, self.keys)), "serial", each_block),
            *self._written(column, guards),
        ]

    def _queries(self) -> Block:
        inner = Var(self.sweep.inner.name, self.sweep.inner.extent)
        query = self._flat(self.expand(self.sweep.factors[0]), {self.sweep.inner: inner.index})
        return self._copy(self.query, [inner, self.lane], query)

    def _keys(self, count: Index) -> Block:
        return ()

    def _score_term(self, key: Index) -> tuple[Var, Expr]:
        """What is summed along which loop, for a key of the block."""
        sweep = self.sweep
        keyed = self._flat(self.expand(sweep.factors[1]), {sweep.key: self.start + key})
        return sweep.inner, op("mul", keyed, self.query.at([sweep.inner.index, self.lane.index]))

    def _value_term(self, column: Index, count: Index) -> tuple[Var, Expr, Index]:
        """As `_score_term`, and then how many steps of that loop there are."""
        sweep, key = self.sweep, Var("key", self.keys, "reduce")
        at = {sweep.key: self.start + key.index, sweep.column: column}
        value = self._flat(self.expand(sweep.value), at)
        return key, op("mul", value, self.scores.at([key.index, self.lane.index])), count

    def _each_power(self, total: Load, count: Index) -> Block:
        key = Var("key", self.keys)
        slot = self.scores.at([key.index, self.lane.index])
        power = Store(slot, op("exp", op("sub", slot, self.shift)))
        return [For(key, count, "serial", self._each(power, Store(total, op("add", total, slot))))]

    def _with_packs(self, score: Expr, count: Index) -> tuple[Expr, Block]:
        """What the score reads for each query, such as a mask, is transposed a block at a time."""
        sweep, packs = self.sweep, list[Statement]()
        key = Var("key", self.keys)

        def visit(node: Expr, path: list[Expr]) -> Expr:
            if isinstance(node, Op) and sweep.product in loads(node):
                if node.op != "where" or sweep.product in loads(test := node.args[0]):
                    return op(node.op, *(visit(x, path) for x in node.args), dtype=node.dtype)
                sides = zip(node.args[1:], (test, op("not", test)), strict=True)
                return op("where", visit(test, path), *(visit(x, [*path, on]) for x, on in sides))
            if not any(sweep.row in read.vars for read in loads(node)):
                return node
            value = op("where", all_of(path), node, const(0, node.dtype))
            packed = Buffer("mask", (self.keys, self.vector.copies), node.dtype, self.scope)
            flat = self._flat(value, {sweep.key: self.start + key.index})
            packs.extend(self._copy(packed, [key, self.lane], flat, count - 1 - key.index))
            return packed.at([sweep.key.index - self.start, self.lane.index])

        return visit(score, []), packs

    def _scores(self, score: Expr, count: Index) -> Block:
        """Whole tiles of keys, and then the rest one by one."""
        sweep, loops = self.sweep, list[Statement]()
        tile, rest = Var("tile", self.keys // self.rows), Var("rest", self.rows - 1)
        tiles, left = simplify(count // self.rows), simplify(count % self.rows)
        for var, turns, first, rows in (
            (tile, tiles, tile.index * self.rows, self.rows),
            (rest, left, tiles * self.rows + rest.index, 1),
        ):
            row = Var("key", rows)
            at = {sweep.key: self.start + first + row.index}
            (along, term), finish = self._score_term(first + row.index), self._flat(score, at)
            slot = self.scores.at([first + row.index, self.lane.index])
            unrolled = [Level(row, "unroll"), self.vector]
            product = self._sum(along, unrolled, term, slot, finish)
            tops: list[Expr] = [substitute(slot, {row: n}) for n in range(rows)]
            while len(tops) > 1:
                tops = [*tops[2:], op("max", *tops[:2])]
            top = self._each(Store(self.in_block, op("max", self.in_block, tops[0])))
            if bounds(turns)[1] > 0:
                body = [*self._hints(row, at[sweep.key]), *product.build(()), *top]
                loops.append(For(var, turns, "serial", body))
        return loops

    def _hints(self, row: Var, key: Index) -> Block:
        """These keys' values, and the keys of the next block, are on their way meanwhile."""
        sweep = self.sweep
        values = self._fetched(sweep.value, sweep.column, key)
        keys = self._fetched(sweep.factors[1], sweep.inner, key + self.keys)
        return nest([Level(row, "unroll")], (), lambda _: [*values, *keys])

    def _fetched(self, expr: Expr, along: Var, key: Index) -> Block:
        """Hints for the row of `expr` at a key, if it lies `along` that axis."""
        hints = []
        for read in loads(self._flat(self.expand(expr), {self.sweep.key: key})):
            (offset,) = read.indices
            if isinstance(offset, Index) and offset.stride(along) == 1:
                lines = range(0, Level(along).copies, CACHE_LINE // ITEM_BYTES[read.dtype])
                hints += [Hint(load(read.source, (offset.substitute({along: n}),))) for n in lines]
        return hints

    def _if_it_counts(self, then: Block) -> Block:
        """A block is skipped if all its powers would be 0, as those that a mask hides are."""
        nothing = self._number(-math.inf)
        gap = op("sub", self.in_block, self.largest)
        gap = op("where", op("eq", self.in_block, nothing), nothing, gap)
        lane = self.vector.lane
        if lane is None:
            widest, folded = substitute(gap, {self.lane: 0}), []
        else:
            width = Level(lane).copies
            starts = range(0, self.vector.copies, width)
            most, *others = (substitute(gap, {self.lane: lane.index + n}) for n in starts)
            for other in others:
                most = op("max", most, other)
            widest = Buffer("gap", (1,), self.dtype, "register").at([as_index(0)])
            folded = [Fold(widest, "max", most, Lanes(lane, width))]
        return [
            *folded,
            If(op("not", op("lt", widest, self._number(_UNDERFLOW[self.dtype]))), then),
        ]

    def _powers(self, count: Index) -> Block:
        largest = op("max", self.largest, self.in_block)
        held = self._register("sum")
        return [
            *self._each(
                Store(self.shift, self._shift(largest)),
                Store(self.decay, op("exp", op("sub", self.largest, self.shift))),
                Store(self.largest, largest),
                Store(held, self._number(0)),
            ),
            *self._each_power(held, count),
            *self._each(Store(self.total, op("fma", self.total, self.decay, held))),
        ]

    def _values(self, count: Index) -> Block:
        sweep, columns = self.sweep, Level(self.sweep.column).copies
        tiles = -(-columns // self.rows)
        tile, row = Var("tile", tiles), Var("column", -(-columns // tiles))
        column = tile.index * Level(row).copies + row.index
        key, term, steps = self._value_term(column, count)
        slot = self.result.at([column, self.lane.index])
        finish = op("fma", slot, self.decay, sweep.product)
        unrolled = [Level(row, "unroll"), self.vector]
        guards = undecided([steps - 1 - key.index])
        product = self._sum(key, unrolled, term, slot, finish, guards)
        return nest([Level(tile)], undecided([columns - 1 - column]), product.build, product.levels)

    def _written(self, column: Var, guards: Guards) -> Block:
        """The result is scaled and transposed whole. Only its valid rows go on from there."""
        value = self._scaled(self.result.at([column.index, self.lane.index]), self.decay)
        rows = Buffer("rows", (self.vector.copies, Level(column).copies), self.dtype, self.scope)
        return [
            *self._each(Store(self.decay, self._scale(self.largest, self.total))),
            *self._copy(rows, [self.lane, column], value),
            *self._stored(lambda row, column: rows.at([row.index, column.index]), guards),
        ]

    def _each(self, *stores: Store) -> Block:
        return nest([self.vector], (), lambda _: stores)

    def _register(self, name: str) -> Load:
        return Buffer(name, (self.vector.copies,), self.dtype, "register").at([self.lane.index])

    def _buffer(self, name: str, *rows: int) -> Buffer:
        return Buffer(name, (*rows, self.vector.copies), self.dtype, self.scope)
