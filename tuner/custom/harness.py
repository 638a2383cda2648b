"""Checks and times a call of a user's function under each configuration, on copied arguments."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import signal
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from registry.dispatch.resolution import Config
from registry.errors import TuningError
from tuner.backends.protocol import Misbehaved
from tuner.custom import arrays, poison, values
from tuner.custom.poison import Contents
from tuner.custom.values import Attribute, Path
from tuner.measure.timing import Contender, Timer, Timing
from tuner.reference.compare import mismatch
from tuner.runtime.memory import Array

Call = tuple[Sequence[Any], Mapping[str, Any]]

# Relative to the largest result. They allow for sums that are taken in another order.
_TOLERANCES = {"float64": 1e-9, "float32": 1e-4, "float16": 1e-2, "bfloat16": 3e-2}
_FREED_BLOCKS = 3


@dataclasses.dataclass(frozen=True)
class UserKernel:
    """`configured` gives the function under a configuration, and `timed` that with any hooks."""

    configured: Callable[[Config], Callable[..., Any]]
    timed: Callable[[Config], Callable[..., Any]]
    default: Config
    reference: Callable[..., Any] | None
    tolerance: float | None
    has_outer_arrays: bool


class Outcome(NamedTuple):
    """What a call returns, and what it leaves in its arguments."""

    results: Contents
    arguments: Contents
    returned: Sequence[Any] = ()  # The parts of the result themselves


class Harness:
    """Outputs are filled with wrong values first, so that an unwritten element is noticed."""

    def __init__(self, kernel: UserKernel, call: Call) -> None:
        self._kernel, self._call = kernel, call
        self._timer = Timer(time.monotonic)
        self._poisons: Contents = {}
        self._returned: list[tuple[Any, Array]] = []
        self._judge = kernel.reference or kernel.configured(kernel.default)
        try:
            self._before = _contents(_writable_parts(call))
            answer = self._answer = self._expected = self._outcome(self._judge, {})
        except Exception as error:
            who = "its reference" if kernel.reference else "its default configuration"
            raise TuningError(f"{who} fails on these arguments: {error!r}") from error
        # Until a configuration has passed, it is not known where this answer belongs.
        self._may_be_written = bool(kernel.reference and answer.results)
        self._may_be_written &= not self._changed(answer)
        if not self._may_be_written:
            self._poisons = self._poisons_for(functools.partial(self._outcome, self._judge), answer)
        self._require_visible()
        made = filter(arrays.is_array, answer.returned)
        self._returned = [(x, poison.unlike(arrays.on_host(x))) for x in made]

    def check(self, config: Config, *, may_echo: bool = False) -> None:
        """Raises `Misbehaved`, or whatever the function does. An object may note a parameter's
        value in an attribute, and with `may_echo`, a result may tell it too."""
        function = self._kernel.configured(config)
        if self._may_be_written:
            self._expect_in_place(function)
        ours = self._outcome(function, self._poisons)
        if not self._kernel.reference:
            echoed, usual = self._echoed_parameters, self._expected
            noted = echoed(ours.arguments, usual.arguments, config)
            kept = {path: x for path, x in noted.items() if _is_attribute(path)}
            told = echoed(ours.results, usual.results, config) if may_echo else {}
            ours = Outcome({**ours.results, **told}, {**ours.arguments, **kept})
        if fault := self._difference(ours, self._expected, self._poisons):
            raise Misbehaved(fault)
        self._may_be_written = False

    def challenge(self, config: Config, rival: Config | None) -> Timing:
        pair = self._contender(config), None if rival is None else self._contender(rival)
        return self._timer.retake_if_disturbed(lambda: [self._timer.challenge(*pair)])[0]

    def race(self, configs: Sequence[Config]) -> list[Timing]:
        field = list(map(self._contender, configs))
        return self._timer.retake_if_disturbed(lambda: self._timer.race(field))

    def _contender(self, config: Config) -> Contender:
        function = self._kernel.timed(config)
        is_repeatable = set(self._changed(self._expected)) <= self._poisons.keys()
        watch = arrays.stopwatch(list(_writable_parts(self._call).values()))

        def repeated(call: Any, count: int) -> Any:
            with exit_as_error():
                for _ in range(count):
                    result = function(*call[0], **call[1])
            return result

        def run(count: int) -> float:
            if is_repeatable:
                return watch(functools.partial(repeated, self._working, count))
            fresh = (values.copied(self._call) for _ in range(count))
            return sum(watch(functools.partial(repeated, call, 1)) for call in fresh)

        return Contender(run, run(1))

    @functools.cached_property
    def _working(self) -> Any:
        return values.copied(self._call)

    def _outcome(self, function: Callable[..., Any], poisons: Contents) -> Outcome:
        args, keywords = call = values.copied(self._call)
        own = _writable_parts(call)
        for path, content in poisons.items():
            values.assign(own[path], content)
        self._poison_free_memory()
        with exit_as_error():
            returned = dict(values.parts(function(*args, **keywords)))
        results = _contents({path: x for path, x in returned.items() if not values.is_handle(x)})
        return Outcome(results, _contents(_writable_parts(call)), list(returned.values()))

    def _poison_free_memory(self) -> None:
        """An allocator hands out what was last freed, which would be the last trial's result."""
        blocks = []
        for result, content in self._returned * _FREED_BLOCKS:
            with contextlib.suppress(Exception):  # Some libraries' arrays cannot be written.
                blocks.append(arrays.copied(result, {}))
                arrays.assign(blocks[-1], content)

    def _poisons_for(self, run: Callable[[Contents], Outcome], usual: Outcome) -> Contents:
        def probe(poisons: Contents) -> tuple[Contents, bool]:
            try:
                outcome = run(poisons)
                return outcome.arguments, not self._difference(outcome, usual, poisons)
            except Exception:  # It reads them, and minds what it finds.
                return {}, False

        with np.errstate(all="ignore"):
            return poison.poisons(self._before, usual.arguments, probe)

    def _expect_in_place(self, function: Callable[..., Any]) -> None:
        """A reference may return what the function writes into its arguments."""
        own = self._outcome(function, {})
        outputs = self._poisons_for(functools.partial(self._outcome, function), own)
        written = {*self._changed(own), *outputs}
        places, count = [x for x in own.arguments if x in written], len(self._answer.results)
        if len(places) != count or len(own.results) not in (0, count):
            self._expected, self._poisons = self._answer, {}
            return

        def in_place(poisons: Contents) -> Outcome:
            results, arguments, _ = self._outcome(self._judge, poisons) if poisons else self._answer
            moved = dict(zip(places, results.values(), strict=True))
            return Outcome(results if own.results else {}, {**arguments, **moved})

        self._expected = in_place({})
        self._poisons = self._poisons_for(in_place, self._expected)

    def _require_visible(self) -> None:
        """A check that sees nothing of a function's work would pass any configuration."""
        if self._poisons or self._changed(self._answer):
            return
        returned = [type(x).__name__ for x in self._answer.returned if values.is_handle(x)]
        given = [x for _, x in values.parts(self._call) if values.is_handle(x) and not callable(x)]
        if returned:
            cause = f"it returns a {returned[0]}, which cannot be compared"
        elif self._answer.results or not (given or self._kernel.has_outer_arrays):
            return
        elif given:
            cause = f"it returns nothing, and its {type(given[0]).__name__} cannot be looked into"
        else:
            cause = "it returns nothing, and writes to none of its arguments"
        raise TuningError(
            f"{cause}, so no configuration can be checked. Let it return arrays or plain values, "
            "or write them into an argument. Or tune with measure=, which checks nothing"
        )

    def _echoed_parameters(self, ours: Contents, usual: Contents, config: Config) -> Contents:
        """The default's scalars, wherever each side only has its own value of a parameter."""
        pairs = [(x, self._kernel.default.get(name)) for name, x in config.items()]
        scalars = (x for x in ours.keys() & usual.keys() if ours[x].ndim == usual[x].ndim == 0)
        return {x: usual[x] for x in scalars if (ours[x].item(), usual[x].item()) in pairs}

    def _changed(self, outcome: Outcome) -> list[Path]:
        before, after = self._before, outcome.arguments
        return [x for x in {**before, **after} if not _is_same(before.get(x), after.get(x))]

    def _difference(self, ours: Outcome, theirs: Outcome, poisons: Contents) -> str | None:
        results = ours.results
        if len(results) != len(theirs.results):
            return f"it gives {len(results)} results in place of {len(theirs.results)}"
        if not (_has_names(results) and _has_names(theirs.results)):  # They pair up by order.
            results = dict(zip(theirs.results, results.values(), strict=True))
        # An object may keep scratch space or a cache, in attributes that the judge leaves alone.
        written = {*self._changed(theirs), *poisons}
        left, usual = (
            {path: x for path, x in each.items() if path in written or not _is_attribute(path)}
            for each in (ours.arguments, theirs.arguments)
        )
        for what, got, wanted in (("result", results, theirs.results), ("argument", left, usual)):
            for path in {**wanted, **got}:
                if fault := self._fault(got.get(path), wanted.get(path)):
                    return f"its {what}{str(list(path))[:80] * bool(path)} {fault}"
        return None

    def _fault(self, ours: Array | None, theirs: Array | None) -> str | None:
        if ours is None or theirs is None:
            return "is missing" if ours is None else "should not be there"
        if _is_same(ours, theirs):
            return None
        if ours.dtype.kind == theirs.dtype.kind == "c":
            ours, theirs = (np.stack([x.real, x.imag]) for x in (ours, theirs))
        if any(x.dtype.kind in "OSUMm" or x.dtype.names for x in (ours, theirs)):
            return None if np.array_equal(ours, theirs) else "differs"
        tolerance = self._kernel.tolerance
        usual = max(_TOLERANCES.get(x.dtype.name, 0) for x in (ours, theirs))
        fault = mismatch([ours], [theirs], usual if tolerance is None else tolerance)
        return fault and fault.removeprefix("output 0 ")


