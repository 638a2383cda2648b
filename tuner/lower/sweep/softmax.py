"""The one nest of attention in one pass, for a block of queries: the online softmax.

    result, total, largest = 0, 0, -inf
    for each block of keys:
        scores = score(queries · keys)
        top = max(largest, scores)
        decay, largest = exp(largest - top), top
        weights = exp(scores - top)
        total = total * decay + sum(weights)
        result = result * decay + weights · values
    output = result / total

A subclass is a placement: it says where these values live, and what runs each loop.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from registry.schedule.flow import Definition, Sweep
from registry.target import Target
from registry.workload.scalar.decide import conjuncts
from registry.workload.scalar.expr import Const, Expr, Load, Op, const, load, op, swapped
from registry.workload.scalar.index import Index, Var, as_index, ceil_div, minimum
from registry.workload.scalar.ranges import simplify
from tuner.lower.ir import Block, For, Scope, Store
from tuner.lower.levels import Guards, Level, as_guard


class SweepContext(NamedTuple):
    """`expand` puts the inlined stages into an expression of the workload. `flatten` replaces
    the given axes in it, and makes it an expression of loops and buffers."""

    stage: Definition
    sweep: Sweep
    target: Target
    scope: Scope
    expand: Callable[[Expr], Expr]
    flatten: Callable[[Expr, dict[Var, Index]], Expr]


class OnlineSoftmax(ABC):
    # Each query has its own. `shift` is `top`, or 0 while every score has been minus infinity.
    largest: Load
    total: Load
    shift: Load
    decay: Load
    power = "exp"  # The operation that makes a weight of a score less the largest

    def __init__(self, context: SweepContext, keys: int) -> None:
        """A block has so many `keys`, from `start` on. The sweep goes through `length` in all."""
        self.stage, self.sweep, _, self.scope, self.expand, self.flatten = context
        self.dtype, self.score = self.stage.tensor.dtype, self.expand(self.sweep.score)
        self.q, self.k, self.v = map(self.expand, (*self.sweep.factors, self.sweep.value))
        self.zero, self.hidden = const(0, self.dtype), const(-math.inf, self.dtype)
        self.block = Var("keys", ceil_div(Level(self.sweep.key).extent, keys), "reduce")
        self.keys, self.start, self.length = keys, self.block.index * keys, self._visible_keys()

    def _over_keys(self) -> Block:
        find_top, top = self._maximum()
        softmax = [
            *find_top,
            Store(self.shift, self._shift_for(top)),
            Store(self.decay, self._weight(self.largest)),
            Store(self.largest, top),
            *self._weights(),
        ]
        each_block = [
            *self._scores(),
            *self._unless_negligible([*self._each_query(softmax), *self._values()]),
        ]
        return [
            *self._start(),
            *self._each_query([Store(self.largest, self.hidden), Store(self.total, self.zero)]),
            For(self.block, as_index(ceil_div(self.length, self.keys)), "serial", each_block),
        ]

    @abstractmethod
    def _each_query(self, body: Block) -> Block: ...

    @abstractmethod
    def _start(self) -> Block:
        """Copies the queries, and clears the result."""

    @abstractmethod
    def _scores(self) -> Block:
        """Multiplies the queries by the block's keys."""

    @abstractmethod
    def _maximum(self) -> tuple[Block, Expr]:
        """For one query: the statements that find `top`, and its value."""

    @abstractmethod
    def _weights(self) -> Block:
        """For one query: takes the `_weight` of each score, and adds them to `total`."""

    @abstractmethod
    def _values(self) -> Block:
        """Multiplies the weights by the block's values, and adds that to the result."""

    def _unless_negligible(self, rest: Block) -> Block:
        return rest

    def _shift_for(self, top: Expr) -> Expr:
        return op("where", op("eq", top, self.hidden), self.zero, top)

    def _weight(self, score: Expr, shift: Expr | None = None) -> Expr:
        return op(self.power, op("sub", score, self.shift if shift is None else shift))

    def _decayed(self, old: Expr, plus: Expr | None = None) -> Expr:
        """A sum over the earlier blocks, whose weights were taken from an older `top`."""
        return op("mul", old, self.decay) if plus is None else op("fma", old, self.decay, plus)

    def _scale(self, largest: Expr, total: Expr) -> Expr:
        """`1 / total`, as the workload spells it."""
        unseen = const(self.sweep.unseen, self.dtype)
        total = op("where", op("eq", largest, self.hidden), unseen, total)
        return swapped(self.sweep.scale, self.sweep.total, total)

    def _scaled(self, result: Expr, scale: Expr) -> Expr:
        scaled, is_nan = op("mul", result, scale), op("ne", scale, scale)
        return op("where", is_nan, self.zero, scaled) if self.sweep.zero_for_nan else scaled

    def _output(
        self, query: Index, column: Index, scaled: Expr, guards: Guards
    ) -> tuple[Load, Expr, Guards]:
        """Where a scaled result goes, its value after the epilogue, and whether it exists."""
        sweep, stage = self.sweep, self.stage
        at = {sweep.row: sweep.first + query, sweep.column: column}
        target = self.flatten(load(stage.writes, stage.store), at)
        value = swapped(self.expand(stage.epilogue_for(sweep.product, {})), sweep.product, scaled)
        assert isinstance(target, Load)
        return target, self.flatten(value, at), self._inside(at, guards)

    def _inside(self, at: dict[Var, Index], guards: Sequence[Index]) -> Guards:
        """`guards` and the edges of these axes. Loops overshoot the axes, so each guard is
        substituted before it is simplified."""
        edges = (Level(axis).extent - 1 - position for axis, position in at.items())
        flat = (self.flatten(guard.substitute(at), {}) for guard in (*guards, *edges))
        return tuple(guard for guard in flat if isinstance(guard, Index))

    def _visible_keys(self) -> Index:
        """How many keys, from the first, some query of this block may attend to."""
        sweep = self.sweep
        visible = as_index(Level(sweep.key).extent)
        for guard in _mask_guards(self.score):
            per_key, per_row = guard.stride(sweep.key), guard.stride(sweep.row)
            if per_key is not None and per_key < 0 and per_row is not None:
                row = sweep.first + (sweep.queries - 1) * (per_row > 0)
                room = self.flatten(guard, {sweep.key: as_index(0), sweep.row: row})
                assert isinstance(room, Index)
                visible = simplify(minimum(visible, room // -per_key + 1))
        return visible


def _mask_guards(score: Expr) -> Iterator[Index]:
    """Indices that are at least 0 wherever the score is not minus infinity."""
    match score:
        case Op("where", (test, shown, Const(value))) if value == -math.inf:
            yield from filter(None, map(as_guard, conjuncts(test)))
            yield from _mask_guards(shown)
        case Op("where", (test, Const(value), shown)) if value == -math.inf:
            if guard := as_guard(test):
                yield -guard - 1
            yield from _mask_guards(shown)
        case Op("add", sides):
            for side in sides:
                yield from _mask_guards(side)
        case Op("mul", (Const(factor), rest) | (rest, Const(factor))) if factor > 0:
            yield from _mask_guards(rest)
