"""The buffers and the products of attention in one pass on a CPU, whichever loop fills vectors."""

from __future__ import annotations

import functools
from abc import abstractmethod
from collections.abc import Callable
from typing import TypeVar

from registry.schedule.plan import undecided
from registry.workload.scalar.dtypes import ITEM_BYTES
from registry.workload.scalar.expr import Expr, Load, op, swapped
from registry.workload.scalar.index import Index, Var, ceil_div, minimum
from registry.workload.scalar.ranges import simplify
from tuner.lower.copies import copy_nest
from tuner.lower.ir import Block, Buffer
from tuner.lower.levels import Guards, Level, nest
from tuner.lower.reduction import Reduction
from tuner.lower.sweep.softmax import OnlineSoftmax, SweepContext

T = TypeVar("T")


class CpuSweep(OnlineSoftmax):
    queries_last: bool  # Whether they are the last dimension of each buffer, or the first.
    # One step of the product with the values, and how many terms it takes in; and with the keys.
    multiply, terms = "mul", 1
    score_multiply, score_terms = "mul", 1

    def __init__(self, context: SweepContext, queries: int, keys: int) -> None:
        super().__init__(context, keys)
        self.lanes = context.target.vector_bytes // ITEM_BYTES[self.dtype]
        self.depth, self.columns = Level(self.sweep.inner).copies, Level(self.sweep.column).copies
        self.query, self.column = Var("query", queries), Var("column", self.columns)
        self.queries = self._buffer("query", self.depth, dtype=self.sweep.product.dtype)
        self.result = self._buffer("result", self.columns)
        self.scores = self.weights = self._buffer("scores", keys)
        self.largest, self.total, self.shift, self.decay = (
            self._at(self._buffer(name)) for name in ("largest", "total", "shift", "decay")
        )

    @property
    def count(self) -> Index:
        """The keys of the present block: the last may have fewer."""
        return simplify(minimum(self.length - self.block.index * self.keys, self.keys))

    @abstractmethod
    def _tiles(self, extent: int) -> tuple[Level, list[Level], Index]:
        """For queries × `extent`: a loop over register tiles, a tile's loops, and the position."""

    def _copy_queries(self) -> Block:
        inner = Var("inner", self.depth)
        query = self._flat(self.q, {self.sweep.inner: inner.index})
        return self._fill(self.queries, self._order(self.query, inner), query)

    def _key(self, key: Index, step: Index) -> Expr:
        return self._flat(self.k, {self.sweep.inner: step}, key)

    def _value(self, step: Index, column: Index) -> Expr:
        return self._flat(self.v, {self.sweep.column: column}, step)

    def _score_term(self, key: Index, step: Index) -> Expr:
        factors = self._key(key, step), self._at(self.queries, step)
        return op(self.score_multiply, *factors, dtype=self.sweep.product.dtype)

    def _scoring(self, score: Expr, key: Index) -> Callable[[Expr], Expr]:
        """What makes a key's score of its product."""
        return functools.partial(swapped, self._flat(score, {}, key), self.sweep.product)

    def _values(self) -> Block:
        step = Var("key", self.keys // self.terms, "reduce")
        outer, tile, column = self._tiles(self.columns)
        factors = self._value(step.index, column), self._at(self.weights, step.index)
        term, slot = op(self.multiply, *factors, dtype=self.dtype), self._at(self.result, column)
        guards = undecided([ceil_div(self.count, self.terms) - 1 - step.index])
        finish = functools.partial(self._decayed, slot)
        product = Reduction([Level(step), *tile], "sum", term, guards, (), slot, finish, self.scope)
        return nest([outer], undecided([self.columns - 1 - column]), product.build, product.levels)

    def _write_out(self, scaled: Callable[[Index], Expr], guards: Guards) -> Block:
        """`scaled` gives a row's result at `column`."""
        row = Var("row", self.sweep.queries)
        target, value, edges = self._output(row.index, self.column.index, scaled(row.index), guards)
        return copy_nest([row, self.column], target, value, undecided(edges), self.lanes, False)

    def _flat(self, expr: Expr, at: dict[Var, Index], key: Index | None = None) -> Expr:
        """For `query` and a `key` of the block. Spare queries repeat the last, so need no guard."""
        sweep = self.sweep
        row = simplify(minimum(sweep.first + self.query.index, Level(sweep.row).extent - 1))
        keyed = {} if key is None else {sweep.key: self.start + key}
        return self.flatten(expr, {sweep.row: row, **keyed, **at})

    def _fill(self, buffer: Buffer, loops: list[Var], value: Expr, *guards: Index) -> Block:
        target = buffer.at([var.index for var in loops])
        return copy_nest(loops, target, value, undecided(guards), self.lanes, may_fork=False)

    def _buffer(self, name: str, *extent: int, dtype: str | None = None) -> Buffer:
        shape = tuple(self._order(Level(self.query).copies, *extent))
        return Buffer(name, shape, dtype or self.dtype, self.scope)

    def _at(self, buffer: Buffer, *position: Index) -> Load:
        return buffer.at(self._order(self.query.index, *position))

    def _order(self, query: T, *other: T) -> list[T]:
        return [*other, query] if self.queries_last else [query, *other]
