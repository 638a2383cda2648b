"""How a plan runs on a GPU, and the checks that it can.

Each stage that is not placed in another is one launch. Whatever is placed in it, by `compute_at`,
`cache_read` or `pack`, lives in shared memory and is computed by the whole block together.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from registry.errors import ScheduleError
from registry.schedule.flow import Definition, Flow
from registry.schedule.legality import check_placements, refusal
from registry.schedule.loops import BLOCK_AXES, THREAD_AXES
from registry.schedule.plan import Plan
from registry.schedule.sweep_tile import sweep_tile
from registry.schedule.warp_tile import padded, warp_tile
from registry.target import Target
from registry.target.gpu import THREAD_REGISTERS, VECTOR_BYTES, WARP, DeviceLimits
from registry.workload.scalar.dtypes import ITEM_BYTES
from registry.workload.scalar.expr import loads, substitute
from registry.workload.scalar.index import Extent, Var

MOST_TILE_BYTES = 32 << 10
_PLACING = frozenset({"bind", "parallel", "reorder", "compute_at", "cache_read", "pack", "inline"})


class Geometry(NamedTuple):
    """`stages` are the launch's root and those placed in it. Sizes are in x, y, z order.

    Only the grid may be dynamic."""

    stages: list[Definition]
    grid: tuple[Any, ...]
    block: tuple[int, ...]

    @property
    def threads(self) -> int:
        return math.prod(self.block)


def for_target(plan: Plan, op: str, key: str, target: Target) -> Plan:
    """The plan that a step on the stage `key` has made, as the target will run it."""
    if not target.is_gpu:
        if op == "bind":
            raise ScheduleError(
                f"cannot bind a loop for '{target}': only a GPU has blocks and threads.\n"
                "Use parallel(loop), or schedule for the target 'cuda'."
            )
        return plan
    if op != "inline" and is_dealt(plan.flow, outer := plan.flow.stages[plan.launch_of(key)[0]]):
        raise ScheduleError(
            f"cannot {op} in stage {outer.name!r} for '{target}': on a GPU, updates and the stages "
            "of a scan take no schedule."
        )
    if op in _PLACING:
        for host in filter(plan.placed_in.get, plan.launch_of(key)):
            plan = _with_threads_inside(plan, plan.flow.stages[host])
        # Inlining changes what other launches pack, and those are the only ones that it can harm.
        keys = [k for k, x in plan.loops.items() if x.packs] if op == "inline" else [key]
        for root in dict.fromkeys(plan.launch_of(k)[0] for k in keys):
            check_steps(plan, plan.flow.stages[root], target.limits)
    return plan


def is_dealt(flow: Flow, stage: Definition) -> bool:
    """Whether the compiler deals its elements to a GPU's threads, with no steps to say how."""
    return stage.is_update or flow.scan_around(stage.writes) is not None


def _with_threads_inside(plan: Plan, host: Definition) -> Plan:
    """for tx, ko: (copy; ..)  ->  for ko: (copy; for tx: ..)

    A bound loop runs the same wherever it stands, and a block's copy must serve all its threads.
    """
    loops = plan.loops[host.key]
    threads = [x for x in loops.order if loops.marks.get(x) in THREAD_AXES]
    placed_in = {s.key: loop for loop in loops.order for s in plan.attached(host.key, loop)}
    depth = max(map(loops.depth, placed_in.values()))
    if not any(loop in threads for loop in loops.order[:depth]):
        return plan
    for key, at in placed_in.items():
        around = [x for x in loops.order[: loops.depth(at)] if x not in threads]
        if not around:
            why = (
                f"stage {plan.flow.stages[key].name!r} is computed at it, by a whole block.\n"
                "Split it, bind the outer loop to blockIdx.x, and compute the stage there."
            )
            raise refusal(plan, host, "give threads", at, why)
        plan = plan.with_loops(key, plan.loops[key].but(attach=(host.key, around[-1])))
    outer = sorted(loops.order[:depth], key=lambda loop: loop in threads)
    plan = plan.with_loops(host.key, loops.but(order=(*outer, *loops.order[depth:])))
    check_placements(plan)
    return plan


