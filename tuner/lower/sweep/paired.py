"""The wide nest of attention in `bfloat16`, whose two products use a dot-product instruction.

That takes its terms in pairs. So a block's keys and values, and its weights, go into words first.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from registry.schedule.flow import Sweep
from registry.target import Target
from registry.target.instructions import available
from registry.workload.scalar.expr import Expr, Load, Op, const, op
from registry.workload.scalar.index import Index, Var, as_index, ceil_div
from tuner.lower.ir import Block, Buffer, For, Store
from tuner.lower.levels import Level
from tuner.lower.sweep.wide import WideSweep

_HALF = "bfloat16"


def can_pair(sweep: Sweep, target: Target) -> bool:
    narrow = all(_is_widened(x) for x in (*sweep.factors, sweep.value))
    even = Level(sweep.inner).copies % 2 == 0
    return narrow and even and sweep.rounded_to == _HALF and _instruction(target) is not None


class PairedSweep(WideSweep):
    terms = 2

    def _prepare(self, target: Target) -> None:
        super()._prepare(target)
        self.dot, self.depth = str(_instruction(target)), Level(self.sweep.inner).copies // 2
        queries, columns = self.vector.copies, Level(self.sweep.column).copies
        self.query = self._words("query", self.depth, queries)
        self.keyed = self._words("keys", self.keys, self.depth)
        self.weights = self._words("weights", self.keys // 2, queries)
        self.values = self._words("values", self.keys // 2, columns)

    def _queries(self) -> Block:
        """Whole words are transposed."""
        pair, rows = Var("pair", self.depth), self._words("rows", self.vector.copies, self.depth)
        query = self._word(lambda n: self._half(self.sweep.factors[0], {self.sweep.inner: n}), pair)
        return [
            *self._copy(rows, [self.lane, pair], query),
            *self._copy(self.query, [pair, self.lane], rows.at([self.lane.index, pair.index])),
        ]

    def _keys(self, count: Index) -> Block:
        sweep, key, pair = self.sweep, Var("key", self.keys), Var("pair", self.depth)
        at = {sweep.key: self.start + key.index}
        word = self._word(lambda n: self._half(sweep.factors[1], {**at, sweep.inner: n}), pair)
        return self._copy(self.keyed, [key, pair], word, count - 1 - key.index)

    def _score_term(self, key: Index) -> tuple[Var, Expr]:
        pair = Var("pair", self.depth, "reduce")
        words = self.keyed.at([key, pair.index]), self.query.at([pair.index, self.lane.index])
        return pair, op(self.dot, *words, dtype=self.dtype)

    def _each_power(self, total: Load, count: Index) -> Block:
        """An odd key is paired with one of no weight."""
        pair = Var("pair", self.keys // 2)

        def power(key: Index) -> Expr:
            score = self.scores.at([key, self.lane.index])
            return op("exp", op("sub", score, self.shift))

        held = [self._register(f"power{n}") for n in range(2)]
        powers = (Store(x, power(pair.index * 2 + n)) for n, x in enumerate(held))
        word = op("word", *(op("cast", x, dtype=_HALF) for x in held), dtype="int32")
        spare = Store(self.scores.at([count, self.lane.index]), self._number(-math.inf))
        each = self._each(
            *powers,
            Store(self.weights.at([pair.index, self.lane.index]), word),
            Store(total, op("add", total, op("add", *held))),
        )
        return [
            For(Var("odd", 1), count % 2, "serial", self._each(spare)),
            For(pair, as_index(ceil_div(count, 2)), "serial", each),
        ]

    def _values(self, count: Index) -> Block:
        sweep, pair = self.sweep, Var("pair", self.keys // 2)
        column = Var(sweep.column.name, sweep.column.extent)

        def value(key: Index) -> Expr:
            half = self._half(
                sweep.value, {sweep.key: self.start + key, sweep.column: column.index}
            )
            return op("where", op("lt", key, count), half, const(0, _HALF))

        guard = count - 1 - pair.index * 2
        packed = self._copy(self.values, [pair, column], self._word(value, pair), guard)
        return [*packed, *super()._values(count)]

    def _value_term(self, column: Index, count: Index) -> tuple[Var, Expr, Index]:
        pair = Var("pair", self.keys // 2, "reduce")
        words = self.values.at([pair.index, column]), self.weights.at([pair.index, self.lane.index])
        return pair, op(self.dot, *words, dtype=self.dtype), as_index(ceil_div(count, 2))

    def _half(self, widened: Expr, values: dict[Var, Index]) -> Expr:
        assert isinstance(widened, Op)
        return self._flat(self.expand(widened.args[0]), values)

    def _word(self, field: Callable[[Index], Expr], pair: Var) -> Expr:
        return op("word", field(pair.index * 2), field(pair.index * 2 + 1), dtype="int32")

    def _words(self, name: str, *shape: int) -> Buffer:
        return Buffer(name, shape, "int32", self.scope)


def _is_widened(x: Expr) -> bool:
    return isinstance(x, Op) and (x.op, x.args[0].dtype, x.dtype) == ("cast", _HALF, "float32")


def _instruction(target: Target) -> str | None:
    return next((each.name for each in available(target) if each.fields[0] == _HALF), None)
