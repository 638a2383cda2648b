"""Checks and times a call of a user's function under each configuration, on copied arrays."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from registry.dispatch.custom import Config
from registry.errors import TuningError
from tuner.backends.protocol import Misbehaved
from tuner.custom import arrays
from tuner.measure.workers.timing import Contender, Timer, Timing
from tuner.reference.compare import mismatch
from tuner.runtime.memory import Array

# Of the largest result. A configuration may change the order of sums, in that type.
_TOLERANCES = {"float64": 1e-9, "float32": 1e-4, "float16": 1e-2, "bfloat16": 3e-2}


class Harness:
    """A call's outcome is what it returns and what it leaves in its arrays. Arrays that it only
    writes start as NaN, so that an answer left there from before cannot hide a gap."""

    def __init__(
        self,
        function: Callable[..., Any],
        reference: Callable[..., Any] | None,
        call: tuple[Sequence[Any], Mapping[str, Any]],
        default: Config,
        tolerance: float | None,
    ) -> None:
        self._function, self._call, self._tolerance = function, call, tolerance
        self._timer, self._outputs = Timer(time.monotonic), list[int]()
        self._before = [arrays.on_host(x) for x in _arrays_in(call)]
        judge = reference or functools.partial(function, **default)
        try:
            returned, after = self._answer = self._expected = self._outcome(judge)
        except Exception as error:
            who = "its reference" if reference else "its default configuration"
            raise TuningError(f"{who} fails on these arguments: {error!r}") from error
        # Until a configuration has passed, it is not known where this answer belongs.
        self._may_be_written = bool(reference and returned and not self._changed(after))
        if not self._may_be_written:
            self._find_outputs(judge, returned + after)

    def check(self, config: Config) -> None:
        """Raises `Misbehaved`, or whatever the function does."""
        function = functools.partial(self._function, **config)
        if self._may_be_written:
            self._expected = self._as_written_in_place(function)
        (returned, after), (results, arguments) = self._outcome(function), self._expected
        if len(returned) != len(results):
            raise Misbehaved(f"it gives {len(returned)} results in place of {len(results)}")
        for what, pair in (("result", (returned, results)), ("array argument", (after, arguments))):
            for n, fault in enumerate(map(self._fault, *pair)):
                if fault:
                    raise Misbehaved(f"its {what} {n} {fault.removeprefix('output 0 ')}")
        self._may_be_written = False

    def challenge(self, config: Config, rival: Config | None) -> Timing:
        own, other = self._contender(config), rival and self._contender(rival)
        return self._timer.truly(lambda: [self._timer.challenge(own, other or None)])[0]

    def race(self, configs: Sequence[Config]) -> list[Timing]:
        field = list(map(self._contender, configs))
        return self._timer.truly(lambda: self._timer.race(field))

    def _contender(self, config: Config) -> Contender:
        function = functools.partial(self._function, **config)
        is_repeatable = self._changed(self._expected[1]) <= set(self._outputs)
        watch = arrays.stopwatch(_arrays_in(self._call))

        def repeated(call: Any, count: int) -> Any:
            for _ in range(count):
                result = function(*call[0], **call[1])
            return result

        def run(count: int) -> float:
            if is_repeatable:
                return watch(functools.partial(repeated, self._working, count))
            fresh = (arrays.copied(self._call) for _ in range(count))
            return sum(watch(functools.partial(repeated, call, 1)) for call in fresh)

        return Contender(run, run(1))

    @functools.cached_property
    def _working(self) -> Any:
        return arrays.copied(self._call)

    def _outcome(
        self, function: Callable[..., Any], poisoned: Sequence[int] | None = None
    ) -> tuple[list[Array], list[Array]]:
        args, keywords = call = arrays.copied(self._call)
        own = _arrays_in(call)
        for n in self._outputs if poisoned is None else poisoned:
            arrays.poison(own[n])
        results = (x for x in arrays.leaves(function(*args, **keywords)) if _is_result(x))
        return [arrays.on_host(x) for x in results], [arrays.on_host(x) for x in own]

    def _overwrites(self, function: Callable[..., Any], n: int, usual: Sequence[Array]) -> bool:
        """Whether nothing depends on what this array of floats held."""
        if self._before[n].dtype.name not in _TOLERANCES or not self._before[n].size:
            return False
        try:
            returned, after = self._outcome(function, [n])
        except Exception:  # It reads that array, and minds a NaN.
            return False
        return not any(map(self._fault, returned + after, usual))

    def _find_outputs(self, function: Callable[..., Any], usual: Sequence[Array]) -> None:
        self._outputs = [
            n for n in range(len(self._before)) if self._overwrites(function, n, usual)
        ]

    def _as_written_in_place(self, function: Callable[..., Any]) -> tuple[list[Array], list[Array]]:
        """A reference may return what the function writes into its arguments."""
        (returned, after), (own, written) = self._answer, self._outcome(function, [])
        self._find_outputs(function, own + written)
        places = sorted(self._changed(written) | set(self._outputs))
        if len(places) != len(returned) or len(own) not in (0, len(returned)):
            return self._answer
        results = dict(zip(places, returned, strict=True))
        return returned if own else [], [results.get(n, x) for n, x in enumerate(after)]

    def _changed(self, after: Sequence[Array]) -> set[int]:
        pairs = enumerate(zip(self._before, after, strict=True))
        return {n for n, (old, new) in pairs if old.tobytes() != new.tobytes()}

    def _fault(self, ours: Array, theirs: Array) -> str | None:
        if ours.dtype.kind == theirs.dtype.kind == "c":
            ours, theirs = (np.stack([x.real, x.imag]) for x in (ours, theirs))
        if ours.dtype.kind in "OSUMm" or (ours.dtype.kind == "V" and ours.dtype.names):
            return None if np.array_equal(ours, theirs) else "differs"
        usual = max(_TOLERANCES.get(x.dtype.name, 0) for x in (ours, theirs))
        return mismatch([ours], [theirs], usual if self._tolerance is None else self._tolerance)


def _arrays_in(call: Any) -> list[Any]:
    return list(filter(arrays.is_array, arrays.leaves(call)))


def _is_result(value: object) -> bool:
    """Not a handle, such as the compiled kernel that Triton returns."""
    return arrays.is_array(value) or isinstance(value, int | float | complex | str | np.generic)
