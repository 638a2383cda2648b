"""A workload's sample data and right answers, shared by all of its candidates."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
from collections.abc import Sequence

import numpy as np

from registry.workload import Workload
from registry.workload.scalar.dtypes import is_float
from tuner.backends.protocol import Backend, Misbehaved
from tuner.reference.compare import Expected, mismatch
from tuner.runtime.device import Stopwatch
from tuner.runtime.memory import ALIGNMENT, HUGE_PAGE, POISON, Array, aligned_zeros
from tuner.runtime.program import Function, Sizes
from tuner.runtime.staging import Staging

_MARGIN = 4 * ALIGNMENT
# Where NumPy puts large arrays. A schedule that is fast only on aligned input should not win.
_INPUT_OFFSET = 16


class Problem:
    """`answers` are the right outputs and then, for a probe, the bounds on their errors."""

    def __init__(
        self,
        backend: Backend,
        workload: Workload,
        sizes: Sizes,
        inputs: Sequence[Array],
        answers: list[Array],
    ) -> None:
        self.sizes = sizes  # For the code of a dynamic workload, of which this one is a sample.
        expected = answers[: len(workload.outputs)]
        self._expected = Expected(expected, answers[len(expected) :])
        self.inputs = {
            # Staggered, because equal offsets in a page make loads wait for unrelated stores.
            tensor.name: _protected(
                array, 512 * (n % 7 + 1) + _INPUT_OFFSET * (not tensor.constant)
            )
            for n, (tensor, array) in enumerate(zip(workload.inputs, inputs, strict=True))
        }
        self._outputs: list[Array] = []
        self._blocks: list[Array] = []  # Each output between its two margins
        self._margins: list[Array] = []
        for tensor, answer in zip(workload.outputs, expected, strict=True):
            size = answer.size * np.dtype(tensor.dtype).itemsize
            block = aligned_zeros((size + 2 * _MARGIN,), "uint8")
            self._outputs.append(block[_MARGIN:-_MARGIN].view(tensor.dtype).reshape(answer.shape))
            self._blocks.append(block)
            self._margins += [block[:_MARGIN], block[-_MARGIN:]]
        self.nbytes = sum(a.nbytes for a in (*inputs, *answers, *self._outputs))
        self._staging = Staging(backend)
        self._addresses = self._place_inputs()

    def addresses(self, function: Function) -> list[int]:
        """Of its inputs and outputs."""
        blocks = (self._staging.place(n, block, copy=False) for n, block in enumerate(self._blocks))
        inputs = [self._addresses[argument.name] for argument in function.inputs]
        return inputs + [address + _MARGIN for address in blocks]

    def check(self, stopwatch: Stopwatch, tolerance: float) -> float:
        """Run once on poisoned memory and compare. Returns the seconds that the call took."""
        self._poison()
        try:
            seconds = stopwatch.check()
            for n, block in enumerate(self._blocks):
                self._staging.fetch(n, block)
            if any((margin != POISON).any() for margin in self._margins):
                raise Misbehaved("it wrote outside its outputs")
            if fault := mismatch(self._outputs, self._expected, tolerance):
                raise Misbehaved(fault)
        except Misbehaved:
            self._place_inputs()  # Copies on a device cannot be made read-only.
            raise
        return seconds

    def _place_inputs(self) -> dict[str, int]:
        return {name: self._staging.place(name, array) for name, array in self.inputs.items()}

    def _poison(self) -> None:
        """Make every output element wrong, so that one left unwritten is noticed."""
        for margin in self._margins:
            margin.fill(POISON)
        for output, answer in zip(self._outputs, self._expected.arrays, strict=True):
            if is_float(output.dtype.name):
                output.fill(np.nan)
            else:
                np.invert(answer.astype(output.dtype), out=output)
        for n, block in enumerate(self._blocks):
            self._staging.place(n, block)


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