def roots(plan: Plan) -> list[Definition]:
    return [stage for stage in plan.flow.live if plan.loops[stage.key].attach is None]


def geometry(plan: Plan, root: Definition) -> Geometry:
    """A block is as large as its widest stage needs; the other stages leave some threads idle."""
    stages = [plan.flow.stages[key] for key in plan.launch_of(root.key)]
    sizes: dict[str, Any] = dict.fromkeys((*BLOCK_AXES, *THREAD_AXES), 1)
    shuffles = False
    for stage in stages:
        loops = plan.loops[stage.key]
        for loop, axis in loops.marks.items():
            if axis in BLOCK_AXES:
                sizes[axis] = plan.extents(stage.key)[loop]
            elif axis in THREAD_AXES:
                sizes[axis] = max(sizes[axis], size_of(plan.extents(stage.key)[loop]))
                shuffles |= loops.reduces(loop)
    if core := plan.loops[root.key].core:
        sizes["threadIdx.x"] = core.threads
    elif root.sweep:
        sizes["threadIdx.x"], sizes["threadIdx.y"] = sweep_tile(root.sweep).block
    elif shuffles:  # A row of threads is then whole warps, or an even share of one.
        row = sizes["threadIdx.x"]
        sizes["threadIdx.x"] = -(-row // WARP) * WARP if row > WARP else 1 << (row - 1).bit_length()
    grid, block = (tuple(sizes[axis] for axis in axes) for axes in (BLOCK_AXES, THREAD_AXES))
    return Geometry(stages, grid, block)


def packed_loops(plan: Plan, stage: Definition, slot: int, at: str | None) -> list[Var]:
    """The loops that span a packed operand: the threads', and those inside the pack."""
    loops, nest = plan.loops[stage.key], plan.nest(stage.key)
    used = substitute(stage.operands[slot], nest.axes).vars
    inside = loops.order[loops.depth(at) :]
    return [
        nest.loops[loop]
        for loop in loops.by_significance()
        if nest.loops[loop] in used and loops.marks.get(loop) not in BLOCK_AXES
        if loop in inside or loops.marks.get(loop) in THREAD_AXES
    ]


def shared_bytes(plan: Plan, launch: Geometry) -> int:
    """Before padding and double buffering, which the compiler drops if they do not fit."""
    root, total = launch.stages[0], 0
    if plan.loops[root.key].core:
        return warp_tile(plan, root).slice_bytes
    if root.sweep:
        return sweep_tile(root.sweep).shared_elements * ITEM_BYTES[root.body.dtype]
    for stage in launch.stages:
        loops = plan.loops[stage.key]
        if loops.attach:
            elements = math.prod(map(size_of, plan.box(stage.key).shape))
            total += padded(elements * ITEM_BYTES[stage.writes.dtype], VECTOR_BYTES)
        for slot, at in loops.packs.items():
            elements = math.prod(size_of(v.extent) for v in packed_loops(plan, stage, slot, at))
            total += padded(elements * ITEM_BYTES[stage.operands[slot].dtype], VECTOR_BYTES)
        across = any(loops.reduces(x) and mark in THREAD_AXES for x, mark in loops.marks.items())
        if across and launch.block[0] > WARP:
            total += padded(tile_bytes(plan, stage) * launch.threads // WARP, VECTOR_BYTES)
    return total


def tile_bytes(plan: Plan, stage: Definition) -> int:
    """The accumulators of one thread."""
    loops, extents = plan.loops[stage.key], plan.extents(stage.key)
    if loops.core or stage.sweep:
        tile = sweep_tile(stage.sweep) if stage.sweep else warp_tile(plan, stage)
        return tile.accumulators * ITEM_BYTES[stage.body.dtype]
    inside = loops.order[loops.tile_depth :] if stage.tensor.reducer else ()
    held = [x for x in inside if not loops.reduces(x) and not loops.is_bound(x)]
    return math.prod(size_of(extents[x]) for x in held) * ITEM_BYTES[stage.body.dtype]


def check_steps(plan: Plan, root: Definition, limits: DeviceLimits) -> Geometry:
    """Refuses a launch for the faults that no later step could mend."""
    for key in plan.launch_of(root.key):
        _check_stage(plan, plan.flow.stages[key])
    launch = geometry(plan, root)
    sizes = zip((*launch.grid, *launch.block), (*limits.grid, *limits.block), strict=True)
    for axis, (size, most) in zip((*BLOCK_AXES, *THREAD_AXES), sizes, strict=True):
        if isinstance(size, int):  # A dynamic grid is checked when its size is known.
            _require(root, size, most, f"values of {axis}", "Split the loop and bind one part.")
    _require(root, launch.threads, limits.threads, "threads a block", "Bind shorter loops.")
    return launch


def check_launches(plan: Plan, limits: DeviceLimits, around: str | None = None) -> None:
    """Whether a finished plan fits the device; or only the launch that runs the stage `around`."""
    for root in [plan.flow.stages[plan.launch_of(around)[0]]] if around else roots(plan):
        launch = check_steps(plan, root, limits)
        advice = "Use smaller tiles, or place its copies at a loop further in."
        needed = shared_bytes(plan, launch)
        _require(root, needed, limits.shared_bytes, "bytes of shared memory", advice)
        for stage in launch.stages:
            advice = "Bind more of its spatial loops, or move them outside the reduction."
            held = tile_bytes(plan, stage)
            _require(stage, held, MOST_TILE_BYTES, "bytes of accumulators a thread", advice)
            if _is_unrolled(plan, stage):
                most = min(THREAD_REGISTERS, limits.registers // launch.threads)
                advice = "Use fewer threads, or unroll a smaller tile."
                _require(stage, held // 4, most, "registers a thread for accumulators", advice)


def size_of(extent: Extent | None) -> int:
    if not isinstance(extent, int):
        raise ScheduleError(
            f"a GPU's threads, tiles and shared memory need static sizes, not {extent}.\n"
            "Split that loop, and bind its outer part to blockIdx.x."
        )
    return extent


def _is_unrolled(plan: Plan, stage: Definition) -> bool:
    """Whether the whole accumulator tile is meant for registers, and not for local memory."""
    loops = plan.loops[stage.key]
    inside = () if loops.core else loops.order[loops.tile_depth :]
    return all(x in loops.marks or loops.reduces(x) for x in inside)


def _check_stage(plan: Plan, stage: Definition) -> None:
    loops = plan.loops[stage.key]
    for loop, mark in loops.marks.items():
        if mark == "parallel":
            why = "a GPU has blocks and threads.\nUse bind(loop, 'blockIdx.x') or 'threadIdx.x'."
            raise refusal(plan, stage, "parallelise", loop, why)
        if mark in THREAD_AXES and stage.sweep:
            why = "its rewrite has dealt out the threads.\nBind it to blocks."
            raise refusal(plan, stage, "bind", loop, why)
        if mark in BLOCK_AXES and loops.attach:
            why = f"a stage computed inside another cannot have {mark}.\nBind it to threads only."
            raise refusal(plan, stage, "bind", loop, why)
    if loops.core and loops.attach:
        warp_tile(plan, stage)  # It raises if the loops are not in shape.
    for slot, at in loops.packs.items():
        operand = stage.operands[slot]
        sources = (plan.flow.producers.get(r.source) for r in loads(plan.flow.expand(operand)))
        if at is None:
            why = "on a GPU a pack lives in shared memory.\nName the loop to pack it at."
        elif any(source and plan.loops[source.key].attach for source in sources):
            why = "it is in shared memory already."
        else:
            continue
        raise ScheduleError(f"cannot pack {operand.source.name!r} in stage {stage.name!r}: {why}")


def _require(stage: Definition, needed: int, most: int, what: str, advice: str) -> None:
    if needed > most:
        raise ScheduleError(
            f"stage {stage.name!r} needs {needed:,} {what}, and the limit is {most:,}.\n{advice}"
        )
