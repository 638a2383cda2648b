"""Turns a stage, with all that is placed in it, into the program of one thread."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from registry.schedule.box import Box
from registry.schedule.flow import Definition, Sweep
from registry.schedule.launch import packed_loops, size_of
from registry.schedule.loops import THREAD_AXES, ravel
from registry.schedule.plan import Plan
from registry.schedule.primitives.nesting import MAX_UNROLLED
from registry.schedule.warp_tile import warp_tile
from registry.target import Target
from registry.target.gpu import capability
from registry.workload import Tensor
from registry.workload.scalar.decide import decide, decide_node
from registry.workload.scalar.dtypes import ITEM_BYTES
from registry.workload.scalar.expr import Expr, Load, load, loads, substitute, transform
from registry.workload.scalar.index import Index, Var, as_index
from registry.workload.scalar.ranges import bounds
from tuner.lower.gpu.fetch import (
    LEAST_COPY_BYTES,
    MOST_ROUNDS_UNROLLED,
    Fetch,
    Lookahead,
    Phases,
    fetch,
    memory_order,
    merge_phases,
    plain_read,
)
from tuner.lower.gpu.nests import MOST_LANES, Loop, common_depth, guarded, uniform
from tuner.lower.gpu.places import IN_BLOCK, Place, contiguous_side, shared_place, with_overshoot
from tuner.lower.gpu.reduction import Reduction
from tuner.lower.gpu.sweep import GpuSweep
from tuner.lower.gpu.tensor_cores import TensorProduct
from tuner.lower.gpu.threads import Threads
from tuner.lower.ir import Block, Buffer
from tuner.lower.levels import only_if
from tuner.lower.sweep.softmax import SweepContext


class LaunchContext(NamedTuple):
    """What the stages of a launch share. Buffers in shared memory are padded only if `may_pad`,
    and no copy runs further ahead than `most_ahead`."""

    plan: Plan
    threads: Threads
    places: dict[Tensor, Place]
    target: Target
    may_pad: bool
    most_ahead: int

    @property
    def copies_in_background(self) -> bool:
        return capability(self.target.arch) >= 80


class ThreadProgram:
    def __init__(self, context: LaunchContext, stage: Definition) -> None:
        self.context, self.stage = context, stage
        self.plan, self.threads = context.plan, context.threads
        self.state, self.nest = self.plan.loops[stage.key], self.plan.nest(stage.key)
        self.packed: dict[Expr, Expr] = {}
        # The stage's loops in the thread's own variables, and the guards that this adds.
        self.values: dict[Var, Index] = {}
        self.guards, self.term_guards = list(self.nest.guards), list(self.nest.term_guards)

    def build(self) -> Block:
        stage = self.stage
        loops = self._loops()
        outside, inside = loops[: self.state.tile_depth], loops[self.state.tile_depth :]
        if stage.sweep:
            return uniform(loops, self._sweep(stage.sweep))
        if self.state.core:
            return uniform(outside, self._on_tensor_cores(inside))
        if any(mark in THREAD_AXES for mark in self.state.marks.values()) or not self.state.attach:
            self._bind()
        else:
            outside = self._share(outside, inside)
        last = inside or outside
        if last and last[-1].kind == "vectorize":
            last[-1:] = self._vectorize(last[-1].var)

        target, term = self._target(), self._flat(stage.body)
        guards, term_guards = (
            tuple(guard.substitute(self.values) for guard in group)
            for group in (self.guards, self.term_guards)
        )
        if stage.tensor.reducer is None:
            common = common_depth(outside)
            own = guarded(outside[common:], guards, target, self._finish(term))
            return uniform(outside[:common], own)
        reducer = stage.tensor.reducer
        reduction = Reduction(
            inside, reducer, term, guards, term_guards, target, self._finish, self.threads
        )
        block = uniform(outside, reduction.build())
        return block if stage.only_if is None else only_if(self._flat(stage.only_if), block)

    @property
    def is_fetch(self) -> bool:
        """Whether the compiler is free to order the loops and deal them out."""
        state = self.state
        hosts = any(self.plan.attached(self.stage.key, loop) for loop in state.order)
        bound = any(map(state.is_bound, state.order))
        return not (self.stage.tensor.reducer or hosts or bound or state.packs)

    def fetched(self) -> Expr:
        return self._finish(self._flat(self.stage.body))

    def as_fetch(self) -> Fetch:
        loops = list(self.nest.loops.values())
        return Fetch(loops, self._target(), self.fetched(), self.nest.guards)

    def _sweep(self, sweep: Sweep) -> Block:
        def flatten(expr: Expr, values: dict[Var, Index]) -> Expr:
            return self._addressed(substitute(substitute(expr, values), self.nest.axes))

        context, expand = self.context, self.plan.flow.expand
        own = SweepContext(self.stage, sweep, context.target, IN_BLOCK, expand, flatten)
        copying = context.most_ahead > 0, context.copies_in_background
        return GpuSweep(own, self.threads, self.nest.guards, *copying).build()

    def _on_tensor_cores(self, inside: Sequence[Loop]) -> Block:
        tile, variables, axes = warp_tile(self.plan, self.stage), self.nest.loops, self.threads.axes
        outer = [x for x in inside if x.var in map(variables.get, tile.outer)]
        warps = {variables[x]: axes[at].index for x, at in self.state.marks.items() if at in axes}
        ahead = self._ahead(tile.outer[-1]) if tile.outer else None
        parts = self.threads, warps, self._flat, self._target(), self._finish
        return TensorProduct(tile, self.nest, outer, ahead, *parts).build()

    def _loops(self) -> list[Loop]:
        loops, copies = [], 1
        for handle, var in self.nest.loops.items():
            mark, loop = self.state.marks.get(handle), Loop(var)
            if self.state.is_bound(handle):
                loop = Loop(var, "parallel")
            elif mark == "vectorize":
                loop = Loop(var, "vectorize")
            elif mark == "unroll" and copies * loop.extent <= MAX_UNROLLED:
                loop, copies = Loop(var, "unroll"), copies * loop.extent
            steps = [self._produce(p, handle) for p in self.plan.attached(self.stage.key, handle)]
            steps += [self._pack(n, handle) for n, at in self.state.packs.items() if at == handle]
            before, head, after, _ = merge_phases(steps, self._ahead(handle))
            loops.append(loop._replace(before=before, head=[*head, *after]))
        return loops

    def _bind(self) -> None:
        """Threads beyond a bound loop's extent sit out, as do those along an axis with no loop."""
        bound = {mark: self.nest.loops[loop] for loop, mark in self.state.marks.items()}
        for axis, thread in self.threads.axes.items():
            var = bound.get(axis, Var("idle", 1))
            self.values[var] = thread.index
            guards = self.term_guards if var.kind == "reduce" else self.guards
            guards.append(size_of(var.extent) - 1 - thread.index)

    def _share(self, outside: list[Loop], inside: list[Loop]) -> list[Loop]:
        """Deal out the plain spatial loops of a placed stage that binds none itself."""
        common = len(outside) if common_depth(inside) else common_depth(outside)
        dealt = [loop for loop in outside[common:] if loop.kind == "serial"]
        rounds, values, in_range = self.threads.share([loop.var for loop in dealt])
        self.values |= values
        self.guards.append(in_range)
        return [*outside[:common], Loop(rounds), *(x for x in outside[common:] if x not in dealt)]

    def _vectorize(self, var: Var) -> list[Loop]:
        extent = size_of(var.extent)
        width = math.gcd(extent, MOST_LANES)
        outer, lane = Var(var.name, extent // width, var.kind), Var("lane", width, var.kind)
        self.values[var] = outer.index * width + lane.index
        vectors = Loop(outer, "unroll" if extent <= MOST_ROUNDS_UNROLLED else "serial")
        return [vectors, Loop(lane, "vectorize" if width > 1 else "unroll")]

    def _produce(self, producer: Definition, handle: str) -> Phases:
        inner, box = ThreadProgram(self.context, producer), self.plan.box(producer.key)
        reads = [
            [decide(substitute(index, self.nest.axes)) for index in read.indices]
            for read in loads(self.plan.flow.expand(self.stage.body))
            if read.source is producer.writes
        ]
        sources = (self.context.places.get(r.source) for r in self.plan.flow.reads(producer))
        from_global = all(place and place.buffer.scope != IN_BLOCK for place in sources)
        slots = [n for n, read in enumerate(self.stage.operands) if read.source is producer.writes]
        ahead, background = None, False
        if inner.is_fetch and from_global:
            alone = len(self.plan.flow.consumers(producer)) == 1
            ahead, background = self._copying(slots, handle, box, inner.fetched(), alone)

        last, may_pad = contiguous_side(reads, self._neighbours()), self.context.may_pad
        transposed = last is not None and any(size != 1 for size in box.shape[last + 1 :])
        box = with_overshoot(box, reads) if may_pad else box
        self.context.places[producer.writes] = shared_place(
            producer.name, producer.writes.dtype, box, last, may_pad and transposed, *_ring(ahead)
        )
        if inner.is_fetch:
            return fetch(inner.as_fetch(), self.threads, ahead, background)
        return Phases(head=inner.build())

    def _pack(self, slot: int, handle: str) -> Phases:
        """A row for each step of the reduction. The copy is guarded by the operand's own edges."""
        operand = self.stage.operands[slot]
        tensor: Tensor = operand.source
        indices = [i.substitute(self.nest.axes) for i in operand.indices if isinstance(i, Index)]
        own = [Var("i", size) for size in tensor.shape]
        element = decide(self.plan.flow.expand(load(tensor, tuple(var.index for var in own))))
        value = self._addressed(substitute(element, dict(zip(own, indices, strict=True))))
        sides = zip(indices, tensor.shape, strict=True)
        edges = tuple(edge for index, size in sides for edge in (index, size - 1 - index))

        loops = packed_loops(self.plan, self.stage, slot, handle)
        groups = [[var for var in loops if var.kind == kind] for kind in ("reduce", "spatial")]
        box = Box.whole(tuple(math.prod(size_of(v.extent) for v in group) for group in groups))
        transposed = any(var.kind == "reduce" for var in memory_order(loops, value)[-1:])
        ahead, background = self._copying([slot], handle, box, value)
        pad = self.context.may_pad and transposed
        place = shared_place(f"{tensor.name}_packed", tensor.dtype, box, None, pad, *_ring(ahead))
        at = [ravel((var.index, size_of(var.extent)) for var in group) for group in groups]
        self.packed[operand] = target = place.at(at)
        return fetch(Fetch(loops, target, value, edges), self.threads, ahead, background)

    def _ahead(self, handle: str) -> Lookahead | None:
        """The furthest that a prefetch asks for at this loop, and that there is room for."""
        var = self.nest.loops[handle]
        asked = max((p.distance for p in self.state.prefetches if p.loop == handle), default=0)
        count = as_index(var.extent or 0)
        distance = int(min(asked, self.context.most_ahead, bounds(count)[1]))
        runs = var.extent != 1 and not self.state.is_bound(handle)
        return Lookahead(var, count, distance) if distance and runs else None

    def _copying(
        self, slots: Sequence[int], handle: str, box: Box, value: Expr, alone: bool = True
    ) -> tuple[Lookahead | None, bool]:
        """How far ahead a copy is made, and whether in the background rather than in registers."""
        asked = any(p.slot in slots and p.loop == handle for p in self.state.prefetches)
        elements, ahead = math.prod(map(size_of, box.shape)), self._ahead(handle)
        if not (asked and ahead and elements):
            return None, False
        plain = plain_read(value) and ITEM_BYTES[value.dtype] >= LEAST_COPY_BYTES
        if plain and alone and ahead.distance > 1 and self.context.copies_in_background:
            return ahead, True
        small = elements <= MOST_ROUNDS_UNROLLED * self.threads.size
        return ahead._replace(distance=1) if small else None, False

    def _neighbours(self) -> list[Var]:
        """The loops whose steps should be contiguous: the register tile's, then the threads'."""
        state = self.state
        tile = [x for x in state.order[state.tile_depth :] if state.marks.get(x) is not None]
        tile = [x for x in tile if not (state.reduces(x) or state.is_bound(x))]
        tile = tile if self.stage.tensor.reducer else []
        threads = [x for axis in THREAD_AXES for x, mark in state.marks.items() if mark == axis]
        return [self.nest.loops[x] for x in (*reversed(tile), *threads)]

    def _target(self) -> Load:
        placed = substitute(load(self.stage.writes, self.stage.store), self.nest.axes)
        target = self._addressed(substitute(placed, self.values))
        assert isinstance(target, Load)
        return target

    def _finish(self, value: Expr) -> Expr:
        marker = load(Buffer("value", (), value.dtype, "register"), ())
        epilogue = self._flat(self.stage.epilogue_for(marker, {}), packs=False)
        return transform(
            epilogue, lambda node: node, lambda node: value if node is marker else None
        )

    def _flat(self, expr: Expr, packs: bool = True) -> Expr:
        expr = transform(expr, lambda node: node, self.packed.get) if packs else expr
        # Deciding before substituting uses the axes' true extents, which the loops overshoot.
        placed = substitute(decide(self.plan.flow.expand(expr)), self.nest.axes)
        return self._addressed(substitute(placed, self.values))

    def _addressed(self, expr: Expr) -> Expr:
        def visit(node: Expr) -> Expr:
            if isinstance(node, Load) and not isinstance(node.source, Buffer):
                return self.context.places[node.source].at(node.indices)
            return decide_node(node)

        return transform(expr, visit)


def _ring(ahead: Lookahead | None) -> tuple[Var | None, int]:
    return (ahead.turn, ahead.distance + 1) if ahead else (None, 1)
