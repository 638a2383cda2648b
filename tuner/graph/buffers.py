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
