"""The wide placement in `bfloat16`, where both products use a dot-product instruction.

That takes its terms in pairs, so the operands of each product are first copied into 32-bit words.
"""

from __future__ import annotations

from collections.abc import Callable

from registry.target.instructions import available
from registry.workload.scalar.expr import Expr, Load, Op, const, op
from registry.workload.scalar.index import Index, Var, as_index, ceil_div
from tuner.lower.ir import Block, Buffer, For, Store
from tuner.lower.levels import Level
from tuner.lower.sweep.softmax import SweepContext
from tuner.lower.sweep.wide import WideSweep

_HALF = "bfloat16"


def wide_sweep(context: SweepContext) -> WideSweep:
    """In pairs, if the operands and the target allow it."""
    sweep = context.sweep
    operands = (x for x in (*sweep.factors, sweep.value) if isinstance(x, Op) and x.op == "cast")
    halves = [x.args[0] for x in operands if (x.args[0].dtype, x.dtype) == (_HALF, "float32")]
    dot = next((each.name for each in available(context.target) if each.fields[0] == _HALF), None)
    if dot and len(halves) == 3 and sweep.rounded_to == _HALF and not Level(sweep.inner).copies % 2:
        return PairedSweep(context, dot, halves)
    return WideSweep(context)


class PairedSweep(WideSweep):
    terms = 2

    def __init__(self, context: SweepContext, dot: str, halves: list[Expr]) -> None:
        super().__init__(context)
        self.multiply, (self.q, self.k, self.v) = dot, map(self.expand, halves)
        depth, keys = self.depth // 2, self.keys // 2
        self.inner_pair, self.key_pair = Var("pair", depth), Var("pair", keys)
        self.queries = self._buffer("query", depth, dtype="int32")
        self.weights = self._buffer("weights", keys, dtype="int32")
        self.key_words = Buffer("keys", (self.keys, depth), "int32", self.scope)
        self.value_words = Buffer("values", (keys, self.columns), "int32", self.scope)

    def _copy_queries(self) -> Block:
        """Whole words are transposed."""
        query, pair = self.query, self.inner_pair
        rows = Buffer("rows", self.queries.shape[::-1], "int32", self.scope)
        word = _word(pair, lambda n: self._flat(self.q, {self.sweep.inner: n}))
        return [
            *self._fill(rows, [query, pair], word),
            *self._fill(self.queries, [pair, query], rows.at([query.index, pair.index])),
        ]

    def _copy_keys(self) -> Block:
        key, pair = Var("key", self.keys), self.inner_pair
        word = _word(pair, lambda n: self._flat(self.k, {self.sweep.inner: n}, key.index))
        return self._fill(self.key_words, [key, pair], word, self.count - 1 - key.index)

    def _key(self, key: Index, step: Index) -> Expr:
        return self.key_words.at([key, step])

    def _each_weight(self, added: Load) -> Block:
        """An odd key is paired with one of no weight."""
        pair, held = self.key_pair.index, [self._register(f"weight{n}") for n in range(2)]
        scores = (self._at(self.scores, pair * 2 + n) for n in range(2))
        word = op("word", *(op("cast", x, dtype=_HALF) for x in held), dtype="int32")
        body = [
            *map(Store, held, map(self._weight, scores)),
            Store(self._at(self.weights, pair), word),
            Store(added, op("add", added, op("add", *held))),
        ]
        spare = Store(self._at(self.scores, self.count), self.hidden)
        return [
            For(Var("odd", 1), self.count % 2, "serial", [spare]),
            For(self.key_pair, as_index(ceil_div(self.count, 2)), "serial", body),
        ]

    def _values(self) -> Block:
        def value(key: Index) -> Expr:
            half = self._flat(self.v, {self.sweep.column: self.column.index}, key)
            return op("where", op("lt", key, self.count), half, const(0, _HALF))

        pair, guard = self.key_pair, self.count - 1 - self.key_pair.index * 2
        copy = self._fill(self.value_words, [pair, self.column], _word(pair, value), guard)
        return [*copy, *super()._values()]

    def _value(self, step: Index, column: Index) -> Expr:
        return self.value_words.at([step, column])


def _word(pair: Var, field: Callable[[Index], Expr]) -> Expr:
    return op("word", field(pair.index * 2), field(pair.index * 2 + 1), dtype="int32")
