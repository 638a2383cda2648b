"""Runs a model's kernels in order, over buffers planned once for each set of sizes."""

from __future__ import annotations

import contextlib
import functools
import statistics
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from registry.dispatch import Resolution
from registry.errors import ArgumentError
from registry.target import Target
from tuner.backends.choice import backend_for
from tuner.backends.protocol import Backend, Launcher, Step
from tuner.backends.staging import Staging
from tuner.graph.inputs import checked_inputs
from tuner.graph.kernels import kernels_for
from tuner.graph.model import Model
from tuner.graph.plan import Plan, Shapes, places_of, plan_for
from tuner.graph.special import SpecialCases
from tuner.kernel.kernel import Kernel
from tuner.runtime.memory import Array
from tuner.runtime.outputs import new_output
from tuner.runtime.program import BAD_INDEX_ADVICE


class LayerTime(NamedTuple):
    """`resolution.kind` and `resolution.explain()` say where the layer's schedule came from."""

    name: str
    seconds: float
    resolution: Resolution


class _Ready(NamedTuple):
    plan: Plan
    launcher: Launcher


class _Frame:
    """What one call has to itself: an arena that grows to the largest sizes that it has served."""

    def __init__(self, backend: Backend) -> None:
        self.staging = Staging(backend)
        self._backend, self._size = backend, -1

    def addresses(
        self, ready: _Ready, inputs: list[Array], outputs: list[Array]
    ) -> tuple[Array, int]:
        """Of each buffer, and of the workspace."""
        plan, place = ready.plan, self.staging.place
        if (size := plan.arena_bytes + ready.launcher.workspace_bytes) > self._size:
            self._arena, self._size = self._backend.allocate(size), size
        outer = [place(("in", n), array) for n, array in enumerate(inputs)]
        outer += [place(n, array, copy=False) for n, array in enumerate(outputs)]
        addresses = plan.offsets + self._arena.address
        addresses[: len(outer)] = outer
        return addresses, self._arena.address + plan.arena_bytes


class CompiledModel:
    """Maps a dict of named inputs to a dict of new arrays. Many threads may call it at once."""

    def __init__(self, model: Model, target: Target) -> None:
        self.model = model
        self.kernels = tuple(kernels_for(model, target))
        self._backend = backend_for(target)
        variants = (kernel.modules for kernel in self.kernels)
        self._pipeline = self._backend.pipeline(list(map(Step, variants, places_of(model))))
        self._special = SpecialCases(model, functools.partial(CompiledModel, target=target))
        self._ready: dict[Shapes, _Ready] = {}
        self._idle: list[_Frame] = []

    def __call__(self, inputs: Mapping[str, object], /) -> dict[str, Array]:
        given = checked_inputs(self.model, inputs)
        if isinstance(ready := self._ready_for(given), CompiledModel):
            return ready(inputs)
        outputs = [new_output(shape, dtype) for shape, dtype in ready.plan.outputs]
        with self._frame() as frame:
            failed = ready.launcher.run(*frame.addresses(ready, given, outputs))
            for n, array in enumerate(outputs):
                frame.staging.fetch(n, array)
        if failed is not None:
            raise ArgumentError(f"in layer {self.model.layers[failed].name!r}, {BAD_INDEX_ADVICE}")
        return dict(zip(self.model.outputs, outputs, strict=True))

    def profile(self, inputs: Mapping[str, object], /, *, runs: int = 10) -> list[LayerTime]:
        """Each layer's median time: on a CPU within whole runs, on a GPU repeated alone."""
        if not isinstance(runs, int) or runs < 1:
            raise ArgumentError(f"runs must be a whole number from 1 up, not {runs!r}")
        given = checked_inputs(self.model, inputs)
        if isinstance(ready := self._ready_for(given), CompiledModel):
            return ready.profile(inputs, runs=runs)
        outputs = list(self(inputs).values())
        with self._frame() as frame:
            where = frame.addresses(ready, given, outputs)
            times = zip(*(ready.launcher.times(*where) for _ in range(runs)), strict=True)
        rows = []
        for layer, seconds, kernel in zip(self.model.layers, times, self.kernels, strict=True):
            resolution = kernel.resolution_for(
                **{d: ready.plan.sizes[d] for d in layer.workload.dims}
            )
            rows.append(LayerTime(layer.name, statistics.median(seconds), resolution))
        return rows

    def __repr__(self) -> str:
        return f"<Compiled{repr(self.model)[1:]}"

    __reduce__ = Kernel.__reduce__

    @contextlib.contextmanager
    def _frame(self) -> Iterator[_Frame]:
        try:
            frame = self._idle.pop()  # Atomic, as is putting it back, so no lock is held in a fork.
        except IndexError:
            frame = _Frame(self._backend)
        try:
            yield frame
        finally:
            self._idle.append(frame)

    def _ready_for(self, given: list[Array]) -> _Ready | CompiledModel:
        """What runs these inputs: this model's steps, or else another model in its place."""
        shapes = tuple([array.shape for array in given])
        if known := self._ready.get(shapes) or self._special.known(shapes):
            return known
        try:
            plan = plan_for(self.model, shapes)
        except ArgumentError:
            if special := self._special.find(shapes):
                return special
            raise
        choices = np.array([kernel.choose(plan.sizes) for kernel in self.kernels], np.int64)
        if len(self._ready) >= self._backend.ready_sizes:
            self._ready.clear()
        ready = self._ready[shapes] = _Ready(plan, self._pipeline.at(plan.sizes, choices))
        return ready