@contextlib.contextmanager
def exit_as_error() -> Iterator[None]:
    """`sys.exit` in a trial is that trial's failure, unless a signal's handler called it."""
    try:
        yield
    except SystemExit as stop:
        handlers = (signal.getsignal(number) for number in signal.valid_signals())
        codes = {getattr(handler, "__code__", None) for handler in handlers}
        if any(frame.f_code in codes for frame, _ in traceback.walk_tb(stop.__traceback__)):
            raise
        raise RuntimeError(f"it called sys.exit({stop.code!r})") from stop


def _writable_parts(call: Call) -> dict[Path, Any]:
    return {
        path: part
        for name, argument in (*enumerate(call[0]), *call[1].items())
        for path, part in values.parts(argument, (name,))
        if arrays.is_array(part) or (values.is_writable(part) and _is_public(argument, path))
    }


def _is_public(argument: object, path: Path) -> bool:
    """Private attributes are an object's own affair, as are a library's, such as Triton's."""
    if dataclasses.is_dataclass(argument) and values.is_library(type(argument).__module__):
        return False
    return not any(isinstance(x, Attribute) and x.name.startswith("_") for x in path)


def _is_attribute(path: Path) -> bool:
    return any(isinstance(step, Attribute) for step in path)


def _has_names(contents: Contents) -> bool:
    return any(not isinstance(step, int) for path in contents for step in path)


def _contents(parts: Mapping[Path, Any]) -> Contents:
    return {path: values.content(part) for path, part in parts.items()}


def _is_same(a: Array | None, b: Array | None) -> bool:
    if a is None or b is None or (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    return a.tolist() == b.tolist() if a.dtype.hasobject else a.tobytes() == b.tobytes()
