"""A model that keeps its state from one call to the next, as a decoder does its cache."""

from __future__ import annotations

import contextlib
import numbers
import threading
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from registry.errors import ArgumentError
from tuner.runtime.device import Device
from tuner.runtime.memory import Array
from tuner.runtime.program import Argument
from tuner.serving.cache import Cache
from tuner.serving.entry import for_user
from tuner.serving.executor import Executor, SizeError
from tuner.serving.inputs import among, checked_inputs, named_sizes
from tuner.serving.phases import BEAMS_INPUT, beams_input, is_shared
from tuner.serving.positions import Positions
from tuner.serving.rows import Order, beams_in, checked_order, order_for, reordered
from tuner.serving.state import Phase, State, checked_dims, initial, states_of

_LEAST_ROOM = 128

_Values = dict[str, Any]


class Session:
    """`session(inputs)` takes and returns all but the state. A call that fails changes nothing,
    except perhaps in a cache of fixed length.

    It serves one call at a time; a model may have any number of sessions at once.
    """

    def __init__(
        self,
        device: Device,
        later: Phase,
        first: Phase | None = None,
        state: Mapping[str, str] | None = None,
        dims: Mapping[str, int] | None = None,
    ) -> None:
        """Without a `first` phase, the `later` one starts from empty state."""
        self._device, self._later, self._first = device, later, first
        self._states = states = states_of(later, first, state)
        self._dims = checked_dims({} if dims is None else dims, states.values())
        self._fed = {name: x.present for name, x in states.items() if x.present is not None}
        self._updated = {
            self._fed[name]: name for name, x in states.items() if x.kind == "is updated"
        }
        grows = later.executor and any(x.kind == "grows" for x in states.values())
        self._growths = later.executor.blueprint.growths if later.executor and grows else ()
        self._inputs = both = {**(first.inputs if first else {}), **later.inputs}
        self._taken = {name: x for name, x in both.items() if name not in (*self._fed, BEAMS_INPUT)}
        kept = {name: x.past for name, x in states.items() if x.kind == "is kept"}
        self._positions = Positions.of(self._taken, kept)
        self._lock = threading.Lock()
        self.reset()

    def reset(self) -> None:
        """Start again: the state is empty, or zeros where its size is fixed."""
        with self._lock:
            self._has_started = False
            self._arrays: _Values = {}  # All state that is not in the cache
            self._cache: Cache | None = None
            self._mask: Array | None = np.empty((0, 0), bool)
            # The row of the first call that each row comes from. Empty while each is its own.
            self._sources: list[int] = []
            self._beams = 1

    def __call__(
        self, inputs: Mapping[str, object], /, *, out: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        with self._lock:
            given, mask = self._completed(phase := self._phase, inputs)
            if out is not None:
                among([name for name in phase.outputs if name not in self._fed.values()], out)
            results = (
                self._step(given, out) if self._has_started else self._start(phase, given, out)
            )
            self._has_started, self._mask = True, mask
            return results

    def reorder(self, rows: Sequence[int] | Array, *, length: int | None = None) -> None:
        """From now on, row `n` continues what was row `rows[n]`. Rows may be repeated or left out.

        With `length`, caches of fixed length are taken to be filled no further than that.
        """
        with self._lock:
            order = checked_order(rows, count := self._count_rows())
            if length is not None and not (isinstance(length, numbers.Integral) and length >= 0):
                raise ArgumentError(f"length must be a whole number from 0 up, not {length!r}")
            states = [x for x in self._states.values() if x.rows is not None]
            if len(order) != count and any(
                isinstance(x.past.shape[x.rows or 0], int) for x in states
            ):
                raise ArgumentError(f"the model's batch is fixed at {count}, so give {count} rows")
            if order == list(range(count)):
                return
            self._reorder_kept([x for x in states if x.kind == "is kept"], order, count)
            self._reorder_cache(order)
            for state in (x for x in states if x.kind != "is kept" and x.past.name in self._arrays):
                self._reorder_array(state, order, length)
            if self._mask is not None and len(self._mask):
                self._mask = self._mask[order]

    def sample(self, inputs: Mapping[str, object], /) -> dict[str, Array]:
        """A copy of all that the model would get if the session were now called with these: one of
        the `samples` for tuning."""
        with self._lock:
            given = self._checked(self._phase, self._completed(self._phase, inputs)[0])
            state = self._arrays if self._has_started else self._initial(given)
            whole = state | (self._cache.arrays() if self._cache else {}) | given
            found = {name: np.array(self._on_host(name, x)) for name, x in whole.items()}
            for name in (x for x in self._arrays if is_shared(self._later.inputs[x])):
                found[name] = np.repeat(found[name], self._beams, 0)
            return {name: x for name, x in found.items() if name != BEAMS_INPUT}

    def __repr__(self) -> str:
        return f"<Session of {len(self._fed)} states, which takes {', '.join(self._taken)}>"

    def __reduce__(self) -> NoReturn:
        raise ArgumentError("a session belongs to its process and cannot be pickled or copied")

    @property
    def _phase(self) -> Phase:
        return self._later if self._has_started else self._first or self._later

    def _completed(self, phase: Phase, inputs: object) -> tuple[_Values, Array | None]:
        """The caller's inputs that the phase reads, with masks and positions; and the new mask."""
        if not isinstance(inputs, Mapping) or not inputs.keys() <= self._taken.keys():
            checked_inputs(self._taken, inputs, self._device, "session")  # It says what is wrong.
        assert isinstance(inputs, Mapping)
        made, mask = (
            self._positions.completed(inputs, self._mask) if self._positions else ({}, None)
        )
        return {name: x for name, x in {**inputs, **made}.items() if name in phase.inputs}, mask

    def _checked(self, phase: Phase, given: _Values) -> _Values:
        """What the session has kept need not be given again."""
        wanted = (x for x in phase.inputs if x in given or x not in self._arrays)
        taken = {name: phase.inputs[name] for name in wanted if name in self._taken}
        return for_user(checked_inputs(taken, given, self._device, "session"))

    def _initial(self, given: _Values) -> _Values:
        if self._first:
            return {}
        shapes = [tuple(x.shape) for x in given.values()]
        sizes = named_sizes([self._later.inputs[name] for name in given], shapes) | self._dims
        return initial(self._states.values(), self._later, sizes)

    def _start(self, phase: Phase, given: _Values, out: Mapping[str, Any] | None) -> _Values:
        given = self._checked(phase, given)
        if phase is self._later:
            results = self._advance(given, self._initial(given), out)
        else:
            results = self._unstated(phase.run(given, out))
        for name in self._states.keys() - self._fed.keys():
            self._arrays[name] = np.array(self._on_host(name, given[name]))
        if BEAMS_INPUT in self._later.inputs:
            self._arrays[BEAMS_INPUT] = beams_input(1)
        return results

    def _step(self, given: _Values, out: Mapping[str, Any] | None) -> _Values:
        if self._cache and not self._updated:
            results = self._cache.entry.quickly(self._arrays | given, out)
            if results is not None:
                return self._unstated(results)
        return self._advance(self._checked(self._later, given), self._arrays, out)

    def _advance(self, given: _Values, state: _Values, out: Mapping[str, Any] | None) -> _Values:
        given, cache = state | given, self._cache
        if self._updated:
            out = {**(out or {}), **{present: state[x] for present, x in self._updated.items()}}
        if self._later.executor and self._growths:
            with contextlib.suppress(SizeError):  # The model may have another program for them.
                results, self._cache = self._in_place(self._later.executor, given, out)
                for growth in self._growths:
                    self._arrays.pop(growth.past, None)
                return self._unstated(results)
        try:
            results = self._later.run(given | (cache.arrays() if cache else {}), out)
        except SizeError as error:
            advice = ". If the session holds state of other sizes: reset() starts afresh"
            raise ArgumentError(f"{error}{advice * self._has_started}") from None
        self._cache = None
        return self._unstated(results)

    def _unstated(self, results: _Values) -> _Values:
        """Without those that are state, which the session takes."""
        made = {past: present for past, present in self._fed.items() if present in results}
        if not made:
            return results
        self._arrays |= {past: results[present] for past, present in made.items()}
        return {name: x for name, x in results.items() if name not in made.values()}

    def _in_place(self, executor: Executor, given: _Values, out: object) -> tuple[_Values, Cache]:
        cache, plan, inputs = self._cache, executor.plan, self._later.inputs
        if cache and (results := cache.entry.quickly(given, out)) is not None:
            return results, cache
        arrays = checked_inputs({name: inputs[name] for name in given}, given, self._device)
        shapes = {name: x.shape for name, x in arrays.items()} | (cache.shapes if cache else {})
        frame = executor.sized(plan.frame, shapes)
        needed = max(int(frame[plan.outputs[x.present].shape][x.axis]) for x in self._growths)
        if not cache or needed > cache.room:
            pasts = (x.past for x in self._growths)
            held = cache.arrays() if cache else {x: self._on_host(x, given[x]) for x in pasts}
            cache = Cache(executor, self._growths, held, max(needed * 3 // 2, _LEAST_ROOM))
        entry, taken = cache.entry, {name: arrays[name] for name in cache.entry.inputs}
        return entry.run(executor.sized(entry.frame, shapes), taken, out, waits=True), cache

    def _on_host(self, name: str, value: Any) -> Array:
        argument = Argument(name, tuple(value.shape), self._inputs[name].dtype)
        return np.asarray(self._device.on_host(value, argument))

    def _count_rows(self) -> int:
        if not self._has_started:
            raise ArgumentError("the session has no rows to reorder before its first call")
        for name, x in self._states.items():
            if x.rows is not None and x.kind != "is kept":
                if self._cache and x.kind == "grows":
                    return self._cache.shape_of(name)[x.rows]
                return int(self._arrays[name].shape[x.rows])
        raise ArgumentError("the state has no rows: none of its first axes is one of an input's")

    def _reorder_kept(self, states: Sequence[State], order: Order, count: int) -> None:
        """All rows from one source have the same, so it moves only where a row's source changes."""
        old = self._sources or list(range(count))
        self._sources = new = [old[row] for row in order]
        if new == old:
            return
        before = self._beams
        # If the caller brings a part of what could be shared, that has a row for each beam.
        if BEAMS_INPUT in self._arrays and not any(map(is_shared, self._taken.values())):
            self._beams = beams_in(new)
            self._arrays[BEAMS_INPUT] = beams_input(self._beams)
        for state in states:
            steps = (self._beams, before) if is_shared(state.past) else (1, 1)
            self._reorder_array(state, order_for(new[:: steps[0]], old[:: steps[1]]))

    def _reorder_cache(self, order: Order) -> None:
        if (cache := self._cache) is None:
            return
        if cache.can_hold(len(order)) and all(
            self._states[x.past].rows == 0 for x in self._growths
        ):
            cache.reorder(order)
        else:  # The next call makes another.
            self._arrays, self._cache = self._arrays | cache.arrays(), None

    def _reorder_array(self, state: State, order: Order, length: int | None = None) -> None:
        name, axis = state.past.name, state.rows or 0
        array = self._on_host(name, self._arrays[name])
        # An output that feeds two inputs is one array, which must not be reordered twice.
        is_own = state.present is None or list(self._fed.values()).count(state.present) == 1
        if state.kind in ("is kept", "is updated") and is_own:
            used = (*[slice(None)] * state.places, slice(length)) if state.places else ()
            self._arrays[name] = reordered(array, axis, order, used)
        else:
            self._arrays[name] = np.take(array, order, axis)
