"""Spread a stage that no other rule claimed over GPU blocks and threads."""

from __future__ import annotations

import itertools
import math

from registry.analysis.footprint import extent
from registry.analysis.operations import LONGEST_SELECTOR, operations_in
from registry.analysis.view import body
from registry.rules.common.chooser import Chooser
from registry.rules.common.stages import fused, is_placed, is_unscheduled
from registry.rules.common.traits import Traits
from registry.rules.gpu.shape import if_it_fits, is_bound
from registry.schedule import Loop, Stage
from registry.schedule.loops import BLOCK_AXES
from registry.workload.scalar.index import Index

_STRIDE_FROM = 256 * 1024
_STRIDING_BLOCKS = (1024, 256, 512, 2048, 4096)
_MOST_UNROLLED_TERMS = 32


# A stage that nobody bound would run on one thread, however it was scheduled otherwise.
@Traits(kind="cuda", visits_scheduled=True, essential=True)
def auto_bind(stage: Stage, choose: Chooser) -> None:
    """for i, j  ->  for blockIdx.x, threadIdx.x

    The block size is sampled rather than fixed at the device's maximum: small kernels run faster
    on more, smaller blocks.
    """
    if is_placed(stage) or is_bound(stage):
        return
    if not is_unscheduled(stage):
        _bind_around_steps(stage, choose)
        return
    _unroll_short_loops(stage)
    if leading := _free(stage.loops):
        _spread(stage, fused(stage, leading), choose)


def _bind_around_steps(stage: Stage, choose: Chooser) -> None:
    """For a stage that somebody scheduled, but did not bind. Its buffers stay where they are."""
    leading = _free(stage.loops)
    spatial = itertools.takewhile(lambda x: x.kind == "spatial" and not x.mark, stage.loops)
    holder = next((loop for loop in spatial if loop not in leading), None)
    if leading and holder is None:
        with if_it_fits(stage):
            _spread(stage, fused(stage, leading), choose)
    if is_bound(stage) or not (leading or holder):
        return
    inside = _free(stage.loops[len(leading) + 1 :]) if holder else []
    outer = [fused(stage, leading)] if leading else []
    blocks = sorted([*outer, *filter(None, [holder])], key=extent, reverse=True)
    for loop, axis in zip(blocks, BLOCK_AXES, strict=False):
        stage.bind(loop, axis)
    if inside:
        with if_it_fits(stage):
            flat = fused(stage, inside)
            stage.bind(stage.split(flat, _block_size(flat, choose))[1], "threadIdx.x")


def _block_size(loop: Loop, choose: Chooser) -> int:
    device, total = loop.stage.target.limits, extent(loop)
    roomy = total >= 256 * device.multiprocessors
    return choose.size("block_size", device.block_sizes(up_to=total), 256 if roomy else 128)


def _spread(stage: Stage, flat: Loop, choose: Chooser) -> None:
    device, total = stage.target.limits, extent(flat)
    threads, lanes = _block_size(flat, choose), 1
    if flat == stage.loops[-1]:
        widths = [n for n in (1, 2, 4) if total % n == 0 and total >= n * threads]
        lanes = choose.size("lanes", widths, 4 if total >= 512 * device.multiprocessors else 1)
    if lanes > 1:
        flat, vector = stage.split(flat, lanes)
        stage.vectorize(vector)
    block, thread = stage.split(flat, threads)
    if total > _STRIDE_FROM and choose.whether("grid_stride", False):
        rounds, block = stage.split(block, choose.one_of("blocks", _STRIDING_BLOCKS))
        stage.reorder(block, thread, rounds)
    stage.bind(block, "blockIdx.x")
    stage.bind(thread, "threadIdx.x")


def _free(loops: list[Loop]) -> list[Loop]:
    """The leading spatial loops that carry nothing, and so can be fused and split."""
    return list(itertools.takewhile(_is_free, loops))


def _is_free(loop: Loop) -> bool:
    plan, key = loop.stage.steps.plan, loop.stage.handle
    own = plan.loops[key]
    carrying = (own.tile_at, *own.packs.values(), *(p.loop for p in own.prefetches))
    bare = loop.handle not in carrying and not plan.attached(key, loop.handle)
    return loop.kind == "spatial" and not loop.mark and bare


def _unroll_short_loops(stage: Stage) -> None:
    """A small window, and axes that pick among cases, as those of Winograd's transforms do.

    Unrolled, the choices fold away and one thread's cases share their reads.
    """
    tests = (node for node in operations_in(body(stage)) if node.op == "eq")
    tested = {
        next(iter(test.vars))
        for test in tests
        if len(test.vars) == 1 and all(isinstance(side, Index) for side in test.args)
    }
    loops = stage.loops
    axes = zip(loops, stage.definition.tensor.axes, strict=False)
    cases = [loop for loop, axis in axes if axis in tested and extent(axis) <= LONGEST_SELECTOR][:2]
    terms = [loop for loop in loops if loop.kind == "reduce"]
    if terms:
        cases = terms if math.prod(map(extent, terms)) <= _MOST_UNROLLED_TERMS else []
    elif cases:
        stage.reorder(*(loop for loop in loops if loop not in cases), *cases)
    for loop in cases:
        stage.unroll(loop)
