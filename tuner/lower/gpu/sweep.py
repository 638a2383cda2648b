"""The placement of attention in one pass on a GPU's block of threads.

Keys and values stream through shared memory. A team of threads shares a few queries: each thread
scores some of the keys, and then sums some columns of the values. The running maximum of a query
is the same in all of its team, and its sum is put together at the end.
"""

from __future__ import annotations

from registry.schedule.launch import size_of
from registry.schedule.sweep_tile import RUN, bank_padded, sweep_tile
from registry.workload.scalar.expr import Expr, Load, op, swapped
from registry.workload.scalar.index import Index, Var, as_index, ceil_div
from tuner.lower.gpu.fetch import Fetch, Lookahead, Phases, fetch, merge_phases
from tuner.lower.gpu.nests import Loop, guarded, uniform, unrolled
from tuner.lower.gpu.places import IN_BLOCK, RingBuffer
from tuner.lower.gpu.threads import Threads
from tuner.lower.ir import Block, Buffer, Fold, Lanes, Store
from tuner.lower.levels import Guards, holds
from tuner.lower.sweep.softmax import OnlineSoftmax, SweepContext


class GpuSweep(OnlineSoftmax):
    def __init__(
        self, context: SweepContext, threads: Threads, guards: Guards, ahead: bool, background: bool
    ) -> None:
        """With `ahead`, the next keys and values are copied during the arithmetic."""
        self.tile = tile = sweep_tile(sweep := context.sweep)
        super().__init__(context, tile.keys)
        self.guards = guards
        self.outer = [guard for guard in guards if not guard.vars & {sweep.row, sweep.column}]
        self.member, team, _ = threads.axes.values()
        # A thread's own queries, keys, and runs of columns, and where those are in the block.
        self.row, self.key = Var("query", tile.rows), Var("key", tile.keys // tile.width)
        self.runs = Var("run", tile.columns // tile.width // tile.run)
        self.run = Var("lane", tile.run)
        self.query = team.index * tile.rows + self.row.index
        self.own_key = self.key.index * tile.width + self.member.index
        self.column = (self.runs.index * tile.width + self.member.index) * tile.run + self.run.index

        self.own_score = self._register("score", self.row, self.key)
        self.result = self._register("result", self.row, self.runs, self.run)
        self.largest, self.total, self.shift, self.decay, self.top = (
            self._register(name, self.row) for name in ("largest", "total", "shift", "decay", "top")
        )
        queries, inner = tile.teams * tile.rows, (tile.inner, bank_padded(tile.inner))
        self.weights = Buffer("weights", (queries, bank_padded(tile.keys)), self.dtype, IN_BLOCK)
        blocks = as_index(ceil_div(self.length, self.keys))
        early = Lookahead(self.block, blocks, 1) if ahead and self.block.extent != 1 else None
        of_keys = self.start, self.keys, early

        def shared(
            x: Expr, down: Var, across: Var, width: int, pitch: int
        ) -> tuple[RingBuffer, Phases]:
            """A copy of the block's rows of `x`, which lie `pitch` apart, and what fills it."""
            first, rows, own = of_keys if down is sweep.key else (sweep.first, queries, None)
            row, column = Var("row", rows), Var("column", width)
            slots = (2 if own else 1, rows, pitch)
            ring = RingBuffer("rows", slots, self.dtype, IN_BLOCK, turn=own and own.turn)
            at = {down: first + row.index, across: column.index}
            target, edges = ring.in_slot([row.index, column.index]), self._inside(at, self.outer)
            whole = Fetch([row, column], target, self.flatten(x, at), edges, zeros=True)
            return ring, fetch(whole, threads, own, background)

        self.shared_q, self.copy_queries = shared(self.q, sweep.row, sweep.inner, *inner)
        self.shared_k, keys = shared(self.k, sweep.key, sweep.inner, *inner)
        self.shared_v, values = shared(self.v, sweep.key, sweep.column, tile.columns, tile.columns)
        self.copies = merge_phases([keys, values], early)

    def build(self) -> Block:
        scale = Store(self.decay, self._scale(self.largest, self.total))
        scaled = self._scaled(self.result, scale.target)
        target, value, edges = self._output(self.query, self.column, scaled, self.guards)
        edges += (self.sweep.queries - 1 - self.query,)
        loops = [Loop(self.row, "unroll"), Loop(self.runs, "unroll"), Loop(self.run, "vectorize")]
        return [
            *self._over_keys(),
            *self._each_query([self._across_team("add", self.total), scale]),
            *guarded(loops[: 2 + (self.tile.run > 1)], edges, target, value),
        ]

    def _each_query(self, body: Block) -> Block:
        return unrolled([self.row], body)

    def _start(self) -> Block:
        cleared = unrolled([self.row, self.runs, self.run], [Store(self.result, self.zero)])
        return [*self.copies.before, *merge_phases([self.copy_queries], None).head, *cleared]

    def _scores(self) -> Block:
        step, lane, inner = _in_runs(self.tile.inner)
        score, own = self.own_score, [self.row, self.key]
        q = self.shared_q.in_slot([self.query, inner])
        k = self.shared_k.in_slot([self.own_key, inner])
        return [
            *self.copies.head,
            *self.copies.after,
            *unrolled(own, [Store(score, self.zero)]),
            *uniform([step], unrolled([*own, lane], [Store(score, op("fma", q, k, score))])),
        ]

    def _maximum(self) -> tuple[Block, Expr]:
        sweep, score, top = self.sweep, self.own_score, self.top
        at = {sweep.row: sweep.first + self.query, sweep.key: self.start + self.own_key}
        value = self.flatten(swapped(self.score, sweep.product, score), at)
        value = op("where", holds(self._inside(at, self.outer)), value, self.hidden)
        each_key = unrolled([self.key], [Store(score, value), Store(top, op("max", top, score))])
        return [Store(top, self.largest), *each_key, self._across_team("max", top)], top

    def _weights(self) -> Block:
        """The sums decay first, and then take in their terms one by one."""
        each_key = [
            Store(self.own_score, self._weight(self.own_score)),
            Store(self.total, op("add", self.total, self.own_score)),
            Store(self.weights.at([self.query, self.own_key]), self.own_score),
        ]
        return [
            Store(self.total, self._decayed(self.total)),
            *unrolled([self.key], each_key),
            *unrolled([self.runs, self.run], [Store(self.result, self._decayed(self.result))]),
        ]

    def _values(self) -> Block:
        step, lane, key = _in_runs(self.keys)
        factors = self.weights.at([self.query, key]), self.shared_v.in_slot([key, self.column])
        added = Store(self.result, op("fma", *factors, self.result))
        return uniform([step], unrolled([lane, self.row, self.runs, self.run], [added]))

    def _across_team(self, operation: str, value: Load) -> Fold:
        return Fold(value, operation, value, Lanes(self.member, self.tile.width))

    def _register(self, name: str, *loops: Var) -> Load:
        shape = tuple(size_of(var.extent) for var in loops)
        return Buffer(name, shape, self.dtype, "register").at([var.index for var in loops])


def _in_runs(extent: int) -> tuple[Loop, Var, Index]:
    """A loop over runs that are each read as a vector, one within a run, and the position."""
    step, lane = Var("step", extent // RUN), Var("lane", RUN)
    loop = Loop(step, "unroll" if extent // RUN <= 16 else "serial")
    return loop, lane, step.index * RUN + lane.index
