"""What both nests of attention in one pass are made of."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence

from registry.schedule.flow import Definition
from registry.schedule.plan import undecided
from registry.target import Target
from registry.workload.scalar.decide import conjuncts
from registry.workload.scalar.dtypes import ITEM_BYTES
from registry.workload.scalar.expr import (
    Const,
    Expr,
    Load,
    Op,
    const,
    load,
    op,
    swapped,
)
from registry.workload.scalar.index import Index, Var, as_index, minimum
from registry.workload.scalar.ranges import simplify
from tuner.lower.copies import copy_nest
from tuner.lower.ir import Block, Buffer, Scope
from tuner.lower.levels import Guards, Level
from tuner.lower.reduction import Reduction

# An expression of the workload with these variables replaced, as one of the loops and buffers.
Flatten = Callable[[Expr, dict[Var, Index]], Expr]


class SweepLowering:
    lane: Var  # Counts the queries of a block.
    keys: int  # In a block.

    def __init__(
        self,
        stage: Definition,
        target: Target,
        scope: Scope,
        expand: Callable[[Expr], Expr],
        flatten: Flatten,
    ) -> None:
        assert stage.sweep is not None
        self.stage, self.sweep, self.scope = stage, stage.sweep, scope
        self.expand, self.flatten = expand, flatten
        self.dtype = stage.tensor.dtype
        self.width = target.vector_bytes // ITEM_BYTES[self.dtype]
        self._prepare(target)

    def _prepare(self, target: Target) -> None:
        raise NotImplementedError

    def _visible(self, score: Expr) -> Index:
        """How many keys, from the first, some query of this block may attend to."""
        sweep = self.sweep
        visible = as_index(Level(sweep.key).extent)
        for guard in _showing(score):
            step, rise = guard.stride(sweep.key), guard.stride(sweep.row)
            if step is not None and step < 0 and rise is not None:
                row = sweep.first + (sweep.queries - 1) * (rise > 0)
                room = self.flatten(guard, {sweep.key: as_index(0), sweep.row: row})
                assert isinstance(room, Index)
                visible = simplify(minimum(visible, room // -step + 1))
        return visible

    def _stored(self, result: Callable[[Var, Var], Expr], guards: Guards) -> Block:
        """The epilogue of `result(row, column)`, for the rows that exist."""
        sweep, stage = self.sweep, self.stage
        row, column = Var("row", sweep.queries), Var(sweep.column.name, sweep.column.extent)
        at = {sweep.row: sweep.first + row.index, sweep.column: column.index}
        finished = self.flatten(self.expand(stage.epilogue_for(sweep.product, {})), at)
        finished = swapped(finished, sweep.product, result(row, column))
        target = self.flatten(load(stage.writes, stage.store), at)
        edges = (
            self.flatten(g, at) for g in (*guards, Level(sweep.row).extent - 1 - at[sweep.row])
        )
        left = undecided(edge for edge in edges if isinstance(edge, Index))
        assert isinstance(target, Load)
        return copy_nest([row, column], target, finished, left, self.width, may_fork=False)

    def _scale(self, largest: Expr, total: Expr) -> Expr:
        """What a row's sum of values is multiplied by."""
        unseen = op("eq", largest, self._number(-math.inf))
        total = op("where", unseen, self._number(self.sweep.unseen), total)
        return swapped(self.sweep.scale, self.sweep.total, total)

    def _scaled(self, value: Expr, scale: Expr) -> Expr:
        value = op("mul", value, scale)
        if self.sweep.zero_for_nan:
            return op("where", op("ne", scale, scale), self._number(0), value)
        return value

    def _shift(self, largest: Expr) -> Expr:
        """What scores are lowered by: their largest, once there is one."""
        return op("where", op("eq", largest, self._number(-math.inf)), self._number(0), largest)

    def _flat(self, expr: Expr, values: dict[Var, Index]) -> Expr:
        """For the query at `lane`. Spare ones repeat the last, so they need no guard."""
        sweep = self.sweep
        last, row = Level(sweep.row).extent - 1, sweep.first + self.lane.index
        return self.flatten(expr, {sweep.row: simplify(minimum(row, last)), **values})

    def _sum(
        self,
        along: Var,
        tile: Sequence[Level],
        term: Expr,
        target: Load,
        result: Expr,
        guards: Guards = (),
    ) -> Reduction:
        """`target = result`, in which the sweep's `product` stands for the sum of the terms."""
        levels = [Level(along), *tile]
        finish = functools.partial(swapped, result, self.sweep.product)
        return Reduction(levels, "sum", term, guards, (), target, finish, self.scope)

    def _copy(self, buffer: Buffer, loops: list[Var], value: Expr, *guards: Index) -> Block:
        target = buffer.at([var.index for var in loops])
        return copy_nest(loops, target, value, undecided(guards), self.width, may_fork=False)

    def _number(self, value: float) -> Expr:
        return const(value, self.dtype)


def _showing(score: Expr) -> Iterator[Index]:
    """Indices that are at least 0 wherever the score is not minus infinity."""
    match score:
        case Op("where", (test, shown, Const(value))) if value == -math.inf:
            yield from filter(None, map(_guard, conjuncts(test)))
            yield from _showing(shown)
        case Op("where", (test, Const(value), shown)) if value == -math.inf:
            if guard := _guard(test):
                yield -guard - 1
            yield from _showing(shown)
        case Op("add", sides):
            for side in sides:
                yield from _showing(side)
        case Op("mul", (Const(factor), rest) | (rest, Const(factor))) if factor > 0:
            yield from _showing(rest)


def _guard(test: Expr) -> Index | None:
    match test:
        case Op("le", (Index() as small, Index() as large)):
            return large - small
    return None
