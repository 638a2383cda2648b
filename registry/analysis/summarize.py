"""Works out each stage's summary without lowering it.

It follows the lowering's policy: the innermost unrolled and vector loops are one straight *tile* of
code, and tails get their own.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from registry.analysis.footprint import dense_walk, extent, stride_along, walk_of
from registry.analysis.operations import Operations, count_operations, count_unrolled, terms
from registry.analysis.summary import Access, Level, Pack, Parallelism, Role, StageSummary, Tile
from registry.analysis.sweep import summarize_sweep
from registry.schedule.box import without_offsets
from registry.schedule.flow import Definition
from registry.schedule.launch import size_of
from registry.schedule.plan import Plan
from registry.target import Target
from registry.workload import Tensor
from registry.workload.scalar.decide import decide
from registry.workload.scalar.dtypes import ITEM_BYTES
from registry.workload.scalar.expr import Expr, Load, loads, substitute
from registry.workload.scalar.index import Index, Var
from registry.workload.scalar.ranges import bounds, simplify

# A longer vector loop is lowered to a serial loop over a few vectors at a time.
MOST_VECTORS, _VECTORS_A_STEP = 32, 4


@functools.lru_cache(maxsize=4)  # The estimate and the search's features both ask.
def summarize(plan: Plan, target: Target) -> list[StageSummary]:
    """Every stage that has loops, in running order. The workload's dimensions must be bound."""
    _ = plan.flow.workload.sizes  # Refuses a dynamic workload, and says how to bind it.
    done: dict[str, StageSummary] = {}
    for stage in reversed(plan.flow.live):  # Hosts come after the stages computed inside them.
        done[stage.key] = _Summarizer(plan, stage, target, done).summary()
    return list(done.values())[::-1]


