"""A cubin loaded on the GPU, with its constants prepared and its scratch memory."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from registry.errors import ArgumentError
from tuner.cpu.memory import Array
from tuner.cpu.program import Argument
from tuner.cuda.arrays import byte_size
from tuner.cuda.code import Code
from tuner.cuda.device import Device
from tuner.cuda.program import Routine


class Module:
    """Make and use it while the device is active. Constants are C-contiguous."""

    def __init__(self, gpu: Device, code: Code, constants: Mapping[str, Array]) -> None:
        self.gpu, self.routine = gpu, code.program.run
        self._held: list[Any] = []
        gpu.keep(self, self._held)
        self._cubin = gpu.driver.module_from_buffer(code.cubin)
        self._held.append(self._cubin)
        bound = {argument.name: self.allocate(argument) for argument in self.routine.bound}
        for name in bound.keys() & constants.keys():
            gpu.upload(bound[name], constants[name])
        if code.program.prepare:
            self._prepare(code.program.prepare, constants, bound)
        gpu.stream.synchronize()
        self.scratch = [self.allocate(argument) for argument in self.routine.scratch]
        self._own = [*bound.values(), *self.scratch]
        self._functions = self._functions_of(self.routine)
        self.clear_status()

    def allocate(self, argument: Argument) -> int:
        """Memory that lasts as long as the module."""
        self._held.append(self.gpu.allocate(byte_size(argument)))
        return int(self._held[-1])

    def launch(self, pointers: Sequence[int]) -> None:
        """Enqueue a run on these inputs and outputs, which are aligned."""
        self._launch(self.routine, self._functions, [*pointers, *self._own])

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

    def _functions_of(self, routine: Routine) -> list[Any]:
        functions = []
        for launch in routine.launches:
            function = self._cubin.get_function(launch.symbol).prepare("P" * len(launch.slots))
            if launch.shared_bytes:
                opt_in = self.gpu.driver.function_attribute.MAX_DYNAMIC_SHARED_SIZE_BYTES
                function.set_attribute(opt_in, launch.shared_bytes)
            functions.append(function)
        return functions

    def _launch(self, routine: Routine, functions: list[Any], pointers: Sequence[int]) -> None:
        for launch, function in zip(routine.launches, functions, strict=True):
            own = [pointers[slot] for slot in launch.slots]
            function.prepared_async_call(
                launch.grid, launch.block, self.gpu.stream, *own, shared_size=launch.shared_bytes
            )
