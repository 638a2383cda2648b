"""Runs a model's kernels in order on the GPU. Only its inputs and outputs cross the bus."""

from __future__ import annotations

import functools
import math
import statistics
from collections.abc import Mapping
from typing import NamedTuple, cast

import numpy as np

from registry.errors import ArgumentError
from registry.target import Target
from tuner.backends.cuda.caller import Caller
from tuner.backends.cuda.device import device
from tuner.backends.cuda.module import Module
from tuner.backends.cuda.stopwatch import Stopwatch
from tuner.graph.executor import CompiledModel, LayerTime, entry_at, resolution_at
from tuner.graph.inputs import checked_inputs
from tuner.graph.model import Model
from tuner.graph.plan import Plan
from tuner.kernel.kernel import failed
from tuner.runtime.memory import Array
from tuner.runtime.program import BAD_INDEX

_REMEMBERED_SIZES = 4


class _Memory:
    """The device's memory for one set of sizes is freed when this goes."""


class _Resident(NamedTuple):
    """The device's addresses of the inputs, the outputs, and each layer's arguments."""

    plan: Plan
    memory: _Memory
    inputs: list[int]
    outputs: list[int]
    layers: list[tuple[Module, list[int]]]


class CudaModel(CompiledModel):
    """A model on host arrays. Calls from several threads take turns."""

    def __init__(self, model: Model, target: Target) -> None:
        super().__init__(model, target)
        self._residents: dict[tuple[tuple[int, ...], ...], _Resident] = {}

    def __call__(self, inputs: Mapping[str, object], /) -> dict[str, Array]:
        given = checked_inputs(self.model, inputs)
        if isinstance(resident := self._resident(given), CompiledModel):
            return resident(inputs)
        outputs = [np.empty(shape, dtype) for shape, dtype in resident.plan.outputs]
        gpu = device()
        with gpu.active():
            for pointer, array in zip(resident.inputs, given, strict=True):
                gpu.upload(pointer, array)
            for module, pointers in resident.layers:
                module.launch(pointers)
            for pointer, array in zip(resident.outputs, outputs, strict=True):
                gpu.download(array, pointer)
            if sum(module.met_bad_index() for module, _ in resident.layers):  # Asking resets it.
                failed(BAD_INDEX)
        return dict(zip(self.model.outputs, outputs, strict=True))

    def profile(self, inputs: Mapping[str, object], /, *, runs: int = 10) -> list[LayerTime]:
        """Each layer's median time on the device, repeated alone, and so with warm caches."""
        if not isinstance(runs, int) or runs < 1:
            raise ArgumentError(f"runs must be a whole number from 1 up, not {runs!r}")
        gpu, times = device(), []
        with gpu.active():
            self(inputs)
            resident = self._resident(checked_inputs(self.model, inputs))
            if isinstance(resident, CompiledModel):
                return resident.profile(inputs, runs=runs)
            steps, placed = resident.plan.steps, resident.layers
            rows = zip(self.model.layers, self.kernels, steps, placed, strict=True)
            for layer, kernel, step, (module, pointers) in rows:
                stopwatch = Stopwatch(gpu, functools.partial(module.launch, pointers))
                seconds = statistics.median(stopwatch.run(1) for _ in range(runs))
                times.append(LayerTime(layer.name, seconds, resolution_at(kernel, step.sizes)))
        return times

    def _resident(self, given: list[Array]) -> _Resident | CompiledModel:
        shapes = tuple(array.shape for array in given)
        if (resident := self._residents.get(shapes)) is None:
            if isinstance(found := self._plan(shapes), CompiledModel):
                return found
            if len(self._residents) >= _REMEMBERED_SIZES:
                self._residents.clear()
            resident = self._residents[shapes] = self._place(found, given)
        return resident

    def _place(self, plan: Plan, given: list[Array]) -> _Resident:
        entries = map(entry_at, self.kernels, (step.sizes for step in plan.steps))
        modules = [cast(Caller, entry).load() for entry in entries]
        gpu, owner = device(), _Memory()
        sizes = [plan.arena_bytes, *(array.nbytes for array in given)]
        sizes += [math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in plan.outputs]
        with gpu.active():
            memory = [gpu.allocate(size) for size in sizes]
        gpu.keep(owner, memory)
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
        return _Resident(plan, owner, homes["input"], homes["output"], layers)
