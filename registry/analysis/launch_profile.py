"""What each launch of a GPU plan will do, in numbers, without lowering it.

The analytic estimate and the learned cost model both read this.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from registry.analysis.operations import operations
from registry.schedule.flow import Definition, Sweep
from registry.schedule.launch import (
    Geometry,
    geometry,
    packed_loops,
    roots,
    shared_bytes,
    size_of,
    tile_bytes,
)
from registry.schedule.loops import THREAD_AXES
from registry.schedule.plan import Plan
from registry.schedule.sweep_tile import sweep_tile
from registry.schedule.warp_tile import warp_tile
from registry.target.gpu import VECTOR_BYTES, WARP
from registry.target.instructions import DEPTH_BYTES
from registry.workload.scalar.decide import decide
from registry.workload.scalar.dtypes import ITEM_BYTES
from registry.workload.scalar.expr import Expr, Load, load, loads
from registry.workload.scalar.index import Index, Var, evaluate

SECTOR = 32  # Bytes that global memory moves at a time.
_WAVEFRONT = 128  # Bytes that shared memory serves at a time.
_BASE_REGISTERS = 28
_LOOP_STEP = 3
_LOADS_IN_FLIGHT = 4  # The compiler unrolls a plain loop this often.
# What one step of the tensor cores costs for each accumulator, in slots of a warp's scheduler.
_TENSOR_ISSUES = {"mma": 6.0, "wgmma": 4.0}

Numbers = npt.NDArray[np.int64]


@dataclass
class LaunchProfile:
    """Counts are for one warp, from its start to its end. A `constant` launch runs in `prepare`."""

    constant: bool
    blocks: int
    threads: int
    shared_bytes: int
    distinct_bytes: int  # Of global memory, for the whole launch.
    accumulators: int = 0
    registers: float = _BASE_REGISTERS
    arithmetic: float = 0
    accesses: float = 0  # Instructions that read or write memory.
    wavefronts: float = 0
    sectors: float = 0
    waits: float = 0  # For global memory, with nothing else to do.
    barriers: float = 0
    shuffles: float = 0

    @property
    def warps(self) -> int:
        return -(-self.threads // WARP)


def profile(plan: Plan) -> list[LaunchProfile]:
    """Every launch, in running order. The workload's dimensions must be bound."""
    _ = plan.flow.workload.sizes  # Refuses a dynamic workload, and says how to bind it.
    return [_launch(plan, geometry(plan, r)) for r in roots(plan) if 0 not in r.tensor.shape]


def _launch(plan: Plan, launch: Geometry) -> LaunchProfile:
    root, flow = launch.stages[0], plan.flow
    read = {r.source for stage in launch.stages for r in flow.reads(stage)}
    read -= {stage.writes for stage in launch.stages}
    totals = LaunchProfile(
        constant=not flow.is_output(root) and all(tensor.constant for tensor in read),
        blocks=math.prod(launch.grid),
        threads=launch.threads,
        shared_bytes=shared_bytes(plan, launch),
        distinct_bytes=sum(tensor.static_bytes for tensor in (*read, root.writes)),
    )
    if plan.loops[root.key].core:
        _count_warp_tile(plan, root, totals)
    elif root.sweep:
        _count_sweep(root.sweep, ITEM_BYTES[root.body.dtype], totals)
    for stage in launch.stages:
        if 0 not in stage.tensor.extents and not (stage.sweep or plan.loops[stage.key].core):
            _Counter(plan, stage, launch, totals).count()
    return totals


def _count_warp_tile(plan: Plan, stage: Definition, totals: LaunchProfile) -> None:
    tile, loops, extents = warp_tile(plan, stage), plan.loops[stage.key], plan.extents(stage.key)
    rounds = (x for x in loops.order[: loops.tile_depth] if not loops.is_bound(x))
    slices = math.prod(size_of(extents[x]) for x in (*rounds, *tile.outer))
    steps = slices * tile.depth * tile.item_bytes / DEPTH_BYTES
    warps = tile.core.threads // WARP
    read = (tile.rows.size + tile.columns.size) * DEPTH_BYTES / warps
    copied = slices * tile.slice_bytes / totals.warps
    ahead = max((p.distance for p in loops.prefetches), default=0)
    finish = operations(stage.epilogue) if stage.epilogue else 0
    totals.accumulators = tile.accumulators
    totals.registers += tile.accumulators + (0 if tile.core.reads_shared else 2 * read / 128)
    totals.shared_bytes *= 1 + ahead + (ahead and tile.core.reads_shared)
    totals.arithmetic = tile.accumulators * (steps * _TENSOR_ISSUES[tile.core.name] + finish)
    totals.accesses = copied / (WARP * VECTOR_BYTES) + tile.accumulators / 2
    totals.wavefronts = (steps * read + copied) / _WAVEFRONT
    totals.sectors = copied / SECTOR + tile.accumulators * 4
    totals.barriers = slices * (1 if ahead else 2)
    totals.waits = 1 + slices / (1 + 2 * ahead)


