"""Runs a model's kernels in order on the CPU, over buffers planned once for each set of sizes."""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from registry.dispatch import Resolution
from registry.errors import ArgumentError
from registry.target import Target
from tuner.graph.inputs import checked_inputs
from tuner.graph.kernels import kernels_for
from tuner.graph.model import Model
from tuner.graph.plan import Plan, Shapes, Slot, plan_for
from tuner.graph.special import SpecialCases
from tuner.kernel.dynamic import DynamicKernel
from tuner.kernel.kernel import Kernel
from tuner.runtime.memory import Array, aligned_empty
from tuner.runtime.outputs import new_output

_REMEMBERED_SIZES = 512

_Call = tuple[Callable[..., Any], tuple[int, ...], int]  # A native entry and its step's slots


class LayerTime(NamedTuple):
    """`resolution.kind` and `resolution.explain()` say where the layer's schedule came from."""

    name: str
    seconds: float
    resolution: Resolution


class _Bound(NamedTuple):
    """A plan with its kernels. The slots in `outer` are filled at each call."""

    plan: Plan
    calls: list[_Call]
    outer: list[tuple[int, Slot]]


class _Frame:
    """What one call has to itself: an arena that grows to the largest sizes that it has served."""

    def __init__(self) -> None:
        self._arena = aligned_empty((0,), "uint8")
        self._arrays: dict[Shapes, list[Any]] = {}

    def arrays(self, shapes: Shapes, plan: Plan) -> list[Any]:
        """An array for each slot in the arena."""
        if shapes not in self._arrays:
            if plan.arena_bytes > self._arena.size:
                self._arrays.clear()
                self._arena = aligned_empty((plan.arena_bytes,), "uint8")
            elif len(self._arrays) >= _REMEMBERED_SIZES:
                self._arrays.clear()
            self._arrays[shapes] = [
                np.ndarray(shape, dtype, self._arena.data, at) if region == "arena" else None
                for region, at, shape, dtype in plan.slots
            ]
        return self._arrays[shapes].copy()


class CompiledModel:
    """Maps a dict of named inputs to a dict of new arrays. Many threads may call it at once."""

    def __init__(self, model: Model, target: Target) -> None:
        self.model = model
        self.kernels = tuple(kernels_for(model, target))
        self._special = SpecialCases(model, functools.partial(type(self), target=target))
        self._bound: dict[Shapes, _Bound] = {}
        self._idle: list[_Frame] = []

    def __call__(self, inputs: Mapping[str, object], /) -> dict[str, Array]:
        given = checked_inputs(self.model, inputs)
        shapes = tuple([array.shape for array in given])
        if (bound := self._bound.get(shapes)) is None:
            if isinstance(found := self._plan(shapes), CompiledModel):
                return found(inputs)
            bound = self._bind(shapes, found)
        return self._run(given, shapes, bound)

    def profile(self, inputs: Mapping[str, object], /, *, runs: int = 10) -> list[LayerTime]:
        """Each layer's median time within whole runs, so with the caches as a call leaves them."""
        if not isinstance(runs, int) or runs < 1:
            raise ArgumentError(f"runs must be a whole number from 1 up, not {runs!r}")
        given = checked_inputs(self.model, inputs)
        shapes = tuple(array.shape for array in given)
        if isinstance(found := self._plan(shapes), CompiledModel):
            return found.profile(inputs, runs=runs)
        bound = self._bind(shapes, found)
        times: list[list[float]] = [[] for _ in self.kernels]
        timed = bound._replace(calls=list(map(_timed, bound.calls, times)))
        for _ in range(runs + 1):
            self._run(given, shapes, timed)
        rows = zip(self.model.layers, times, self.kernels, bound.plan.steps, strict=True)
        return [
            LayerTime(layer.name, statistics.median(seconds[1:]), resolution_at(kernel, step.sizes))
            for layer, seconds, kernel, step in rows
        ]

    def __repr__(self) -> str:
        return f"<Compiled{repr(self.model)[1:]}"

    __reduce__ = Kernel.__reduce__

    def _run(self, given: list[Array], shapes: Shapes, bound: _Bound) -> dict[str, Array]:
        outputs = [new_output(shape, dtype) for shape, dtype in bound.plan.outputs]
        try:
            frame = self._idle.pop()  # Atomic, as is putting it back, so no lock is held in a fork.
        except IndexError:
            frame = _Frame()
        try:
            arrays = frame.arrays(shapes, bound.plan)
            for position, (region, which, shape, _) in bound.outer:
                arrays[position] = (given if region == "input" else outputs)[which].reshape(shape)
            read = arrays.__getitem__
            try:
                for call, arguments, result in bound.calls:
                    call(*map(read, arguments), out=arrays[result])
            except ArgumentError as error:
                failed = [step.result for step in bound.plan.steps].index(result)
                raise ArgumentError(
                    f"in layer {self.model.layers[failed].name!r}, {error}"
                ) from None
        finally:
            self._idle.append(frame)
        return dict(zip(self.model.outputs, outputs, strict=True))

    def _plan(self, shapes: Shapes) -> Plan | CompiledModel:
        """The plan for these shapes, or else the model that runs them in place of this one."""
        try:
            return self._special.known(shapes) or plan_for(self.model, shapes)
        except ArgumentError:
            if special := self._special.find(shapes):
                return special
            raise

    def _bind(self, shapes: Shapes, plan: Plan) -> _Bound:
        calls = [
            (entry_at(kernel, step.sizes), step.arguments, step.result)
            for kernel, step in zip(self.kernels, plan.steps, strict=True)
        ]
        outer = [(n, slot) for n, slot in enumerate(plan.slots) if slot.region != "arena"]
        if len(self._bound) >= _REMEMBERED_SIZES:
            self._bound.clear()
        self._bound[shapes] = bound = _Bound(plan, calls, outer)
        return bound


def entry_at(kernel: Kernel | DynamicKernel, sizes: Mapping[str, int]) -> Callable[..., Any]:
    return kernel.entry_at(sizes) if isinstance(kernel, DynamicKernel) else kernel.__call__


def resolution_at(kernel: Kernel | DynamicKernel, sizes: Mapping[str, int]) -> Resolution:
    if isinstance(kernel, DynamicKernel):
        return kernel.resolution_for(**sizes)
    assert kernel.resolution is not None
    return kernel.resolution


def _timed(call: _Call, times: list[float]) -> _Call:
    def timed(*arguments: Array, out: Array) -> None:
        start = time.perf_counter()
        call[0](*arguments, out=out)
        times.append(time.perf_counter() - start)

    return (timed, *call[1:])
