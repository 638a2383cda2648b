"""A kernel for the GPU: compiled anywhere, and loaded at its first call."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from registry.errors import ArgumentError
from tuner.backends.cuda import arrays, code, nvrtc
from tuner.backends.cuda.arrays import View
from tuner.backends.cuda.device import Device, device, require_runnable
from tuner.backends.cuda.module import Module
from tuner.backends.cuda.program import ALIGNMENT
from tuner.backends.cuda.stopwatch import Stopwatch
from tuner.kernel.build import checked_constants
from tuner.kernel.kernel import Kernel, failed
from tuner.runtime.arguments import (
    as_array,
    as_output,
    given_outputs,
    ordered_inputs,
    plain,
    typed_array,
)
from tuner.runtime.memory import Array
from tuner.runtime.program import BAD_INDEX, Argument, Function, Program

if TYPE_CHECKING:
    from registry.dispatch import Resolution
    from registry.schedule import Schedule
    from registry.target import Target
    from registry.workload import Workload


class CudaKernel(Kernel):
    """`kernel(*inputs, out=None)`, where `source` is CUDA C.

    NumPy arrays are copied, and the call waits for them. Device arrays are used where they lie:
    the call returns at once, in order with their stream. If an input is a device array, so are
    the outputs.
    """

    __slots__ = ("_caller",)

    def __init__(self, schedule: Schedule, caller: Caller, resolution: Resolution | None) -> None:
        described = Program(caller.code.program.source, caller.function, None)
        super().__init__(schedule, described, caller, resolution)
        self._caller = caller

    @property
    def cubin(self) -> bytes:
        return self._caller.code.cubin

    @property
    def assembly(self) -> str:
        """The PTX."""
        return nvrtc.compile_source(self.source, self.schedule.target.arch).ptx

    @property
    def module(self) -> Module:
        """The kernel on the GPU, for a caller that manages device memory itself."""
        return self._caller.load()

    def stopwatch(self, *args: object, **keywords: object) -> Stopwatch:
        """Times the kernel alone, on copies of these host arrays that stay on the GPU."""
        return self._caller.stopwatch(ordered_inputs(self._caller.function, args, keywords))


def build_for_cuda(
    schedule: Schedule, constants: Mapping[str, object] | None, resolution: Resolution | None
) -> CudaKernel:
    copies = host_copies(schedule.workload, constants)
    loader = _Loader(code.cached(schedule, copies), schedule.target, copies, {})
    return CudaKernel(schedule, Caller(loader.code, loader.load), resolution)


def host_copies(workload: Workload, constants: Mapping[str, object] | None) -> dict[str, Array]:
    given = checked_constants(workload, _on_host(workload, constants))
    return {name: plain(array).copy() for name, array in given.items()}


class CudaVariant:
    """One schedule of a dynamic kernel. `held` has the constants that are on the device."""

    most_sizes = 8  # Each keeps scratch memory on the device.
    comment = "//"

    def __init__(
        self, schedule: Schedule, constants: dict[str, Array], held: dict[Any, Any]
    ) -> None:
        self._schedule = schedule
        self._loader = _Loader(code.cached(schedule, constants), schedule.target, constants, held)
        run, self.source = self._loader.code.program.run, self._loader.code.program.source
        self.function = Function("run", run.inputs, run.outputs, (), 0, run.dims)

    def with_constants(self, constants: dict[str, Array], held: dict[Any, Any]) -> CudaVariant:
        return CudaVariant(self._schedule, host_copies(self._schedule.workload, constants), held)

    def shape_of(self, value: object, argument: Argument) -> tuple[int, ...]:
        interface = getattr(value, "__cuda_array_interface__", None)
        return tuple(
            interface["shape"] if interface else typed_array(value, argument, "input").shape
        )

    def entry(self, sizes: Mapping[str, int]) -> Caller:
        compiled, limits = self._loader.code, self._schedule.target.limits.grid
        run = compiled.program.run.at(sizes)
        for launch in run.launches:
            if any(size > most for size, most in zip(launch.grid, limits, strict=True)):
                raise ArgumentError(f"at {sizes} a launch has {launch.grid} blocks, past {limits}")
        sized = compiled._replace(program=dataclasses.replace(compiled.program, run=run))

        module_at = functools.cache(lambda whole: whole.at(sizes))

        def load() -> Module:
            whole = self._loader.load()
            with whole.gpu.active():  # Also the lock, so that only one is made.
                return cast(Module, module_at(whole))

        return Caller(sized, load)

    def kernel(self, sizes: Mapping[str, int], resolution: Resolution) -> CudaKernel:
        return CudaKernel(resolution.schedule, self.entry(sizes), resolution)


class _Loader:
    """Puts code and its constants on the GPU when they are first needed."""

    def __init__(
        self, compiled: code.Code, target: Target, constants: dict[str, Array], held: dict[Any, Any]
    ) -> None:
        self.code, self._target, self._constants, self._held = compiled, target, constants, held
        self._module: Module | None = None

    def load(self) -> Module:
        if self._module is not None:
            return self._module
        require_runnable(self._target)
        gpu = device()
        with gpu.active():
            if self._module is None:  # Another thread may have come first.
                self._module = Module(gpu, self.code, self._constants, self._held)
                self._constants, self._held = {}, {}
            return self._module


def _on_host(
    workload: Workload, constants: Mapping[str, object] | None
) -> Mapping[str, object] | None:
    if not isinstance(constants, Mapping):
        return constants
    values = dict(constants)
    for tensor in workload.inputs:
        argument = Argument(tensor.name, tensor.shape, tensor.dtype)
        if view := arrays.view_of(values.get(tensor.name), argument, "constant"):
            values[tensor.name] = arrays.to_host(view, argument, "constant")
    return values


class Caller:
    def __init__(self, compiled: code.Code, load: Callable[[], Module]) -> None:
        run = compiled.program.run
        self.code, self.load = compiled, load
        self.function = Function("run", run.inputs, run.outputs, (), 0)
        self._arguments = (*run.inputs, *run.outputs)
        self._labels = [f"input {argument.name!r}" for argument in run.inputs]
        self._labels += [f"output {argument.name!r}" for argument in run.outputs]
        self._staging: dict[int, int] = {}  # By slot, for arrays that cannot be used in place

    def __call__(self, /, *args: object, **keywords: object) -> Any:
        module = self.load()
        results = list(given_outputs(self.function, keywords.pop("out", None)))
        values = ordered_inputs(self.function, args, keywords)
        operands: list[View | Array] = [
            arrays.view_of(value, argument, "input") or plain(as_array(value, argument, "input"))
            for argument, value in zip(self.function.inputs, values, strict=True)
        ]
        model = next(
            (v for v, o in zip(values, operands, strict=True) if isinstance(o, View)), None
        )
        for n, argument in enumerate(self.function.outputs):
            if results[n] is None and model is None:
                results[n] = np.empty(argument.shape, argument.dtype)
            elif results[n] is None:
                results[n] = arrays.empty_like(model, argument)
            operands.append(self._output(results[n], argument, operands))
        streams = {operand.stream for operand in operands if isinstance(operand, View)}
        with module.gpu.active(), module.gpu.ordered_with(streams):
            self._run(module, operands)
        return results[0] if len(results) == 1 else tuple(results)

    def stopwatch(self, values: Sequence[object]) -> Stopwatch:
        module = self.load()
        with module.gpu.active():
            memory = [module.gpu.allocate(arrays.byte_size(a)) for a in self._arguments]
            pointers = list(map(int, memory))
            for argument, value, at in zip(self.function.inputs, values, pointers, strict=False):
                module.gpu.upload(at, plain(as_array(value, argument, "input")))
            module.gpu.stream.synchronize()
        stopwatch = Stopwatch(module.gpu, lambda: module.launch(pointers))
        module.gpu.keep(stopwatch, memory)
        return stopwatch

    def _output(
        self, value: object, argument: Argument, earlier: Sequence[View | Array]
    ) -> View | Array:
        others = dict(zip(self._labels, earlier, strict=False))
        view = arrays.view_of(value, argument, "output")
        if view is None:
            on_host = {name: o for name, o in others.items() if not isinstance(o, View)}
            return as_output(value, argument, on_host)
        if not view.writable:
            raise ArgumentError(f"output {argument.name!r} is read-only: pass a writable array")
        for name, other in others.items():
            if isinstance(other, View) and view.overlaps(other):
                raise ArgumentError(
                    f"output {argument.name!r} overlaps {name}: kernels do not work in place, "
                    "so give it its own array"
                )
        return view

    def _run(self, module: Module, operands: Sequence[View | Array]) -> None:
        gpu, count = module.gpu, len(self.function.inputs)
        pointers = [self._pointer(module, slot, operand) for slot, operand in enumerate(operands)]
        placed = list(zip(operands, pointers, strict=True))
        for operand, pointer in placed[:count]:
            if not isinstance(operand, View):
                gpu.upload(pointer, operand)
            elif pointer != operand.pointer:
                gpu.copy(pointer, operand.pointer, operand.size)
        if not all(isinstance(operand, View) for operand in operands[:count]):
            gpu.stream.synchronize()  # Pinned memory is read late, and the caller may change it.
        module.launch(pointers)
        for operand, pointer in placed[count:]:
            if not isinstance(operand, View):
                _download(gpu, operand, pointer)
            elif pointer != operand.pointer:
                gpu.copy(operand.pointer, pointer, operand.size)
        if module.met_bad_index():
            failed(BAD_INDEX)

    def _pointer(self, module: Module, slot: int, operand: View | Array) -> int:
        if isinstance(operand, View):
            if operand.size:
                module.gpu.require_own(operand.pointer, self._labels[slot])
            if operand.pointer % ALIGNMENT == 0:
                return operand.pointer
        if slot not in self._staging:
            self._staging[slot] = module.allocate(self._arguments[slot])
        return self._staging[slot]


def _download(gpu: Device, array: Array, pointer: int) -> None:
    buffer = plain(array)
    gpu.download(buffer, pointer)
    if not np.may_share_memory(array, buffer):
        array[...] = buffer
