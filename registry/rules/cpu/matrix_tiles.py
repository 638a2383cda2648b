"""Run a tensorized product on AMX: a block of tiles, where others have a tile of vectors."""

from __future__ import annotations

import contextlib
import math
from typing import NamedTuple

from registry.analysis.footprint import extent
from registry.analysis.view import AccessPattern, View, fixed_depth, view
from registry.errors import ScheduleError
from registry.rules.common.chooser import Chooser
from registry.rules.common.traits import Traits
from registry.schedule import Loop, Stage
from registry.schedule.matrix_tile import registers_for
from registry.target.instructions import AMX, TILE_SIDE, tile_product
from registry.workload.scalar.expr import Op

BLOCK_ROWS = 2 * TILE_SIDE
# AMX is the default from these sizes on. Those of the sum are in words.
_LEAST_ROWS = 8  # With fewer, vectors keep up with the loading of the weights.
_LEAST_COLUMNS = 8
_LEAST_STEP = 6  # An instruction takes as long as 2 words do on vectors, however short it is.
_LEAST_DEPTH = 16  # Storing the tiles and reading them back costs about as much as 8 words.
_LEAST_WORK = 1 << 16  # Enough to outweigh the cost of configuring the tiles.
_SHORT_ROW = 12  # Rows of an image that are shorter than this are joined to fill the tiles.
_AMPLE_REUSE = 256  # Packing a factor takes about as long as multiplying it by 32 columns.


class _Product(NamedTuple):
    """Loops go by position. Only `tall` moves with the `rows`, and only `wide` with the `column`.
    Tiles sum along the `depth` loops, which run on from one into the other."""

    tall: AccessPattern
    wide: AccessPattern
    rows: list[int]
    column: int
    depth: list[int]


