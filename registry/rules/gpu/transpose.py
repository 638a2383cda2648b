"""Pass a transposed operand through shared memory, so that reads and writes both coalesce."""

from __future__ import annotations

from registry.analysis.view import view
from registry.rules.common.chooser import Chooser
from registry.rules.common.stages import fused, is_unclaimed
from registry.rules.common.traits import Traits
from registry.rules.gpu.shape import require_fit
from registry.schedule import Stage
from registry.target.gpu import WARP

_LEAST_SIDE = 8


@Traits(kind="cuda")
def transpose(stage: Stage, choose: Chooser) -> None:
    """for i, j: C[i, j] = A[j, i]  ->  for blockIdx.x: (copy a square of A; for threads: C)"""
    if stage.definition.tensor.reducer or len(stage.operands) > 4 or not is_unclaimed(stage):
        return
    seen = view(stage)
    wide = [n for n, size in enumerate(seen.extents) if size >= _LEAST_SIDE]
    across = next((n for n in wide if seen.write_back[0].strides[n] == 1), None)
    if across is None:
        return
    crossing = [r for r in seen.reads if not r.from_data and abs(r.strides[across] or 0) >= 8]
    down = next((n for n in wide for read in crossing if read.strides[n] == 1), None)
    if down is None or not choose.whether("transpose", True):
        return

    height = choose.one_of("thread_rows", (8, 4, 16))
    top, rounds, y = stage.split(seen.loops[down], WARP // height, height)
    left, x = stage.split(seen.loops[across], WARP)
    outer = [loop for loop in stage.loops if loop not in (top, left, rounds, y, x)]
    stage.reorder(*outer, top, left, y, x, rounds)
    block = fused(stage, [*outer, top, left])
    stage.bind(block, "blockIdx.x")
    stage.bind(y, "threadIdx.y")
    stage.bind(x, "threadIdx.x")
    stage.unroll(rounds)
    for slot in dict.fromkeys(read.slot for read in crossing if read.strides[down] == 1):
        stage.cache_read(stage.operands[slot or 0], block)
    require_fit(stage)
