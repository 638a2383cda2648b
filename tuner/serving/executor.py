"""Runs a model's kernels in order, over buffers that are planned for each call's sizes."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from registry.errors import ArgumentError
from registry.target import Target
from registry.workload.validate import MAX_ELEMENTS
from tuner.backends.choice import backend_for
from tuner.backends.protocol import Launcher, Pipeline, Step
from tuner.backends.staging import Staging, Stagings
from tuner.graph.errors import CHECK
from tuner.runtime.arguments import plain
from tuner.runtime.constants import Constants
from tuner.runtime.memory import Array, DeviceArray, Operand
from tuner.runtime.outputs import new_output
from tuner.runtime.program import BAD_INDEX_ADVICE, Argument, Code, Sizes, sized_shape
from tuner.serving.blueprint import Blueprint, Call
from tuner.serving.inputs import Shapes, checked_outputs
from tuner.serving.plan import Plan


class Ready(NamedTuple):
    plan: Plan
    launcher: Launcher


class Resident(NamedTuple):
    """The arguments that a session keeps in the back end's memory: their places and addresses."""

    places: Array
    addresses: Array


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
    `shared` has what other models have made of any weights, and gains what this one makes.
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
        shared: MutableMapping[Any, Any] | None = None,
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
        shared = shared if backend.packs_constants else None
        held = held if shared is None else dict(shared.items())

        def step(call: Call) -> Step:
            constants = Constants(call.constants, read)  # One layer's are unpacked at a time.
            constants = constants if shared is None else constants.by_content()
            modules = [backend.load(code, target, constants, held) for code in codes[call.kernel]]
            return Step(modules, call.places)

        self._steps = list(map(step, blueprint.calls))
        self._appends = {x.position: (x.append, step(x.append)) for x in blueprint.growths}
        if shared is not None:
            shared.update(held)
        self._plain = self._pipeline({})
        planner = blueprint.planner
        self.inputs = {x.name: x for x in planner.inputs}
        self.input_places = {x.name: n for n, x in enumerate(planner.inputs)}
        self.output_places = {x.name: n for n, x in enumerate(planner.outputs, len(self.inputs))}
        self._ready: dict[tuple[Shapes, int | None], Ready] = {}
        self._defined: set[tuple[int, ...]] = set()
        self._stagings = Stagings(backend)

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
        inputs: Mapping[str, Operand],
        wanted: Mapping[str, int],
        out: Mapping[str, Operand],
        resident: Resident | None = None,
        waits: bool = False,
    ) -> dict[str, Operand]:
        """The outputs that are `wanted`, by their places. All other arguments are `resident`.

        If an input is on a device, new outputs are too, and unless it `waits` the call may not have
        ended there.
        """
        model = next((x for x in inputs.values() if isinstance(x, DeviceArray)), None)
        new = functools.partial(self.backend.empty_like, model) if model else new_output
        outputs = {
            n: _plain(out[name]) if name in out else new(*self._output(ready, n))
            for name, n in wanted.items()
        }
        with self._placed(ready, inputs, outputs, waits) as (staging, addresses, workspace):
            if resident:
                addresses[resident.places] = resident.addresses
            failed = ready.launcher.run(addresses, workspace)
            for n, array in outputs.items():
                staging.fetch(n, array)
        if failed is not None:
            name = self.blueprint.calls[failed].name
            if name.startswith(CHECK):
                raise ArgumentError(name.removeprefix(CHECK))
            raise ArgumentError(f"in layer {name!r}, {BAD_INDEX_ADVICE}")
        for name, array in out.items():
            copy = outputs[wanted[name]]
            if not isinstance(array, DeviceArray) and not np.may_share_memory(array, copy):
                array[...] = copy
        return dict(zip(wanted, outputs.values(), strict=True))

    def checked_out(
        self, ready: Ready, inputs: Mapping[str, Operand], wanted: Mapping[str, int], out: object
    ) -> dict[str, Operand]:
        """What a user passed as `out`, for `run`."""
        arguments = [Argument(name, *self._output(ready, n)) for name, n in wanted.items()]
        return checked_outputs(arguments, out, inputs, self.backend)

    def times(
        self, ready: Ready, inputs: Mapping[str, Operand], runs: int
    ) -> list[Sequence[float]]:
        """The seconds of each layer, in each run."""
        results = self.run(ready, inputs, self.output_places, {})
        outputs = dict(zip(self.output_places.values(), results.values(), strict=True))
        with self._placed(ready, inputs, outputs, waits=True) as (_, addresses, workspace):
            return [ready.launcher.times(addresses, workspace) for _ in range(runs)]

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

    def _output(self, ready: Ready, place: int) -> tuple[tuple[int, ...], str]:
        n = place - len(self.inputs)
        return ready.plan.outputs[n], self.blueprint.planner.outputs[n].dtype

    @contextlib.contextmanager
    def _placed(
        self,
        ready: Ready,
        inputs: Mapping[str, Operand],
        outputs: Mapping[int, Operand],
        waits: bool,
    ) -> Iterator[tuple[Staging, Array, int]]:
        """Memory that one call has to itself, the address of each buffer, and the workspace's."""
        plan = ready.plan
        with self.backend.queue((*inputs.values(), *outputs.values()), waits) as key:
            staging = self._stagings.take(key)
            try:
                arena = staging.reserve("arena", plan.arena_bytes + ready.launcher.workspace_bytes)
                addresses = plan.offsets + arena
                for name, array in inputs.items():
                    place = self.input_places[name]
                    addresses[place] = staging.place(place, array)
                for place, array in outputs.items():
                    addresses[place] = staging.place(place, array, copy=False)
                yield staging, addresses, arena + plan.arena_bytes
            finally:
                self._stagings.give_back(key, staging)


def for_user(results: Mapping[str, Operand]) -> dict[str, Any]:
    return {name: x.owner if isinstance(x, DeviceArray) else x for name, x in results.items()}


def _plain(array: Operand) -> Operand:
    return array if isinstance(array, DeviceArray) else plain(array)


def _signs(extents: Sequence[int]) -> tuple[int, ...]:
    return tuple((n > 0) - (n < 0) for n in extents)
