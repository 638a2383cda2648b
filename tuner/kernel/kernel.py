"""A compiled workload, called like a function."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from registry.errors import ArgumentError
from tuner.backends.choice import backend_for
from tuner.kernel.constants import checked_constants
from tuner.runtime.arguments import as_array, ordered_inputs, plain, signature
from tuner.runtime.device import Module, Stopwatch
from tuner.runtime.program import Sizes
from tuner.runtime.staging import Staging

if TYPE_CHECKING:
    from registry.dispatch import Resolution
    from registry.schedule import Schedule
    from registry.workload import Workload


class Kernel:
    """`kernel(*inputs, out=None)` returns the output, or a tuple of several.

    Inputs are NumPy arrays or DLPack tensors, by position or by name. A call releases the GIL, and
    any number of threads may call one kernel at once.
    """

    # With `__call__` as a slot, Python goes straight to this kernel's native entry.
    __slots__ = ("__call__", "__weakref__", "_sizes", "modules", "resolution", "schedule")
    __call__: Callable[..., Any]

    def __init__(
        self, schedule: Schedule, module: Module, sizes: Sizes, resolution: Resolution | None
    ) -> None:
        self.schedule, self.resolution = schedule, resolution
        self.modules, self._sizes = (module,), sizes
        self.__call__ = module.entry(sizes)

    def with_constants(self, constants: Mapping[str, object]) -> Kernel:
        """The same code over other values of the same constants."""
        target = self.schedule.target
        arrays = checked_constants(self.workload, target, constants)
        module = backend_for(target).load(self.modules[0].code, target, arrays, {})
        return Kernel(self.schedule, module, self._sizes, self.resolution)

    def stopwatch(self, *args: object, **keywords: object) -> Stopwatch:
        """Times the kernel alone, on these host arrays or on copies that stay on its device."""
        (module,), staging = self.modules, Staging(backend_for(self.schedule.target))
        run = module.code.program.run.at(self._sizes)
        given = zip(ordered_inputs(run, args, keywords), run.inputs, strict=True)
        arrays = [plain(as_array(*pair, "input")) for pair in given]
        arrays += [np.zeros(argument.shape, argument.dtype) for argument in run.outputs]
        module.entry(self._sizes)(*arrays[: len(run.inputs)])  # Says what is missing or wrong.
        stopwatch = module.stopwatch(self._sizes, [staging.place(*p) for p in enumerate(arrays)])
        weakref.finalize(stopwatch, list.clear, [arrays, staging])  # They live as long as it does.
        return stopwatch

    @property
    def workload(self) -> Workload:
        return (
            self.resolution.task.workload
            if self._sizes and self.resolution
            else self.schedule.workload
        )

    @property
    def source(self) -> str:
        """The LLVM IR, or for a GPU the CUDA C."""
        return self.modules[0].code.program.source

    @property
    def assembly(self) -> str:
        """The machine code, or a GPU's PTX. It is compiled again for each request."""
        target = self.schedule.target
        return backend_for(target).assembly(self.modules[0].code.program, target)

    @property
    def cubin(self) -> bytes:
        """The machine code: for a GPU a cubin, and for a CPU an ELF object."""
        return self.modules[0].code.objects[0]

    def __repr__(self) -> str:
        run = self.modules[0].code.program.run.at(self._sizes)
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
