"""Block the loops of a stage that reuses nothing, so that it walks memory in long runs."""

from __future__ import annotations

import math

from registry.analysis.view import AccessPattern, View, view
from registry.rules.common.chooser import Chooser
from registry.rules.common.stages import block_sizes
from registry.rules.common.traits import Traits
from registry.schedule import Stage
from registry.target import CACHE_LINE

_RUN = 256  # Bytes. The hardware fetches shorter runs no faster than single lines.
_STREAMS = 8  # How many rows it follows at once.


@Traits(kind="cpu")
def stream_blocks(stage: Stage, choose: Chooser) -> None:
    """Where the loops cross an operand's rows, they stay in a few of them for a while."""
    seen = view(stage)
    outer = [n for n in seen.marked(None) if seen.extents[n] > 1]
    spatial = [n for n in outer if seen.loops[n].kind != "reduce"]
    large = [
        access
        for access in (*seen.reads, *seen.write_back)
        if seen.bytes(access) > stage.target.caches.l1
    ]
    if not spatial or not large or seen.operands or stage.definition.writes.constant:
        return
    if len(spatial) < len(outer):
        _block_columns(stage, seen, large, spatial[-1], outer[-1], choose)
    else:
        _block_transpose(stage, seen, large, spatial, choose)


def _block_columns(
    stage: Stage, seen: View, large: list[AccessPattern], column: int, depth: int, choose: Chooser
) -> None:
    """for jo, k: .. A[k, jo]  ->  for j-block, k-block: for jo, k"""
    read = next((x for x in large if x in seen.reads and x.strides[-1] == 1), None)
    if read is None or read.constant or seen.loops[-1].kind == "reduce":
        return  # A constant is packed into the order of the loops instead.
    run, apart = (_step(read, n) for n in (column, depth))
    if not 0 < run < apart or seen.extents[depth] <= _STREAMS:
        return
    sizes = [n for n in (_STREAMS, 4, 16, 32) if n < seen.extents[depth]]
    rows = choose.one_of("streams", (*sizes, 0) if apart > 4 * _RUN else (0, *sizes))
    if not rows:
        return
    before = math.prod(seen.extents[:column])
    shared = seen.extents[column] * before / stage.target.threads
    held = math.prod(seen.extents[n] for n in seen.marked("unroll")) * run
    size = min(stage.target.caches.l1 / 2 / held, shared)
    size = choose.size("column_block", block_sizes(seen.extents[column]), size)
    tile = stage.split(seen.loops[column], size)[1]
    slab = stage.split(seen.loops[depth], rows)[0]
    loops = stage.loops
    between = loops[loops.index(tile) + 1 : loops.index(slab) + 1]
    stage.reorder(*between, tile)


def _block_transpose(
    stage: Stage, seen: View, large: list[AccessPattern], spatial: list[int], choose: Chooser
) -> None:
    """for io, jo: B[io, jo] = A[jo, io]  ->  for i-block, j-block: for io, jo"""
    last = spatial[-1]
    for access in large:
        along = min(spatial, key=lambda n: _step(access, n) or math.inf)
        if 0 < _step(access, along) < min(_RUN, _step(access, last) / seen.extents[along] + 1):
            break
    else:
        return
    # A block reads far along a few of the source's rows, and writes a line of each of the result's.
    is_source = access in seen.reads
    rows = 4 * _RUN / _step(access, along) if is_source else 1
    nearest = min(_step(each, last) or _RUN for each in large)
    columns = CACHE_LINE / nearest if is_source else seen.extents[last]
    (row_block, row_tile), (column_block, column_tile) = (
        stage.split(seen.loops[n], choose.size(name, block_sizes(seen.extents[n]), size))
        for name, n, size in (("row_block", along, rows), ("column_block", last, columns))
    )
    tiles = [column_tile, row_tile][:: -1 if choose.whether("rows_stay", not is_source) else 1]
    loops = stage.loops
    between = loops[loops.index(row_tile) + 1 : loops.index(column_block)]
    stage.reorder(row_block, *between, column_block, *tiles)


def _step(access: AccessPattern, loop: int) -> int:
    """In bytes; 0 if it stands still or moves unevenly."""
    return abs(access.strides[loop] or 0) * access.item_bytes
