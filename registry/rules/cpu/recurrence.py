"""Give each thread its own columns of a scan's product, and the stages that finish them."""

from __future__ import annotations

from registry.analysis.footprint import extent
from registry.analysis.view import lanes, view
from registry.rules.common.chooser import Chooser
from registry.rules.common.stages import is_unclaimed
from registry.rules.common.traits import Traits
from registry.rules.cpu.compute_location import movable_producers
from registry.rules.cpu.threads import wants_threads
from registry.schedule import Stage
from registry.target.cpu import LATENCY


@Traits(kind="cpu", layout_decisions=("by_columns", "columns", "width"))
def recurrence(stage: Stage, choose: Chooser) -> None:
    """for b, j: P[b, j]; for b, j: C[b, j]  ->  parallel for jo: (for b, ji: P; for b, ji: C)

    Every step reads the same weights. So each thread finds its share of them in its own cache, and
    the threads meet once a step.
    """
    flow, definition = stage.steps.plan.flow, stage.definition
    if not flow.scan_around(definition.writes) or not is_unclaimed(stage):
        return
    last = len(definition.tensor.axes) - 1
    members = [x.stage for x in movable_producers(stage) if last in x.axes]
    sums = (x for x in members if x.tensor.reducer == "sum")
    products = [x for x in sums if any(read.source.constant for read in flow.reads(x))]
    if not products or definition.tensor.reducer or not choose.whether("by_columns", True):
        return
    loop = stage.loops[last]
    shares = (-(-extent(loop) // (n * stage.target.threads)) for n in (1, 2, 4))
    size = choose.one_of("columns", (share + -share % (2 * lanes(stage)) for share in shares))
    block, _ = stage.split(loop, size)
    stage.reorder(block, *(x for x in stage.loops if x != block))
    if wants_threads(stage, [definition, *members], choose):
        stage.parallel(block)
    for member in members:
        Stage(stage.steps, member.key).compute_at(block)
    for product in products:
        _tile(Stage(stage.steps, product.key), choose)


def _tile(stage: Stage, choose: Chooser) -> None:
    """for b, j, k  ->  for jo, bo, k, unroll jv, unroll bi, vectorize ji

    The width is not chosen for the batch, so that one layout of the weights suits every batch. It
    lets a single row take weights as fast as they come: from the core's own cache, or from afar.
    """
    tensor, target, seen = stage.definition.tensor, stage.target, view(stage)
    weights = [read for read in stage.definition.operands if read.source.constant]
    loops = dict(zip(stage.definition.axes, stage.loops, strict=True))
    rows = [loops[x] for x in tensor.axes if all(x not in read.vars for read in weights)]
    if not weights or len(rows) != 1 or (last := loops[tensor.axes[-1]]) in rows:
        return
    is_far = sum(seen.bytes(read) for read in seen.reads if read.constant) > target.caches.l2
    usual = LATENCY - (is_far and target.registers <= 16)
    if not (vectors := choose.one_of("width", (usual, 0, LATENCY, LATENCY - 1, 2 * LATENCY - 2))):
        return  # `register_tile` then picks the tile for this very batch.
    column, vector, lane = stage.split(last, vectors, lanes(stage))
    # Beside the sums, the registers hold one side of the tile whole, and a value of the other.
    spare = target.tile_registers - 1
    count = max(spare // (vectors + 1), spare // vectors - 1)
    row, height = stage.split(rows[0], count)
    tile = [vector, height][:: 1 if count <= vectors else -1]
    terms = [loops[axis] for axis in tensor.reduce_axes]
    others = [x for x in stage.loops if x not in (column, row, *terms, *tile, lane)]
    stage.reorder(*others, column, row, *terms, *tile, lane)
    for loop in tile:
        stage.unroll(loop)
    stage.vectorize(lane)
