"""A cubin loaded on the GPU, with its constants prepared and its scratch memory."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from registry.errors import ArgumentError
from tuner.backends.cuda.device import Device
from tuner.runtime.memory import Array
from tuner.runtime.program import Argument, Code, Function, Sizes

_STATUS = Argument("status", (), "int32")


class DeviceCode:
    """Make and use it while the device is active. Constants are C-contiguous.

    `uploaded` has the constants that other modules already hold, and gains this one's. A module
    with dynamic sizes is launched through `at`.
    """

    def __init__(
        self, gpu: Device, code: Code, constants: Mapping[str, Array], uploaded: dict[str, Any]
    ) -> None:
        self.gpu, self.function = gpu, code.program.run
        self._held: list[Any] = [uploaded]
        gpu.keep(self, self._held)
        self._cubin = gpu.driver.module_from_buffer(code.objects[0])
        self._held.append(self._cubin)
        for name in (a.name for a in self.function.bound):
            if name in constants and name not in uploaded:
                uploaded[name] = gpu.allocate(constants[name].nbytes)
                gpu.upload(int(uploaded[name]), constants[name])
        bound = {
            a.name: int(uploaded[a.name]) if a.name in constants else self.allocate(a)
            for a in self.function.bound
        }
        if code.program.prepare:
            self._prepare(code.program.prepare, constants, bound)
        gpu.stream.synchronize()
        self._bound = list(bound.values())
        self._kernels = self._kernels_of(self.function)
        if not self.function.dims:
            self._make_scratch({})

    def at(self, function: Function, sizes: Sizes) -> DeviceCode:
        """The same code and constants, with scratch memory of its own for these sizes."""
        sized = copy.copy(self)
        sized.function, sized._held = function, [self]
        self.gpu.keep(sized, sized._held)
        sized._make_scratch(sizes)
        return sized

    def _make_scratch(self, sizes: Sizes) -> None:
        self.scratch = [self.allocate(argument) for argument in self.function.scratch]
        if dims := self.function.dims:
            self.scratch.append(self.allocate(Argument("sizes", (len(dims),), "int64")))
            self.gpu.upload(self.scratch[-1], np.array([sizes[name] for name in dims], np.int64))
        if self.function.checks_indices:
            self.scratch.append(self.allocate(_STATUS))
        self.clear_status()

    def allocate(self, argument: Argument) -> int:
        """Memory that lasts as long as the module."""
        self._held.append(self.gpu.allocate(argument.nbytes))
        return int(self._held[-1])

    def launch(self, pointers: Sequence[int]) -> None:
        """Enqueue a run on these inputs and outputs, which are aligned."""
        self._launch(self.function, self._kernels, [*pointers, *self._bound, *self.scratch])

    def clear_status(self) -> None:
        if self.function.checks_indices:
            self.gpu.fill(self.scratch[-1], 0, 4)

    def met_bad_index(self) -> bool:
        """Whether a run has, since this was last asked. Finding out waits for the GPU."""
        if not self.function.checks_indices:
            return False
        status = np.zeros((), np.int32)
        self.gpu.download(status, self.scratch[-1])
        if status:
            self.clear_status()
        return bool(status)

    def _prepare(
        self, function: Function, constants: Mapping[str, Array], bound: Mapping[str, int]
    ) -> None:
        """What only this step needs is freed after it."""
        arguments = (*function.inputs, *function.outputs, *function.bound, *function.scratch)
        arguments += (_STATUS,) * function.checks_indices
        kept = {a.name for a in (*function.inputs, *function.outputs)} & bound.keys()
        memory = [
            bound[a.name] if a.name in kept else self.gpu.allocate(a.nbytes) for a in arguments
        ]
        pointers = list(map(int, memory))
        for argument, pointer in zip(function.inputs, pointers, strict=False):
            if argument.name not in kept:
                self.gpu.upload(pointer, constants[argument.name])
        if function.checks_indices:
            self.gpu.fill(pointers[-1], 0, 4)
        self._launch(function, self._kernels_of(function), pointers)
        status = np.zeros(int(function.checks_indices), np.int32)
        self.gpu.download(status, pointers[-1])
        if status.any():
            raise ArgumentError("an index in the kernel's constants is out of range")

    def _kernels_of(self, function: Function) -> dict[str, Any]:
        kernels = {}
        for launch in function.launches:
            kernel = self._cubin.get_function(launch.symbol).prepare("P" * len(launch.slots))
            if launch.shared_bytes:
                opt_in = self.gpu.driver.function_attribute.MAX_DYNAMIC_SHARED_SIZE_BYTES
                kernel.set_attribute(opt_in, launch.shared_bytes)
            kernels[launch.symbol] = kernel
        return kernels

    def _launch(self, function: Function, kernels: dict[str, Any], pointers: Sequence[int]) -> None:
        for launch in function.launches:
            own = [pointers[slot] for slot in launch.slots]
            kernels[launch.symbol].prepared_async_call(
                launch.grid, launch.block, self.gpu.stream, *own, shared_size=launch.shared_bytes
            )
