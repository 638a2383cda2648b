"""A compiled workload, called like a function."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from registry.errors import ArgumentError
from tuner.runtime import entry, jit
from tuner.runtime.arguments import convert_and_call, signature
from tuner.runtime.memory import Array
from tuner.runtime.program import BAD_INDEX, Function, Program

if TYPE_CHECKING:
    from collections.abc import Callable

    from registry.dispatch import Resolution
    from registry.schedule import Schedule
    from registry.workload import Workload


class Kernel:
    """`kernel(*inputs, out=None)` returns the output, or a tuple of several.

    Inputs are NumPy arrays or DLPack tensors, by position or by name. A call releases the GIL, and
    any number of threads may call one kernel at once.
    """

    # With `__call__` as a slot, Python goes straight to this kernel's native entry.
    __slots__ = ("__call__", "__weakref__", "_program", "resolution", "schedule")
    __call__: Callable[..., Any]

    def __init__(
        self,
        schedule: Schedule,
        program: Program,
        call: Callable[..., Any],
        resolution: Resolution | None,
    ) -> None:
        self.schedule = schedule
        self.resolution = resolution
        self._program = program
        self.__call__ = call

    @property
    def workload(self) -> Workload:
        return self.schedule.workload

    @property
    def source(self) -> str:
        """The LLVM IR, or for a GPU the CUDA C."""
        return self._program.source

    @property
    def assembly(self) -> str:
        """The machine code, as text. It is compiled again for each request."""
        return jit.assembly(self.source, self.schedule.target)

    def __repr__(self) -> str:
        run = self._program.run
        kind = f", {self.resolution.kind}" if self.resolution else ""
        return (
            f"<Kernel {self.workload.name}({signature(run.inputs)}) -> ({signature(run.outputs)}) "
            f"for '{self.schedule.target}'{kind}>"
        )

    def __reduce__(self) -> NoReturn:
        raise ArgumentError(
            "a kernel belongs to its process and cannot be pickled or copied: "
            "keep its schedule in a registry, and compile it where it is needed"
        )


def as_callable(
    library: jit.Library, function: Function, bound: Sequence[Array]
) -> Callable[..., Any]:
    """The native entry of `function`, with the Python conversions behind it."""
    # Two entries, so that nothing refers to itself and constants are freed with their kernel.
    converted = entry.bind(library, function, bound, fallback=_declined, fail=failed)
    fallback = functools.partial(convert_and_call, function, converted)
    return entry.bind(library, function, bound, fallback=fallback, fail=failed)


def _declined(*args: object, **keywords: object) -> NoReturn:
    raise ArgumentError("an array changed while it was being passed to the kernel")


def failed(status: int) -> NoReturn:
    if status == BAD_INDEX:
        raise ArgumentError(
            "an index in the kernel's data is out of range for the axis that it selects from: "
            "check the indices that you passed"
        )
    raise RuntimeError(f"the kernel returned the unknown status {status}")
