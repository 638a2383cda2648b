"""A compiled model, as its user calls it."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, NoReturn

import numpy as np

from registry.errors import ArgumentError
from registry.target import Target
from tuner.build.contents import Arguments, Contents
from tuner.runtime.device import Device
from tuner.runtime.memory import Array, Operand
from tuner.serving.containers import put_together, taken_apart
from tuner.serving.entry import Entry
from tuner.serving.executor import Executor, SizeError
from tuner.serving.inputs import Shapes, checked_inputs
from tuner.serving.session import Session
from tuner.serving.state import Phase

if TYPE_CHECKING:
    from registry.dispatch import Resolution
    from tuner.build.origin import Origin
    from tuner.build.served import ServedPlan
    from tuner.graph.model import LayerKey, Model
    from tuner.kernel.selection import Selection


class ExternalResolution(NamedTuple):
    """Stands for the resolution of external steps."""

    runtime: str
    reasons: tuple[str, ...]
    kind: Literal["external"] = "external"
    record: None = None

    def explain(self) -> str:
        return f"It runs in {self.runtime}. " + " ".join(f"{reason}." for reason in self.reasons)


class LayerTime(NamedTuple):
    """`resolution.kind` and `resolution.explain()` say where the layer's schedule came from."""

    name: str
    seconds: float
    resolution: Resolution | ExternalResolution


def require_runs(runs: object) -> None:
    if not isinstance(runs, int) or runs < 1:
        raise ArgumentError(f"runs must be a whole number from 1 up, not {runs!r}")


def _resolution(selection: Selection, sizes: Mapping[str, int]) -> Resolution:
    """A layer that did not run may have no definition at these sizes."""
    try:
        return selection.resolution_for(sizes)
    except ArgumentError:
        return selection.variants[0].origin.resolution


class CompiledModel:
    """Maps a dict of named inputs to a dict of named outputs. Many threads may call it at once."""

    def __init__(
        self,
        executor: Executor,
        origin: Callable[[], Origin],
        special: Callable[[Shapes], CompiledModel | None],
    ) -> None:
        """`special` finds another model for valid shapes that this one does not take."""
        self._executor, self._origin, self._special = executor, origin, special
        self._entry = Entry(executor)

    def __call__(
        self, inputs: Mapping[str, object], /, *, out: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        """Outputs that `out` does not have by name are new arrays, on the GPU if an input is.

        State is updated by giving an output the array of an input, as in
        `run({"cache": cache, ...}, out={"updated": cache})`. That is right for any pair of one
        size. Those in `overwrites` are written in place, so a call that fails may have changed
        them; the others cost a copy and a slower call.
        """
        results = self._entry.quickly(inputs, out)
        return self._run(inputs, out, waits=False) if results is None else results

    @property
    def overwrites(self) -> Mapping[str, str]:
        """For each output that is an input updated at some indices, and can be written in that
        input's own array: the input's name."""
        return self._executor.overwrites

    @property
    def executor(self) -> Executor:
        return self._executor

    @property
    def model(self) -> Model:
        return self._origin().model

    @property
    def plan(self) -> ServedPlan:
        return self._origin().plan()

    @property
    def selections(self) -> Mapping[LayerKey, Selection]:
        return self._origin().selections

    @property
    def phase(self) -> Phase:
        """What a session needs of it."""
        inputs, outputs = ({x.name: x for x in side} for side in self.arguments)
        return Phase(
            self._waiting, inputs, outputs, self._executor, self._executor.blueprint.initial
        )

    @property
    def device(self) -> Device:
        return self._executor.device

    @property
    def target(self) -> Target:
        return self._executor.target

    @property
    def arguments(self) -> Arguments:
        return self._executor.blueprint.buffers.inputs, self._executor.blueprint.buffers.outputs

    @property
    def contents(self) -> Contents:
        return Contents(((self._executor, self._origin()),), self.arguments)

    def limit_threads(self, count: int) -> None:
        """Let each call use at most so many, even if it was compiled for more."""
        self._executor.pipeline.limit_threads(count)

    def session(
        self, state: Mapping[str, str] | None = None, *, dims: Mapping[str, int] | None = None
    ) -> Session:
        """A function that feeds outputs back as inputs. `state` has the output for each such input;
        by default, that is `present.X` for `past_key_values.X`. `dims` has the sizes of the state
        that no input tells, such as the length of a cache that does not grow."""
        return Session(self.device, self.phase, None, state, dims)

    def save(
        self, path: str | os.PathLike[str], *, also: Sequence[Any] = (), format: str = "tunebook"
    ) -> None:
        """Write one file, from which `tuner.load` makes this function again; or in the format "c",
        a folder with a shared library. `also` has the same model, compiled for other targets."""
        from tuner.build.saving import save  # A loaded model is spared the compiler.

        save(path, self.contents, also, format)

    def sizes_for(self, inputs: Mapping[str, object]) -> dict[str, int]:
        """Of every dimension, those that come from data included. That takes a call."""
        model, frame, given = self._sized(inputs)
        model._entry.run(frame, given)
        return model._executor.sizes_in(frame)

    def profile(self, inputs: Mapping[str, object], /, *, runs: int = 10) -> list[LayerTime]:
        """Each layer's median time: on a CPU within whole runs, on a GPU repeated alone."""
        require_runs(runs)
        model, frame, given = self._sized(inputs)
        times = np.median(model._entry.times(frame, given, runs), axis=0).tolist()
        origin, sizes = model._origin(), model._executor.sizes_in(frame)
        answers = {key: _resolution(each, sizes) for key, each in origin.selections.items()}
        return [
            LayerTime(layer.name, seconds, answers[layer.key])
            for layer, seconds in zip(origin.model.layers, times, strict=True)
        ]

    def __repr__(self) -> str:
        return f"<Compiled{self._executor.blueprint.title}>"

    def __reduce__(self) -> NoReturn:
        raise ArgumentError(
            "a compiled model belongs to its process and cannot be pickled or copied: "
            "save it, and load it where it is needed"
        )

    def _waiting(self, inputs: Mapping[str, object], out: object) -> dict[str, Any]:
        return self._entry.quickly(inputs, out) or self._run(inputs, out, waits=True)

    def _run(self, inputs: object, out: object, waits: bool) -> dict[str, Any]:
        model, frame, given = self._sized(inputs)
        try:
            return put_together(model._entry.run(frame, given, out, waits))
        except SizeError:  # A region took for granted what these shapes do not bear out.
            other = self._special(tuple(x.shape for x in given.values()))
            if other is None or other is model or self.overwrites:
                raise
        return other._run(inputs, out, waits)

    def _sized(self, inputs: object) -> tuple[CompiledModel, Array, dict[str, Operand]]:
        """What runs these inputs, which may be another model in this one's place, and its frame."""
        inputs = taken_apart(self._entry.inputs, inputs)
        given = checked_inputs(self._entry.inputs, inputs, self._executor.device)
        shapes = {name: array.shape for name, array in given.items()}
        try:
            return self, self._executor.sized(self._entry.frame, shapes), given
        except SizeError:
            if other := self._special(tuple(shapes.values())):
                return other, other._executor.sized(other._entry.frame, shapes), given
            raise
