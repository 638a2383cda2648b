"""Spread a stage that no other rule claimed over GPU blocks and threads."""

from __future__ import annotations

import itertools
import math

from registry.rules.chooser import Chooser
from registry.rules.gpu.shape import fused, is_bound, require_fit
from registry.rules.view import body, extent, is_placed, left_alone, operations_in
from registry.schedule import Loop, Stage
from registry.workload.index import Index

_STRIDE_FROM = 256 * 1024
_STRIDING_BLOCKS = (1024, 256, 512, 2048, 4096)
_MOST_CASES = 8
_MOST_UNROLLED_TERMS = 32


def auto_bind(stage: Stage, choose: Chooser) -> None:
    """for i, j  ->  for blockIdx.x, threadIdx.x

    The block size is sampled rather than fixed at the device's maximum: small kernels run faster
    on more, smaller blocks.
    """
    if is_placed(stage) or is_bound(stage):
        return
    plain = left_alone(stage)
    if plain:
        _unroll_short_loops(stage)
    leading = list(itertools.takewhile(_is_free, stage.loops))
    if not leading:
        first = stage.loops[:1]
        if first and first[0].kind == "spatial" and not first[0].mark:
            stage.bind(first[0], "blockIdx.x")  # Something is placed at it.
        return

    device = stage.target.limits
    flat = fused(stage, leading)
    total = extent(flat)
    roomy = total >= 256 * device.multiprocessors
    threads = choose.size("block_size", device.block_sizes(up_to=total), 256 if roomy else 128)
    lanes = 1
    if plain and flat == stage.loops[-1]:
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
    if not plain:
        require_fit(stage)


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
    cases = [loop for loop, axis in axes if axis in tested and extent(axis) <= _MOST_CASES][:2]
    terms = [loop for loop in loops if loop.kind == "reduce"]
    if terms:
        cases = terms if math.prod(map(extent, terms)) <= _MOST_UNROLLED_TERMS else []
    elif cases:
        stage.reorder(*(loop for loop in loops if loop not in cases), *cases)
    for loop in cases:
        stage.unroll(loop)
