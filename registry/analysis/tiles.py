"""Every register tile that fits the machine, ranked by a rough count of cycles.

The count only orders the options: measurements choose among them. There are thousands of tiles,
so each quantity here is an array with one entry for each.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from registry.analysis.view import AccessPattern
from registry.target.cpu import LATENCY, VECTOR_PORTS, spare_registers

Array = NDArray[Any]

_WAYS = 8
_MOST_ROWS = 16
_MOST_VECTORS = 8
_MOST_STATEMENTS = 200
_MOST_OPERATIONS = 1000  # LLVM's time grows faster than a block's length.
_MOST_TAPS = 8
_MOST_SLIDING_TAPS = 32
# A tile that is counted this much slower than the best is not worth a trial.
_MOST_SLOWDOWN = 1.8


class Tile(NamedTuple):
    """Loop `vector` in `vectors` registers, times `rows` of loop `row`, times `layers` of loop
    `layer`. Loops go by position, and -1 is none."""

    vector: int
    vectors: int
    row: int
    rows: int
    layer: int
    layers: int


class TileProblem(NamedTuple):
    """`fixed` loops are unrolled whole, whatever the tile."""

    extents: tuple[int, ...]
    reduces: tuple[bool, ...]
    fixed: tuple[int, ...]
    reads: tuple[AccessPattern, ...]
    write_back: tuple[AccessPattern, ...]
    operations: int
    lanes: int
    registers: int
    threads: int


class _Window(NamedTuple):
    """A tile's rows overlap in `read` along loop `tap`: each adds only a `fresh` share of its taps.

    That saves loads in tiles that unroll their `whole` reduction, which `lower/slide.py` orders,
    and in those with registers to spare for what is `kept` from one tap to the next.
    """

    read: int
    tap: int
    fresh: Array
    whole: Array
    kept: Array


@functools.lru_cache(maxsize=512)
def ranked_tiles(problem: TileProblem) -> list[Tile]:
    """The tiles that are worth trying, best first."""
    table = np.array(list(_shapes(problem)), np.int64).reshape(-1, len(Tile._fields))
    table = table[_Tiles(problem, table).fit()]
    cycles = _Tiles(problem, table).cycles()
    order = np.argsort(cycles, kind="stable")
    # One row times weights waits for memory, so it can afford the narrow tile of a layout that
    # it shares with many rows.
    wide = sum(n > 1 and not r for n, r in zip(problem.extents, problem.reduces, strict=True))
    waits = wide == 1 and any(problem.reduces) and any(read.constant for read in problem.reads)
    most = _MOST_SLOWDOWN * (1.3 if waits else 1) * cycles.min(initial=math.inf)
    worthwhile = order[cycles[order] <= most]
    return list(map(Tile._make, table[worthwhile].tolist()))


def may_unroll(held: int | Array, taps: Iterable[int]) -> bool | Array:
    """Whether reduction loops of these extents are short enough to unroll around a tile."""
    taps = list(taps)
    return (held * math.prod(taps) <= _MOST_STATEMENTS) & (max(taps, default=1) <= _MOST_TAPS)


def sliding_tap(problem: TileProblem, tile: Tile) -> int | None:
    """The one reduction loop to unroll, if the tile is to keep a window along it in registers."""
    tiles = _Tiles(problem, np.array([tile]))
    return next((w.tap for w in tiles.windows() if w.kept[0] and not w.whole[0]), None)


def _shapes(p: TileProblem) -> Iterator[tuple[int, ...]]:
    wide = [n for n, extent in enumerate(p.extents) if extent > 1 and n not in p.fixed]
    for vector in wide:
        others = [] if p.fixed else [n for n in wide if n != vector and not p.reduces[n]][-4:]
        around = [(-1, 1, -1, 1)]
        for row in reversed(others):
            for rows in range(2, min(_MOST_ROWS, p.extents[row]) + 1):
                around.append((row, rows, -1, 1))
                # A third side helps only when a loop is too short, or lanes hold partial sums.
                short = rows == p.extents[row] or p.reduces[vector]
                around += [
                    (row, rows, layer, layers)
                    for layer in others
                    for layers in range(2, min(4, rows, p.extents[layer]) + 1)
                    if layer != row and any(p.reduces) and (short or layers == p.extents[layer])
                ]
        most = 1 if p.fixed else min(_MOST_VECTORS, -(-p.extents[vector] // p.lanes))
        for vectors in range(1, most + 1):
            yield from (
                (vector, vectors, *a) for a in around if vectors * a[1] * a[3] < p.registers
            )


class _Tiles:
    def __init__(self, problem: TileProblem, table: Array) -> None:
        self.p = problem
        self.loops, self.sizes = table.T[0::2], table.T[1::2]
        self.vector = self.loops[0]
        self.across = np.array(problem.reduces, bool)[self.vector]
        self.extents = np.array([*problem.extents, 1], float)[self.loops]
        self.iterations = float(math.prod(problem.extents))

    def strides(self, access: AccessPattern) -> Array:
        """Along each side of each tile; NaN where uneven."""
        return np.array([*access.strides, 0], float)[self.loops]

    def count(self, access: AccessPattern, sizes: Array) -> Array:
        counts: Array = np.where(self.strides(access) != 0, sizes, 1).prod(axis=0)
        return counts

    def fit(self) -> Array:
        p, held = self.p, self.sizes.prod(axis=0)
        modest = 8 if p.operations < 12 else 4
        if not any(p.reduces):
            transposes = self.strides(p.write_back[0])[0] != 1
            fits: Array = held <= np.where(transposes, p.lanes, modest)
            return np.asarray(fits & (held <= max(_MOST_OPERATIONS // p.operations, 1)))
        # What is loaded again for each row is gone before the next; the rest must stay.
        shared = [(self.sizes[1] > 1) & (self.strides(read)[1] == 0) for read in p.reads]
        kept = sum(self.count(r, self.sizes) * s for r, s in zip(p.reads, shared, strict=True))
        scratch = min(p.operations, 2) if p.operations <= 3 else 6
        most = np.where(sum(shared), 128 // p.operations, modest)
        fits = (held + kept + scratch <= p.registers) & (held <= np.maximum(most, 1))
        fits |= held == 1
        return np.asarray(fits)

    def windows(self) -> Iterator[_Window]:
        p, held = self.p, self.sizes.prod(axis=0)
        taps = {n: p.extents[n] for n, reduces in enumerate(p.reduces) if reduces}
        for (n, read), (tap, length) in itertools.product(enumerate(p.reads), taps.items()):
            if not (stride := read.strides[tap]) or length > _MOST_SLIDING_TAPS:
                continue
            along, down, _ = self.strides(read)
            step = down / stride
            slides = np.isin(step, range(1, length)) & np.isin(along, (1, 2)) & ~self.across
            others = sum(self.count(r, self.sizes) for r in p.reads if r is not read)
            under_way = length * held / self.sizes[1]
            whole = may_unroll(held, taps.values()) & (
                others * math.prod(taps.values()) + under_way + 2 <= p.registers
            )
            rows = step * self.count(read, self.sizes) * (1 - 1 / self.sizes[1])
            kept = held + rows + others + spare_registers(p.registers) <= p.registers
            yield _Window(n, tap, step / length, slides & whole, slides & kept)

    def cycles(self) -> Array:
        p = self.p
        lengths = np.array([np.ceil(self.extents[0] / p.lanes), *self.extents[1:]])
        terms = float(math.prod(e for e, r in zip(p.extents, p.reduces, strict=True) if r))
        steps = terms / np.where(self.across, self.extents[0], 1)
        repeats = self.iterations / self.extents.prod(axis=0) / steps
        prices, packing = zip(*map(self._price, p.reads), strict=True) if p.reads else ((), ())
        moves = [self.strides(read) != 0 for read in p.reads]
        writing = self._write_price()
        fresh = np.ones((len(p.reads), len(self.vector)))
        for window in self.windows():
            np.copyto(fresh[window.read], window.fresh, where=window.whole | window.kept)

        total, versions = np.zeros(len(self.vector)), np.zeros(len(self.vector))
        whole, tails = np.divmod(lengths, self.sizes)
        for is_tail in itertools.product(([False], [True]), repeat=3):
            sizes = np.where(is_tail, tails, self.sizes)
            times = np.where(is_tail, tails > 0, whole).prod(axis=0)
            held, rows = sizes.prod(axis=0), np.maximum(sizes[1], 1)
            loading = sum(
                price * np.where(moving, sizes, 1).prod(axis=0) * (new + (1 - new) / rows)
                for price, moving, new in zip(prices, moves, fresh, strict=True)
            )
            busy = np.maximum(held * p.operations / VECTOR_PORTS, loading)
            step = np.maximum(busy, LATENCY * any(p.reduces)) + 0.2 * loading + 0.5
            finish = held * np.where(self.across, (8 + sizes[0]) / lengths[0], writing)
            total += times * (steps * step + finish)
            versions += times > 0

        blocks = np.ceil(lengths / self.sizes)
        tasks = repeats * np.where(self.across, 1, blocks[0]) * blocks[1] * blocks[2]
        waiting = np.ceil(tasks / p.threads) * p.threads / tasks
        # Among equals, prefer less code, and fewer streams through memory.
        streams = 0.0 if any(p.reduces) else 0.04 * np.log2(self.sizes[1])
        clutter = 1 + 0.002 * versions + 0.01 * (self.sizes[2] > 1) + streams
        cycles: Array = (repeats * total + sum(packing)) * waiting * clutter
        return cycles

    def _price(self, read: AccessPattern) -> tuple[Array, Array]:
        """Cycles for each load, and for packing the operand first where that is cheaper."""
        p, stride = self.p, self.strides(read)[0]
        awkward = (stride != 0) & (stride != 1)
        direct = np.where((stride > 1) & (stride <= 4), 1.5 * stride, 1.5 * p.lanes)
        in_blocks = (self.strides(read)[1] == 1) & (self.sizes[1] * read.item_bytes >= 16)
        in_blocks &= p.lanes <= 16  # Longer vectors take too many shuffles.
        direct = np.where(in_blocks & ~np.isnan(stride), np.minimum(direct, 4), direct)
        size = math.prod(e for e, s in zip(p.extents, read.strides, strict=True) if s != 0)
        packed = any(p.reduces) and (read.constant or self.iterations >= 16 * size)
        price = np.where(awkward, 1 if packed else direct, np.where(stride == 0, 0.5, 1))
        # Rows that lie whole pages apart share one set of the first cache, and evict each other.
        apart = self.strides(read)[1] * read.item_bytes
        crowded = (apart != 0) & (apart % 4096 == 0) & (self.sizes[1] > _WAYS) & (stride == 0)
        price = np.where(crowded & (not read.constant), 4 * price, price)
        transposable = ~np.isnan(stride) & (1 in read.strides)
        copying = np.where(transposable, np.minimum(direct, 8), direct)
        return price, (awkward & packed & (not read.constant)) * (copying + 2) * (size / p.lanes)

    def _write_price(self) -> Array:
        """Cycles for each vector. Strided ones are transposed in runs of neighbours."""
        p, (store, *reads) = self.p, self.p.write_back
        along, *strides = self.strides(store)
        sides = [*zip(strides, self.sizes[1:], strict=True)]
        sides += [(store.strides[n], p.extents[n]) for n in p.fixed]
        run = np.ones(len(along))
        for stride, size in sides * 2:
            run = np.where(stride == run, run * size, run)
        stores = np.where(run == along, 1, p.lanes / np.minimum(run, p.lanes))
        price = np.where(np.isnan(along), 4 * p.lanes, 2 * stores + np.log2(run))
        gathers = sum(
            np.where((run >= 4) & (r.strides == store.strides), price, 1.5 * p.lanes)
            * ~np.isin(self.strides(r)[0], (0, 1))
            for r in reads
        )
        prices: Array = np.where(along == 1, 1.5, price) + gathers
        return prices
