"""Runs a model's kernels in order on the GPU. Only its inputs and outputs cross the bus."""

from __future__ import annotations

import functools
import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple, cast

import numpy as np

from registry.errors import ArgumentError, TargetError
from registry.target import Target
from tuner.cpu.memory import Array
from tuner.cpu.program import BAD_INDEX
from tuner.cuda.device import device
from tuner.cuda.module import Module
from tuner.cuda.stopwatch import Stopwatch
from tuner.graph.executor import CompiledModel, LayerTime
from tuner.graph.inputs import checked_inputs
from tuner.graph.model import Model
from tuner.graph.plan import Plan, plan_for
from tuner.kernel.compile import compile
from tuner.kernel.cuda import CudaKernel
from tuner.kernel.kernel import failed


def compile_for_cuda(model: Model, target: Target | str) -> CudaModel:
    if model.dims:
        sizes = ", ".join(f"{name!r}: ..." for name in model.dims)
        raise TargetError(
            f"a model on a GPU has fixed sizes: load it with load_onnx(path, dims={{{sizes}}})"
        )
    kernels = [compile(layer.workload, target, constants=layer.weights()) for layer in model.layers]
    return CudaModel(model, cast("list[CudaKernel]", kernels))


class _Resident(NamedTuple):
    """The device's addresses of the inputs, the outputs, and each layer's arguments."""

    inputs: list[int]
    outputs: list[int]
    layers: list[tuple[Module, list[int]]]


class CudaModel(CompiledModel):
    """A model of fixed sizes, on host arrays. Calls from several threads take turns."""

    def __init__(self, model: Model, kernels: Sequence[CudaKernel]) -> None:
        super().__init__(model, kernels)
        self._kernels = kernels
        self._plan = functools.lru_cache(maxsize=1)(functools.partial(plan_for, model))
        self._resident: _Resident | None = None

    def __call__(self, inputs: Mapping[str, object], /) -> dict[str, Array]:
        given = checked_inputs(self.model, inputs)
        plan = self._plan(tuple(array.shape for array in given))
        modules = [kernel.module for kernel in self._kernels]
        outputs = [np.empty(shape, dtype) for shape, dtype in plan.outputs]
        gpu = device()
        with gpu.active():
            resident = self._resident = self._resident or self._place(plan, modules, given, outputs)
            for pointer, array in zip(resident.inputs, given, strict=True):
                gpu.upload(pointer, array)
            for module, pointers in resident.layers:
                module.launch(pointers)
            for pointer, array in zip(resident.outputs, outputs, strict=True):
                gpu.download(array, pointer)
            if sum(module.met_bad_index() for module in modules):  # Asking each one resets it.
                failed(BAD_INDEX)
        return dict(zip(self.model.outputs, outputs, strict=True))

    def profile(self, inputs: Mapping[str, object], /, *, runs: int = 10) -> list[LayerTime]:
        """Each layer's median time on the device, repeated alone, and so with warm caches."""
        if not isinstance(runs, int) or runs < 1:
            raise ArgumentError(f"runs must be a whole number from 1 up, not {runs!r}")
        gpu, times = device(), []
        with gpu.active():
            self(inputs)
            assert self._resident is not None
            rows = zip(self.model.layers, self._kernels, self._resident.layers, strict=True)
            for layer, kernel, (module, pointers) in rows:
                stopwatch = Stopwatch(gpu, functools.partial(module.launch, pointers))
                seconds = statistics.median(stopwatch.run(1) for _ in range(runs))
                assert kernel.resolution is not None
                times.append(LayerTime(layer.name, seconds, kernel.resolution))
        return times

    def _place(
        self, plan: Plan, modules: list[Module], given: list[Array], outputs: list[Array]
    ) -> _Resident:
        gpu = device()
        sizes = [plan.arena_bytes, *(array.nbytes for array in (*given, *outputs))]
        memory = [gpu.allocate(size) for size in sizes]
        gpu.keep(self, memory)
        arena, *outer = map(int, memory)
        homes = {"input": outer[: len(given)], "output": outer[len(given) :]}
        pointers = [
            arena + slot.at if slot.region == "arena" else homes[slot.region][slot.at]
            for slot in plan.slots
        ]
        layers = [
            (module, [pointers[slot] for slot in (*step.arguments, step.result)])
            for module, step in zip(modules, plan.steps, strict=True)
        ]
        return _Resident(homes["input"], homes["output"], layers)
