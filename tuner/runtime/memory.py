"""Buffers aligned for vector loads, on huge pages when they are large."""

from __future__ import annotations

import contextlib
import math
import mmap
from typing import Any, NamedTuple, TypeAlias

import ml_dtypes  # noqa: F401  It gives NumPy the name "bfloat16".
import numpy as np
from numpy.typing import NDArray

from registry.target import host

ALIGNMENT = 64
POISON = 0xFF  # A byte that, as a float of any width, makes a NaN.
HUGE_PAGE = 2 << 20

Array = NDArray[Any]


def aligned_zeros(shape: tuple[int, ...], dtype: str) -> Array:
    """For data that a kernel streams on every call. Packed weights have gaps that nothing writes,
    and are saved, so they must not hold what this memory held before."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size < HUGE_PAGE // 2:
        return _aligned(np.zeros(size + ALIGNMENT, np.uint8), ALIGNMENT, shape, dtype)
    return _aligned(np.frombuffer(huge_pages(size), np.uint8), HUGE_PAGE, shape, dtype)


def huge_pages(size: int) -> mmap.mmap:
    """Room for `size` bytes from the start of a huge page.

    Small pages land on cache sets by chance, and cost a TLB miss every 4 KB.
    """
    length = (-(-size // HUGE_PAGE) + 1) * HUGE_PAGE
    try:
        pages = mmap.mmap(-1, length, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError):
        raise MemoryError(f"cannot allocate {size:,} bytes") from None
    with contextlib.suppress(OSError):  # A system without huge pages refuses the advice.
        pages.madvise(mmap.MADV_HUGEPAGE)
    return pages


def require_free(size: int) -> None:
    """Linux promises memory that it does not have, and then kills or swaps."""
    if size > (free := host.free_memory()):
        raise MemoryError(f"it needs {size >> 20:,} MB, and {int(free) >> 20:,} MB are free")


def _aligned(block: Array, alignment: int, shape: tuple[int, ...], dtype: str) -> Array:
    return np.ndarray(shape, dtype, buffer=block.data, offset=-block.ctypes.data % alignment)


class DeviceArray(NamedTuple):
    """A user's C-contiguous array in a device's memory, which the work on `stream` fills.

    Without a stream, nothing says when `owner` is next used, so a call must wait for its end.
    """

    owner: Any
    address: int
    shape: tuple[int, ...]
    dtype: str
    nbytes: int
    stream: int | None
    writable: bool = True

    def overlaps(self, other: DeviceArray) -> bool:
        end = min(self.address + self.nbytes, other.address + other.nbytes)
        return max(self.address, other.address) < end


Operand: TypeAlias = Array | DeviceArray
