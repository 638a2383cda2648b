"""Race Python callables in this process: kernels against each other and against libraries."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence

from registry.errors import ArgumentError
from tuner.measure.workers.contention import Contention

_SAMPLE_SECONDS = 200e-6  # Hides the clock's own cost.
_DEVICE_TURN_SECONDS = 5e-3
_NAP_SECONDS = 0.025
_LONGEST_PAUSE = 0.5
_TAKES = 3


def race(
    contestants: Mapping[str, Callable[[], object]], *, rounds: int = 9, turn: float = 0.04
) -> dict[str, list[float]]:
    """Each contestant's seconds a call, in each round. Compare them with `speedup`.

    In its turn a contestant waits for the others' threads to stop spinning, warms up, and is
    timed for about `turn` seconds. Every other round is reversed, which cancels steady drift.
    """
    if rounds < 1 or not 0 < turn < math.inf:
        raise ArgumentError("a race needs at least one round, and a positive time for a turn")
    times: dict[str, list[float]] = {name: [] for name in contestants}
    for number in range(rounds):
        for name in reversed(times) if number % 2 else times:
            times[name].append(_turn(contestants[name], turn))
    return times


def race_on_device(
    stopwatches: Mapping[str, Callable[[int], float]], *, rounds: int = 9
) -> dict[str, list[float]]:
    """As `race`, for contestants that time themselves: from a count of calls to seconds."""
    times: dict[str, list[float]] = {name: [] for name in stopwatches}
    for number in range(rounds):
        for name in reversed(times) if number % 2 else times:
            calls = math.ceil(_DEVICE_TURN_SECONDS / stopwatches[name](1))
            times[name].append(stopwatches[name](calls) / calls)
    return times


def speedup(ours: Sequence[float], theirs: Sequence[float]) -> float:
    """How many times faster `ours` is: the median of the ratios within each round."""
    return statistics.median(b / a for a, b in zip(ours, theirs, strict=True))


def _turn(function: Callable[[], object], seconds: float) -> float:
    """One that was disturbed is taken again, but not for ever."""
    taken = []
    for _ in range(_TAKES):
        wait_for_idle_threads()
        warm = _median_call(function, 1, seconds / 2)
        contention, start = Contention(), time.perf_counter()
        taken.append(_median_call(function, math.ceil(_SAMPLE_SECONDS / max(warm, 1e-8)), seconds))
        if not contention.spoils(time.perf_counter() - start):
            break
    return min(taken)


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
