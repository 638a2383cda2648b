"""The file of weights that a library maps: a section for each of its CPUs."""

from __future__ import annotations

from collections import defaultdict
from typing import BinaryIO

import numpy as np

from tuner.runtime.memory import ALIGNMENT, Array

_PAGE = 64 << 10  # The largest that Linux uses
_PIECE = 1 << 17  # Words


class Section:
    """It starts where the file ends, and is complete after `finish`."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self.start = file, file.tell()
        self._written = defaultdict[object, list[tuple[Array, int]]](list)

    def offset_of(self, array: Array) -> int:
        """It is written unless the same bytes are there already."""
        data = array.reshape(-1).view(np.uint8)
        alike = self._written[data.size, data[:ALIGNMENT].tobytes(), data[-ALIGNMENT:].tobytes()]
        for other, offset in alike:
            if other.ctypes.data == data.ctypes.data or np.array_equal(other, data):
                return offset
        self._pad(ALIGNMENT)
        alike.append((data, self._file.tell() - self.start))
        self._file.write(data.data)
        return alike[-1][1]

    def finish(self) -> tuple[int, int]:
        """Its bytes and their checksum. A vector may be read past the end of the last array."""
        self._file.write(bytes(ALIGNMENT))
        self._pad(_PAGE)
        self._file.flush()
        size = self._file.tell() - self.start
        return size, checksum(np.memmap(self._file, np.uint64, "r", self.start, (size // 8,)))

    def _pad(self, multiple: int) -> None:
        self._file.write(bytes(-self._file.tell() % multiple))


def checksum(words: Array) -> int:
    """Each word has an odd factor, so any change to one word changes the sum."""
    total = 0
    for start in range(0, len(words), _PIECE):
        piece = words[start : start + _PIECE]
        factors = np.arange(2 * start + 1, 2 * (start + len(piece)), 2, dtype=np.uint64)
        total += int(((piece ^ piece >> np.uint64(32)) * factors).sum())
    return total % 2**64
