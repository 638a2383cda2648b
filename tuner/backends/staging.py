"""Puts host arrays where a back end's kernels can use them, copying only if it must."""

from __future__ import annotations

from tuner.backends.protocol import Backend, Buffer
from tuner.runtime.memory import Array


class Staging:
    """Each `slot` keeps its memory from one array to the next."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._buffers: dict[object, tuple[Buffer, int]] = {}

    def place(self, slot: object, array: Array, *, copy: bool = True) -> int:
        """The address that stands for `array`. Without `copy`, it may hold anything."""
        if (address := self._backend.address_of(array)) is not None:
            return address
        if slot not in self._buffers or self._buffers[slot][1] < array.nbytes:
            self._buffers[slot] = self._backend.allocate(array.nbytes), array.nbytes
        buffer, _ = self._buffers[slot]
        if copy:
            buffer.write(array)
        return buffer.address

    def fetch(self, slot: object, array: Array) -> None:
        """Bring into `array` what kernels have written at its address."""
        if slot in self._buffers:
            self._buffers[slot][0].read(array)
