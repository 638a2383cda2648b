"""An analytic estimate of a schedule's time, by which sharing ranks schedules without running them.

It models a generic out-of-order core in cycles. Only ratios between estimates are used, so the
constants need to be right for no one CPU.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

from registry.analysis.gpu_estimate import estimate_launches
from registry.analysis.launch_profile import profile
from registry.analysis.summarize import summarize
from registry.analysis.summary import Access, Pack, StageSummary, Tile
from registry.schedule import Schedule
from registry.target import Target
from registry.target.cpu import LATENCY, PARALLEL_COPY_BYTES, VECTOR_PORTS
from registry.target.instructions import TILE_SIDE

_HERTZ = 3e9
_CALL = 1000
_REGION = 3000  # Waking the threads, and waiting for the last.
_TASK = 40
_LOAD_PORTS = 2
_ISSUE_WIDTH = 4
_WINDOW = 16  # Steps over which the core overlaps one accumulation with the next.
_LOOP_ENTRY = 12
_RESTART = 4
_SPILL = 1.5
_THROUGH_MEMORY = 3  # For each row of an AMX tile, which must be stored before it can be read.
_MOST_SHUFFLED_STRIDE = 4
# Bytes a cycle that one core draws from L2, L3 and memory.
_BANDWIDTHS = (40.0, 16.0, 6.0)
# The times to compute and to fetch are joined by a p-norm: the shorter mostly hides in the longer.
_OVERLAP, _OVERLAP_IF_PREFETCHED = 2.5, 3.5


def estimate(schedule: Schedule) -> float:
    """Roughly the seconds that one call takes, with its constants prepared. Always positive."""
    target = schedule.target
    if target.is_gpu:
        return estimate_launches(profile(schedule.plan), target.limits)
    return estimate_stages(summarize(schedule.plan, target), target)


def estimate_stages(summaries: Iterable[StageSummary], target: Target) -> float:
    stages = [s for s in summaries if not s.constant and s.outputs]
    touched = {a.name: a.walk.bytes[0] for s in stages for a in s.accesses if not a.local}
    resident = sum(touched.values())
    return (_CALL + sum(s.steps * _stage(s, target, resident) for s in stages)) / _HERTZ


def work_cycles(stage: StageSummary, target: Target, resident: int) -> float:
    """Of all threads together, without packing. `resident` bytes compete for the caches."""
    compute = sum(tile.steps * _step(stage, tile, target) for tile in stage.tiles)
    compute += _finishing(stage, target)
    memory = _fetching(stage, target, resident)
    order = _OVERLAP_IF_PREFETCHED if any(a.prefetched for a in stage.accesses) else _OVERLAP
    longer, shorter = max(compute, memory, 1), min(compute, memory)
    return longer * math.pow(1 + (shorter / longer) ** order, 1 / order)


def _stage(stage: StageSummary, target: Target, resident: int) -> float:
    regions, tasks, busy = stage.parallelism
    forks = next((d for d, x in enumerate(stage.levels) if x.mark == "parallel"), 0)
    overhead = regions * (_REGION + _TASK * tasks / busy) if forks >= stage.enclosing else 0
    packing = sum(_packing(stage, pack, target, forks) for pack in stage.packs if not pack.constant)
    return work_cycles(stage, target, resident) / busy + overhead + packing


def _step(stage: StageSummary, tile: Tile, target: Target) -> float:
    """One pass through the tile takes as long as its scarcest resource."""
    vectors = tile.vectors
    reads = [access for access in stage.accesses if access.role == "read"]
    if depth := stage.amx_depth:
        # In a cycle, AMX multiplies one row of a tile or loads one.
        rows = sum(tile.accesses(x) * (depth if x.walk.moves[-1] else 1) for x in reads)
        return max(vectors, rows, TILE_SIDE) / depth
    arithmetic = vectors * (stage.body.instructions + 2 * stage.masked)
    loads = sum(tile.accesses(read) * _load(read, stage.lanes) for read in reads)
    latency = 0.0
    if stage.reduces:
        # A tail is compiled apart, and needs only its own share of the registers.
        needed = stage.registers * vectors / max(stage.tiles[0].vectors, 1)
        loads += max(needed - target.registers, 0) * _SPILL * _LOAD_PORTS
        latency = LATENCY * min(stage.chain / _WINDOW, 1)
    limits = (
        arithmetic / VECTOR_PORTS,
        loads / _LOAD_PORTS,
        (arithmetic + loads + 2) / _ISSUE_WIDTH,
        latency,
    )
    # No core overlaps them perfectly: of two tiles at the arithmetic limit, fewer loads wins.
    return max(limits) + 0.04 * sum(limits) + _RESTART / _steps_in_a_row(stage)


def _steps_in_a_row(stage: StageSummary) -> float:
    """How many steps run before an inner reduction loop ends and starts again."""
    steps = 1
    for level in reversed(stage.levels):
        if level.reduces and level.mark != "vectorize":
            steps *= level.extent
            if level.mark is None and level.extent > 1:
                break
    return steps if steps < stage.chain else math.inf


def _load(access: Access, lanes: int) -> float:
    """The cost of a read, counted in plain loads."""
    if lanes == 1 or access.stride == 0:
        return 1
    if access.stride == 1:
        return 1 if access.packed else 1.3  # Packed vectors never straddle a cache line.
    if access.stride is not None and 1 < access.stride <= _MOST_SHUFFLED_STRIDE:
        return 2.5 * access.stride
    return 2.5 * lanes


def _finishing(stage: StageSummary, target: Target) -> float:
    """What happens outside the reduction: emptying the registers, the epilogue and the store."""
    across = stage.lanes > 1 and stage.levels[-1].reduces
    lanes = 1 if across else stage.lanes
    results = stage.outputs / max(lanes * stage.lane_use, 1)
    cycles = stage.epilogue.instructions / VECTOR_PORTS
    for access in stage.accesses:
        if access.role == "epilogue":
            cycles += _load(access, lanes) / _LOAD_PORTS
        elif access.role == "store":
            cycles += _store(stage, access, lanes)
    if not stage.reduces:
        # The store has a port of its own, so part of it hides behind the body.
        return results * (cycles - 0.5)
    chain = max(stage.chain, 1)
    entries = sum(tile.steps for tile in stage.tiles) / chain
    each = 0.25 + 2 * math.log2(stage.lanes) * across + _THROUGH_MEMORY * bool(stage.amx_depth)
    if stage.tile_bytes:  # Each register is added to a tile in memory, wherever that fits.
        each += 3.5 + 3 * (stage.tile_bytes > target.caches.l1) * (stage.lanes > 1)
        each += 8 * (stage.tile_bytes > target.caches.l2) * (stage.lanes > 1)
    return results * cycles + stage.vectors / chain * each + entries * min(_LOOP_ENTRY, chain)


def _store(stage: StageSummary, access: Access, lanes: int) -> float:
    if lanes == 1 or access.stride == 1:
        return 1
    if access.stride is None:
        return 3 * lanes
    # Vectors across the rows are transposed together, so more of them make longer pieces.
    tile, last = stage.tiles[0], len(stage.levels) - 1
    together = min(tile.vectors / tile.copies.get(last, 1), lanes)
    return math.log2(2 * together) + 2 * lanes / together


def _fetching(stage: StageSummary, target: Target, resident: int) -> float:
    """Cycles to bring in what does not stay in each cache, for all the threads' work together."""
    caches, busy = target.caches, stage.parallelism.busy
    cycles = 0.0
    for capacity, shares, bandwidth in zip(
        (caches.l1, caches.l2, caches.l3 / busy), (1, busy, busy), _BANDWIDTHS, strict=True
    ):
        # Conflicts begin well before a cache is full, so take the mean over two capacities.
        for room in (capacity * 0.55, capacity * 0.95):
            if resident > room * shares or stage.footprints[0] > room * shares:
                cycles += _traffic(stage, room) / bandwidth / 2
    return cycles


