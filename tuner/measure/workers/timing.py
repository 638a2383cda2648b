"""How long to time a kernel, and in what order, on a machine whose speed drifts.

Kernels take turns, and only the times of neighbouring turns are divided by each other.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tuner.measure.workers.contention import Contention, is_watched

SAMPLE_SECONDS = 100e-6  # Hides the clock's own cost.
WARM_SECONDS = 200e-6  # Wakes the pool and the vector units, and refills the caches.
TURN_SECONDS = 500e-6
LONG_SECONDS = 20e-3  # A call this long gains nothing from warming.
FRESH_SECONDS = 0.25  # For how long a rival's last time is good enough to dismiss a candidate.

# A candidate is dropped after one, two, or more rounds if its ratio is above these.
_HOPELESS_RATIOS = (1.4, 1.15, 1.08)
# From this length on, a round is costly and one call is a fair sample.
_SLOW_SECONDS, _HOPELESS_IF_SLOW = 1e-3, (1.04, 1.0)
# Neither drift nor luck explains so wide a spread of the middle ratios, or such a rival's change.
_MOST_SPREAD, _MOST_DRIFT = 1.5, 2.0
_RETAKES = 2


@dataclass
class Contender:
    run: Callable[[int], float]  # Makes so many calls, and returns the seconds that they took.
    seconds: float  # The latest time of one call; at first, that of the cold, checked call.
    timed_at: float = -math.inf


@dataclass(frozen=True)
class Timing:
    seconds: float
    ratio: float | None
    unsteady: bool = False  # Its rounds disagree, or its rival's speed has just changed.
    disturbed: bool = False


@dataclass(frozen=True)
class Effort:
    """Rounds go on for `seconds` a contender, but their count stays within the two bounds."""

    least: int
    most: int
    seconds: float

    def spent(self, rounds: int, seconds: float) -> bool:
        # Slow kernels average out noise by themselves, so they get half the rounds.
        least = self.least if seconds < 5 * self.seconds else (self.least + 1) // 2
        return rounds >= self.most or (rounds >= least and seconds >= self.seconds)


QUICK = Effort(3, 9, 0.008)
CAREFUL = Effort(7, 41, 0.06)


class Timer:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._warm: Contender | None = None
        self._spoiled = 0  # In a row

    def retake_if_disturbed(self, take: Callable[[], list[Timing]]) -> list[Timing]:
        """Take a measurement again if it was disturbed, unless the machine just stays busy."""
        for _ in range(1 + _RETAKES * (self._spoiled < 2)):
            contention, started = Contention(), self._clock()
            timings = take()
            unsteady = is_watched() and any(timing.unsteady for timing in timings)
            if not unsteady and not contention.spoils(self._clock() - started):
                self._spoiled = 0
                return timings
        self._spoiled += 1
        return [replace(timing, disturbed=True) for timing in timings]

    def challenge(self, candidate: Contender, rival: Contender | None) -> Timing:
        """Time a candidate beside its rival, for as long as it might win."""
        if rival is None:
            return Timing(self.race([candidate], QUICK)[0].seconds, None)
        slow = rival.seconds > _SLOW_SECONDS
        limits = _HOPELESS_IF_SLOW if slow else _HOPELESS_RATIOS
        before = rival.seconds if rival.timed_at > -math.inf else None
        self._warm = candidate if slow else None  # It has just run, to be checked.
        if self._clock() - rival.timed_at > FRESH_SECONDS:
            self._turn(rival)
        cold = candidate.seconds
        if cold > 3 * rival.seconds + 1e-3:  # More than a cold start explains.
            return Timing(cold, cold / rival.seconds)
        started = self._clock()
        times: list[float] = []
        ratios: list[float] = []
        while True:
            # Every other round is reversed: that cancels steady drift and saves a warm-up.
            if len(times) % 2:
                self._turn(rival)
            times.append(self._turn(candidate))
            if len(times) == 1 and min(cold, times[0]) > 1.6 * rival.seconds:
                return Timing(times[0], times[0] / rival.seconds)
            if len(times) % 2:
                self._turn(rival)
            ratios.append(times[-1] / rival.seconds)
            # Interference only adds time, so one bad turn must not condemn a candidate.
            hope = min(*ratios, cold / rival.seconds)
            hopeless = hope > limits[min(len(ratios), len(limits)) - 1]
            if hopeless or QUICK.spent(len(ratios), (self._clock() - started) / 2):
                ratio, drift = statistics.median(ratios), rival.seconds / (before or rival.seconds)
                doubt = ratio < 1 and (drift > _MOST_DRIFT or _spread(ratios) > _MOST_SPREAD)
                return Timing(statistics.median(times), ratio, doubt)

    def race(self, contenders: Sequence[Contender], effort: Effort = CAREFUL) -> list[Timing]:
        """Time all of them in each round. Ratios are to the first."""
        self._warm = None
        started = self._clock()
        rounds: list[list[float]] = []
        while not effort.spent(len(rounds), (self._clock() - started) / len(contenders)):
            for contender in reversed(contenders) if len(rounds) % 2 else contenders:
                self._turn(contender)
            rounds.append([contender.seconds for contender in contenders])
        return [
            Timing(
                statistics.median(times[n] for times in rounds),
                statistics.median(times[n] / times[0] for times in rounds),
                _spread([times[n] / times[0] for times in rounds]) > _MOST_SPREAD,
            )
            for n in range(len(contenders))
        ]

    def _turn(self, contender: Contender) -> float:
        """The best of a few samples, taken once the last contender's traces are gone."""
        seconds = contender.seconds
        if self._warm is not contender and seconds < LONG_SECONDS:
            seconds = _sample(contender, seconds, WARM_SECONDS)
        count = max(1, int(TURN_SECONDS / max(seconds, SAMPLE_SECONDS)))
        contender.seconds = min(_sample(contender, seconds, SAMPLE_SECONDS) for _ in range(count))
        contender.timed_at, self._warm = self._clock(), contender
        return contender.seconds


def _spread(ratios: Sequence[float]) -> float:
    """Of the middle half."""
    ordered, outer = sorted(ratios), (len(ratios) + 1) // 4
    return ordered[-1 - outer] / ordered[outer]


def _sample(contender: Contender, guess: float, duration: float) -> float:
    """The mean time of a call, over enough calls to last about `duration`."""
    while True:
        calls = math.ceil(duration / max(guess, 1e-9))
        total = contender.run(calls)
        guess = total / calls
        if total >= duration / 2:
            return guess
