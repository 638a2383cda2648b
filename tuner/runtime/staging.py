"""Puts arrays where a back end's kernels can use them, copying only if it must."""

from __future__ import annotations

import contextlib
from collections import deque

from tuner.runtime.device import Buffer, Device
from tuner.runtime.heap import Heap
from tuner.runtime.memory import Operand

_RECENT = 32  # Calls
_ALWAYS_KEPT = 16 << 20  # Bytes


class Staging:
    """Each `slot` keeps its memory from one array to the next. So does the heap, if it has any
    `blocks`. `host` is that one's address."""

    def __init__(self, backend: Device, blocks: int = 0) -> None:
        self._backend = backend
        self._buffers: dict[object, tuple[Buffer, int]] = {}
        self.heap = Heap(blocks) if blocks else None
        self.host = self.heap.address if self.heap else 0
        self.held = self.used = 0  # The bytes of its buffers, and those that this call asked for

    @property
    def size(self) -> int:
        return self.held + (self.heap.held if self.heap else 0)

    def reserve(self, slot: object, size: int) -> int:
        """The address of so many bytes. Sizes that creep up do not allocate each time."""
        buffer, held = self._buffers.get(slot) or (None, 0)
        self.used += size
        if buffer is None or held < size:
            size = max(size, held * 5 // 4)
            buffer, _ = self._buffers[slot] = self._backend.allocate(size), size
            self.held += size - held
        return buffer.address

    def place(self, slot: object, array: Operand, *, copy: bool = True) -> int:
        """The address that stands for `array`. Without `copy`, it may hold anything."""
        if (address := self._backend.address_of(array)) is not None:
            return address
        address = self.reserve(slot, array.nbytes)
        if copy:
            self._buffers[slot][0].write(array)
        return address

    def fetch(self, slot: object, array: Operand) -> None:
        """Bring into `array` what kernels have written at its address."""
        if slot in self._buffers and self._backend.address_of(array) is None:
            self._buffers[slot][0].read(array)


class Stagings:
    """What each call under way has to itself. Only a call with the same key, from the back end's
    `queue`, may have it next: another might start before the device has finished."""

    def __init__(self, backend: Device, blocks: int = 0) -> None:
        self._backend, self._blocks = backend, blocks
        self._idle: dict[object, list[Staging]] = {}
        self._recent = deque[int](maxlen=_RECENT)  # The bytes that the last calls used
        self._holds_much = False

    def take(self, key: object) -> Staging:
        try:
            return self._idle[key].pop()  # Atomic, as is giving it back: no lock is held in a fork.
        except LookupError:
            return Staging(self._backend, self._blocks)

    def give_back(self, key: object, staging: Staging) -> None:
        used, size, staging.used = staging.used, staging.size, 0
        if staging.heap:  # A small one is kept anyway, and is not worth the time to ask.
            used += staging.heap.used() if size > _ALWAYS_KEPT else staging.heap.held
        self._recent.append(used)
        self._idle.setdefault(key, []).append(staging)
        if self._holds_much or size > _ALWAYS_KEPT:
            self._drop_oversized()

    def _drop_oversized(self) -> None:
        """Frees what is far more than the recent calls needed, but for the largest of them."""
        most, self._holds_much = 2 * sorted(self._recent.copy())[-2:][0] + _ALWAYS_KEPT, False
        for idle in list(self._idle.values()):
            for staging in idle[:]:
                if staging.size <= most:
                    self._holds_much |= staging.size > _ALWAYS_KEPT
                else:
                    with contextlib.suppress(ValueError):  # Another thread has taken it.
                        idle.remove(staging)

    def lease(self, size: int) -> tuple[int, Staging, int]:
        """For a native call: the address of an arena, what it then gives back, and the host."""
        staging = self.take(None)
        return staging.reserve("arena", size), staging, staging.host
