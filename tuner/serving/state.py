"""What a session carries from call to call, as a table that follows from the model."""

from __future__ import annotations

import base64
import numbers
from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from registry.errors import ArgumentError
from registry.workload.scalar.index import Extent, Var, as_index
from registry.workload.scalar.printing import format_type
from tuner.runtime.memory import Array
from tuner.runtime.program import Argument, Sizes, sized_shape
from tuner.serving.executor import Executor
from tuner.serving.phases import BEAMS_INPUT, PAST, PRESENT, SOURCES, present_of

_ENCODERS = "encoder_"  # Starts the names of the inputs that hold for a whole session.


class Phase(NamedTuple):
    """`run` takes all inputs and `out`, and waits for the device, since the next call may come on
    another stream. An output that is None has no known type. Without an `executor`, all state is
    copied. `initial` has the state that does not start from zeros, each `as_text`."""

    run: Callable[[dict[str, Any], Any], dict[str, Any]]
    inputs: Mapping[str, Argument]
    outputs: Mapping[str, Argument | None]
    executor: Executor | None = None
    initial: Mapping[str, str] = {}


class State(NamedTuple):
    """An input that the session feeds, from the output `present`. From call to call, it

        grows        in place, at the end of an axis
        is updated   in place, at some indices
        is replaced  by a new array
        is kept      as the first call made it, or as it was given if there is no `present`

    `rows` is the axis of the batch, if it has one, and `places` that along which it is updated.
    """

    past: Argument
    present: str | None
    kind: Literal["grows", "is updated", "is replaced", "is kept"]
    rows: int | None
    places: int | None = None


def states_of(later: Phase, first: Phase | None, state: object) -> dict[str, State]:
    """By the names of the inputs. `state` is the user's."""
    outputs = {**(first.outputs if first else {}), **later.outputs}
    pairs: dict[str, str | None] = {**_pairs(later.inputs, outputs, state)}
    fed = list(pairs.values())
    for name in later.inputs.keys() - pairs.keys():
        if name.startswith(_ENCODERS) and (first is None or name in first.inputs):
            pairs[name] = None
    blueprint = later.executor and later.executor.blueprint
    # All that grows is compiled with the same room, so either all or none of it stays in place.
    growths = blueprint.growths if blueprint else ()
    stays = all(pairs.get(x.past) == x.present and fed.count(x.present) == 1 for x in growths)
    growing = {x.past for x in growths if stays}
    overwrites = blueprint.overwrites if blueprint else {}
    changing = [later.inputs[name] for name, x in pairs.items() if x in later.outputs]
    taken = [x for name, x in later.inputs.items() if name not in (*pairs, BEAMS_INPUT)]
    batch = _batch(changing, taken)

    def described(past: Argument, present: str | None) -> State:
        outer = [batch if size == SOURCES.index else size for size in past.shape[:2]]
        rows = outer.index(batch) if batch in outer else None
        if present is None or present not in later.outputs:
            return State(past, present, "is kept", rows)
        if (own := overwrites.get(present)) and own.past == past.name and fed.count(present) == 1:
            return State(past, present, "is updated", rows, own.axis)
        return State(past, present, "grows" if past.name in growing else "is replaced", rows)

    return {name: described(x, pairs[name]) for name, x in later.inputs.items() if name in pairs}


def initial(states: Collection[State], phase: Phase, sizes: Sizes) -> dict[str, Array]:
    arrays = {
        x.past.name: np.zeros(sized_shape(first_shape(x, phase, sizes), sizes), x.past.dtype)
        for x in states
        if x.present is not None
    }
    for name in arrays.keys() & phase.initial.keys():
        arrays[name].flat[:] = np.frombuffer(
            base64.b64decode(phase.initial[name]), arrays[name].dtype
        )
    return arrays


def first_shape(state: State, phase: Phase, told: Collection[str]) -> tuple[Extent, ...]:
    """An axis is empty if its length changes with each call, or has a dimension not `told`."""

    def first(size: Extent, then: Extent) -> Extent:
        # An external step gives its results new dimensions, which say nothing of a change.
        changes = size != then and all(_has(phase, var) for var in as_index(then).vars)
        is_told = not changes and all(var.name in told for var in as_index(size).vars)
        return size if is_told or isinstance(size, int) else 0

    then = phase.outputs.get(state.present or "") or state.past
    return tuple(map(first, state.past.shape, then.shape))


def _has(phase: Phase, dimension: Var) -> bool:
    return any(dimension in as_index(n).vars for x in phase.inputs.values() for n in x.shape)


def as_text(array: Array) -> str:
    return base64.b64encode(array.tobytes()).decode()


def checked_dims(dims: object, states: Collection[State]) -> dict[str, int]:
    known = {var.name for x in states for size in x.past.shape for var in as_index(size).vars}
    if not isinstance(dims, Mapping):
        raise ArgumentError(
            f"dims maps names to sizes, as in {{'length': 256}}; it is not {dims!r}"
        )
    for name, size in dims.items():
        if name not in known:
            has = ", ".join(sorted(known)) or "none"
            raise ArgumentError(f"the state has no dimension {name!r}. It has: {has}.")
        if isinstance(size, bool) or not isinstance(size, numbers.Integral) or int(size) < 0:
            raise ArgumentError(f"{name} must be one whole number from 0 up, not {size!r}")
    return {name: int(size) for name, size in dims.items()}


def _batch(states: Collection[Argument], taken: Collection[Argument]) -> Extent | None:
    """The first size of the state that the other inputs have too. A recurrent network's state has
    its directions before that, so 1 is the last resort."""
    shape = max((x.shape for x in states), key=len, default=())
    outer = [size for size in shape[:-1][:2] or shape if any(size in x.shape[:2] for x in taken)]
    return min(outer, key=lambda size: size == 1, default=None)


def _pairs(
    inputs: Mapping[str, Argument], outputs: Mapping[str, Argument | None], state: object
) -> dict[str, str]:
    example = "state={'input name': 'output name'}"
    if state is None and not (
        state := {x: present_of(x) for x in inputs if present_of(x) in outputs}
    ):
        raise ArgumentError(
            f"the model has no input '{PAST}X' with an output '{PRESENT}X': "
            f"say which output feeds which input, as in {example}"
        )
    if not isinstance(state, Mapping):
        raise ArgumentError(f"give the state as {example}, not as a {type(state).__name__}")
    for past, present in state.items():
        for name, side, known in ((past, "input", inputs), (present, "output", outputs)):
            if not isinstance(name, str) or name not in known:
                raise ArgumentError(f"there is no {side} {name!r}: there are {', '.join(known)}")
        a, b = inputs[past], outputs[present] or inputs[past]
        sizes = zip(a.shape, b.shape, strict=False)
        differs = any(isinstance(n, int) and isinstance(m, int) and n != m for n, m in sizes)
        if differs or (a.dtype, len(a.shape)) != (b.dtype, len(b.shape)):
            raise ArgumentError(
                f"output {present!r} is {format_type(b.dtype, b.shape)}, so it cannot feed "
                f"input {past!r}, which is {format_type(a.dtype, a.shape)}"
            )
    return dict(state)
