"""Give each row of a matrix to a warp, which multiplies it by a few vectors as it streams past."""

from __future__ import annotations

from registry.analysis.footprint import extent
from registry.analysis.operations import terms
from registry.rules.common.chooser import Chooser
from registry.rules.common.stages import fused, is_unclaimed
from registry.rules.common.traits import Traits
from registry.rules.gpu import shape
from registry.schedule import Stage
from registry.schedule.primitives.nesting import MAX_UNROLLED
from registry.target.gpu import WARP

_BLOCK = 128
_THREADS_A_MULTIPROCESSOR = 1024  # With a few loads each in flight, they keep memory busy.


@Traits(kind="cuda", needs_fixed_sizes=True)
def matrix_vector(stage: Stage, choose: Chooser) -> None:
    """for i, j, k: C[i, j] += X[i, k] * W[j, k]  ->  for blockIdx.x, threadIdx.y, ko, threadIdx.x

    A thread takes 16 bytes of a row at a time, however narrow its elements are.
    """
    definition, device = stage.definition, stage.target.limits
    if not shape.has_reuse(definition) or not is_unclaimed(stage):
        return
    if not shape.streams_rows(stage) or not choose.whether("matrix_vector", True):
        return
    item_bytes, length = shape.term_bytes(stage), terms(definition)
    moving, axes = (
        shape.matrix_read(stage).vars,
        dict(zip(stage.loops, definition.axes, strict=True)),
    )
    spatial, reduced = shape.of_kind(stage, "spatial"), shape.of_kind(stage, "reduce")
    vectors = [loop for loop in spatial if axes[loop] not in moving and extent(loop) > 1]
    if not (rows := [loop for loop in spatial if loop not in vectors]):
        return
    stage.reorder(*rows, *vectors)
    row, term = fused(stage, rows), fused(stage, reduced)

    lanes = choose.one_of("lanes", shape.lane_counts(length, WARP // 4, item_bytes))
    wanted = _THREADS_A_MULTIPROCESSOR * device.multiprocessors / extent(row)
    sizes = [n for n in (8, 16, 32, 64, 128, 256) if n * lanes <= max(length, 8 * lanes)]
    threads = choose.size("reducers", sizes, max(wanted, WARP))
    # Rows that a thread takes together share their loads of the vectors.
    each = choose.size("rows_a_thread", (1, 2, 4), 2 if wanted < WARP / 2 or vectors else 1)
    teams = [n for n in (1, 2, 4, 8, 16) if WARP <= n * threads <= 512]
    block, team, own = stage.split(row, choose.size("rows", teams, _BLOCK / threads), each)
    if extent(team) * threads % WARP:
        threads = WARP
    room = MAX_UNROLLED // (lanes * each * shape.FEW_VECTORS ** bool(vectors))
    ahead = choose.size("unroll", [n for n in (1, 2, 4, 8) if n <= max(room, 1)], 4 / each)
    rounds, unrolled, thread, lane = stage.split(term, ahead, threads, lanes)
    stage.reorder(block, team, thread, rounds, unrolled, own, *vectors, lane)
    for loop, axis in ((block, "blockIdx.x"), (team, "threadIdx.y"), (thread, "threadIdx.x")):
        stage.bind(loop, axis)
    for loop in (unrolled, own, *vectors):
        stage.unroll(loop)
    stage.vectorize(lane)
    shape.require_fit(stage)
