"""A workload's sample data and right answers, shared by all of its candidates."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
from collections.abc import Sequence

import numpy as np

from registry.workload import Workload
from tuner.reference.compare import Expected, mismatch
from tuner.runtime.memory import ALIGNMENT, HUGE_PAGE, Array, aligned_empty

POISON = 0xFF  # As a float of either width, a NaN.

_MARGIN = 4 * ALIGNMENT
# Where NumPy puts large arrays. A schedule that is fast only on aligned input should not win.
_INPUT_OFFSET = 16


class Problem:
    """`answers` are the right outputs and then, for a probe, the bounds on their errors."""

    def __init__(self, workload: Workload, inputs: Sequence[Array], answers: list[Array]) -> None:
        expected = answers[: len(workload.outputs)]
        self._expected = Expected(expected, answers[len(expected) :])
        self.inputs = {
            # Staggered, because equal offsets in a page make loads wait for unrelated stores.
            tensor.name: _protected(
                array, 512 * (n % 7 + 1) + _INPUT_OFFSET * (not tensor.constant)
            )
            for n, (tensor, array) in enumerate(zip(workload.inputs, inputs, strict=True))
        }
        self.outputs: list[Array] = []
        self.blocks: list[Array] = []  # Each output between its two margins
        self._margins: list[Array] = []
        for tensor, answer in zip(workload.outputs, expected, strict=True):
            size = answer.size * np.dtype(tensor.dtype).itemsize
            block = aligned_empty((size + 2 * _MARGIN,), "uint8")
            self.outputs.append(block[_MARGIN:-_MARGIN].view(tensor.dtype).reshape(answer.shape))
            self.blocks.append(block)
            self._margins += [block[:_MARGIN], block[-_MARGIN:]]
        self.nbytes = sum(a.nbytes for a in (*inputs, *answers, *self.outputs))

    def poison(self) -> None:
        """Make every output element wrong, so that one left unwritten is noticed."""
        for margin in self._margins:
            margin.fill(POISON)
        for output, answer in zip(self.outputs, self._expected.arrays, strict=True):
            if output.dtype.kind == "f":
                output.fill(np.nan)
            else:
                np.invert(answer.astype(output.dtype), out=output)

    def fault(self, tolerance: float) -> str | None:
        """What is wrong with the outputs, if anything."""
        if any((margin != POISON).any() for margin in self._margins):
            return "it wrote outside its outputs"
        return mismatch(self.outputs, self._expected, tolerance)


def _protected(array: Array, offset: int) -> Array:
    """A read-only copy: a candidate that writes to it crashes, and spoils no later trial."""
    try:
        pages = mmap.mmap(-1, offset + array.nbytes, flags=mmap.MAP_PRIVATE)
    except OSError:
        raise MemoryError(f"cannot allocate {array.nbytes:,} bytes") from None
    if array.nbytes >= 2 * HUGE_PAGE:  # As NumPy does.
        with contextlib.suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
    block = np.frombuffer(pages, np.uint8)
    copy: Array = block[offset:].view(array.dtype).reshape(array.shape)
    copy[...] = array
    copy.flags.writeable = False
    address, size = ctypes.c_void_p(block.ctypes.data), ctypes.c_size_t(block.size)
    ctypes.CDLL(None).mprotect(address, size, mmap.PROT_READ)
    return copy
