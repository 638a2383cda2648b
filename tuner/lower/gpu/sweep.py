"""Attention in one pass on a GPU, for one block of queries.

Keys and values stream through shared memory. A team of threads shares a few queries: each thread
scores some of the keys, and then sums some columns of the values. The running maximum of a query
is the same in all of its team, and its sum is put together at the end.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from registry.schedule.flow import Definition
from registry.schedule.launch import size_of
from registry.schedule.sweep_tile import RUN, spread, sweep_tile
from registry.target import Target
from registry.workload.scalar.expr import Expr, Load, load, op, swapped
from registry.workload.scalar.index import Index, Var, as_index, ceil_div
from tuner.lower.gpu.fetch import Ahead, Fetch, Steps, fetch, staged
from tuner.lower.gpu.nests import Loop, guarded, uniform, unrolled
from tuner.lower.gpu.places import IN_BLOCK, Ring
from tuner.lower.gpu.threads import Threads
from tuner.lower.ir import Block, Buffer, Fold, For, Lanes, Store
from tuner.lower.levels import Guards, holds
from tuner.lower.sweep.common import Flatten, SweepLowering


class GpuSweep(SweepLowering):
    def __init__(
        self,
        stage: Definition,
        target: Target,
        expand: Callable[[Expr], Expr],
        flatten: Flatten,
        threads: Threads,
    ) -> None:
        self.threads = threads
        super().__init__(stage, target, IN_BLOCK, expand, flatten)

    def _prepare(self, target: Target) -> None:
        self.tile = tile = sweep_tile(self.sweep)
        self.member, team, _ = self.threads.axes.values()
        self.turn = Var("keys", ceil_div(self.sweep.key.extent or 0, tile.keys), "reduce")
        # A thread's own queries, keys, and runs of columns.
        self.row, self.key = Var("query", tile.rows), Var("key", tile.keys // tile.width)
        self.runs, self.run = (
            Var("run", tile.columns // tile.width // tile.run),
            Var("lane", tile.run),
        )
        self.query = team.index * tile.rows + self.row.index
        self.own_key = self.key.index * tile.width + self.member.index
        self.column = (self.runs.index * tile.width + self.member.index) * tile.run + self.run.index

        self.score = self._register("score", self.row, self.key)
        self.result = self._register("result", self.row, self.runs, self.run)
        names = ("largest", "top", "decay", "total")
        self.largest, self.top, self.decay, self.total = (
            self._register(n, self.row) for n in names
        )
        shape = tile.teams * tile.rows, spread(tile.keys)
        self.weights = Buffer("weights", shape, self.dtype, IN_BLOCK)

    def build(self, guards: Guards, doubled: bool, background: bool) -> Block:
        """With `doubled`, the next keys and values are copied during the arithmetic."""
        sweep, tile, score = self.sweep, self.tile, self.expand(self.sweep.score)
        outer = [guard for guard in guards if not guard.vars & {sweep.row, sweep.column}]
        count = as_index(ceil_div(self._visible(score), tile.keys))
        ahead = Ahead(self.turn, count, 1) if doubled and self.turn.extent != 1 else None

        def copied(
            value: Expr, down: Var, first: Index, across: Var, shape: Sequence[int]
        ) -> tuple[Ring, Steps]:
            """Rows of `shape[1]` elements, `shape[2]` apart."""
            own = ahead if down is sweep.key else None
            row, column = Var("row", shape[0]), Var("column", shape[1])
            slots = (2 if own else 1, shape[0], shape[2])
            ring = Ring("rows", slots, self.dtype, IN_BLOCK, turn=own and own.turn)
            at = {down: first + row.index, across: column.index}
            edges = self._indices([*outer, *((v.extent or 0) - 1 - v.index for v in at)], at)
            target = ring.in_slot([row.index, column.index])
            whole = Fetch([row, column], target, self.flatten(self.expand(value), at), edges, True)
            return ring, fetch(whole, self.threads, own, background)

        start, inner = self.turn.index * tile.keys, (tile.inner, spread(tile.inner))
        rows = (tile.teams * tile.rows, *inner)
        queries, once = copied(sweep.factors[0], sweep.row, sweep.first, sweep.inner, rows)
        keys, first = copied(sweep.factors[1], sweep.key, start, sweep.inner, (tile.keys, *inner))
        rows = (tile.keys, tile.columns, tile.columns)
        values, second = copied(sweep.value, sweep.key, start, sweep.column, rows)
        steps = staged([first, second], ahead)
        each_block = [
            *steps.head,
            *steps.after,
            *self._products(queries, keys),
            *self._weights(score, start, outer),
            *self._values(values),
        ]
        fresh = [
            Store(self.largest, self._number(-math.inf)),
            Store(self.total, self._number(0)),
            *unrolled([self.runs, self.run], [Store(self.result, self._number(0))]),
        ]
        return [
            *steps.before,
            *staged([once], None).head,
            *unrolled([self.row], fresh),
            For(self.turn, count, "serial", each_block),
            *self._written(guards),
        ]

    def _products(self, queries: Ring, keys: Ring) -> Block:
        step, lane = Var("step", self.tile.inner // RUN), Var("lane", RUN)
        inner, own = step.index * RUN + lane.index, [self.row, self.key]
        factors = queries.in_slot([self.query, inner]), keys.in_slot([self.own_key, inner])
        added = unrolled([*own, lane], [Store(self.score, op("fma", *factors, self.score))])
        return [*unrolled(own, [Store(self.score, self._number(0))]), *_in_turn(step, added)]

    def _weights(self, score: Expr, start: Index, outer: Sequence[Index]) -> Block:
        sweep, nothing = self.sweep, self._number(-math.inf)
        at = {sweep.row: sweep.first + self.query, sweep.key: start + self.own_key}
        edges = self._indices([*outer, *((v.extent or 0) - 1 - v.index for v in at)], at)
        score = self.flatten(swapped(score, sweep.product, self.score), at)
        scored = [
            Store(self.score, op("where", holds(edges), score, nothing)),
            Store(self.top, op("max", self.top, self.score)),
        ]
        weighed = [
            Store(self.score, op("exp", op("sub", self.score, self._shift(self.top)))),
            Store(self.total, op("add", self.total, self.score)),
            Store(self.weights.at([self.query, self.own_key]), self.score),
        ]
        decayed = Store(self.result, op("mul", self.result, self.decay))
        each_query = [
            Store(self.top, self.largest),
            *unrolled([self.key], scored),
            self._folded("max", self.top),
            Store(self.decay, op("exp", op("sub", self.largest, self._shift(self.top)))),
            Store(self.largest, self.top),
            Store(self.total, op("mul", self.total, self.decay)),
            *unrolled([self.key], weighed),
            *unrolled([self.runs, self.run], [decayed]),
        ]
        return unrolled([self.row], each_query)

    def _values(self, values: Ring) -> Block:
        step, lane = Var("step", self.tile.keys // RUN), Var("lane", RUN)
        key = step.index * RUN + lane.index
        factors = self.weights.at([self.query, key]), values.in_slot([key, self.column])
        added = Store(self.result, op("fma", *factors, self.result))
        return _in_turn(step, unrolled([lane, self.row, self.runs, self.run], [added]))

    def _written(self, guards: Guards) -> Block:
        sweep, stage = self.sweep, self.stage
        at = {sweep.row: sweep.first + self.query, sweep.column: self.column}
        edges = self._indices([*guards, *((v.extent or 0) - 1 - v.index for v in at)], at)
        edges += (sweep.queries - 1 - self.query,)
        finished = self.expand(stage.epilogue_for(sweep.product, {}))
        result = swapped(finished, sweep.product, self._scaled(self.result, self.decay))
        target = self.flatten(load(stage.writes, stage.store), at)
        assert isinstance(target, Load)
        scale = Store(self.decay, self._scale(self.largest, self.total))
        loops = [Loop(self.row, "unroll"), Loop(self.runs, "unroll"), Loop(self.run, "vectorize")]
        return [
            *unrolled([self.row], [self._folded("add", self.total), scale]),
            *guarded(loops[: 2 + (self.tile.run > 1)], edges, target, self.flatten(result, at)),
        ]

    def _indices(self, guards: Sequence[Index], at: dict[Var, Index]) -> Guards:
        """Substituted before they are simplified, since the loops overshoot the axes."""
        flat = (self.flatten(guard.substitute(at), {}) for guard in guards)
        return tuple(guard for guard in flat if isinstance(guard, Index))

    def _folded(self, operation: str, value: Load) -> Fold:
        return Fold(value, operation, value, Lanes(self.member, self.tile.width))

    def _register(self, name: str, *loops: Var) -> Load:
        shape = tuple(size_of(var.extent) for var in loops)
        return Buffer(name, shape, self.dtype, "register").at([var.index for var in loops])


def _in_turn(step: Var, body: Block) -> Block:
    return uniform([Loop(step, "unroll" if size_of(step.extent) <= 16 else "serial")], body)