def _count_sweep(sweep: Sweep, item_bytes: int, totals: LaunchProfile) -> None:
    tile = sweep_tile(sweep)
    blocks = -(-size_of(sweep.key.extent) // tile.keys)
    scores, columns = tile.rows * tile.keys // tile.width, tile.columns // tile.width
    products = scores * tile.inner + tile.rows * columns * tile.keys
    reads = (tile.rows + scores / tile.rows) * tile.inner + (tile.rows + columns) * tile.keys
    totals.accumulators = tile.accumulators
    totals.registers += 2 * tile.accumulators
    totals.arithmetic = blocks * (products + scores * (operations(sweep.score) + 16))
    totals.accesses, totals.wavefronts = blocks * reads / 4, blocks * reads / 2
    copied = blocks * tile.keys * (tile.inner + tile.columns) * item_bytes
    totals.sectors = copied / SECTOR / totals.warps
    totals.shuffles = blocks * tile.rows * math.log2(tile.width)
    totals.barriers, totals.waits = 2 * blocks, 1 + blocks / 3


class _Counter:
    """Adds one stage to its launch's totals."""

    def __init__(self, plan: Plan, stage: Definition, launch: Geometry, totals: LaunchProfile):
        self.plan, self.stage, self.launch, self.totals = plan, stage, launch, totals
        self.loops, self.nest = plan.loops[stage.key], plan.nest(stage.key)
        self.marks = {var: self.loops.marks.get(x) for x, var in self.nest.loops.items()}
        self.runs = math.prod(self._trips(host, at) for host, at in plan.hosts(stage.key))

    def count(self) -> None:
        stage, flow, totals = self.stage, self.plan.flow, self.totals
        threaded = any(mark in THREAD_AXES for mark in self.marks.values())
        if self.loops.attach and not threaded:
            host, loop = self.loops.attach
            operands = flow.stages[host].operands
            slots = [n for n, read in enumerate(operands) if read.source is stage.writes]
            loops = list(self.marks)
            self._fetch(loops, flow.expand(stage.body), self.runs, self._ahead(host, loop, slots))
            return

        own = [var for var, mark in self.marks.items() if mark in (None, "unroll", "vectorize")]
        spatial = [var for var in own if var.kind != "reduce"]
        for slot, operand in enumerate(stage.operands):
            value = decide(flow.expand(operand))
            if (at := self.loops.packs.get(slot)) is not None:
                packed = packed_loops(self.plan, stage, slot, at)
                runs = self.runs * self._trips(stage.key, at)
                self._fetch(packed, value, runs, self._ahead(stage.key, at, [slot]))
                self._access(operand, own, packed=True)
            else:
                totals.arithmetic += self.runs * _volume(own) * operations(value)
                for read in loads(value):
                    self._access(read, own)
        for read in (load(stage.writes, stage.store), *flow.epilogue_reads(stage)):
            self._access(read, spatial, waits=False)

        serial = _volume([var for var in own if self.marks[var] is None])
        work = _volume(own) * max(operations(stage.body), 1) + serial * _LOOP_STEP
        work += _volume(spatial) * (operations(stage.epilogue) if stage.epilogue else 0)
        totals.arithmetic += self.runs * work
        held = tile_bytes(self.plan, stage) // 4
        totals.accumulators = max(totals.accumulators, held)
        totals.registers += held + 4 * math.sqrt(held)
        if any(var.kind == "reduce" and mark in THREAD_AXES for var, mark in self.marks.items()):
            folds, width = self.runs * _volume(spatial), self.launch.block[0]
            totals.shuffles += folds * math.log2(min(width, WARP))
            totals.barriers += self.runs * (width > WARP)
        totals.barriers += self.runs * bool(self.loops.attach)

    def _trips(self, key: str, at: str) -> int:
        loops, extents = self.plan.loops[key], self.plan.extents(key)
        around = loops.order[: loops.depth(at)]
        return math.prod(size_of(extents[x]) for x in around if not loops.is_bound(x))

    def _ahead(self, key: str, at: str, slots: Sequence[int]) -> int:
        asked = (p for p in self.plan.loops[key].prefetches if p.slot in slots and p.loop == at)
        return max((p.distance for p in asked), default=0)

    def _fetch(self, loops: Sequence[Var], value: Expr, runs: int, ahead: int) -> None:
        """The block's threads take the loops' iterations in turn, in the order of memory."""
        totals, elements = self.totals, _volume(loops)
        rounds = -(-elements // totals.threads)
        reads = [read for read in loads(value) if not self._is_shared(read)]
        for read in reads:
            steps = {var: self._step(read, var) for var in loops if size_of(var.extent) > 1}
            moving = sorted((var for var in steps if steps[var]), key=steps.__getitem__)
            run = 1
            for var in moving:
                run *= size_of(var.extent) if steps[var] == run else 1
            pieces = _volume(moving) / run * -(-run * ITEM_BYTES[read.dtype] // SECTOR)
            totals.sectors += runs * pieces / totals.warps
            totals.accesses += runs * rounds / math.gcd(run, 4)
        totals.accesses += runs * rounds
        totals.wavefronts += runs * rounds
        totals.arithmetic += runs * rounds * (operations(value) + 1)
        totals.barriers += runs * (0.5 if ahead else 1)
        totals.waits += 0.5 * (1 + 0.1 * runs / ahead if ahead else runs) * bool(reads)
        totals.registers += min(rounds, WARP) * (ahead == 1)
        totals.shared_bytes += ahead * elements * ITEM_BYTES[value.dtype]

    def _access(
        self, access: Load, loops: Sequence[Var], packed: bool = False, waits: bool = True
    ) -> None:
        """Unrolled loops that leave the address alone reuse a register."""
        totals, item = self.totals, ITEM_BYTES[access.dtype]
        used = {v for axis, at in self.nest.axes.items() if axis in access.vars for v in at.vars}
        issued = self.runs * _volume([v for v in loops if v in used or self.marks[v] is None])
        lanes = self._offsets(access, self._warp)
        static = [v for v in loops if v in used and self.marks[v] and v.extent != 1]
        if packed or self._is_shared(access):
            # The buffer is laid out so that the innermost unrolled loop is contiguous.
            width = math.gcd(size_of(static[-1].extent), 4) if static else 1
            served = len(np.unique(lanes)) * width * item
            totals.wavefronts += issued / width * -(-served // _WAVEFRONT)
        else:
            vectors = [v for v in static if self.marks[v] == "vectorize"]
            steps = [self._step(access, var) for var in vectors]
            width = math.gcd(size_of(vectors[0].extent), 4) if steps == [1] else 1
            totals.sectors += issued / width * len(np.unique(lanes * item // SECTOR))
            serial = self.runs * _volume([v for v in loops if self.marks[v] is None])
            totals.waits += waits * -(-serial // _LOADS_IN_FLIGHT) / len(self.stage.operands or [0])
        totals.accesses += issued / width

    @functools.cached_property
    def _warp(self) -> dict[Var, Numbers]:
        """The thread-bound loops in the first warp."""
        ranks = np.arange(min(self.launch.threads, WARP))
        places = np.unravel_index(ranks, self.launch.block, order="F")
        along = dict(zip(THREAD_AXES, places, strict=True))
        return {var: along[mark] for var, mark in self.marks.items() if mark in along}

    def _is_shared(self, access: Load) -> bool:
        producer = self.plan.flow.producers.get(access.source)
        return producer is not None and self.plan.loops[producer.key].attach is not None

    def _step(self, access: Load, var: Var) -> int:
        first, second = self._offsets(access, {var: np.arange(2)})
        return abs(int(second - first))

    def _offsets(self, access: Load, loops: Mapping[Var, Numbers]) -> Numbers:
        """Where the access falls for these values of some loops, with the others at 0."""
        axes = {a: evaluate(self.nest.axes[a], loops) for a in access.vars if a in self.nest.axes}
        offsets = np.zeros_like(next(iter(loops.values()), np.arange(1)))
        for index, size in zip(access.indices, access.source.shape, strict=True):
            # An index that comes from data is taken to follow the axes that pick it.
            known = index if isinstance(index, Index) else Index(dict.fromkeys(index.vars, 1))
            offsets = offsets * size + evaluate(known, axes)
        return offsets


def _volume(loops: Sequence[Var]) -> int:
    return math.prod(size_of(var.extent) for var in loops)
