"""Runs a model's kernels in order, over buffers that are planned for each call's sizes."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from registry.errors import ArgumentError
from registry.target import Target
from registry.workload.validate import MAX_ELEMENTS
from tuner.backends.choice import backend_for
from tuner.backends.protocol import Backend, Launcher, Pipeline, Step
from tuner.backends.staging import Staging
from tuner.graph.execution.blueprint import Blueprint, Call
from tuner.graph.execution.inputs import Shapes, checked_outputs
from tuner.graph.execution.plan import Plan
from tuner.runtime.arguments import plain
from tuner.runtime.constants import Constants
from tuner.runtime.memory import Array
from tuner.runtime.outputs import new_output
from tuner.runtime.program import BAD_INDEX_ADVICE, Argument, Code, Sizes, sized_shape


class Ready(NamedTuple):
    plan: Plan
    launcher: Launcher


class Resident(NamedTuple):
    """The arguments that a session keeps in the back end's memory: their places and addresses."""

    places: Array
    addresses: Array


class _Frame:
    """What one call has to itself: an arena that grows to the largest sizes that it has served."""

    def __init__(self, backend: Backend) -> None:
        self.staging = Staging(backend)
        self._backend, self._size = backend, -1

    def addresses(
        self, ready: Ready, inputs: Mapping[int, Array], outputs: Mapping[int, Array]
    ) -> tuple[Array, int]:
        """Of each buffer, and of the workspace. The arrays come by their places."""
        plan = ready.plan
        if (size := plan.arena_bytes + ready.launcher.workspace_bytes) > self._size:
            size = max(size, self._size * 5 // 4)  # Sizes that creep up do not allocate each time.
            self._arena, self._size = self._backend.allocate(size), size
        addresses = plan.offsets + self._arena.address
        for n, array in inputs.items():
            addresses[n] = self.staging.place(n, array)
        for n, array in outputs.items():
            addresses[n] = self.staging.place(n, array, copy=False)
        return addresses, self._arena.address + plan.arena_bytes


class _Choosers:
    """Those of kernels with the same dimensions. In decoding, most sizes repeat."""

    def __init__(self, dims: Sequence[str], choosers: Sequence[Callable[[Sizes], int]]) -> None:
        self._dims, self._choosers = dims, choosers
        self._last: tuple[list[int] | None, list[int]] = None, []

    def at(self, sizes: Sizes) -> list[int]:
        own, last = [sizes[name] for name in self._dims], self._last
        if own != last[0]:
            last = self._last = own, [choose(sizes) for choose in self._choosers]
        return last[1]


class Executor:
    """`codes` has the variants of each kernel, and `choosers` a function that picks among them.

    `read` gives a weight by its key, unless `held` has what the kernels make of it.
    `require_defined` judges sizes at which some tensor is empty or vast.
    """

    def __init__(
        self,
        blueprint: Blueprint,
        target: Target,
        codes: Sequence[Sequence[Code]],
        choosers: Sequence[Callable[[Sizes], int]],
        read: Callable[[str], Array],
        held: dict[Any, Any],
        require_defined: Callable[[Sizes], None],
    ) -> None:
        self.blueprint, self.target, self.codes = blueprint, target, codes
        self.backend = backend = backend_for(target)
        self._require_defined = require_defined
        groups: dict[tuple[str, ...], list[int]] = {}
        for kernel, variants in enumerate(codes):
            groups.setdefault(variants[0].program.run.dims, []).append(kernel)
        self._choosers = [
            _Choosers(dims, [choosers[n] for n in each]) for dims, each in groups.items()
        ]
        self._order = list(itertools.chain(*groups.values()))
        self.held = held if backend.packs_constants else {}

        def step(call: Call) -> Step:
            constants = Constants(call.constants, read)  # One layer's are unpacked at a time.
            modules = [backend.load(code, target, constants, held) for code in codes[call.kernel]]
            return Step(modules, call.places)

        self._steps = list(map(step, blueprint.calls))
        self._appends = {x.position: (x.append, step(x.append)) for x in blueprint.growths}
        self._plain = self._pipeline({})
        planner = blueprint.planner
        self.inputs = {x.name: x for x in planner.inputs}
        self.input_places = {x.name: n for n, x in enumerate(planner.inputs)}
        self.output_places = {x.name: n for n, x in enumerate(planner.outputs, len(self.inputs))}
        self._ready: dict[tuple[Shapes, int | None], Ready] = {}
        self._defined: set[tuple[int, ...]] = set()
        self._idle: list[_Frame] = []

    def ready(self, shapes: Shapes, room: int | None = None) -> Ready:
        """For inputs of these shapes. With `room`, what grows does so in place, in that length."""
        if known := self._ready.get((shapes, room)):
            return known
        plan, rooms = self.blueprint.planner.plan(shapes), self.blueprint.rooms
        self._check(plan.sizes)
        own = sized_shape(tuple(rooms.values()), plan.sizes)
        sizes = {
            **plan.sizes,
            **{name: n if room is None else room for name, n in zip(rooms, own, strict=True)},
        }
        pipeline, kernels = self._plain if room is None else self._in_place
        choices = np.array([n for group in self._choosers for n in group.at(sizes)], np.int64)
        if len(self._ready) >= self.backend.ready_sizes:
            self._ready.clear()
        ready = self._ready[shapes, room] = Ready(plan, pipeline.at(sizes, choices[kernels]))
        return ready

    def run(
        self,
        ready: Ready,
        inputs: Mapping[str, Array],
        wanted: Mapping[str, int],
        out: Mapping[str, Array],
        resident: Resident | None = None,
    ) -> dict[str, Array]:
        """The outputs that are `wanted`, by their places. All other arguments are `resident`."""
        outputs = {
            n: plain(out[name]) if name in out else new_output(*self._output(ready, n))
            for name, n in wanted.items()
        }
        with self._frame() as frame:
            addresses, workspace = frame.addresses(ready, self._placed(inputs), outputs)
            if resident:
                addresses[resident.places] = resident.addresses
            failed = ready.launcher.run(addresses, workspace)
            for n, array in outputs.items():
                frame.staging.fetch(n, array)
        if failed is not None:
            name = self.blueprint.calls[failed].name
            raise ArgumentError(f"in layer {name!r}, {BAD_INDEX_ADVICE}")
        for name, array in out.items():
            if not np.may_share_memory(array, outputs[wanted[name]]):
                array[...] = outputs[wanted[name]]
        return dict(zip(wanted, outputs.values(), strict=True))

    def checked_out(
        self, ready: Ready, inputs: Mapping[str, Array], wanted: Mapping[str, int], out: object
    ) -> dict[str, Array]:
        """What a user passed as `out`, for `run`."""
        arguments = [Argument(name, *self._output(ready, n)) for name, n in wanted.items()]
        return checked_outputs(arguments, out, inputs)

    def times(self, ready: Ready, inputs: Mapping[str, Array], runs: int) -> list[Sequence[float]]:
        """The seconds of each layer, in each run."""
        results = self.run(ready, inputs, self.output_places, {})
        outputs = dict(zip(self.output_places.values(), results.values(), strict=True))
        with self._frame() as frame:
            where = frame.addresses(ready, self._placed(inputs), outputs)
            return [ready.launcher.times(*where) for _ in range(runs)]

    def _pipeline(self, replaced: Mapping[int, tuple[Call, Step]]) -> tuple[Pipeline, Array]:
        """The steps as one, and where each one's kernel is among the choices."""
        own = enumerate(zip(self.blueprint.calls, self._steps, strict=True))
        pairs = [replaced.get(position, pair) for position, pair in own]
        kernels = np.array([self._order.index(call.kernel) for call, _ in pairs], np.int64)
        return self.backend.pipeline([step for _, step in pairs]), kernels

    @functools.cached_property
    def _in_place(self) -> tuple[Pipeline, Array]:
        return self._pipeline(self._appends)

    def _check(self, sizes: Sizes) -> None:
        """The judge is slow, and what it says follows from which extents are empty."""
        extents = sized_shape(self.blueprint.extents, sizes)
        if max(sized_shape(self.blueprint.counts, sizes), default=0) > MAX_ELEMENTS:
            self._require_defined(sizes)
        elif min(extents, default=1) < 1 and (signs := _signs(extents)) not in self._defined:
            self._require_defined(sizes)
            self._defined.add(signs)

    def _placed(self, inputs: Mapping[str, Array]) -> dict[int, Array]:
        return {self.input_places[name]: array for name, array in inputs.items()}

    def _output(self, ready: Ready, place: int) -> tuple[tuple[int, ...], str]:
        n = place - len(self.inputs)
        return ready.plan.outputs[n], self.blueprint.planner.outputs[n].dtype

    @contextlib.contextmanager
    def _frame(self) -> Iterator[_Frame]:
        try:
            frame = self._idle.pop()  # Atomic, as is putting it back, so no lock is held in a fork.
        except IndexError:
            frame = _Frame(self.backend)
        try:
            yield frame
        finally:
            self._idle.append(frame)


def _signs(extents: Sequence[int]) -> tuple[int, ...]:
    return tuple((n > 0) - (n < 0) for n in extents)
