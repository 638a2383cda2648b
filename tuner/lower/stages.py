"""Turns each stage of a plan into loops over flat buffers."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence

from registry.analysis.summarize import MOST_VECTORS
from registry.schedule.flow import Definition, Sweep
from registry.schedule.matrix_tile import MatrixTile, matrix_tile
from registry.schedule.plan import Plan, undecided
from registry.schedule.primitives.nesting import MAX_UNROLLED
from registry.target import Target
from registry.workload import Tensor
from registry.workload.scalar.decide import decide
from registry.workload.scalar.expr import (
    Expr,
    Load,
    Op,
    const,
    load,
    loads,
    op,
    substitute,
    swapped,
    transform,
)
from registry.workload.scalar.index import Extent, Index, Var, ceil_div
from registry.workload.scalar.ranges import bounds
from registry.workload.updates import Update
from tuner.lower.accumulate import identity
from tuner.lower.copies import copy_nest
from tuner.lower.elementwise import elementwise
from tuner.lower.flatten import edge_guards, flattened
from tuner.lower.ir import Block, Buffer, If, Scope, Statement, Store
from tuner.lower.levels import Guards, Level, holds, is_dynamic, nest, only_if, vector_level, when
from tuner.lower.matrix_tiles import on_tiles
from tuner.lower.overwrite import overwritten
from tuner.lower.prefetches import plain_hints, spread_hints
from tuner.lower.reduction import Reduction
from tuner.lower.sweep.narrow import NarrowSweep
from tuner.lower.sweep.paired import wide_sweep
from tuner.lower.sweep.softmax import SweepContext
from tuner.lower.unblock import PackLayout, unblocked
from tuner.lower.update import guarded_change, update_nest
from tuner.lower.words import word_view


def buffer_for(plan: Plan, stage: Definition, scope: Scope) -> Buffer:
    """The buffer of a stage that is not an output."""
    tensor, box = stage.writes, plan.box(stage.key)
    users = [plan.loops[user.key] for user in (stage, *plan.flow.consumers(stage))]
    # A vector that runs on from one row into the next needs the rows to touch.
    skewed = not tensor.constant and not any(u.order and u.is_fused(u.order[-1]) for u in users)
    if plan.loops[stage.key].attach is None:
        return buffer_of(tensor, tensor.shape, scope, None, skewed)
    return buffer_of(tensor, box.shape, scope, box.origin, skewed)


@functools.lru_cache(maxsize=1024)
def buffer_of(
    tensor: Tensor,
    shape: tuple[Extent, ...],
    scope: Scope,
    origin: tuple[Index, ...] | None = None,
    skewed: bool = False,
) -> Buffer:
    """One object for every candidate, so that a nest that they share is made of the same nodes,
    and each later pass finds it in its cache."""
    return Buffer(tensor.name, shape, tensor.dtype, scope, origin, skewed)


def lower_root(
    plan: Plan, stage: Definition, target: Target, buffers: dict[Tensor, Buffer]
) -> tuple[list[Block], list[Block]]:
    """For a stage that is placed in no other: the nests that precede all scans around it, and then
    its packs and its own."""
    if words := word_view(plan, stage, buffers):
        buffers[stage.writes] = words
        return [], []
    if stage.writes not in buffers:
        buffers[stage.writes] = buffer_for(plan, stage, "shared")
    lowering = StageLowering(plan, stage, target, buffers)
    block = lowering.build()
    return lowering.ahead, [*lowering.before, block]


class StageLowering:
    """One stage, with everything that is computed inside it.

    `buffers` says where each tensor lives. `before` collects the packs that precede the stage, and
    `ahead` those that precede the scans around it.
    """

    def __init__(
        self,
        plan: Plan,
        stage: Definition,
        target: Target,
        buffers: dict[Tensor, Buffer],
        forked: bool = False,
    ) -> None:
        self.plan, self.stage, self.target, self.buffers = plan, stage, target, buffers
        self.loops = plan.loops[stage.key]
        geometry = plan.nest(stage.key)
        self.axes = geometry.axes
        self.guards, self.term_guards = geometry.guards, geometry.term_guards
        self.vars = geometry.loops
        self.forked = forked
        self.before: list[Block] = []
        self.ahead: list[Block] = []
        self.packed: dict[Expr, Expr] = {}
        self.filled: set[Buffer] = set()  # Packs that have zeros beyond a dynamic edge

        self.lanes = plan.flow.lanes(stage, target)
        self.tile = matrix_tile(plan, stage, target)
        self.levels = self._levels()

    def build(self) -> Block:
        stage = self.stage
        if any(level.extent == 0 and not level.reduces for level in self.levels):
            return ()
        if stage.sweep:
            return self._around_sweep(stage.sweep)
        self._place_buffers()
        if stage.is_update:
            return self._update(Update.of(stage.body))
        body = transform(stage.body, lambda x: x, self.packed.get) if self.packed else stage.body
        term = self._flat(body)
        target = self._flat(load(stage.writes, stage.store), expand=False)
        assert isinstance(target, Load)
        hints = self._hints()

        marker = load(buffer_of(stage.tensor, (), "register"), ())
        epilogue = self._flat(stage.epilogue_for(marker, {}))
        finish = functools.partial(swapped, epilogue, marker)
        if stage.tensor.reducer is None:
            return elementwise(self.levels, self.guards, hints, target, finish(term))
        depth = self.loops.tile_depth
        inside = self.levels[depth:]
        reduction = Reduction(
            inside,
            stage.tensor.reducer,
            term,
            (*self.term_guards, *self._skips()),
            hints,
            target,
            finish,
            self._scope(depth),
            filled=frozenset(self.filled),
        )
        if stage.only_if is not None:
            rest = nest(self.levels[1:depth], self.guards, reduction.build, inside)
            tested = only_if(self._flat(stage.only_if), rest)
            return nest(self.levels[:1], (), lambda _: tested, self.levels[1:])
        if isinstance(tile := self.tile, MatrixTile):
            return on_tiles(reduction, tile, self.levels, self.guards, self.target, self.lanes)
        block = nest(self.levels[:depth], self.guards, reduction.build, inside)
        nothing = identity(stage.tensor.reducer, term.dtype)
        if (switch := _argument_test(term, nothing)) is None:
            return block
        spatial = [level for level in self.levels if not level.reduces]
        return [If(switch, block, elementwise(spatial, self.guards, (), target, finish(nothing)))]

    def _update(self, update: Update) -> Block:
        target, value, checks = guarded_change(update, self.stage.writes)
        place = self._flat(target)
        assert isinstance(place, Load)
        return update_nest(
            self.levels,
            (*self.guards, *self.term_guards),
            Store(place, self._flat(value), self._flat(update.when)),
            [self._flat(check) for check in checks],
        )

    def _skips(self) -> Guards:
        """Guards that fail only where the stage's own do for a whole register tile."""
        tile = {level.var for level in self.levels if level.static and level.extent != 1}
        parts = (skip.substitute(self.axes).partition(tile) for skip in self.stage.skips)
        ends = ((outer, bounds(within)[1]) for outer, within in parts)
        return undecided(outer + int(most) for outer, most in ends if math.isfinite(most))

    def _around_sweep(self, sweep: Sweep) -> Block:
        def expand(expr: Expr) -> Expr:
            return decide(self.plan.flow.expand(expr))

        def flatten(expr: Expr, values: dict[Var, Index]) -> Expr:
            return self._flatten(substitute(expr, values), self.axes)

        inner = tuple(g for g in self.guards if not g.vars.isdisjoint((sweep.row, sweep.column)))
        outer = tuple(guard for guard in self.guards if guard not in inner)

        def around(levels: Sequence[Level], body: Block) -> Block:
            return nest(levels, outer, lambda left: when(holds(left), lambda: body))

        scope = self._scope(len(self.levels))
        context = SweepContext(self.stage, sweep, self.target, scope, expand, flatten)
        if not sweep.parts:
            return around(self.levels, wide_sweep(context).build(inner))
        forks = (
            "parallel" in self.loops.marks.values() and not self.forked and self.target.threads > 1
        )
        narrow = NarrowSweep(context._replace(scope="thread" if forks else self._scope(0)))
        loops = [level.var for level in self.levels]
        first, second = narrow.build(loops, self._scope(0), inner)
        levels = [Level(var, "parallel" if forks else "serial") for var in (*loops, narrow.part)]
        return [*around(levels, first), *around(levels[:-1], second)]

    def _levels(self) -> list[Level]:
        levels: list[Level] = []
        copies, forked = 1, self.forked or self.target.threads == 1
        # A loop of one turn needs no threads, but must not split the parallel region around it.
        wide = [
            position
            for position, (loop, var) in enumerate(self.vars.items())
            if self.loops.marks.get(loop) == "parallel" and var.extent != 1
        ]
        region = range(min(wide, default=0), max(wide, default=-1) + 1)
        tile = self.loops.tile_depth
        for position, (loop, var) in enumerate(self.vars.items()):
            level, mark = Level(var), self.loops.marks.get(loop)
            hosts = loop in self.loops.packs.values() or self._has_attached(loop)
            # A parallel region cannot go on inside the accumulator tile.
            forked |= position == tile and any(x.kind == "parallel" for x in levels)
            if mark == "vectorize":
                levels = self._in_strips(levels, var) or levels + self._vector_levels(var)
                continue
            if position in region and (mark == "parallel" or level.extent == 1) and not forked:
                level = Level(var, "parallel", grain=self.loops.grain)
            elif not hosts and (mark == "unroll" or level.extent == 1) and _fits(level, copies):
                level = Level(var, "unroll")
                copies *= level.copies
            levels.append(level)
            # Only adjacent parallel loops make one region.
            if any(x.kind == "parallel" for x in levels) and (hosts or level.kind != "parallel"):
                forked = True
        return levels

    def _vector_levels(self, var: Var) -> list[Level]:
        extent = Level(var).extent
        if isinstance(extent, int) and extent <= MOST_VECTORS * self.lanes:
            return [vector_level(var, self.lanes)]
        return self._split_vector(var, 4 * self.lanes)

    def _in_strips(self, levels: list[Level], var: Var) -> list[Level] | None:
        """for k, i, j  ->  for strip, k, i, j

        A tile that outgrows the registers would spill at every term. Each of its strips fits.
        """
        if isinstance(self.tile, MatrixTile):
            return None
        hosts = [*self.loops.packs.values(), *(x for x in self.vars if self._has_attached(x))]
        start = len(levels)
        for position in reversed(range(max(map(self.loops.depth, hosts), default=0), start)):
            if levels[position].reduces:
                start = position
            elif not levels[position].static:
                break
        if start == len(levels) or var.kind == "reduce" or not isinstance(var.extent, int):
            return None
        rows = math.prod(level.copies for level in levels[start:] if not level.reduces)
        vectors, registers = -(-var.extent // self.lanes), self.target.registers
        fitting = (registers - 1) // (rows + 1)  # Beside a row of one operand, and a broadcast.
        if rows * vectors <= registers or not 0 < fitting < vectors:
            return None
        strips = -(-vectors // fitting)
        strip, vector = self._split_vector(var, -(-vectors // strips) * self.lanes)
        return [*levels[:start], strip, *levels[start:], vector]

    def _has_attached(self, loop: str) -> bool:
        return bool(self.plan.attached(self.stage.key, loop))

    def _split_vector(self, var: Var, step: int) -> list[Level]:
        extent = Level(var).extent
        outer, inner = (
            Var(var.name, ceil_div(extent, step), var.kind),
            Var(var.name, step, var.kind),
        )
        values = {var: outer.index * step + inner.index}
        edge = (extent - 1 - var.index,)
        self.axes = {axis: index.substitute(values) for axis, index in self.axes.items()}
        self.guards, self.term_guards = (
            undecided(guard.substitute(values) for guard in (*guards, *(edge if own else ())))
            for guards, own in (
                (self.guards, var.kind != "reduce"),
                (self.term_guards, var.kind == "reduce"),
            )
        )
        return [Level(outer), vector_level(inner, self.lanes)]

    def _is_forked(self, depth: int) -> bool:
        return self.forked or any(level.kind == "parallel" for level in self.levels[:depth])

    def _scope(self, depth: int) -> Scope:
        return "thread" if self._is_forked(depth) else "shared"

    def _place_buffers(self) -> None:
        """Put at the head of each loop the stages computed there, then the packs."""
        in_output = overwritten(self.plan, self.stage)
        for depth, loop in enumerate((None, *self.loops.order)):
            head: list[Statement] = []
            producers = self.plan.attached(self.stage.key, loop) if loop else ()
            for producer in producers:
                if (known := self.buffers.get(producer.writes)) and known.of:
                    continue
                self.buffers[producer.writes] = (
                    self.buffers[self.stage.writes]
                    if producer is in_output
                    else buffer_for(self.plan, producer, self._scope(depth))
                )
                inner = StageLowering(
                    self.plan, producer, self.target, self.buffers, self._is_forked(depth)
                )
                block = inner.build()
                head += [*(statement for pack in inner.before for statement in pack), *block]
                self.ahead += inner.ahead
            for slot in (slot for slot, at in self.loops.packs.items() if at == loop):
                is_ahead = self.plan.packs_ahead(self.stage.key, slot)
                fill = self._pack(self.stage.operands[slot], depth, is_ahead)
                if loop is None:
                    (self.ahead if is_ahead else self.before).append(fill)
                else:
                    head += fill
            if head:
                self.levels[depth - 1] = self.levels[depth - 1]._replace(head=head)

    def _pack(self, operand: Load, depth: int, is_ahead: bool) -> Block:
        """The loops round up, so the copy is guarded by the operand's own edges."""
        tensor: Tensor = operand.source
        placed = substitute(operand, self.axes)
        assert isinstance(placed, Load)
        indices = [decide(index) for index in placed.indices]
        used = frozenset().union(*(index.vars for index in indices))
        around = map(Level, self.plan.enclosing(self.stage.key) if is_ahead else ())
        levels = [x for x in (*around, *self.levels[depth:]) if x.var in used]
        layout, scope = (
            self._layout(tensor, levels, depth),
            "shared" if is_ahead else self._scope(depth),
        )
        if layout.back:
            indices = [decide(substitute(index, layout.back)) for index in indices]

        own = tuple(Var("i", size) for size in tensor.shape)
        element = decide(self.plan.flow.expand(load(tensor, tuple(var.index for var in own))))
        positions = {v: i for v, i in zip(own, indices, strict=True) if isinstance(i, Index)}
        edges = edge_guards(indices, tensor.shape)

        shape = tuple(Level(var).extent for var in layout.loops)
        buffer = Buffer(f"{tensor.name}_packed", shape, tensor.dtype, scope)
        self.packed[operand] = buffer.at(layout.place)
        value, last = self._flatten(element, positions, clip=True), self.levels[-1]
        ragged = tuple(x for x in edges if last.var in x.vars and is_dynamic(x))
        in_vectors = last.lane and not last.reduces and not isinstance(self.tile, MatrixTile)
        if ragged and in_vectors and self.stage.tensor.reducer:
            self.filled.add(buffer)
            value = op("where", holds(ragged), value, const(0, value.dtype))
            edges = tuple(x for x in edges if x not in ragged)
        return copy_nest(
            layout.loops,
            buffer.at([var.index for var in layout.loops]),
            value,
            edges,
            self.lanes,
            self.target.threads > 1 and scope == "shared",
        )

    def _layout(self, tensor: Tensor, levels: list[Level], depth: int) -> PackLayout:
        if depth or not tensor.constant or not self.plan.flow.workload.dims:
            return PackLayout.of(levels)
        return unblocked(levels, self.loops, self.vars, self.plan.extents(self.stage.key))

    def _hints(self) -> Block:
        hints: list[Statement] = []
        for slot, loop, distance in self.loops.prefetches:
            operand, var = self.stage.operands[slot], self.vars[loop]
            flat = self._flat(self.packed.get(operand, operand))
            spread = spread_hints(self.packed.get(operand, flat), self.levels, var, distance)
            hints += spread or plain_hints(flat, var, distance)
        return hints

    def _flat(self, expr: Expr, expand: bool = True) -> Expr:
        # Deciding before substituting uses the axes' true extents, which the loops overshoot.
        opened = decide(self.plan.flow.expand(expr)) if expand else expr
        return self._flatten(opened, self.axes)

    def _flatten(self, expr: Expr, axes: Mapping[Var, Index], clip: bool = False) -> Expr:
        return flattened(expr, axes, self.buffers, clip)


def _argument_test(term: Expr, nothing: Expr) -> Expr | None:
    """A condition on the arguments alone, without which every term is `nothing`."""
    match term:
        case Op("where", (condition, _, otherwise)) if otherwise is nothing and not condition.vars:
            sources = {read.source.scope for read in loads(condition)}
            return condition if sources == {"argument"} else None
    return None


def _fits(level: Level, copies: int) -> bool:
    """A stage's box, and with it a loop, may have grown since the loop was marked to unroll."""
    return isinstance(level.extent, int) and copies * level.extent <= MAX_UNROLLED