class _Summarizer:
    def __init__(
        self, plan: Plan, stage: Definition, target: Target, hosts: dict[str, StageSummary]
    ) -> None:
        self.plan, self.stage, self.target = plan, stage, target
        self.loops, self.nest = plan.loops[stage.key], plan.nest(stage.key)
        self.host = hosts[self.loops.attach[0]] if self.loops.attach else None
        outer = plan.enclosing(stage.key)
        self.enclosing = len(outer)
        self.vars = [*outer, *self.nest.loops.values()]
        self.levels = (
            *(self.host.levels[: self.enclosing] if self.host else ()),
            *(
                Level(extent(var), self.loops.marks.get(loop), var.kind == "reduce")
                for loop, var in self.nest.loops.items()
            ),
        )
        self._accesses: dict[object, Access] = {}
        self.runs = float(math.prod(level.extent for level in self.levels[: self.enclosing]))

    def summary(self) -> StageSummary:
        stage, flow, levels = self.stage, self.plan.flow, self.levels
        if stage.sweep:
            return summarize_sweep(stage, levels, self._parallelism(), self.target)
        accesses, packs, body = self._operands()
        if stage.epilogue is not None:
            accesses += [self._access(read, "epilogue") for read in flow.epilogue_reads(stage)]
        accesses.append(self._located(stage.writes, stage.store, "store"))
        epilogue = (
            Operations()
            if stage.epilogue is None
            else count_operations(flow.expand(stage.epilogue))
        )
        reduces = stage.tensor.reducer is not None
        fused = stage.tensor.reducer == "sum" and getattr(stage.body, "op", None) == "mul"
        body = body._replace(arithmetic=body.arithmetic + (reduces and not fused))

        lanes = self._lanes()
        start, held = self._band(lanes)
        tiles = self._tiles(held, lanes)
        accumulators = tiles[0].vectors if reduces else 0
        if reduces and self._is_long(lanes):
            accumulators = accumulators // tiles[0].copies[len(levels) - 1] * _VECTORS_A_STEP
        box = math.prod(map(size_of, self.plan.box(stage.key).shape))
        inside = levels[self.enclosing + self.loops.tile_depth :]
        spills = any(x.reduces and x.extent > 1 for x in levels[self.enclosing : start])
        return StageSummary(
            name=stage.name,
            constant=self._is_constant(),
            reduces=reduces,
            levels=levels,
            enclosing=self.enclosing,
            runs=self.runs,
            outputs=self.runs * box,
            points=self.runs * box * terms(stage),
            body=body,
            epilogue=epilogue,
            lanes=lanes,
            tiles=tiles,
            accumulators=accumulators,
            registers=accumulators + _operand_registers(tiles[0], accesses),
            chain=math.prod(x.extent for d, x in enumerate(levels) if d >= start and d not in held),
            tile_bytes=spills
            * math.prod(x.extent for x in inside if not x.reduces)
            * ITEM_BYTES[stage.tensor.dtype],
            masked=any(min(guard.terms.values(), default=0) > 0 for guard in self.nest.term_guards),
            parallelism=self._parallelism(),
            accesses=tuple(accesses),
            packs=tuple(packs),
            steps=self.host.steps if self.host else size_of(flow.runs(stage)),
        )

    def _is_constant(self) -> bool:
        if self.host is not None:
            return self.host.constant
        flow = self.plan.flow
        reads = flow.reads(self.stage)
        is_repeated = flow.scan_around(self.stage.writes) is not None
        return not (flow.is_output(self.stage) or is_repeated) and all(
            read.source.constant for read in reads
        )

    def _lanes(self) -> int:
        if len(self.levels) == self.enclosing or self.levels[-1].mark != "vectorize":
            return 1
        covering = 1 << max(self.levels[-1].extent - 1, 0).bit_length()
        return min(self.plan.flow.lanes(self.stage, self.target), covering)

    def _is_long(self, lanes: int) -> bool:
        return lanes > 1 and self.levels[-1].extent > MOST_VECTORS * lanes

    def _band(self, lanes: int) -> tuple[int, list[int]]:
        """The depth from which accumulators stay in registers, and the depths of the tile."""
        start, held = len(self.levels), []
        for depth in range(len(self.levels) - 1, self.enclosing - 1, -1):
            level, loop = self.levels[depth], self.loops.order[depth - self.enclosing]
            static = level.mark in ("unroll", "vectorize") or level.extent == 1
            hosts = loop in self.loops.packs.values() or self.plan.attached(self.stage.key, loop)
            if hosts or not (static or level.reduces):
                break
            if level.mark == "vectorize" or not level.reduces:
                held.append(depth)
            if level.reduces:
                start = depth
            elif level.mark == "vectorize" and self._is_long(lanes):
                break
        if start < len(self.levels):
            held = [depth for depth in held if depth >= start]
        return start, held

    def _tiles(self, held: list[int], lanes: int) -> tuple[Tile, ...]:
        """Each guard either thins out the steps, or splits them into full tiles and a tail."""
        steps = float(math.prod(x.extent for d, x in enumerate(self.levels) if d not in held))
        depths = {self.vars[depth]: depth for depth in held}
        versions = [(steps, {depth: self.levels[depth].extent for depth in held})]
        for size, covered, guard in self._overshoots():
            within = {depths[v]: -c for v, c in guard.terms.items() if v in depths}
            span = 1 + sum(step * (self.levels[d].extent - 1) for d, step in within.items())
            full, tail = divmod(size, span)
            cut = {depth: -(-tail // step) for depth, step in within.items()}
            versions = [
                (count * share * span / covered, {d: min(n, most.get(d, n)) for d, n in of.items()})
                for count, of in versions
                for share, most in ((full, {}), (1 if tail else 0, cut))
                if share
            ]
        last = len(self.levels) - 1
        return tuple(
            Tile(count, {d: -(-n // lanes) if d == last else n for d, n in extents.items()})
            for count, extents in versions
        )

    def _overshoots(self) -> list[tuple[int, int, Index]]:
        """For each loop that was rounded up: its true size, the size covered, and its guard."""
        ends = [
            guard
            for guard in (*self.nest.guards, *self.nest.term_guards)
            if guard.const >= 0 and max(guard.terms.values(), default=0) < 0
        ]
        return [
            (guard.const + 1, guard.const + 1 - int(bounds(guard)[0]), guard)
            for guard in ends
            if not any(_implies(other, guard) for other in ends)
        ]

    def _parallelism(self) -> Parallelism:
        forks = [d for d, x in enumerate(self.levels) if x.mark == "parallel" and x.extent > 1]
        if not forks or self.target.threads <= 1:
            return Parallelism()
        first = last = forks[0]
        if self.host is not None and first < self.enclosing:
            return self.host.parallelism
        while last < len(self.levels) and self.levels[last].mark == "parallel":
            last += 1
        tasks = math.prod(level.extent for level in self.levels[first:last])
        tasks *= max(self.stage.sweep.parts, 1) if self.stage.sweep else 1
        work = float(tasks)  # In units of a full task.
        for size, covered, guard in self._overshoots():
            if not guard.vars.isdisjoint(self.vars[first:last]):
                work *= size / covered
        rounds, left = divmod(work, min(self.target.threads, max(tasks // self.loops.grain, 1)))
        regions = math.prod(level.extent for level in self.levels[:first])
        return Parallelism(regions, tasks, work / (rounds + min(left, 1)) if work else 1.0)

    def _operands(self) -> tuple[list[Access], list[Pack], Operations]:
        accesses: list[Access] = []
        packs: list[Pack] = []
        counts = [count_unrolled(self.stage.body, self._unrolled_axes())]
        ahead = {prefetch.slot for prefetch in self.loops.prefetches}
        for slot, operand in enumerate(self.stage.operands):
            value = decide(self.plan.flow.expand(operand))
            reads = [self._access(read, "read", slot in ahead) for read in loads(value)]
            if slot in self.loops.packs:
                access, pack = self._packed(slot, value, reads, slot in ahead)
                accesses.append(access)
                packs.append(pack)
            else:
                accesses += reads
                counts.append(count_operations(value))
        return accesses, packs, Operations(*map(sum, zip(*counts, strict=True)))

    def _unrolled_axes(self) -> tuple[Var, ...]:
        marks = zip(self.stage.axes, self.loops.axes, strict=True)
        return tuple(axis for axis, loop in marks if self.loops.marks.get(loop) == "unroll")

    def _packed(
        self, slot: int, value: Expr, sources: list[Access], prefetched: bool
    ) -> tuple[Access, Pack]:
        operand = self.stage.operands[slot]
        tensor: Tensor = operand.source
        depth = self.enclosing + self.loops.depth(self.loops.packs[slot])
        depth = 0 if self.plan.packs_ahead(self.stage.key, slot) else depth
        indices, item = self._placed(operand.indices), ITEM_BYTES[tensor.dtype]
        used = frozenset[Var]().union(*(index.vars for index in indices))
        path = dense_walk(used, item, self.vars, depth)
        moving = [var for var, moves in zip(self.vars, path.moves, strict=True) if moves]
        shape = list(map(size_of, tensor.shape))
        once = tensor.constant and depth == 0
        pack = Pack(
            name=tensor.name,
            runs=float(math.prod(level.extent for level in self.levels[:depth])),
            elements=path.elements[0],
            item_bytes=item,
            depth=depth,
            stride=stride_along(indices, shape, moving[-1]) if moving else 0,
            constant=once,
            operations=count_operations(value),
            sources=tuple(sources),
        )
        stride = int(any(path.moves[-1:]))
        access = Access(tensor.name, "read", item, stride, path, once, True, depth > 0, prefetched)
        return access, pack

    def _access(self, read: Load, role: Role, prefetched: bool = False) -> Access:
        # The taps of a stencil all walk alike.
        key = (read.source, without_offsets(read.indices), role, prefetched)
        if key not in self._accesses:
            self._accesses[key] = self._located(*key)
        return self._accesses[key]

    def _located(
        self, tensor: Tensor, at: Sequence[Expr], role: Role, prefetched: bool = False
    ) -> Access:
        producer = self.plan.flow.producers.get(tensor)
        extents, outside = tensor.shape, 0
        if producer is not None and self.plan.loops[producer.key].attach is not None:
            extents = self.plan.box(producer.key).shape
            outside = len(self.plan.enclosing(producer.key))
        shape, item = list(map(size_of, extents)), ITEM_BYTES[tensor.dtype]
        indices = self._placed(at)
        stride = stride_along(indices, shape, self.vars[-1]) if self.vars else 0
        path = walk_of(indices, shape, item, self.vars, outside)
        return Access(
            tensor.name, role, item, stride, path, tensor.constant, False, outside > 0, prefetched
        )

    def _placed(self, indices: Sequence[Expr]) -> list[Expr]:
        return [_in_loops(index, self.nest.axes) for index in indices]


def _operand_registers(tile: Tile, accesses: list[Access]) -> int:
    """One operand streams through a register while the others' values are held."""
    counts = [tile.accesses(access) for access in accesses if access.role == "read"]
    return sum(counts) - max(counts, default=0) + 1


def _in_loops(index: Expr, axes: dict[Var, Index]) -> Expr:
    if not isinstance(index, Index):
        return substitute(index, axes)
    axis = index.var
    return axes.get(axis, index) if axis is not None else simplify(index.substitute(axes))


def _implies(fine: Index, coarse: Index) -> bool:
    """Whether `coarse` only counts the tiles of the loop whose elements `fine` counts."""
    if not coarse.terms.keys() < fine.terms.keys():
        return False
    scale = min(fine.terms[term] / count for term, count in coarse.terms.items())
    return fine.const < (coarse.const + 1) * scale
