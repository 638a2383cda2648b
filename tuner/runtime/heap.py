"""Memory that a model asks for in mid-call: Python's side of the `%Host` in tape.ll."""

from __future__ import annotations

import numpy as np

from tuner.runtime import entry
from tuner.runtime.memory import ALIGNMENT, HUGE_PAGE, Array, aligned_zeros, require_free

_HEAD_WORDS, _BLOCK_WORDS = 4, 3


class Heap:
    """Numbered blocks, which keep their memory from one call to the next."""

    def __init__(self, count: int) -> None:
        self._blocks = blocks = _Blocks(count)
        functions = map(entry.address, ("grow_block", "is_interrupted"))
        blocks.host[:3] = *functions, id(blocks)
        self.address: int = blocks.host.ctypes.data

    @property
    def held(self) -> int:
        return self._blocks.held

    def used(self) -> int:
        """The bytes that calls have needed since this was last asked."""
        asked = self._blocks.host[_HEAD_WORDS + 2 :: _BLOCK_WORDS]
        total, asked[:] = sum(asked.tolist()), 0
        return int(total)

    def clear(self) -> None:
        self._blocks.host[_HEAD_WORDS:] = 0
        self._blocks.arrays, self._blocks.held = {}, 0

    def read(self, address: int, array: Array) -> None:
        """Fill it from the block that starts at this address."""
        block = next(x for x in self._blocks.arrays.values() if x.ctypes.data == address)
        array[...] = np.ndarray(array.shape, array.dtype, block.data)


class _Blocks:
    def __init__(self, count: int) -> None:
        self.host = np.zeros(_HEAD_WORDS + _BLOCK_WORDS * count, np.int64)
        self.arrays: dict[int, Array] = {}
        self.held = 0

    def __call__(self, number: int, size: int) -> None:
        """Grow a block. It takes half as much again if it can, so that appending stays linear."""
        old = self.arrays.get(number, np.empty(0, np.uint8))
        try:
            new = _allocated(max(size, old.size * 3 // 2) + ALIGNMENT)
        except MemoryError:
            try:
                new = _allocated(size + ALIGNMENT)
            except MemoryError as error:
                raise MemoryError(f"the model's data gives a tensor no room: {error}") from None
        new[: old.size] = old
        self.held += new.size - old.size
        self.arrays[number], start = new, _HEAD_WORDS + _BLOCK_WORDS * number
        self.host[start : start + 2] = new.ctypes.data, new.size


def _allocated(size: int) -> Array:
    if size > 8 * HUGE_PAGE:
        require_free(size)
    return aligned_zeros((size,), "uint8")
