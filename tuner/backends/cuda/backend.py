"""The back end for NVIDIA GPUs: compiled anywhere, and loaded at the first call."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, cast

from registry.errors import TargetError
from registry.schedule import Schedule
from registry.target import Target
from registry.target.gpu import local_gpu
from tuner.backends.cuda import arrays, codegen, nvrtc
from tuner.backends.cuda.caller import Caller
from tuner.backends.cuda.device import (
    Queue,
    can_run,
    device,
    require_measurable,
    require_runnable,
)
from tuner.backends.cuda.module import DeviceCode
from tuner.backends.cuda.route import Launcher, Leg, Route
from tuner.backends.cuda.stopwatch import CudaStopwatch
from tuner.backends.protocol import Backend
from tuner.lower.ir import Within
from tuner.runtime.arguments import fitting, plain
from tuner.runtime.constants import Constants
from tuner.runtime.device import WORKSPACE, Step
from tuner.runtime.memory import Array, DeviceArray, Operand
from tuner.runtime.program import Argument, Code, Program, Sizes
from tuner.runtime.staging import Stagings

_MOST_PLAIN_LAUNCHES = 1  # A kernel with more is launched as a graph.
_MOST_ROUTES = 16


class DeviceBuffer:
    def __init__(self, size: int) -> None:
        self._gpu = device()
        with self._gpu.active():
            memory = self._gpu.allocate(size)
        self._gpu.keep(self, memory)
        self.address = int(memory)

    def write(self, array: Operand) -> None:
        with self._queue():
            if isinstance(array, DeviceArray):
                self._gpu.copy(self.address, array.address, array.nbytes)
            else:
                self._gpu.upload(self.address, array)

    def read(self, array: Operand) -> None:
        with self._queue():
            if isinstance(array, DeviceArray):
                self._gpu.copy(array.address, self.address, array.nbytes)
            else:
                self._gpu.download(array, self.address)

    def _queue(self) -> AbstractContextManager[object]:
        """That of the call under way, or else one of its own."""
        return contextlib.nullcontext() if self._gpu.thread.stream else Queue(self._gpu, waits=True)


class CudaModule:
    """Holds its constants on the host until they are first needed on the GPU."""

    def __init__(
        self, code: Code, target: Target, constants: Constants, held: dict[Any, Any]
    ) -> None:
        self.code, self._target = code, target
        self._loaded: DeviceCode | None = None
        self._route: Route | None = None
        self._stagings = Stagings(CudaBackend())
        if (key := tuple(constants.keys_by_name.items())) not in held:
            held[key] = {n: plain(x).copy() for n, x in constants.items()}, {}
        self._held = held[key]  # The constants on the host, and those of them that are uploaded

    def entry(self, sizes: Sizes) -> Caller:
        launcher = functools.partial(self._launcher, sizes)
        return Caller(self.code.program.run.at(sizes), launcher, self._stagings)

    def stopwatch(self, sizes: Sizes, addresses: Sequence[int]) -> CudaStopwatch:
        leg = self.leg(range(len(addresses)))
        return CudaStopwatch(device(), leg, sizes, addresses)

    def leg(self, places: Iterable[int]) -> Leg:
        if self._loaded is None:
            require_runnable(self._target)
        with device().active():
            if self._loaded is None:  # Another thread may have come first.
                self._loaded, self._held = DeviceCode(device(), self.code, *self._held), ()
        return self._loaded.leg(list(places))

    def _launcher(self, sizes: Sizes) -> Launcher:
        if self._route is None:
            run = self.code.program.run
            leg = self.leg(range(len(run.inputs) + len(run.outputs)))
            with device().active():
                self._route = Route(device(), [leg], len(run.launches) > _MOST_PLAIN_LAUNCHES)
        return self._route.at(sizes)


class CudaPipeline:
    """A graph for each choice of variants, which serves all the sizes that make that choice."""

    native: tuple[int, int] | None = None

    def __init__(self, steps: Sequence[Step]) -> None:
        self._steps, self._dims = steps, {a: b for step in steps for a, b in step.dims.items()}
        self._deciding = [*(step.choice for step in steps), *self._dims.values()]
        self._routes: dict[bytes, Route] = {}
        self._launchers: dict[bytes, Launcher] = {}

    def run(self, frame: Array) -> int | None:
        return self._launcher(frame).run(frame, int(frame[WORKSPACE]))

    def times(self, frame: Array) -> list[float]:
        """Each repeated alone."""
        (gpu := device()).wait()
        legs, sizes = self._launcher(frame).route.legs, self._sizes(frame)
        return [CudaStopwatch(gpu, leg, sizes, frame.tolist()).run(1) for leg in legs]

    def limit_threads(self, count: int) -> None:
        """It uses only the caller's."""

    def _sizes(self, frame: Array) -> Sizes:
        return {name: int(frame[register]) for name, register in self._dims.items()}

    def _launcher(self, frame: Array) -> Launcher:
        values = frame[self._deciding]
        if (launcher := self._launchers.get(key := values.tobytes())) is None:
            if len(self._launchers) >= _MOST_ROUTES:
                self._launchers.clear()
            route = self._route(values[: len(self._steps)])
            launcher = self._launchers[key] = route.at(self._sizes(frame))
        return launcher

    def _route(self, choices: Array) -> Route:
        if (route := self._routes.get(key := choices.tobytes())) is None:
            chosen = (step.variants[n] for step, n in zip(self._steps, choices, strict=True))
            legs = [cast("CudaModule", module).leg(places) for module, places in chosen]
            if len(self._routes) >= _MOST_ROUTES:
                self._routes.clear()
            with device().active():
                route = self._routes[key] = Route(device(), legs, as_graph=True)
        return route


class CudaBackend(Backend):
    compiler = "3"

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

    def address_of(self, array: Operand) -> int | None:
        aligned = isinstance(array, DeviceArray) and array.address % arrays.ALIGNMENT == 0
        return cast("DeviceArray", array).address if aligned else None

    def device_array(self, value: object, label: str) -> DeviceArray | None:
        return arrays.device_array(value, label)

    def empty_like(self, model: DeviceArray, shape: tuple[int, ...], dtype: str) -> DeviceArray:
        return arrays.empty_like(model, shape, dtype)

    def queue(self, operands: Iterable[Operand], waits: bool = False) -> Queue:
        return arrays.queue_for(operands, waits)

    def on_host(self, value: object, argument: Argument) -> object:
        array = arrays.device_array(value, f"constant {argument.name!r}")
        return arrays.to_host(fitting(array, argument, "constant")) if array else value
