"""The sizes on offer for a GPU tile, and those to prefer before anything is measured."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from registry.analysis.footprint import extent
from registry.rules.common.chooser import Chooser
from registry.rules.gpu.shape import LEAST_FILL
from registry.schedule import Stage
from registry.schedule.flow import Definition
from registry.workload.scalar.dtypes import ITEM_BYTES
from registry.workload.scalar.expr import Load
from registry.workload.scalar.index import Index, Var

_MOST_RESULTS = 128
_SPARE_REGISTERS = 32  # For operands and addresses.
_SLICE_BYTES = 22 << 10  # Doubled and padded, two such blocks still fit in 100 KiB.
_MOST_DEPTH = 128
# Largest first: a thread's results down and across, then the threads down and across.
_SHAPES = (
    (8, 8, 16, 16),
    (8, 8, 16, 8),
    (8, 4, 8, 16),
    (4, 4, 8, 16),
    (2, 4, 16, 8),
    (2, 2, 8, 16),
    (1, 2, 16, 8),
    (1, 1, 8, 16),
)


class AxisTiling(NamedTuple):
    """How one block covers one axis."""

    strides: int
    threads: int
    run: int

    @property
    def results(self) -> int:
        return self.strides * self.run


def spatial_cuts(stage: Stage, choose: Chooser) -> list[AxisTiling]:
    """Every combination on offer fits a block's threads and registers."""
    definition, device = stage.definition, stage.target.limits
    axes, words = definition.tensor.axes, -(-ITEM_BYTES[definition.body.dtype] // 4)
    wanted = _preferred(definition, device.multiprocessors, words)
    plain = [i.var for read in definition.operands for i in read.indices if isinstance(i, Index)]
    held, threads, cuts = words, 1, []
    for n, axis in reversed(list(enumerate(axes))):
        size, (each, team) = extent(axis), wanted[axis]
        room = min(_MOST_RESULTS, device.registers // threads - _SPARE_REGISTERS) // held
        each = choose.one_of(f"results{n}", _ranked(size, min(room, 16), each))
        held *= each
        room = min(device.threads, device.registers // (held + _SPARE_REGISTERS)) // threads
        team = choose.one_of(f"threads{n}", _ranked(-(-size // each), room, team))
        threads *= team
        runs = [run for run in (4, 2, 1, each) if each % run == 0]
        # A window's reads are not aligned, so there long runs would only share banks.
        run = choose.size(f"run{n}", runs, 4 if axis in plain or axis is not axes[-1] else 1)
        cuts.append(AxisTiling(each // run, team, run))
    return cuts[::-1]


def depths(stage: Stage, cuts: Sequence[AxisTiling], choose: Chooser) -> list[int]:
    """How much of each reduction axis is in shared memory at a time."""
    definition = stage.definition
    spans = {a: math.prod(cut) for a, cut in zip(definition.tensor.axes, cuts, strict=True)}
    axes, most = definition.tensor.reduce_axes, stage.target.limits.shared_bytes // 2
    # Small tiles need deep slices to have work enough between two barriers.
    left = min(max(512 / math.prod(cut.results for cut in cuts), 8), 64)
    for n, axis in reversed(list(enumerate(axes))):
        size = extent(axis)
        sizes = _ranked(size, _MOST_DEPTH, size if size <= 7 else max(left, 4))
        needs = {d: sum(_bytes(r, spans | {axis: d}) for r in definition.operands) for d in sizes}
        fitting = [depth for depth in sizes if needs[depth] <= most] or [1]
        fitting.sort(key=lambda depth: needs[depth] > _SLICE_BYTES)
        spans[axis] = choose.one_of(f"depth{n}", fitting)
        left /= spans[axis]
    return [spans[axis] for axis in axes]


def _preferred(stage: Definition, multiprocessors: int, words: int) -> dict[Var, tuple[int, int]]:
    """Results and threads for each axis, from the largest shape that fills the device."""
    axes = stage.tensor.axes
    reduced = set(stage.tensor.reduce_axes)
    reads = [read for read in stage.operands if reduced & read.vars]
    # Axes that leave the same operands still are one side of the product.
    sides: dict[tuple[bool, ...], list[Var]] = {}
    for axis in reversed(axes):
        if extent(axis) > 1:
            sides.setdefault(tuple(axis in read.vars for read in reads), []).append(axis)
    batch = sides.pop((True,) * len(reads), [])
    across, down = (*sides.values(), [])[:2]

    # A matrix that is streamed along its rows, as by a vector, wants deep slices of few of them.
    streamed = not down and any(
        set(across) <= read.vars and read.indices[-1].vars.isdisjoint(across) for read in reads
    )
    for rows, columns, high, wide in _SHAPES[-1 if streamed else 2 * (words - 1) :]:
        wanted = dict.fromkeys(axes, (1, 1))
        threads = _spread(across, columns, wide, wanted)
        threads *= _spread(down, rows, high * wide / threads, wanted)
        threads //= math.prod(wanted[axis][1] for axis in across)
        threads *= _spread(across, columns, high * wide / threads, wanted)
        _spread(batch, 1, high * wide / threads, wanted)
        blocks = math.prod(-(-extent(axis) // math.prod(wanted[axis])) for axis in axes)
        if blocks >= LEAST_FILL * multiprocessors:
            break
    return wanted


def _spread(axes: list[Var], each: float, team: float, wanted: dict[Var, tuple[int, int]]) -> int:
    """Fill the axes, innermost first. Returns the threads that they took."""
    taken = 1
    for axis in axes:
        own = _ranked(extent(axis), 16, each)[0]
        threads = _ranked(-(-extent(axis) // own), int(1.5 * team / taken), team / taken)[0]
        wanted[axis], each, taken = (own, threads), each / own, taken * threads
    return taken


def _ranked(total: int, most: int, preferred: float) -> list[int]:
    """Powers of two and divisors: near to `preferred` first, but waste at the edge counts more."""
    top = max(min(total, most), 1)
    sizes: Iterable[int] = (n for n in range(1, top + 1) if total % n == 0 or not n & (n - 1))

    def cost(size: int) -> float:
        odd = 0.2 * bool(size & (size - 1))
        waste = -(-total // size) * size / total
        return abs(math.log(size / max(preferred, 1))) + 4 * math.log(waste) + odd

    return sorted(sizes, key=cost)


def _bytes(read: Load, spans: dict[Var, int]) -> int:
    """Roughly the box that a block reads. Axes that are not in `spans` stand still."""
    elements = 1
    for index in read.indices:
        if not isinstance(index, Index):
            return 0
        elements *= 1 + sum(
            abs(step) * (math.prod(spans.get(var, 1) for var in term.vars) - 1)
            for term, step in index.terms.items()
        )
    return elements * ITEM_BYTES[read.dtype]
