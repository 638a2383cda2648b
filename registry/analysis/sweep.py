"""The summary of attention in one pass: its two products as one, of their joint depth."""

from __future__ import annotations

import math
from collections.abc import Sequence

from registry.analysis.footprint import dense_walk, extent
from registry.analysis.operations import Operations, count_operations
from registry.analysis.summary import Access, Level, Parallelism, Role, StageSummary, Tile
from registry.schedule.flow import Definition, Sweep
from registry.target import Target
from registry.workload.scalar.dtypes import ITEM_BYTES
from registry.workload.scalar.index import Var

_MOST_ROWS = 8
_SOFTMAX = Operations(arithmetic=6, transcendentals=1)  # For each score.


def register_tile_of(sweep: Sweep, target: Target) -> tuple[int, int, int]:
    """Its register tile: the lanes of a vector, the vectors of queries, and the rows of keys."""
    widest = target.vector_bytes // ITEM_BYTES[sweep.product.dtype]
    lanes = min(widest, 1 << (sweep.queries - 1).bit_length())
    vectors = -(-sweep.queries // lanes)
    return lanes, vectors, max(min((target.tile_registers - 1) // vectors - 1, _MOST_ROWS), 1)


def summarize_sweep(
    stage: Definition, outer: Sequence[Level], parallelism: Parallelism, target: Target
) -> StageSummary:
    """`outer` are the stage's own loops."""
    sweep = stage.sweep
    assert sweep is not None
    lanes, vectors, rows = register_tile_of(sweep, target)
    depth, keys = extent(sweep.inner) + extent(sweep.column), extent(sweep.key)
    width = sweep.queries
    if sweep.parts:  # The queries take the place of a tile's rows, and lanes share the depth.
        lanes = width = target.vector_bytes // ITEM_BYTES[sweep.product.dtype]
        vectors, rows = 1, sweep.queries
    points = math.prod(level.extent for level in outer) * sweep.queries * keys * depth
    tasks, item = math.prod(level.extent for level in outer), ITEM_BYTES[stage.tensor.dtype]
    levels = (
        *outer,
        Level(keys if sweep.parts else -(-keys // rows), None, True),
        Level(-(-depth // lanes) if sweep.parts else depth, None, True),
        Level(rows, "unroll", False),
        Level(width, "vectorize", bool(sweep.parts)),
    )
    *around, tiles, steps, row, lane = loops = [Var("", level.extent) for level in levels]

    def access(name: str, role: Role, stride: int, *used: Var) -> Access:
        walk = dense_walk(frozenset(used), item, loops, 0)
        return Access(
            name,
            role,
            item,
            stride,
            walk,
            False,
            bool(stride),
            role == "read" and bool(stride),
            not stride,
        )

    each_score = zip(_SOFTMAX, count_operations(sweep.score), strict=True)
    body = Operations(*((a + b) / depth for a, b in each_score))
    tile = Tile(points / rows / width, {len(levels) - 2: rows, len(levels) - 1: vectors})
    return StageSummary(
        name=stage.name,
        constant=False,
        reduces=True,
        levels=levels,
        enclosing=0,
        runs=1.0,
        outputs=tasks * sweep.queries * depth,
        points=points,
        body=body._replace(arithmetic=body.arithmetic + 1),
        epilogue=Operations(arithmetic=6),  # Queries and results are transposed.
        lanes=lanes,
        tiles=(tile,),
        accumulators=rows * vectors,
        registers=(rows + 1) * vectors + 1,
        chain=min(extent(sweep.inner), sweep.keys, keys),
        tile_bytes=0,
        masked=False,
        parallelism=parallelism,
        accesses=(
            access("queries", "read", 1, steps, lane),
            access(
                "keys",
                "read",
                int(sweep.parts > 0),
                *around[:-1],
                tiles,
                steps,
                lane if sweep.parts else row,
            ),
            access(stage.writes.name, "store", 1, *around, steps, lane),
        ),
        packs=(),
    )
