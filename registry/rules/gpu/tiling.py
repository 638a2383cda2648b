"""Tile a reduction with reuse over blocks, threads and registers."""

from __future__ import annotations

import math

from registry.rules.common.chooser import Chooser
from registry.rules.common.stages import fused, is_unclaimed
from registry.rules.common.traits import Traits
from registry.rules.gpu.shape import has_reuse, of_kind
from registry.rules.gpu.tile_sizes import AxisTiling, depths, spatial_cuts
from registry.schedule import Stage
from registry.schedule.primitives.nesting import MAX_UNROLLED


@Traits(kind="cuda")
def multi_level_tiling(stage: Stage, choose: Chooser) -> None:
    """for i, j, k  ->  for blockIdx.x, threadIdx.x, ko, km, ki, strides, runs

    A thread's results lie in short runs, a block's width apart: a run is one vector, and
    neighbouring threads touch neighbouring vectors. TVM calls the strides virtual threads.
    """
    if not has_reuse(stage.definition) or not is_unclaimed(stage):
        return
    cuts = spatial_cuts(stage, choose)
    slices = depths(stage, cuts, choose)
    spatial, reduced = of_kind(stage, "spatial"), of_kind(stage, "reduce")
    levels = [stage.split(loop, *cut) for loop, cut in zip(spatial, cuts, strict=True)]
    blocks, strides, threads, runs = map(list, zip(*levels, strict=True))

    room = MAX_UNROLLED // math.prod(cut.results for cut in cuts)
    parts = []
    for loop, depth in zip(reduced[::-1], slices[::-1], strict=True):
        unrolled = max(n for n in range(1, min(depth, room) + 1) if depth % n == 0)
        parts.append(stage.split(loop, depth // unrolled, unrolled))
        room //= unrolled
    outer, middle, inner = (list(level) for level in zip(*parts[::-1], strict=True))

    paired = _pairable(cuts)
    if paired is not None and choose.whether("pair_rows", True):
        threads[paired], pair = stage.split(threads[paired], 2)
        threads.append(pair)

    stage.reorder(*blocks, *threads, *outer, *middle, *inner, *strides, *runs)
    block, thread = fused(stage, blocks), fused(stage, threads)
    fused(stage, outer)
    stage.bind(block, "blockIdx.x")
    stage.bind(thread, "threadIdx.x")
    # Loops of one iteration are marked too, so that the steps suit other sizes.
    for loop in (*inner, *strides, *runs[:-1]):
        stage.unroll(loop)
    stage.vectorize(runs[-1])
    stage.cache_write(block)


def _pairable(cuts: list[AxisTiling]) -> int | None:
    """The axis along which neighbouring threads could alternate, rather than all share one row.

    Shared memory serves a warp's vector loads in half the passes when threads want the same vector
    in pairs. In a zigzag they do so for both operands.
    """
    *rows, _ = [n for n, cut in enumerate(cuts) if cut.threads > 1] or [0]
    return next((n for n in rows if cuts[n].threads % 2 == 0 and cuts[n].run % 4 == 0), None)
