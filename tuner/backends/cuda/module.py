"""A cubin loaded on the GPU, with its constants prepared and its scratch memory."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from registry.errors import ArgumentError
from tuner.backends.cuda.arrays import byte_size
from tuner.backends.cuda.code import Code
from tuner.backends.cuda.device import Device
from tuner.backends.cuda.program import Routine
from tuner.runtime.memory import Array
from tuner.runtime.program import Argument


class Module:
    """Make and use it while the device is active. Constants are C-contiguous.

    `uploaded` has the constants that other modules already hold, and gains this one's. A module
    with dynamic sizes is launched through `at`.
    """

    def __init__(
        self,
        gpu: Device,
        code: Code,
        constants: Mapping[str, Array],
        uploaded: dict[str, Any] | None = None,
    ) -> None:
        uploaded = {} if uploaded is None else uploaded
        self.gpu, self.routine = gpu, code.program.run
        self._held: list[Any] = [uploaded]
        gpu.keep(self, self._held)
        self._cubin = gpu.driver.module_from_buffer(code.cubin)
        self._held.append(self._cubin)
        for name in (a.name for a in self.routine.bound):
            if name in constants and name not in uploaded:
                uploaded[name] = gpu.allocate(constants[name].nbytes)
                gpu.upload(int(uploaded[name]), constants[name])
        bound = {
            a.name: int(uploaded[a.name]) if a.name in constants else self.allocate(a)
            for a in self.routine.bound
        }
        if code.program.prepare:
            self._prepare(code.program.prepare, constants, bound)
        gpu.stream.synchronize()
        self._bound = list(bound.values())
        self._functions = self._functions_of(self.routine)
        if not self.routine.dims:
            self._make_scratch()

    def at(self, sizes: Mapping[str, int]) -> Module:
        """The same code and constants, with scratch memory of its own for these sizes."""
        sized = copy.copy(self)
        sized.routine, sized._held = self.routine.at(sizes), [self]
        self.gpu.keep(sized, sized._held)
        sized._make_scratch()
        vector = np.array([sizes[name] for name in self.routine.dims], np.int64)
        self.gpu.upload(sized.scratch[self.routine.sizes_slot], vector)
        return sized

    def _make_scratch(self) -> None:
        self.scratch = [self.allocate(argument) for argument in self.routine.scratch]
        self.clear_status()

    def allocate(self, argument: Argument) -> int:
        """Memory that lasts as long as the module."""
        self._held.append(self.gpu.allocate(byte_size(argument)))
        return int(self._held[-1])

    def launch(self, pointers: Sequence[int]) -> None:
        """Enqueue a run on these inputs and outputs, which are aligned."""
        self._launch(self.routine, self._functions, [*pointers, *self._bound, *self.scratch])

    def clear_status(self) -> None:
        if self.routine.checks_indices:
            self.gpu.fill(self.scratch[-1], 0, 4)

    def met_bad_index(self) -> bool:
        """Whether a run has, since this was last asked. Finding out waits for the GPU."""
        if not self.routine.checks_indices:
            return False
        status = np.zeros((), np.int32)
        self.gpu.download(status, self.scratch[-1])
        if status:
            self.clear_status()
        return bool(status)

    def _prepare(
        self, routine: Routine, constants: Mapping[str, Array], bound: Mapping[str, int]
    ) -> None:
        """What only this step needs is freed after it."""
        arguments = (*routine.inputs, *routine.outputs, *routine.bound, *routine.scratch)
        kept = {a.name for a in (*routine.inputs, *routine.outputs)} & bound.keys()
        memory = [
            bound[a.name] if a.name in kept else self.gpu.allocate(byte_size(a)) for a in arguments
        ]
        pointers = list(map(int, memory))
        for argument, pointer in zip(routine.inputs, pointers, strict=False):
            if argument.name not in kept:
                self.gpu.upload(pointer, constants[argument.name])
        if routine.checks_indices:
            self.gpu.fill(pointers[-1], 0, 4)
        self._launch(routine, self._functions_of(routine), pointers)
        status = np.zeros(int(routine.checks_indices), np.int32)
        self.gpu.download(status, pointers[-1])
        if status.any():
            raise ArgumentError("an index in the kernel's constants is out of range")

    def _functions_of(self, routine: Routine) -> dict[str, Any]:
        functions = {}
        for launch in routine.launches:
            function = self._cubin.get_function(launch.symbol).prepare("P" * len(launch.slots))
            if launch.shared_bytes:
                opt_in = self.gpu.driver.function_attribute.MAX_DYNAMIC_SHARED_SIZE_BYTES
                function.set_attribute(opt_in, launch.shared_bytes)
            functions[launch.symbol] = function
        return functions

    def _launch(self, routine: Routine, functions: dict[str, Any], pointers: Sequence[int]) -> None:
        for launch in routine.launches:
            own = [pointers[slot] for slot in launch.slots]
            functions[launch.symbol].prepared_async_call(
                launch.grid, launch.block, self.gpu.stream, *own, shared_size=launch.shared_bytes
            )
