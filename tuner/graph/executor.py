"""Runs a model's kernels in order, over buffers that are planned once for each set of sizes."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from registry.dispatch import Resolution
from registry.errors import ArgumentError
from registry.workload import Tensor
from tuner.cpu.memory import Array, aligned_empty
from tuner.graph.buffers import Arena, Buffer, place
from tuner.graph.inputs import checked_inputs, sizes_of
from tuner.graph.model import Layer, Model
from tuner.graph.sizes import fixed
from tuner.graph.tensors import Weight, storage
from tuner.kernel.dynamic import DynamicKernel
from tuner.kernel.kernel import Kernel

_REMEMBERED_SIZES = 512


class LayerTime(NamedTuple):
    """`resolution.kind` and `resolution.explain()` say where the layer's schedule came from."""

    name: str
    seconds: float
    resolution: Resolution


@dataclass(frozen=True)
class _Plan:
    """A slot is a buffer in one shape. Those of inputs and outputs are filled at each call."""

    sizes: dict[str, int]
    calls: list[Callable[..., Any]]
    arena_bytes: int
    inner: list[tuple[int, int, tuple[int, ...], str]]  # slot, offset, shape, dtype
    outer: list[tuple[int, int, tuple[int, ...]]]  # slot, which input or output, shape
    outputs: list[tuple[tuple[int, ...], str]]


@dataclass
class _Frame:
    """What one call has to itself."""

    arena: Arena = field(default_factory=Arena)
    slots: dict[object, list[Any]] = field(default_factory=dict)


class CompiledModel:
    """Maps a dict of named inputs to a dict of new arrays. Many threads may call it at once."""

    def __init__(self, model: Model, kernels: Sequence[Kernel | DynamicKernel]) -> None:
        self.model = model
        self.kernels = tuple(kernels)
        self._slots: dict[Tensor, int] = {}
        self._steps = [
            ([self._slot(x) for x in _arguments(layer)], self._slot(layer.result))
            for layer in model.layers
        ]
        self._plans: dict[object, _Plan] = {}
        self._idle: list[_Frame] = []

    def __call__(self, inputs: Mapping[str, object], /) -> dict[str, Array]:
        return self._run(inputs, lambda plan: plan.calls)

    def profile(self, inputs: Mapping[str, object], /, *, runs: int = 10) -> list[LayerTime]:
        """Each layer's median time within whole runs, so with the caches as a call leaves them."""
        if not isinstance(runs, int) or runs < 1:
            raise ArgumentError(f"runs must be a whole number from 1 up, not {runs!r}")
        times: list[list[float]] = [[] for _ in self.kernels]
        for _ in range(runs + 1):
            self._run(inputs, lambda plan: list(map(_timed, plan.calls, times)))
        sizes = sizes_of(self.model, [x.shape for x in checked_inputs(self.model, inputs)])
        return [
            LayerTime(layer.name, statistics.median(seconds[1:]), _resolution(kernel, sizes))
            for layer, kernel, seconds in zip(self.model.layers, self.kernels, times, strict=True)
        ]

    def __repr__(self) -> str:
        return f"<Compiled{repr(self.model)[1:]}"

    __reduce__ = Kernel.__reduce__

    def _run(
        self, inputs: object, calls: Callable[[_Plan], list[Callable[..., Any]]]
    ) -> dict[str, Array]:
        given = checked_inputs(self.model, inputs)
        shapes = tuple([array.shape for array in given])
        plan = self._plans.get(shapes) or self._plan(shapes)
        outputs = [aligned_empty(shape, dtype) for shape, dtype in plan.outputs]
        outer = given + outputs
        try:
            frame = self._idle.pop()  # Atomic, as is putting it back, so no lock is held in a fork.
        except IndexError:
            frame = _Frame()
        try:
            slots = (frame.slots.get(shapes) or self._lay_out(frame, plan, shapes)).copy()
            for slot, which, shape in plan.outer:
                slots[slot] = outer[which].reshape(shape)
            read = slots.__getitem__
            for call, (arguments, result) in zip(calls(plan), self._steps, strict=True):
                call(*map(read, arguments), out=slots[result])
        finally:
            self._idle.append(frame)
        return dict(zip(self.model.outputs, outputs, strict=True))

    def _slot(self, tensor: Tensor) -> int:
        return self._slots.setdefault(tensor, len(self._slots))

    def _plan(self, shapes: tuple[tuple[int, ...], ...]) -> _Plan:
        model, wiring = self.model, self.model.wiring
        sizes = sizes_of(model, shapes)
        ends = (*wiring.inputs.values(), *wiring.outputs.values())
        outside = {storage(tensor): which for which, tensor in enumerate(ends)}
        buffers: dict[Tensor, Buffer] = {}
        for position, layer in enumerate(model.layers):
            for source in map(storage, _arguments(layer)):
                if source in buffers:
                    buffers[source] = buffers[source]._replace(last=position)
            if (result := layer.result) not in outside:
                shape = fixed(result.shape, sizes)
                buffers[result] = Buffer(shape, result.dtype, position, position)
        places, arena_bytes = place(list(buffers.values()))
        offsets = dict(zip(buffers, places, strict=True))

        calls = [_entry(*pair, sizes) for pair in zip(model.layers, self.kernels, strict=True)]
        outputs = [(fixed(x.shape, sizes), x.dtype) for x in wiring.outputs.values()]
        plan = _Plan(sizes, calls, arena_bytes, [], [], outputs)
        for tensor, slot in self._slots.items():
            home, shape = storage(tensor), fixed(tensor.shape, sizes)
            if home in outside:
                plan.outer.append((slot, outside[home], shape))
            else:
                plan.inner.append((slot, offsets[home], shape, tensor.dtype))
        if len(self._plans) >= _REMEMBERED_SIZES:
            self._plans.clear()
        self._plans[shapes] = plan
        return plan

    def _lay_out(self, frame: _Frame, plan: _Plan, key: object) -> list[Any]:
        if frame.arena.reserve(plan.arena_bytes) or len(frame.slots) >= _REMEMBERED_SIZES:
            frame.slots.clear()
        slots: list[Any] = [None] * len(self._slots)
        for slot, offset, shape, dtype in plan.inner:
            slots[slot] = frame.arena.array(offset, shape, dtype)
        frame.slots[key] = slots
        return slots


def _arguments(layer: Layer) -> Iterator[Tensor]:
    return (source for source in layer.sources if not isinstance(source, Weight))


def _own(kernel: DynamicKernel, sizes: Mapping[str, int]) -> dict[str, int]:
    return {name: sizes[name] for name in kernel.workload.dims}


def _entry(
    layer: Layer, kernel: Kernel | DynamicKernel, sizes: Mapping[str, int]
) -> Callable[..., Any]:
    if not isinstance(kernel, DynamicKernel):
        return kernel.__call__
    return kernel.at(**_own(kernel, sizes)).__call__


def _resolution(kernel: Kernel | DynamicKernel, sizes: Mapping[str, int]) -> Resolution:
    if isinstance(kernel, DynamicKernel):
        return kernel.resolution_for(**_own(kernel, sizes))
    assert kernel.resolution is not None
    return kernel.resolution


def _timed(call: Callable[..., Any], times: list[float]) -> Callable[..., Any]:
    def timed(*arguments: Array, out: Array) -> None:
        start = time.perf_counter()
        call(*arguments, out=out)
        times.append(time.perf_counter() - start)

    return timed
