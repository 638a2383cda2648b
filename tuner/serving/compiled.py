"""A compiled model, as its user calls it."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, NoReturn

import numpy as np

from registry.errors import ArgumentError
from tuner.runtime.memory import Operand
from tuner.serving.executor import Executor, Ready, for_user
from tuner.serving.inputs import Shapes, checked_inputs
from tuner.serving.session import Session

if TYPE_CHECKING:
    from registry.dispatch import Resolution
    from tuner.build.origin import Origin
    from tuner.graph.model import LayerKey, Model
    from tuner.kernel.selection import Selection


class Elsewhere(NamedTuple):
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
    resolution: Resolution | Elsewhere


def require_runs(runs: object) -> None:
    if not isinstance(runs, int) or runs < 1:
        raise ArgumentError(f"runs must be a whole number from 1 up, not {runs!r}")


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

    def __call__(
        self, inputs: Mapping[str, object], /, *, out: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        """Outputs that `out` does not have by name are new arrays, on the GPU if an input is."""
        given = checked_inputs(self._executor.inputs, inputs, self._executor.backend)
        model, ready = self._ready(given)
        executor, places = model._executor, model._executor.output_places
        if out is None:
            return for_user(executor.run(ready, given, places, {}))
        views = executor.checked_out(ready, given, places, out)
        return for_user(executor.run(ready, given, places, views)) | dict(out)

    @property
    def model(self) -> Model:
        return self._origin().model

    @property
    def selections(self) -> Mapping[LayerKey, Selection]:
        return self._origin().selections

    def session(self, state: Mapping[str, str] | None = None) -> Session:
        """A function that feeds outputs back as inputs. `state` has the output for each such input;
        by default, that is `present.X` for `past_key_values.X`."""
        return Session(self._executor, state, self._other_executor)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file, from which `tuner.load` makes this function again."""
        from tuner.build.saving import save  # A loaded model is spared the compiler.

        save(path, self._executor, self._origin())

    def profile(self, inputs: Mapping[str, object], /, *, runs: int = 10) -> list[LayerTime]:
        """Each layer's median time: on a CPU within whole runs, on a GPU repeated alone."""
        require_runs(runs)
        given = checked_inputs(self._executor.inputs, inputs, self._executor.backend)
        model, ready = self._ready(given)
        times = np.median(model._executor.times(ready, given, runs), axis=0).tolist()
        origin = model._origin()
        answers = {
            key: each.resolution_for(ready.plan.sizes) for key, each in origin.selections.items()
        }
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

    def _ready(self, given: Mapping[str, Operand]) -> tuple[CompiledModel, Ready]:
        """What runs these inputs: this model, or else another in its place."""
        shapes = tuple([array.shape for array in given.values()])
        try:
            return self, self._executor.ready(shapes)
        except ArgumentError:
            if other := self._special(shapes):
                return other, other._executor.ready(shapes)
            raise

    def _other_executor(self, shapes: Shapes) -> Executor | None:
        return other._executor if (other := self._special(shapes)) else None