@Traits(kind="cpu", layout_decisions=("amx", "vector", "vectors"))
def matrix_tiles(stage: Stage, choose: Chooser) -> None:
    """for i, j, k  ->  for io, jo, ko, unroll 2, unroll ii, amx ki, vectorize ji

    It is offered even for one row, which can then share the packed weights of larger sizes.
    """
    products = {str(each.column): each for each in _products(stage)}
    if not products or not choose.whether("amx", prefers_tiles(stage)):
        return
    seen = view(stage)
    product = products[choose.one_of("vector", products)]
    rows, column = [seen.loops[n] for n in product.rows], seen.loops[product.column]
    joined = len(rows) > 1 and choose.whether("join_rows", extent(rows[-1]) < _SHORT_ROW)
    row = _fused(stage, rows) if joined else rows[-1]
    depth = _fused(stage, [seen.loops[n] for n in product.depth])
    vectors = choose.one_of("vectors", (2, 3, 1))

    # A last tile that overhangs its buffer must be copied, so a slightly lower one may do better.
    heights = (n for n in range(TILE_SIDE, _SHORT_ROW, -1) if extent(row) % n == 0)
    row, inner_row = stage.split(row, next(heights, TILE_SIDE))
    # An odd number of tiles would leave one alone in every row of an image.
    paired = rows[-2] if len(rows) > 1 and not joined and extent(row) % 2 else row
    wide = min(vectors, -(-extent(column) // TILE_SIDE))
    tall = choose.one_of("tall", (n for n in (2, 3, 1) if registers_for(n, wide)))
    pair = stage.split(paired, tall)[1]
    vector = stage.split(column, vectors * TILE_SIDE)[1]
    steps, step = stage.split(depth, _step(extent(depth)))

    inner = [steps, pair, inner_row, step, vector]
    outer = [x for x in stage.loops[fixed_depth(stage) :] if x not in inner]
    stage.reorder(*sorted(outer, key=lambda loop: loop.kind == "reduce"), *inner)
    stage.unroll(pair)
    stage.unroll(inner_row)
    stage.vectorize(vector)
    stage.tensorize(step, AMX)
    for read, down, across in (
        (product.tall, product.rows[-1], product.depth[-1]),
        (product.wide, product.depth[-1], product.column),
    ):
        in_rows = read.strides[across] == 1 and read.strides[down] is not None
        _pack(stage, seen, read, in_rows and not (joined and read is product.tall), choose)


def prefers_tiles(stage: Stage) -> bool:
    """Whether AMX is clearly faster than vectors for the stage."""
    if not (products := _products(stage)):
        return False
    seen, product = view(stage), products[0]
    reduced = [n for n, loop in enumerate(seen.loops) if loop.kind == "reduce"]
    rows, depth, terms = (
        math.prod(seen.extents[n] for n in loops)
        for loops in (product.rows, product.depth, reduced)
    )
    return (
        rows >= _LEAST_ROWS
        and seen.extents[product.column] >= _LEAST_COLUMNS
        and depth >= _LEAST_STEP
        and terms >= _LEAST_DEPTH
        and math.prod(view(stage, whole=True).extents) >= _LEAST_WORK
    )


def _products(stage: Stage) -> list[_Product]:
    """One for each loop that could give the columns, the most promising first."""
    body = stage.definition.body
    if not (isinstance(body, Op) and tile_product(body.op, stage.target)):
        return []
    seen = view(stage)
    long = [n for n, size in enumerate(seen.extents) if size > 1]
    reduced = [n for n in long if seen.loops[n].kind == "reduce"]
    if len(seen.reads) != 2 or not reduced or seen.marked("unroll", "vectorize"):
        return []
    single = [n for n, loop in enumerate(seen.loops) if n not in long and loop.kind != "reduce"]
    found = []
    for tall, wide in (seen.reads, seen.reads[::-1]):
        rows = [n for n in long if n not in reduced and wide.strides[n] == 0] or single[-1:]
        columns = [n for n in long if n not in (*reduced, *rows) and tall.strides[n] == 0]
        depth = _depth(seen, tall, reduced)
        found += [_Product(tall, wide, rows, column, depth) for column in columns[-1:] if rows]

    def merit(product: _Product) -> float:
        """The share of the columns that do work, halved for each transposition in a call."""
        size = seen.extents[product.column]
        along = (x for x in (product.wide, seen.write_back[0]) if not x.constant)
        transposed = sum(access.strides[product.column] != 1 for access in along)
        return size / (size + -size % TILE_SIDE) / (1 << transposed)

    return sorted(found, key=merit, reverse=True)


def _depth(seen: View, tall: AccessPattern, reduced: list[int]) -> list[int]:
    """A loop along the rows of `tall`. A window's taps go on where a pixel's few channels end."""
    last = max(reduced, key=lambda n: (tall.strides[n] == 1 and not tall.constant, seen.extents[n]))
    size = seen.extents[last]
    if tall.constant or tall.strides[last] != 1 or size % TILE_SIDE == 0:
        return [last]
    return [*[n for n in reduced if tall.strides[n] == size][:1], last]


def _step(depth: int) -> int:
    """The words for each instruction. A remainder is copied, which costs about four more."""
    sizes = range(TILE_SIDE, 0, -1)
    return min(sizes, key=lambda size: -(-depth // size) + 4.5 * bool(depth % size))


def _fused(stage: Stage, loops: list[Loop]) -> Loop:
    if len(loops) == 1:
        return loops[0]
    rest = stage.loops[min(map(stage.loops.index, loops)) :]
    stage.reorder(*loops, *(loop for loop in rest if loop not in loops))
    return stage.fuse(*loops)


def _pack(stage: Stage, seen: View, read: AccessPattern, in_rows: bool, choose: Chooser) -> None:
    """Packed tiles are aligned, contiguous and whole, and words are gathered straight into them.
    Windows that overlap, and blocks that were just computed, are better read where they lie."""
    assert read.slot is not None
    operand, plan = stage.operands[read.slot], stage.steps.plan
    words = plan.flow.producers[operand.tensor].key
    host, at = plan.loops[words].attach or (None, None)
    once = not host and seen.size(read) <= operand.tensor.static_elements
    pays = once and math.prod(seen.extents) >= _AMPLE_REUSE * seen.size(read)
    if in_rows and not read.constant and not choose.whether(f"pack_tiles{read.slot}", pays):
        return
    if once and not read.constant:
        with contextlib.suppress(ScheduleError):  # Other stages may be placed in it.
            Stage(stage.steps, words).inline()
    stage.pack(operand, next((loop for loop in stage.loops if loop.handle == at), None))
