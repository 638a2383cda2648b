"""Where a tensor's elements lie, and the layouts of shared memory that avoid bank conflicts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from registry.schedule.box import Box
from registry.schedule.launch import size_of
from registry.schedule.sweep_tile import bank_padded
from registry.workload.scalar.expr import Expr, Load
from registry.workload.scalar.index import Index, Var, as_index
from registry.workload.scalar.ranges import bounds, simplify
from tuner.lower.ir import Buffer, Scope

# Shared memory. A block is one iteration of the grid's parallel loops, which this scope lasts for.
IN_BLOCK: Scope = "thread"


@dataclass(frozen=True, eq=False)
class RingBuffer(Buffer):
    """Its first dimension has slots, which the iterations of loop `turn` use in rotation.

    With `swizzled`, its last dimension is a row of 32, 64 or 128 bytes whose vectors trade places
    from row to row, so that a column of eight vectors lies in all the banks.
    """

    turn: Var | None = field(kw_only=True)
    swizzled: bool = field(default=False, kw_only=True)

    def in_slot(self, indices: Sequence[Expr]) -> Load:
        slot = self.turn.index % size_of(self.shape[0]) if self.turn else as_index(0)
        return self.at([slot, *indices])


def alignment_of(buffer: Buffer) -> int:
    """A swizzle goes by the bits of the address, and repeats after eight of the longest rows."""
    return 1024 if isinstance(buffer, RingBuffer) and buffer.swizzled else 16


class Place(NamedTuple):
    """The buffer holds the tensor's dimensions in `order`."""

    buffer: Buffer
    order: tuple[int, ...]

    def at(self, indices: Sequence[Expr]) -> Load:
        ordered = [indices[side] for side in self.order]
        buffer = self.buffer
        return buffer.in_slot(ordered) if isinstance(buffer, RingBuffer) else buffer.at(ordered)


def shared_place(
    name: str,
    dtype: str,
    box: Box,
    last: int | None = None,
    pad: bool = False,
    turn: Var | None = None,
    slots: int = 2,
) -> Place:
    """A box in shared memory, with the dimension `last` contiguous.

    Threads that fill it across its rows would all hit one bank; `pad` makes a row an odd number
    of 4-element vectors, which spreads them and keeps the vectors aligned.
    """
    order = sorted(range(len(box.shape)), key=lambda side: side == last)
    shape = [size_of(box.shape[side]) for side in order]
    origin = [box.origin[side] for side in order]
    if pad and shape[-1] >= 8:
        shape[-1] = bank_padded(shape[-1])
    if turn is None:
        return Place(Buffer(name, tuple(shape), dtype, IN_BLOCK, tuple(origin)), tuple(order))
    ring = RingBuffer(name, (slots, *shape), dtype, IN_BLOCK, (as_index(0), *origin), turn=turn)
    return Place(ring, tuple(order))


def contiguous_side(reads: Sequence[Sequence[Expr]], loops: Sequence[Var]) -> int | None:
    """The dimension along which the first of the loops that moves the reads takes unit steps."""
    for var in loops:
        for indices in reads:
            for side, index in enumerate(indices):
                if isinstance(index, Index) and index.stride(var) == 1:
                    return side
    return None


def with_overshoot(box: Box, reads: Sequence[Sequence[Expr]]) -> Box:
    """Room for what a tile reads past the tensor's edge, so that its loops need no guards."""
    shape = [size_of(extent) for extent in box.shape]
    for indices in reads:
        for side, (index, start) in enumerate(zip(indices, box.origin, strict=True)):
            reach = bounds(simplify(index - start))[1] + 1 if isinstance(index, Index) else 0
            if shape[side] < reach <= 2 * size_of(box.shape[side]):
                shape[side] = int(reach)
    return Box(box.origin, tuple(shape))
