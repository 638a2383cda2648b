"""A model that keeps its state from one call to the next, as a decoder does its cache."""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from registry.errors import ArgumentError
from registry.workload.scalar.index import Extent, as_index
from registry.workload.scalar.printing import format_type
from tuner.runtime.device import Device
from tuner.runtime.memory import Array, Operand
from tuner.runtime.program import DEVICE_ALIGNMENT, Argument, sized_shape
from tuner.serving.blueprint import Growth
from tuner.serving.entry import Entry, for_user
from tuner.serving.executor import Executor, SizeError
from tuner.serving.inputs import among, checked_inputs, named_sizes

_PAST, _PRESENT = "past_key_values.", "present."
_LEAST_ROOM = 128

_Values = dict[str, Any]


class Session:
    """`session(inputs)` takes and returns all but the state. A call that fails changes nothing.

    It serves one call at a time; a model may have any number of sessions at once.
    """

    def __init__(
        self,
        run: Callable[[_Values, Any], _Values],
        inputs: Sequence[Argument],
        outputs: Mapping[str, Argument | None],
        state: Mapping[str, str] | None,
        device: Device,
        executor: Executor | None = None,
    ) -> None:
        """`run` takes all inputs and `out`, and waits for the device, since the next call may come
        on another stream. An output that is None has no known type. With an `executor`, state that
        grows does so in place; all other state is copied."""
        self._run, self._device, self._executor = run, device, executor
        self._inputs, self._outputs = {x.name: x for x in inputs}, outputs
        self._pairs = pairs = _pairs(self._inputs, outputs, state)
        self._taken = {x.name: x for x in inputs if x.name not in pairs}
        self._returned = [name for name in outputs if name not in pairs.values()]
        # All that grows is compiled with the same room, so either all or none of it stays in place.
        growths, fed = executor.blueprint.growths if executor else (), list(pairs.values())
        stays = all(pairs.get(x.past) == x.present and fed.count(x.present) == 1 for x in growths)
        self._growths = growths if stays else ()
        self._lock = threading.Lock()
        self.reset()

    def reset(self) -> None:
        """Start again: the state is empty, or zeros where its size is fixed."""
        with self._lock:
            self._arrays: _Values = {}
            self._cache: _Cache | None = None

    def __call__(
        self, inputs: Mapping[str, object], /, *, out: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        with self._lock:
            cache, state = self._cache, self._arrays
            if cache and not state and (results := cache.entry.quickly(inputs, out)) is not None:
                return results
            given = checked_inputs(self._taken, inputs, self._device, "session")
            among(self._returned, {} if out is None else out)
            if not (state or cache):
                state = dict(_initial(self._inputs, self._outputs, self._pairs, given))
            results, self._cache = self._step(for_user(given) | state, out)
            self._arrays = {a: results[b] for a, b in self._pairs.items() if b in results}
            return {name: results[name] for name in self._returned}

    def __repr__(self) -> str:
        return f"<Session of {len(self._pairs)} states, which takes {', '.join(self._taken)}>"

    def __reduce__(self) -> NoReturn:
        raise ArgumentError("a session belongs to its process and cannot be pickled or copied")

    def _step(self, given: _Values, out: object) -> tuple[_Values, _Cache | None]:
        """The outputs, but for those that are then in the cache."""
        cache = self._cache
        if self._executor and self._growths:
            with contextlib.suppress(SizeError):  # The model may have another program for them.
                return self._in_place(self._executor, given, out)
        try:
            return self._run(given | (cache.arrays() if cache else {}), out), None
        except SizeError as error:
            advice = ". If the session holds state of other sizes: reset() starts afresh"
            raise ArgumentError(f"{error}{advice if cache or self._arrays else ''}") from None

    def _in_place(self, executor: Executor, given: _Values, out: object) -> tuple[_Values, _Cache]:
        cache, plan = self._cache, executor.plan
        if cache and (results := cache.entry.quickly(given, out)) is not None:
            return results, cache
        arrays = checked_inputs({name: self._inputs[name] for name in given}, given, self._device)
        shapes = {name: x.shape for name, x in arrays.items()} | (cache.shapes if cache else {})
        frame = executor.sized(plan.frame, shapes)
        needed = max(int(frame[plan.outputs[x.present].shape][x.axis]) for x in self._growths)
        if not cache or needed > cache.room:
            pasts = (
                Argument(x.past, shapes[x.past], self._inputs[x.past].dtype) for x in self._growths
            )
            held = (
                cache.arrays()
                if cache
                else {x.name: np.asarray(self._device.on_host(given[x.name], x)) for x in pasts}
            )
            cache = _Cache(executor, self._growths, held, max(needed * 3 // 2, _LEAST_ROOM))
        entry, taken = cache.entry, {name: arrays[name] for name in cache.entry.inputs}
        return entry.run(executor.sized(entry.frame, shapes), taken, out, waits=True), cache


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
        self.room, self.entry, plan = room, Entry(executor, growths), executor.plan
        self._pasts, frame = {x.past: plan.inputs[x.past] for x in growths}, self.entry.frame
        self._wholes = [
            Argument(x.past, (*a.shape[: x.axis], room, *a.shape[x.axis + 1 :]), a.dtype.name)
            for x in growths
            for a in [arrays[x.past]]
        ]
        sizes = (x.nbytes + -x.nbytes % DEVICE_ALIGNMENT for x in self._wholes)
        *self._starts, self._size = itertools.accumulate(sizes, initial=0)
        self._buffer, frame[plan.room] = executor.device.allocate(self._size), room
        for x, start in zip(growths, self._starts, strict=True):
            past, present = self._pasts[x.past], plan.outputs[x.present]
            frame[past.shape] = arrays[x.past].shape
            frame[[past.address, present.address]] = self._buffer.address + start
        if any(array.size for array in arrays.values()):
            block = np.zeros(self._size, np.uint8)
            for name, view in self._views(block).items():
                view[...] = arrays[name]
            self._buffer.write(block)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tuple(self.entry.frame[x.shape].tolist()) for name, x in self._pasts.items()}

    def arrays(self) -> dict[str, Array]:
        self._buffer.read(block := np.empty(self._size, np.uint8))
        return self._views(block)

    def _views(self, block: Array) -> dict[str, Array]:
        shapes = self.shapes
        return {
            x.name: np.ndarray(x.shape, x.dtype, block.data, start)[*map(slice, shapes[x.name])]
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
