"""A cubin loaded on the GPU, with its constants prepared."""

from __future__ import annotations

from collections.abc import Mapping
from ctypes import c_void_p
from typing import Any

import numpy as np

from registry.errors import ArgumentError
from tuner.backends.cuda.device import Device
from tuner.backends.cuda.route import Leg, Route
from tuner.runtime.memory import Array
from tuner.runtime.program import Code, Function

_MOST_DYNAMIC_SHARED_BYTES = 8  # CUfunction_attribute


class DeviceCode:
    """Make it while the device is active. Constants are C-contiguous.

    `uploaded` has the constants that other modules already hold, and gains this one's.
    """

    def __init__(
        self, gpu: Device, code: Code, constants: Mapping[str, Array], uploaded: dict[str, Any]
    ) -> None:
        self.gpu, self.function = gpu, code.program.run
        self._cubin = gpu.make("cuModuleLoadData", "cuModuleUnload", code.objects[0])
        held: list[Any] = [uploaded, self._cubin]
        gpu.keep(self, held)
        bound: dict[str, int] = {}
        for argument in self.function.bound:
            if (name := argument.name) not in constants:
                held.append(gpu.allocate(argument.nbytes))
            elif name not in uploaded:
                uploaded[name] = gpu.allocate(constants[name].nbytes)
                gpu.upload(int(uploaded[name]), constants[name])
            bound[name] = int(uploaded[name] if name in constants else held[-1])
        if code.program.prepare:
            self._prepare(code.program.prepare, constants, bound)
        gpu.wait()
        self._bound, self._kernels = list(bound.values()), self._kernels_of(self.function)

    def leg(self, places: list[int]) -> Leg:
        """A call whose inputs and outputs are at these places among a route's addresses."""
        return Leg(self.function, self._kernels, places, self._bound, self)

    def _prepare(
        self, function: Function, constants: Mapping[str, Array], bound: Mapping[str, int]
    ) -> None:
        """What only this step needs is freed after it."""
        gpu, arguments = self.gpu, (*function.inputs, *function.outputs)
        memory = [bound.get(a.name) or gpu.allocate(a.nbytes) for a in arguments]
        for argument, pointer in zip(function.inputs, memory, strict=False):
            if argument.name not in bound:
                gpu.upload(int(pointer), constants[argument.name])
        leg = Leg(function, self._kernels_of(function), list(range(len(memory))), [], None)
        launcher = Route(gpu, [leg], as_graph=False).at({})
        workspace = gpu.allocate(launcher.workspace_bytes)
        failed = launcher.run(np.array([int(x) for x in memory], np.int64), int(workspace))
        gpu.wait()
        if failed is not None:
            raise ArgumentError("an index in the kernel's constants is out of range")

    def _kernels_of(self, function: Function) -> list[c_void_p]:
        kernels: list[c_void_p] = []
        for launch in function.launches:
            kernel = self.gpu.make("cuModuleGetFunction", None, self._cubin, launch.symbol.encode())
            if size := launch.shared_bytes:
                self.gpu.call("cuFuncSetAttribute", kernel, _MOST_DYNAMIC_SHARED_BYTES, size)
            kernels.append(kernel)
        return kernels