def _traffic(stage: StageSummary, room: float) -> float:
    depth, trips = stage.fetching_loop(room)
    total = 0.0
    for access in stage.streams:
        if access.local and access.walk.bytes[0] <= room / 2:
            continue
        runs = trips
        if access.role != "read" and stage.tile_bytes <= room / 2:
            runs = math.prod(level.extent for level in stage.levels[:depth] if not level.reduces)
        # A line that is written is fetched first, and evicted later.
        total += runs * access.walk.bytes[depth] * (2 if access.role == "store" else 1)
    return total


def _packing(stage: StageSummary, pack: Pack, target: Target, forks: int) -> float:
    lanes = target.vector_bytes // pack.item_bytes
    moves = 1.5 if pack.stride in (0, 1) else 3 * lanes if pack.stride is None else 2 + lanes / 3
    size = pack.elements * pack.item_bytes
    source = sum(access.walk.bytes[0] for access in pack.sources)
    level = (source > target.caches.l2) + (source > target.caches.l3)
    cycles = pack.elements / lanes * (moves + pack.operations.instructions / VECTOR_PORTS)
    cycles += size / _BANDWIDTHS[level] * (2 if size > target.caches.l1 else 1) + _LOOP_ENTRY
    if stage.parallelism.regions and pack.depth > forks:
        return pack.runs * cycles / stage.parallelism.busy
    if size >= PARALLEL_COPY_BYTES and target.threads > 1:
        return pack.runs * (cycles / target.threads + _REGION)
    return pack.runs * cycles
