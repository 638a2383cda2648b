"""Every register tile that fits the machine, ranked by a rough count of cycles.

The count only orders the options: measurements choose among them.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from registry.rules.view import Access

_LATENCY = 4
_MOST_ROWS = 16
_MOST_VECTORS = 8


class Tile(NamedTuple):
    """Loop `vector` in `vectors` registers, times `rows` of loop `row`, times `layers` of loop
    `layer`. Loops go by position, and -1 is none."""

    vector: int
    vectors: int
    row: int
    rows: int
    layer: int
    layers: int


class Problem(NamedTuple):
    """`fixed` loops are unrolled whole, whatever the tile."""

    extents: tuple[int, ...]
    reduces: tuple[bool, ...]
    fixed: tuple[int, ...]
    reads: tuple[Access, ...]
    write_back: tuple[Access, ...]
    operations: int
    lanes: int
    registers: int


@functools.lru_cache(maxsize=512)
def ranked_tiles(problem: Problem) -> list[tuple[float, Tile]]:
    return sorted((_cycles(problem, tile), tile) for tile in _tiles(problem))


def _tiles(p: Problem) -> Iterator[Tile]:
    wide = [n for n, extent in enumerate(p.extents) if extent > 1 and n not in p.fixed]
    spatial = [n for n in wide if not p.reduces[n]]
    for vector in wide:
        most = 1 if p.fixed else min(_MOST_VECTORS, -(-p.extents[vector] // p.lanes))
        others = [] if p.fixed else [n for n in spatial if n != vector][-4:]
        shapes = [(-1, 1, -1, 1)]
        for row in others:
            for rows in range(2, min(_MOST_ROWS, p.extents[row]) + 1):
                shapes.append((row, rows, -1, 1))
                shapes += [
                    (row, rows, layer, layers)
                    for layer in others
                    for layers in range(2, min(4, rows, p.extents[layer]) + 1)
                    if layer != row and any(p.reduces)
                ]
        tiles = (Tile(vector, n, *shape) for n in range(1, most + 1) for shape in shapes)
        yield from (tile for tile in tiles if _fits(p, tile))


def _fits(p: Problem, tile: Tile) -> bool:
    held = tile.vectors * tile.rows * tile.layers
    if not any(p.reduces):
        transposes = p.write_back[0].strides[tile.vector] != 1
        return held <= (p.lanes if transposes else 8 if p.operations < 12 else 4)
    counts = [_count(read, tile, tile.vectors, tile.rows, tile.layers) for read in p.reads]
    # What is loaded again for each row is gone before the next; the rest must stay.
    kept = [
        n
        for n, read in zip(counts, p.reads, strict=True)
        if tile.rows > 1 and read.strides[tile.row] == 0
    ]
    scratch = 1 if p.operations <= 3 else 6
    return held + sum(kept) + scratch <= p.registers and held * p.operations <= 128


def _count(access: Access, tile: Tile, vectors: int, rows: int, layers: int) -> int:
    sides = ((tile.vector, vectors), (tile.row, rows), (tile.layer, layers))
    return math.prod(count for loop, count in sides if loop >= 0 and access.strides[loop] != 0)


def _cycles(p: Problem, tile: Tile) -> float:
    chunks = -(-p.extents[tile.vector] // p.lanes)
    sides = [(chunks, tile.vectors)]
    sides += [(p.extents[n], size) if n >= 0 else (1, 1) for n, size in (tile[2:4], tile[4:6])]
    tiled = (tile.vector, tile.row, tile.layer)
    rest = [
        (e, r) for n, (e, r) in enumerate(zip(p.extents, p.reduces, strict=True)) if n not in tiled
    ]
    repeats, steps = (math.prod(e for e, r in rest if r == reduces) for reduces in (False, True))
    prices = [_price(p, read, tile.vector) for read in p.reads]

    total, versions = 0.0, 0
    for parts in itertools.product(*(_pieces(*side) for side in sides)):
        (vectors, rows, layers), times = zip(*parts, strict=True)
        held = vectors * rows * layers
        loading = sum(
            price * _count(read, tile, vectors, rows, layers)
            for (price, _), read in zip(prices, p.reads, strict=True)
        )
        step = (
            max(held * p.operations / 2, loading, _LATENCY * any(p.reduces)) + 0.2 * loading + 0.5
        )
        if p.reduces[tile.vector]:
            finish = rows * layers * (8 + vectors) * vectors / chunks
        else:
            finish = held * _write_price(p, tile, rows, layers)
        total += math.prod(times) * (steps * step + finish + 2)
        versions += 1
    # Among equals, the tile with less code compiles sooner.
    size = 1 + 0.002 * versions + 0.01 * (tile.layers > 1)
    return (repeats * total + sum(once for _, once in prices)) * size


def _pieces(extent: int, size: int) -> list[tuple[int, int]]:
    """The full tile and the tail, each with how often it comes."""
    return [(size, extent // size), *([(extent % size, 1)] if extent % size else [])]


def _price(p: Problem, read: Access, vector: int) -> tuple[float, float]:
    """Cycles for each load, and for packing the operand first where that is cheaper."""
    stride = read.strides[vector]
    if stride in (0, 1):
        return (1.0 if stride else 0.5), 0
    direct = 1.5 * stride if stride is not None and 1 < stride <= 4 else 1.5 * p.lanes
    size = math.prod(e for e, s in zip(p.extents, read.strides, strict=True) if s != 0)
    if not any(p.reduces):
        return direct, 0
    if read.constant:
        return 1, 0
    reuse = math.prod(p.extents) / size
    packing = 8 if 1 in read.strides and stride is not None else direct
    return (1, size / p.lanes * (packing + 2)) if reuse >= 16 else (direct, 0)


def _write_price(p: Problem, tile: Tile, rows: int, layers: int) -> float:
    store, *reads = p.write_back
    gathers = sum(1.5 * p.lanes for read in reads if read.strides[tile.vector] not in (0, 1))
    stride = store.strides[tile.vector]
    if stride == 1:
        return 1.5 + gathers
    unrolled = [(tile.row, rows), (tile.layer, layers), *((n, p.extents[n]) for n in p.fixed)]
    run = 1
    for step, count in sorted((store.strides[n] or 0, count) for n, count in unrolled if n >= 0):
        run *= count if step == run else 1
    if stride is None:
        return 4 * p.lanes + gathers
    stores = 1 if run == stride else p.lanes / min(run, p.lanes)
    return 2 * stores + math.log2(run) + gathers
