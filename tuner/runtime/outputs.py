"""Memory for results. Large blocks are used again once nothing refers to them.

The C library hands such blocks straight back to the system, and having their pages cleared for
every call takes longer than many a kernel.
"""

from __future__ import annotations

import contextlib
import math
import mmap
import weakref
from collections.abc import Callable
from contextvars import ContextVar

import numpy as np

from tuner.runtime.memory import HUGE_PAGE, Array, huge_pages, require_free

RECYCLED_FROM_BYTES = 16 << 20
MOST_IDLE_BYTES = 256 << 20

# Makes the smaller results. A caller from another library has them in that library's memory.
allocator = ContextVar[Callable[[tuple[int, ...], str], Array] | None]("allocator", default=None)

# Oldest first. Finalisers run at any moment, so each change is one atomic step, under no lock.
_idle: list[mmap.mmap] = []


def new_output(shape: tuple[int, ...], dtype: str) -> Array:
    """Like `numpy.empty`."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size < RECYCLED_FROM_BYTES:
        return (allocator.get() or np.empty)(shape, dtype)
    return lend(size).view(dtype).reshape(shape)


def reallocate(x: Array) -> Array:
    """An array from the `allocator`, in the place of one that has not been filled."""
    return x if x.nbytes >= RECYCLED_FROM_BYTES else new_output(x.shape, x.dtype.name)


def lend(size: int) -> Array:
    """This many aligned bytes, which are taken back when the last view of them is gone."""
    if (pages := _take(size)) is None:
        require_free(size)
        pages = huge_pages(size)
    whole = np.frombuffer(pages, np.uint8)  # NumPy makes this the base of every view.
    weakref.finalize(whole, _give_back, pages).atexit = False
    start = -whole.ctypes.data % HUGE_PAGE
    return whole[start : start + size]


def _take(size: int) -> mmap.mmap | None:
    for pages in _idle[::-1]:
        if size <= len(pages) - HUGE_PAGE <= 2 * size:
            with contextlib.suppress(ValueError):  # Another thread was first.
                _idle.remove(pages)
                return pages
    return None


def _give_back(pages: mmap.mmap) -> None:
    if len(pages) <= MOST_IDLE_BYTES:
        _idle.append(pages)
    while sum(map(len, _idle[:])) > MOST_IDLE_BYTES:
        del _idle[:1]
