"""Describes a program's buffers to its callers, who find arguments by name."""

from __future__ import annotations

from collections.abc import Iterable

from registry.workload import Workload
from tuner.lower.ir import Buffer
from tuner.runtime.program import Argument


class ArgumentNames:
    """A buffer that the compiler made gets primes until no input or other buffer has its name."""

    def __init__(self, workload: Workload) -> None:
        self._taken = {tensor.name for tensor in workload.inputs}
        self._names: dict[Buffer, str] = {}

    def describe(self, buffers: Iterable[Buffer]) -> tuple[Argument, ...]:
        return tuple(
            Argument(self.of(b), (b.size,) if b.skewed else b.shape, b.dtype) for b in buffers
        )

    def of(self, buffer: Buffer) -> str:
        name = buffer.name
        while buffer.scope != "argument" and name in self._taken:
            name += "'"
        self._taken.add(self._names.setdefault(buffer, name))
        return self._names[buffer]
