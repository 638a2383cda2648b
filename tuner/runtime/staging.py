"""Puts arrays where a back end's kernels can use them, copying only if it must."""

from __future__ import annotations

from tuner.runtime.device import Buffer, Device
from tuner.runtime.heap import Heap
from tuner.runtime.memory import Operand


class Staging:
    """Each `slot` keeps its memory from one array to the next. So does the heap, if it has any
    `blocks`. `host` is that one's address."""

    def __init__(self, backend: Device, blocks: int = 0) -> None:
        self._backend = backend
        self._buffers: dict[object, tuple[Buffer, int]] = {}
        self.heap = Heap(blocks) if blocks else None
        self.host = self.heap.address if self.heap else 0

    def reserve(self, slot: object, size: int) -> int:
        """The address of so many bytes. Sizes that creep up do not allocate each time."""
        buffer, held = self._buffers.get(slot) or (None, 0)
        if buffer is None or held < size:
            size = max(size, held * 5 // 4)
            buffer, _ = self._buffers[slot] = self._backend.allocate(size), size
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

    def take(self, key: object) -> Staging:
        try:
            return self._idle[key].pop()  # Atomic, as is giving it back: no lock is held in a fork.
        except LookupError:
            return Staging(self._backend, self._blocks)

    def give_back(self, key: object, staging: Staging) -> None:
        self._idle.setdefault(key, []).append(staging)

    def lease(self, size: int) -> tuple[int, Staging, int]:
        """For a native call: the address of an arena, what it then gives back, and the host."""
        staging = self.take(None)
        return staging.reserve("arena", size), staging, staging.host
