"""A model that keeps its state from one call to the next, as a decoder does its cache."""

from __future__ import annotations

import itertools
import math
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from registry.errors import ArgumentError
from registry.workload.scalar.index import Extent, as_index
from registry.workload.scalar.printing import format_type
from tuner.backends.protocol import Backend
from tuner.runtime.arguments import plain
from tuner.runtime.memory import Array, DeviceArray, Operand
from tuner.runtime.program import Argument, sized_shape
from tuner.serving.blueprint import Growth
from tuner.serving.executor import Executor, Ready, Resident, for_user
from tuner.serving.inputs import Shapes, checked_inputs, named_sizes
from tuner.serving.plan import ALIGNMENT

_PAST, _PRESENT = "past_key_values.", "present."
_LEAST_ROOM = 128


class Session:
    """`session(inputs)` takes and returns all but the state. A call that fails changes nothing.

    It serves one call at a time; a model may have any number of sessions at once.
    """

    def __init__(
        self,
        executor: Executor,
        state: Mapping[str, str] | None,
        other: Callable[[Shapes], Executor | None],
    ) -> None:
        """`other` finds an executor for valid shapes that this one does not take."""
        self._executor, self._other = executor, other
        self._outputs = {x.name: x for x in executor.blueprint.planner.outputs}
        self._pairs = pairs = _pairs(executor.inputs, self._outputs, state)
        self._taken = {name: x for name, x in executor.inputs.items() if name not in pairs}
        self._returned = [name for name in self._outputs if name not in pairs.values()]
        # All that grows is compiled with the same room, so either all or none of it stays in place.
        growths, fed = executor.blueprint.growths, list(pairs.values())
        stays = all(pairs.get(x.past) == x.present and fed.count(x.present) == 1 for x in growths)
        self._growths = growths if stays else ()
        self._lock = threading.Lock()
        self.reset()

    def reset(self) -> None:
        """Start again: the state is empty, or zeros where its size is fixed."""
        with self._lock:
            self._arrays: dict[str, Operand] = {}
            self._cache: _Cache | None = None

    def __call__(
        self, inputs: Mapping[str, object], /, *, out: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        executor = self._executor
        given = checked_inputs(self._taken, inputs, executor.backend, "session")
        with self._lock:
            cache = self._cache
            fresh = not (self._arrays or cache)
            given |= (
                _initial(executor.inputs, self._outputs, self._pairs, given)
                if fresh
                else self._arrays
            )
            known = {name: x.shape for name, x in given.items()} | (cache.shapes if cache else {})
            shapes = tuple([known[name] for name in executor.inputs])
            try:
                ready = executor.ready(
                    shapes, (cache.room if cache else 0) if self._growths else None
                )
            except ArgumentError as error:
                if (other := self._other(shapes)) is None:
                    advice = "the session holds state of other sizes: reset() starts afresh"
                    raise (
                        ArgumentError(f"{error}. If {advice}") if cache or self._arrays else error
                    ) from None
                given |= {name: plain(x) for name, x in cache.arrays().items()} if cache else {}
                return self._step(other, other.ready(shapes), given, out, None)
            if self._growths:
                sizes = zip(self._outputs, ready.plan.outputs, strict=True)
                cache = self._with_room(given, dict(sizes))
                ready = executor.ready(shapes, cache.room)
            return self._step(executor, ready, given, out, cache)

    def __repr__(self) -> str:
        return f"<Session of {len(self._pairs)} states, for {self._executor.blueprint.title}>"

    def __reduce__(self) -> NoReturn:
        raise ArgumentError("a session belongs to its process and cannot be pickled or copied")

    def _step(
        self,
        executor: Executor,
        ready: Ready,
        given: Mapping[str, Operand],
        out: Mapping[str, Any] | None,
        cache: _Cache | None,
    ) -> dict[str, Any]:
        """It waits for the device, since the next call may come on another stream."""
        places = executor.output_places
        returned = {name: places[name] for name in self._returned}
        views = {} if out is None else executor.checked_out(ready, given, returned, out)
        pairs = {a: b for a, b in self._pairs.items() if not cache or a not in cache.shapes}
        wanted = returned | {name: places[name] for name in pairs.values()}
        results = executor.run(
            ready, given, wanted, views, cache.resident() if cache else None, waits=True
        )
        self._arrays = {past: results[present] for past, present in pairs.items()}
        if cache:
            shapes = dict(zip(self._outputs, ready.plan.outputs, strict=True))
            cache.shapes = {x.past: shapes[x.present] for x in self._growths}
        self._cache = cache
        return for_user({name: results[name] for name in returned}) | dict(out or {})

    def _with_room(
        self, given: dict[str, Operand], shapes: Mapping[str, tuple[int, ...]]
    ) -> _Cache:
        """A cache that can hold outputs of these shapes. It takes over what grows in `given`."""
        needed = max(shapes[x.present][x.axis] for x in self._growths)
        if self._cache and needed <= self._cache.room:
            return self._cache
        held = (
            self._cache.arrays()
            if self._cache
            else {x.past: self._on_host(x.past, given.pop(x.past)) for x in self._growths}
        )
        return _Cache(self._executor, self._growths, held, max(needed * 3 // 2, _LEAST_ROOM))

    def _on_host(self, name: str, array: Operand) -> Array:
        if not isinstance(array, DeviceArray):
            return array
        argument = Argument(name, array.shape, array.dtype)
        return np.asarray(self._executor.backend.on_host(array.owner, argument))


class LoopingSession:
    """A session over any function of named arrays. Its state is copied rather than grown.

    An output that is None has no known type.
    """

    def __init__(
        self,
        run: Callable[..., dict[str, Any]],
        inputs: Sequence[Argument],
        outputs: Mapping[str, Argument | None],
        state: Mapping[str, str] | None,
        backend: Backend,
    ) -> None:
        self._run, self._backend, self._lock = run, backend, threading.Lock()
        self._inputs, self._outputs = {x.name: x for x in inputs}, outputs
        self._pairs = _pairs(self._inputs, self._outputs, state)
        self._taken = {x.name: x for x in inputs if x.name not in self._pairs}
        self.reset()

    def reset(self) -> None:
        self._arrays: Mapping[str, Any] = {}

    def __call__(
        self, inputs: Mapping[str, object], /, *, out: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        given = checked_inputs(self._taken, inputs, self._backend, "session")
        with self._lock:
            state = self._arrays or _initial(self._inputs, self._outputs, self._pairs, given)
            results = self._run({**inputs, **state}, out=out)
            self._arrays = {past: results[present] for past, present in self._pairs.items()}
        return {name: x for name, x in results.items() if name not in self._pairs.values()}


def _initial(
    inputs: Mapping[str, Argument],
    outputs: Mapping[str, Argument | None],
    pairs: Mapping[str, str],
    given: Mapping[str, Operand],
) -> Mapping[str, Operand]:
    """An axis is empty if its length changes with each call, or if no input tells it."""
    shapes = tuple(x.shape for x in given.values())
    sizes, arrays = named_sizes([inputs[name] for name in given], shapes), {}
    declared = {var for x in inputs.values() for size in x.shape for var in as_index(size).vars}

    def first(size: Extent, then: Extent) -> Extent:
        # An external step gives its results new dimensions, which say nothing of a change.
        changes = size != then and declared.issuperset(as_index(then).vars)
        is_told = not changes and all(var.name in sizes for var in as_index(size).vars)
        return size if is_told or isinstance(size, int) else 0

    for past, present in pairs.items():
        x = inputs[past]
        shape = tuple(map(first, x.shape, (outputs[present] or x).shape))
        arrays[past] = np.zeros(sized_shape(shape, sizes), x.dtype)
    return arrays


class _Cache:
    """The states that grow, in one block of the back end's memory. Each has the length `room` on
    its axis, and `shapes` says how much of that is filled."""

    def __init__(
        self, executor: Executor, growths: Sequence[Growth], arrays: Mapping[str, Array], room: int
    ) -> None:
        self.room, self._growths = room, growths
        self.shapes = {name: array.shape for name, array in arrays.items()}
        self._wholes = [
            Argument(x.past, (*a.shape[: x.axis], room, *a.shape[x.axis + 1 :]), a.dtype.name)
            for x in growths
            for a in [arrays[x.past]]
        ]
        sizes = (x.nbytes + -x.nbytes % ALIGNMENT for x in self._wholes)
        *self._starts, self._size = itertools.accumulate(sizes, initial=0)
        self._buffer = executor.backend.allocate(self._size)
        if any(array.size for array in arrays.values()):
            block = np.zeros(self._size, np.uint8)
            for name, view in self._views(block).items():
                view[...] = arrays[name]
            self._buffer.write(block)
        self._places = np.array(
            [executor.input_places[x.past] for x in growths]
            + [executor.output_places[x.present] for x in growths]
            + [x.append.places[-1] for x in growths]
        )
        self._addresses = np.array(self._starts, np.int64) + self._buffer.address
        self._strides = np.array(
            [
                math.prod(w.shape[x.axis + 1 :]) * arrays[x.past].itemsize
                for x, w in zip(growths, self._wholes, strict=True)
            ]
        )

    def resident(self) -> Resident:
        ends = self._addresses + self._strides * [
            self.shapes[x.past][x.axis] for x in self._growths
        ]
        return Resident(self._places, np.concatenate([self._addresses, self._addresses, ends]))

    def arrays(self) -> dict[str, Array]:
        self._buffer.read(block := np.empty(self._size, np.uint8))
        return self._views(block)

    def _views(self, block: Array) -> dict[str, Array]:
        return {
            x.name: np.ndarray(x.shape, x.dtype, block.data, start)[
                *map(slice, self.shapes[x.name])
            ]
            for x, start in zip(self._wholes, self._starts, strict=True)
        }


def _pairs(
    inputs: Mapping[str, Argument],
    outputs: Mapping[str, Argument | None],
    state: Mapping[str, str] | None,
) -> dict[str, str]:
    example = "state={'input name': 'output name'}"
    if state is None:
        usual = {name: _PRESENT + name[len(_PAST) :] for name in inputs if name.startswith(_PAST)}
        if not (state := {past: present for past, present in usual.items() if present in outputs}):
            raise ArgumentError(
                f"the model has no input '{_PAST}X' with an output '{_PRESENT}X': "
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
