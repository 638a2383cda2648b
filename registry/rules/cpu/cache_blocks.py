"""Arrange the loops around a register tile: blocks that fit the caches, shared among threads."""

from __future__ import annotations

import itertools
import math

from registry.analysis.footprint import extent
from registry.analysis.view import AccessPattern, View, view
from registry.rules.common.chooser import Chooser
from registry.rules.common.stages import block_sizes, fused
from registry.rules.common.traits import Traits
from registry.rules.cpu.threads import may_fork, parallelise_outermost, wants_threads
from registry.schedule import Loop, Stage

_LEAST_DEPTH = 256  # Steps in a block of the sum: enough to outweigh storing the registers.


@Traits(kind="cpu")
def cache_blocks(stage: Stage, choose: Chooser) -> None:
    """for io, jo, k  ->  parallel for j-block, i-block: for k-block: for jo, io, k

    A reduction that reuses all it reads is taken as a matrix product. Its *columns* are the loops
    that move the operand that fills the vectors and not the one across it, and its *rows* the
    reverse.
    """
    seen = view(stage)
    spatial = itertools.takewhile(lambda n: seen.loops[n].kind != "reduce", seen.marked(None))
    outer = list(spatial)
    threaded = may_fork(stage) and wants_threads(stage, [stage.definition], choose)
    if operands := seen.operands:
        _block_product(stage, seen, outer, operands, threaded, choose)
    elif threaded:
        parallelise_outermost(stage, [seen.loops[n] for n in outer])


def _block_product(
    stage: Stage,
    seen: View,
    outer: list[int],
    operands: tuple[AccessPattern, AccessPattern],
    threaded: bool,
    choose: Chooser,
) -> None:
    wide, other = operands
    moving = [n for n in outer if seen.extents[n] > 1]
    row_loops = [seen.loops[n] for n in moving if wide.strides[n] == 0]
    column_loops = [seen.loops[n] for n in moving if wide.strides[n] != 0 and other.strides[n] == 0]
    batch = [seen.loops[n] for n in outer if seen.loops[n] not in (*row_loops, *column_loops)]
    stage.reorder(*batch, *column_loops, *row_loops)
    row, column = (fused(stage, side) if side else None for side in (row_loops, column_loops))
    rows, columns = (extent(loop) if loop else 1 for loop in (row, column))

    # Bytes that one register tile reads of each operand, over the whole reduction.
    inside = [n for n in range(len(seen.loops)) if n not in outer]
    panel, strip = (seen.bytes(access, inside) for access in operands)
    caches = stage.target.caches
    depth = next(
        (seen.loops[n] for n in seen.marked(None) if n in inside and seen.extents[n] > 1), None
    )
    # Weights that are read in place come from memory once, in small panels that are fetched ahead.
    transposes = seen.write_back[0].strides[-1] not in (0, 1)
    streams = transposes and not other.constant and strip * rows > max(panel * columns, caches.l2)
    slab, share = [], 1.0
    if depth and rows * columns > 1 and panel > caches.l1 // 2:
        total = extent(depth)
        sizes = [n for n in block_sizes(total) if panel * n >= total * caches.l1 // 8]
        preferred = total * min(caches.l2 / (2 if streams else 4) / panel, 1)
        if preferred < total and strip * rows > caches.l2:
            # Neither operand stays in the cache, so a block must be wide on both sides.
            preferred = max(total * caches.l1 / panel, min(preferred, _LEAST_DEPTH))
        size = choose.size("depth_block", sizes, preferred)
        if size < total:
            slab, share = [stage.split(depth, size)[0]], size / total

    wanted = 4 * stage.target.threads / math.prod(map(extent, batch)) if threaded else 1
    fitting = min(caches.l2 / (6 if streams else 2) / (strip * share), rows * columns / wanted)
    # A shallow product is bound by its stores, which are fastest along the rows of the result.
    store = seen.write_back[0]
    written = seen.bytes(store)
    by_rows = store.strides[-1] == 1 and written > caches.l2 and panel * columns <= caches.l2 / 4
    by_rows = by_rows and panel <= caches.l1 / 8
    row_block, row_tile = _cut(stage, row, "row_block", 1 if by_rows else fitting, choose)
    # Unless the sum is cut into slabs, a block of rows stays in the cache between columns.
    side = 1.0
    if slab and strip * rows > caches.l2:
        held = math.prod(seen.extents[n] for n in inside if seen.loops[n].kind != "reduce")
        tall = min(fitting, rows)
        side = min(caches.l2 / 4 / (tall * held * wide.item_bytes), rows / tall * columns / wanted)
    column_block, column_tile = _cut(stage, column, "column_block", side, choose)

    blocks, tiles = [*column_block, *row_block], [*column_tile, *row_tile]
    # The larger operand's blocks go outermost, so that each is fetched once. So do rows that every
    # column would fetch again, if all the columns stay in the last cache.
    taller = strip * rows > panel * columns
    taller = taller or (strip * rows > 2 * caches.l2 and panel * columns <= caches.l3 / 4)
    if len(blocks) == 2 and choose.whether("rows_outside", by_rows or taller):
        blocks.reverse()
    if len(tiles) == 2 and choose.whether("rows_stay", False):
        tiles.reverse()
    front = [*batch, *blocks, *slab, *tiles]
    stage.reorder(*front, *(x for x in stage.loops[-len(inside) :] if x not in front))
    for loop in (*batch, *blocks) if threaded else ():
        stage.parallel(loop)
    # A larger tile lets a transposing write-back finish each cache line while it is at hand.
    if transposes and tiles and blocks and not slab and choose.whether("cache_write", False):
        stage.cache_write(blocks[-1])


def _cut(
    stage: Stage, loop: Loop | None, name: str, preferred: float, choose: Chooser
) -> tuple[list[Loop], list[Loop]]:
    """The loop over blocks and the loop within one, where there is such a loop."""
    if loop is None:
        return [], []
    size = choose.size(name, block_sizes(extent(loop)), preferred)
    if size == 1:
        return [loop], []
    block, tile = stage.split(loop, size)
    return [block], [tile]
