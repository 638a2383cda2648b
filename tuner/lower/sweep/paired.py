"""The wide placement with a dot-product instruction: for scores in `int16`, or all in `bfloat16`.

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
    narrow = [
        x.args[0] if isinstance(x, Op) and x.op == "cast" else x
        for x in (*sweep.factors, sweep.value)
    ]
    dtypes = [x.dtype for x in narrow]
    dots = (x for x in available(context.target) if [*x.fields] == dtypes[:2] and x.terms == 2)
    dot = next((x for x in dots if x.result == sweep.product.dtype), None)
    if dot is None or Level(sweep.inner).copies % 2:
        return WideSweep(context)
    if dot.result == "int32":
        return PairedScores(context, dot.name, narrow)
    is_half = dtypes[2] == sweep.rounded_to == _HALF
    return PairedSweep(context, dot.name, narrow) if is_half else WideSweep(context)


class PairedScores(WideSweep):
    score_terms = 2

    def __init__(self, context: SweepContext, dot: str, narrow: list[Expr]) -> None:
        super().__init__(context)
        self.score_multiply, (self.q, self.k) = dot, map(self.expand, narrow[:2])
        self.inner_pair = Var("pair", depth := self.depth // 2)
        self.queries = self._buffer("query", depth, dtype="int32")
        self.key_words = Buffer("keys", (self.keys, depth), "int32", self.scope)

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


class PairedSweep(PairedScores):
    terms = 2

    def __init__(self, context: SweepContext, dot: str, narrow: list[Expr]) -> None:
        super().__init__(context, dot, narrow)
        self.multiply, self.v = dot, self.expand(narrow[2])
        self.key_pair = Var("pair", keys := self.keys // 2)
        self.weights = self._buffer("weights", keys, dtype="int32")
        self.value_words = Buffer("values", (keys, self.columns), "int32", self.scope)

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
