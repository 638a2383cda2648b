"""A model's kernels with their weights and its plan: one program."""

from __future__ import annotations

from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

from registry.errors import ArgumentError
from registry.target import Target
from registry.workload.scalar.index import as_index
from registry.workload.validate import MAX_ELEMENTS
from tuner.runtime import tape
from tuner.runtime.constants import Constants
from tuner.runtime.device import KEY, Device, Module
from tuner.runtime.memory import Array
from tuner.runtime.program import BAD_INDEX_ADVICE, Code, Sizes, sized_shape
from tuner.runtime.staging import Stagings
from tuner.serving.blueprint import CHECK, Blueprint, Call, Requirement
from tuner.serving.controls import late_dims
from tuner.serving.course import Pause, failure_of
from tuner.serving.inputs import named_sizes, read_sizes, require_met
from tuner.serving.plan import Plan, Shown

_MOST_KEYS = 2048


class SizeError(ArgumentError):
    """The program does not take inputs of these shapes."""


class Weights(NamedTuple):
    """`read` gives a weight by its key, unless `held` has what the kernels make of it. `shared` has
    what other models have made of any weights, and gains what this one makes. There a weight goes
    by its content, and `contents` has that key for those whose bytes need not be read for it."""

    read: Callable[[str], Array]
    held: dict[Any, Any]
    shared: MutableMapping[Any, Any] | None = None
    contents: Mapping[str, str] = {}


class Executor:
    """`codes` has the variants of each kernel. `require_defined` judges sizes at which some tensor
    is empty or vast, and `notice` is told of those that are `shown`.

    `known` has the keys of the calls that Python has nothing more to say about. `shared` has
    the arrays that it uses of those that models share.
    """

    def __init__(
        self,
        blueprint: Blueprint,
        target: Target,
        device: Device,
        codes: Sequence[Sequence[Code]],
        weights: Weights,
        require_defined: Callable[[Sizes], None],
        notice: Callable[[Sizes], object] = lambda _: None,
        shown: Shown = "none",
        is_heeded: Callable[[], bool] = lambda: True,
    ) -> None:
        self.blueprint, self.target, self.device, self.codes = blueprint, target, device, codes
        self.overwrites = {name: x.past for name, x in blueprint.overwrites.items()}
        self._require_defined, self._notice, self._shown = require_defined, notice, shown
        self._is_heeded = is_heeded if blueprint.late and shown != "none" else None
        self._read = weights.read
        self.plan = plan = Plan(blueprint, [[x.program.run for x in each] for each in codes], shown)
        self.held = weights.held if device.packs_constants else {}
        shared = weights.shared if device.packs_constants else None
        held = weights.held if shared is None else dict(shared.items())

        self.contents, self.shared = dict(weights.contents), dict[str, Array]()
        loaded: dict[object, list[Module]] = {}

        def variants(call: Call, places: Sequence[int]) -> list[tuple[Module, Sequence[int]]]:
            if (key := (call.kernel, *call.constants.items())) not in loaded:
                own = Constants(call.constants, weights.read)  # One layer's at a time
                constants = own if shared is None else own.by_content(self.contents)
                loaded[key] = [device.load(x, target, constants, held) for x in codes[call.kernel]]
                for program in (x.program for x in codes[call.kernel] if shared is not None):
                    ours, theirs = own.keys_for(program), constants.keys_for(program)
                    self.held |= {ours[x.name]: held[theirs[x.name]] for x in program.run.bound}
                    self.shared |= {theirs[x.name]: held[theirs[x.name]] for x in program.run.bound}
            return [(module, places) for module in loaded[key]]

        steps, appends = [], {x.position: x.append for x in blueprint.growths}
        for n, (call, (places, step)) in enumerate(zip(blueprint.calls, plan.steps, strict=True)):
            own = variants(call, places)
            if append := appends.get(n):
                own += variants(append, [plan.places[place] for place in append.places])
            steps.append(step._replace(variants=own))
        if shared is not None:
            shared.update(held)
        self.pipeline = device.pipeline(
            [steps[x] if isinstance(x, int) else x.step for x in plan.course]
        )
        blocks = 1 + len(blueprint.buffers.blocks) if blueprint.routine else 0
        self.stagings, self.known = Stagings(device, blocks), set[int]()

    @property
    def watches_late(self) -> bool:
        """While it does, no call is wholly native."""
        return self._is_heeded is not None and self._is_heeded()

    def unwatched(self) -> Executor:
        """The same program and weights, as a saved file has them: no sizes are shown."""
        weights = Weights(self._read, self.held)
        parts = self.blueprint, self.target, self.device, self.codes
        return Executor(*parts, weights, self._require_defined)

    def sized(self, start: Array, shapes: Mapping[str, tuple[int, ...]]) -> Array:
        """A copy of a frame, with all that follows from these shapes of all inputs."""
        plan, frame = self.plan, start.copy()
        fits = all(len(shapes[name]) == len(x.argument.shape) for name, x in plan.inputs.items())
        for name, port in plan.inputs.items() if fits else ():
            frame[port.shape] = shapes[name]
        fits = fits and tape.run(plan.sizing, frame)
        if fits and frame[KEY] in self.known:
            return frame
        self._tell(int(frame[KEY]), self._checked(shapes, fits))
        return frame

    def notice_late(self, frame: Array) -> None:
        """After a call, if it `watches_late` dimensions."""
        sizes = self.sizes_in(frame)
        told = (n if self._shown == "all" else n.bit_length() for n in sizes.values())
        if (key := hash(tuple(told))) not in self.known:
            self._tell(key, sizes)

    def _tell(self, key: int, sizes: Sizes) -> None:
        if len(self.known) >= _MOST_KEYS:
            self.known.clear()
        self._notice(sizes)
        self.known.add(key)

    def sizes_in(self, frame: Array) -> dict[str, int]:
        """After a call, the late dimensions have the sizes that they had last."""
        return {name: int(frame[register]) for name, register in self.plan.dims.items()}

    def failure(self, position: int, frame: Array | None) -> ArgumentError:
        """Why that step of the pipeline failed; without a frame, why it would."""
        if isinstance(step := self.plan.course[position], Pause):
            cause = failure_of(step.item, None if frame is None else self.sizes_in(frame))
            gap = step.item.large - step.item.small if isinstance(step.item, Requirement) else None
            late = late_dims(self.blueprint.routine)
            is_of_shapes = gap is not None and all(x.name not in late for x in as_index(gap).vars)
            return SizeError(*cause.args) if is_of_shapes else cause
        if (name := self.blueprint.calls[step].name).startswith(CHECK):
            return ArgumentError(name.removeprefix(CHECK))
        return ArgumentError(f"in layer {name!r}, {BAD_INDEX_ADVICE}")

    def _checked(self, shapes: Mapping[str, tuple[int, ...]], fits: bool) -> Sizes:
        """The sizes of the dimensions. Unless the tape says that it `fits`, an error says why."""
        blueprint, inputs = self.blueprint, self.blueprint.buffers.inputs
        given = tuple(shapes[x.name] for x in inputs)
        try:
            sizes = (named_sizes if fits else read_sizes)(inputs, given)
            require_met(() if fits else blueprint.requirements, sizes)
            is_vast = max(sized_shape(blueprint.counts, sizes), default=0) > MAX_ELEMENTS
            if is_vast or min(sized_shape(blueprint.extents, sizes), default=1) < 1:
                self._require_defined(sizes)
        except ArgumentError as error:
            raise SizeError(*error.args) from None
        if not fits:
            raise SizeError("at these sizes the model needs more memory than can be addressed")
        return sizes
