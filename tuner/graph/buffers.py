"""Where a model's intermediate results live: places in one block, reused once they are dead."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from registry.workload.dtypes import ITEM_BYTES
from tuner.cpu.memory import ALIGNMENT, Array, aligned_empty


class Buffer(NamedTuple):
    """It is written by the layer at position `first` and last read by the one at `last`."""

    shape: tuple[int, ...]
    dtype: str
    first: int
    last: int

    @property
    def padded_bytes(self) -> int:
        return -(-math.prod(self.shape) * ITEM_BYTES[self.dtype] // ALIGNMENT) * ALIGNMENT


def place(buffers: Sequence[Buffer]) -> tuple[list[int], int]:
    """An offset for each buffer, and the block's size. The largest take the lowest gaps first."""
    offsets = [0] * len(buffers)
    placed: list[tuple[int, int, Buffer]] = []
    for number in sorted(range(len(buffers)), key=lambda n: -buffers[n].padded_bytes):
        buffer, offset = buffers[number], 0
        size = buffer.padded_bytes
        for start, end, other in sorted(placed):
            if other.first <= buffer.last and buffer.first <= other.last and start < offset + size:
                offset = max(offset, end)
        offsets[number] = offset
        placed.append((offset, offset + size, buffer))
    return offsets, max((end for _, end, _ in placed), default=0)


class Arena:
    """The block of one running call. It grows to the largest sizes that it has served."""

    def __init__(self) -> None:
        self._block = aligned_empty((0,), "uint8")

    def reserve(self, size: int) -> bool:
        """Whether the block had to move, which leaves earlier arrays outside it."""
        if size <= self._block.size:
            return False
        self._block = aligned_empty((size,), "uint8")
        return True

    def array(self, offset: int, shape: tuple[int, ...], dtype: str) -> Array:
        return np.ndarray(shape, dtype, buffer=self._block.data, offset=offset)
