"""The back end for NVIDIA GPUs: compiled anywhere, and loaded at the first call."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any, cast

from registry.errors import ArgumentError, TargetError
from registry.schedule import Schedule
from registry.target import Target
from registry.target.gpu import local_gpu
from tuner.backends.cuda import arrays, codegen, nvrtc
from tuner.backends.cuda.caller import Caller
from tuner.backends.cuda.device import (
    can_run,
    device,
    require_measurable,
    require_runnable,
)
from tuner.backends.cuda.module import DeviceCode
from tuner.backends.cuda.stopwatch import CudaStopwatch
from tuner.backends.protocol import Backend, Step
from tuner.lower.ir import Within
from tuner.runtime.arguments import plain
from tuner.runtime.constants import Constants
from tuner.runtime.memory import Array
from tuner.runtime.program import Argument, Code, Function, Program, Sizes


class DeviceBuffer:
    def __init__(self, size: int) -> None:
        self._gpu = device()
        with self._gpu.active():
            memory = self._gpu.allocate(size)
        self._gpu.keep(self, memory)
        self.address = int(memory)

    def write(self, array: Array) -> None:
        with self._gpu.active():
            self._gpu.upload(self.address, array)

    def read(self, array: Array) -> None:
        with self._gpu.active():
            self._gpu.download(array, self.address)


class CudaModule:
    """Holds its constants on the host until they are first needed on the GPU."""

    def __init__(
        self, code: Code, target: Target, constants: Constants, held: dict[Any, Any]
    ) -> None:
        self.code, self._target = code, target
        self._loaded: DeviceCode | None = None
        if (key := tuple(constants.keys_by_name.items())) not in held:
            held[key] = {"host": {n: plain(x).copy() for n, x in constants.items()}, "gpu": {}}
        self._held = held[key]

    def entry(self, sizes: Sizes) -> Caller:
        return Caller(self._function(sizes), functools.partial(self.at, sizes))

    def stopwatch(self, sizes: Sizes, addresses: Sequence[int]) -> CudaStopwatch:
        return CudaStopwatch(self.at(sizes), addresses)

    def at(self, sizes: Sizes) -> DeviceCode:
        """If the sizes are dynamic, each result has scratch memory of its own."""
        if self._loaded is None:
            require_runnable(self._target)
        with device().active():
            if self._loaded is None:  # Another thread may have come first.
                held = self._held
                self._loaded = DeviceCode(device(), self.code, held["host"], held["gpu"])
                self._held = {}
            function = self._function(sizes)
            return self._loaded.at(function, sizes) if function.dims else self._loaded

    def _function(self, sizes: Sizes) -> Function:
        function, limits = self.code.program.run.at(sizes), self._target.limits.grid
        for launch in function.launches:
            if any(size > most for size, most in zip(launch.grid, limits, strict=True)):
                raise ArgumentError(f"at {sizes} a launch has {launch.grid} blocks, past {limits}")
        return function


class CudaPipeline:
    def __init__(self, steps: Sequence[Step]) -> None:
        self._steps = steps

    def at(self, sizes: Sizes, choices: Array) -> CudaLauncher:
        pairs = zip(self._steps, choices, strict=True)
        return CudaLauncher(
            [(cast("CudaModule", s.variants[n]).at(sizes), list(s.places)) for s, n in pairs]
        )


class CudaLauncher:
    workspace_bytes = 0  # Each step has scratch memory of its own.

    def __init__(self, steps: list[tuple[DeviceCode, list[int]]]) -> None:
        self._steps = steps

    def run(self, addresses: Array, workspace: int) -> int | None:
        with device().active():
            for code, places in self._steps:
                code.launch(addresses[places].tolist())
            failed = [n for n, (code, _) in enumerate(self._steps) if code.met_bad_index()]
        return min(failed, default=None)

    def times(self, addresses: Array, workspace: int) -> list[float]:
        """Each repeated alone, and so with warm caches."""
        return [CudaStopwatch(code, addresses[at].tolist()).run(1) for code, at in self._steps]


class CudaBackend(Backend):
    compiler = "2"

    def render(self, schedule: Schedule, constants: Iterable[str], within: Within) -> Program:
        return codegen.generate(schedule, constants, within)

    def toolchain(self, target: Target) -> object:
        return nvrtc.library(target.arch).nvrtcVersion()[1:], dataclasses.astuple(target.limits)

    def build(self, program: Program, target: Target) -> Sequence[bytes]:
        return [nvrtc.compile_program(program, target).cubin]

    def assembly(self, program: Program, target: Target) -> str:
        return nvrtc.compile_source(program.source, target.arch).ptx

    def load(
        self, code: Code, target: Target, constants: Constants, held: dict[Any, Any]
    ) -> CudaModule:
        return CudaModule(code, target, constants, held)

    def allocate(self, size: int) -> DeviceBuffer:
        return DeviceBuffer(size)

    def pipeline(self, steps: Sequence[Step]) -> CudaPipeline:
        return CudaPipeline(steps)

    def require_measurable(self, target: Target) -> None:
        require_measurable(target)
        self.toolchain(target)

    def lacks(self, target: Target, needs: Sequence[str]) -> list[str]:
        with contextlib.suppress(TargetError):  # Without any GPU, the first call says so.
            if not can_run(target, local_gpu().arch):
                return [f"a GPU for {target.arch}"]
        return []

    def shape_of(self, value: object, argument: Argument) -> tuple[int, ...]:
        interface = getattr(value, "__cuda_array_interface__", None)
        return tuple(interface["shape"]) if interface else super().shape_of(value, argument)

    def on_host(self, value: object, argument: Argument) -> object:
        view = arrays.view_of(value, argument, "constant")
        return arrays.to_host(view, argument, "constant") if view else value
