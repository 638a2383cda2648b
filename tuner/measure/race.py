"""The one race: contestants take turns, and only the times of one round are compared."""

from __future__ import annotations

import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import TypeVar

from registry.errors import ArgumentError
from tuner.measure.contention import NoiseGuard

_K = TypeVar("_K")
_T = TypeVar("_T")

_SAMPLE_SECONDS = 200e-6  # Hides the clock's own cost.
_DEVICE_TURN_SECONDS = 5e-3
_NAP_SECONDS = 0.025
_LONGEST_PAUSE = 0.5


def alternate(turns: Sequence[Callable[[], _T]]) -> Iterator[list[_T]]:
    """Round after round, what each turn returns.

    Every other round runs backwards. That cancels steady drift, and the gain of going second.
    """
    for way in itertools.cycle((1, -1)):
        yield [turn() for turn in turns[::way]][::way]


def take_turns(turns: Mapping[_K, Callable[[], _T]], rounds: int) -> dict[_K, list[_T]]:
    """What each turn returns in each of so many rounds."""
    taken = list(itertools.islice(alternate(list(turns.values())), rounds))
    return {name: [each[n] for each in taken] for n, name in enumerate(turns)}


def race(
    contestants: Mapping[str, Callable[[], object]], *, rounds: int = 9, turn: float = 0.04
) -> dict[str, list[float]]:
    """Each function's seconds a call, in each round. Compare them with `speedup`.

    In its turn a function waits for the others' threads to stop spinning, warms up, and is
    timed for about `turn` seconds.
    """
    if rounds < 1 or not 0 < turn < math.inf:
        raise ArgumentError("a race needs at least one round, and a positive time for a turn")
    return take_turns({name: partial(_turn, x, turn) for name, x in contestants.items()}, rounds)


def race_on_device(
    stopwatches: Mapping[str, Callable[[int], float]], *, rounds: int = 9
) -> dict[str, list[float]]:
    """As `race`, for contestants that time themselves: from a count of calls to seconds."""
    return take_turns({name: partial(_device_turn, x) for name, x in stopwatches.items()}, rounds)


def speedup(ours: Sequence[float], theirs: Sequence[float]) -> float:
    """How many times faster `ours` is: the median of the ratios within each round."""
    return statistics.median(b / a for a, b in zip(ours, theirs, strict=True))


def _turn(function: Callable[[], object], seconds: float) -> float:
    wait_for_idle_threads()
    calls = math.ceil(_SAMPLE_SECONDS / max(_median_call(function, 1, seconds / 2), 1e-8))
    takes, _ = NoiseGuard().take(partial(_median_call, function, calls, seconds))
    return min(takes)


def _device_turn(stopwatch: Callable[[int], float]) -> float:
    return mean_call(stopwatch, stopwatch(1), _DEVICE_TURN_SECONDS)


def mean_call(stopwatch: Callable[[int], float], guess: float, duration: float) -> float:
    """The mean time of a call, over enough calls to last about `duration`."""
    while True:
        calls = math.ceil(duration / max(guess, 1e-9))
        guess = (total := stopwatch(calls)) / calls
        if total >= duration / 2:
            return guess


def _median_call(function: Callable[[], object], calls: int, seconds: float) -> float:
    samples: list[float] = []
    end = time.perf_counter() + seconds
    while not samples or time.perf_counter() < end:
        start = time.perf_counter()
        for _ in range(calls):
            function()
        samples.append((time.perf_counter() - start) / calls)
    return statistics.median(samples)


def wait_for_idle_threads() -> None:
    """Libraries spin for anything from microseconds to tenths of a second after their last call."""
    for _ in range(round(_LONGEST_PAUSE / _NAP_SECONDS)):
        before = time.process_time()
        time.sleep(_NAP_SECONDS)
        if time.process_time() - before < _NAP_SECONDS / 10:
            return
