"""The placement for many queries on a CPU: vectors run along the queries.

So keys and values are only ever broadcast, from wherever they lie, and the running maximum and sum
of a query are one lane, which no other lane meets.
"""

from __future__ import annotations

import math

from registry.analysis.sweep import register_tile_of
from registry.schedule.rewrites.stages import fold
from registry.schedule.warp_tile import padded
from registry.target import CACHE_LINE
from registry.workload.scalar.dtypes import ITEM_BYTES
from registry.workload.scalar.expr import Expr, Load, Op, all_of, const, load, loads, op, substitute
from registry.workload.scalar.index import Index, Var, as_index
from registry.workload.scalar.ranges import bounds, simplify
from tuner.lower.ir import Block, Buffer, Fold, For, Hint, If, Lanes, Statement, Store
from tuner.lower.levels import Guards, Level, nest, vector_level
from tuner.lower.reduction import Reduction
from tuner.lower.sweep.cpu import CpuSweep
from tuner.lower.sweep.softmax import SweepContext

# From here down, a weight is 0.
_UNDERFLOW = {"float32": -88.0, "float64": -746.0}


class WideSweep(CpuSweep):
    queries_last, power = True, "decay"

    def __init__(self, context: SweepContext) -> None:
        lanes, vectors, self.rows = register_tile_of(context.sweep, context.target)
        keys = padded(context.sweep.keys, math.lcm(self.rows, self.terms))
        super().__init__(context, lanes * vectors, keys)
        self.vector = vector_level(self.query, self.lanes)
        self.block_top = self._at(self._buffer("in_block"))

    def build(self, guards: Guards) -> Block:
        """The result is scaled and transposed whole. Only the rows that exist go on from there."""
        scale, column = self.decay, self.column.index
        rows = Buffer("rows", (self.vector.copies, self.columns), self.dtype, self.scope)
        scaled = self._scaled(self._at(self.result, column), scale)
        return [
            *self._over_keys(),
            *self._each_query([Store(scale, self._scale(self.largest, self.total))]),
            *self._fill(rows, [self.query, self.column], scaled),
            *self._write_out(lambda row: rows.at([row, column]), guards),
        ]

    def _each_query(self, body: Block) -> Block:
        """The vector loop goes innermost: inside the body's loops, around each run of stores."""
        for n, loop in enumerate(body):
            if isinstance(loop, For):
                inside = loop._replace(body=self._each_query(loop.body))
                return [*self._each_query(body[:n]), inside, *self._each_query(body[n + 1 :])]
        return nest([self.vector], (), lambda _: body)

    def _tiles(self, extent: int) -> tuple[Level, list[Level], Index]:
        tiles = -(-extent // self.rows)
        tile, row = Var("tile", tiles), Level(Var("column", -(-extent // tiles)), "unroll")
        return Level(tile), [row, self.vector], tile.index * row.copies + row.var.index

    def _start(self) -> Block:
        zero = [Store(self._at(self.result, self.column.index), self.zero)]
        return [*self._copy_queries(), *nest([Level(self.column), self.vector], (), lambda _: zero)]

    def _copy_keys(self) -> Block:
        return ()

    def _scores(self) -> Block:
        """Whole tiles of keys, and then the rest one by one. Each tile raises `block_top`."""
        score, copy_masks = self._with_transposed_masks()
        cleared = self._each_query([Store(self.block_top, self.hidden)])
        block = [*copy_masks, *self._copy_keys(), *cleared]
        step = Var("inner", self.depth // self.score_terms, "reduce")
        tile, rest = Var("tile", self.keys // self.rows), Var("rest", self.rows - 1)
        tiles, left = simplify(self.count // self.rows), simplify(self.count % self.rows)
        for var, turns, first, rows in (
            (tile, tiles, tile.index * self.rows, self.rows),
            (rest, left, tiles * self.rows + rest.index, 1),
        ):
            row = Level(Var("key", rows), "unroll")
            key = first + row.var.index
            term, slot = self._score_term(key, step.index), self._at(self.scores, key)
            levels, finish = [Level(step), row, self.vector], self._scoring(score, key)
            product = Reduction(levels, "sum", term, (), (), slot, finish, self.scope)
            tops = [substitute(slot, {row.var: n}) for n in range(rows)]
            while len(tops) > 1:  # In a tree, so that they do not wait for each other.
                tops = [*tops[2:], op("max", *tops[:2])]
            top = self._each_query([Store(self.block_top, op("max", self.block_top, tops[0]))])
            if bounds(turns)[1] > 0:
                body = [*self._hints(row, key), *product.build(()), *top]
                block.append(For(var, turns, "serial", body))
        return block

    def _with_transposed_masks(self) -> tuple[Expr, Block]:
        """The score, in which all that is read for each query comes from a copy; and the copies."""
        sweep, key, copies = self.sweep, Var("key", self.keys), list[Statement]()

        def visit(node: Expr, path: list[Expr]) -> Expr:
            if isinstance(node, Op) and sweep.product in loads(node):
                if node.op != "where" or sweep.product in loads(test := node.args[0]):
                    return op(node.op, *(visit(x, path) for x in node.args), dtype=node.dtype)
                sides = zip(node.args[1:], (test, op("not", test)), strict=True)
                return op("where", visit(test, path), *(visit(x, [*path, on]) for x, on in sides))
            if not any(sweep.row in read.vars for read in loads(node)):
                return node
            value = self._flat(op("where", all_of(path), node, const(0, node.dtype)), {}, key.index)
            if key not in value.vars and self.block not in value.vars:
                own = self._buffer("of_query", dtype=node.dtype)
                copies.extend(self._fill(own, [self.query], value))
                return self._at(own)
            mask = self._buffer("mask", self.keys, dtype=node.dtype)
            copies.extend(self._fill(mask, [key, self.query], value, self.count - 1 - key.index))
            return self._at(mask, sweep.key.index - self.start)

        return visit(self.score, []), copies

    def _hints(self, row: Level, key: Index) -> Block:
        """Prefetches these keys' values and the next block's keys, if a row is contiguous."""
        hints, sweep = [], self.sweep
        for operand, along, ahead in ((self.v, sweep.column, 0), (self.k, sweep.inner, self.keys)):
            for read in loads(self._flat(operand, {}, key + ahead)):
                (at,) = read.indices
                if isinstance(at, Index) and at.stride(along) == 1:
                    lines = range(0, Level(along).copies, CACHE_LINE // ITEM_BYTES[read.dtype])
                    hints += [Hint(load(read.source, (at.substitute({along: n}),))) for n in lines]
        return nest([row], (), lambda _: hints)

    def _unless_negligible(self, rest: Block) -> Block:
        """A block is skipped if all its weights would be 0, as those that a mask hides are."""
        gap = op("sub", self.block_top, self.largest)
        gap = op("where", op("eq", self.block_top, self.hidden), self.hidden, gap)
        widest, folded = substitute(gap, {self.query: 0}), []
        if lane := self.vector.lane:
            starts = range(0, self.vector.copies, width := Level(lane).copies)
            gaps = fold("max", (substitute(gap, {self.query: lane.index + n}) for n in starts))
            widest = Buffer("gap", (1,), self.dtype, "register").at([as_index(0)])
            folded = [Fold(widest, "max", gaps, Lanes(lane, width))]
        negligible = op("lt", widest, const(_UNDERFLOW[self.dtype], self.dtype))
        return [*folded, If(op("not", negligible), rest)]

    def _maximum(self) -> tuple[Block, Expr]:
        return (), op("max", self.largest, self.block_top)

    def _weights(self) -> Block:
        added = self._register("sum")
        finish = Store(self.total, self._decayed(self.total, added))
        return [Store(added, self.zero), *self._each_weight(added), finish]

    def _each_weight(self, added: Load) -> Block:
        key = Var("key", self.keys)
        slot = self._at(self.scores, key.index)
        body = [Store(slot, self._weight(slot)), Store(added, op("add", added, slot))]
        return [For(key, self.count, "serial", body)]

    def _register(self, name: str) -> Load:
        return self._at(Buffer(name, (self.vector.copies,), self.dtype, "register"))
