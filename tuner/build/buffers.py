"""Where a model's intermediate results live: places in one block, reused once they are dead."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from typing import NamedTuple


class Buffer(NamedTuple):
    """`size` bytes, written by the layer at position `first` and last read by that at `last`."""

    size: int
    first: int
    last: int


def place(buffers: Sequence[Buffer]) -> tuple[list[int], int]:
    """An offset for each buffer, and the block's size. The largest take the lowest gaps first."""
    offsets = [0] * len(buffers)
    placed: list[tuple[int, int, int, int]] = []
    for number in sorted(range(len(buffers)), key=lambda n: -buffers[n].size):
        (size, first, last), offset = buffers[number], 0
        for start, end, born, dead in placed:
            if born <= last and first <= dead and start < offset + size:
                offset = max(offset, end)
        offsets[number] = offset
        bisect.insort(placed, (offset, offset + size, first, last))
    return offsets, max((end for _, end, _, _ in placed), default=0)


def share(buffers: Sequence[Buffer]) -> list[int]:
    """A slot for each buffer, in which no two are alive at once. Unlike offsets, slots hold
    whatever the sizes turn out to be: these only bring buffers that are alike together."""
    slots = [0] * len(buffers)
    tenants: list[list[Buffer]] = []
    for number in sorted(range(len(buffers)), key=lambda n: -buffers[n].size):
        new = buffers[number]
        vacant = (all(x.last < new.first or new.last < x.first for x in each) for each in tenants)
        slots[number] = next((slot for slot, fits in enumerate(vacant) if fits), len(tenants))
        if slots[number] == len(tenants):
            tenants.append([])
        tenants[slots[number]].append(new)
    return slots
