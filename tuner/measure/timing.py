"""How long to time a kernel in a turn, and for how many rounds."""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from tuner.measure.contention import NoiseGuard
from tuner.measure.race import alternate, mean_call

SAMPLE_SECONDS = 100e-6  # Hides the clock's own cost.
WARM_SECONDS = 200e-6  # Wakes the pool and the vector units, and refills the caches.
TURN_SECONDS = 500e-6
LONG_SECONDS = 20e-3  # A call this long gains nothing from warming.
FRESH_SECONDS = 0.25  # For how long a rival's last time is good enough to dismiss a candidate.

# A candidate is dropped after one, two, or more rounds if its ratio is above these.
_HOPELESS_RATIOS = (1.4, 1.15, 1.08)
# From this length on, a round is costly and one call is a fair sample.
_SLOW_SECONDS, _HOPELESS_IF_SLOW = 1e-3, (1.04, 1.0)
# A timing is unsteady if its middle ratios, or its rival's times, differ by more than these.
_MOST_SPREAD, _MOST_DRIFT = 1.5, 2.0


@dataclass
class Contender:
    run: Callable[[int], float]  # From a count of calls to the seconds that they took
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
        self._clock, self._guard = clock, NoiseGuard(clock)
        self._warm: Contender | None = None  # Whose data the caches hold

    def retake_if_disturbed(self, take: Callable[[], list[Timing]]) -> list[Timing]:
        takes, disturbed = self._guard.take(take, lambda timings: any(x.unsteady for x in timings))
        return [replace(timing, disturbed=disturbed) for timing in takes[-1]]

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
        started, first = self._clock(), self._turn(candidate)
        if min(cold, first) > 1.6 * rival.seconds:
            return Timing(first, first / rival.seconds)
        own_turns = itertools.chain([first], map(self._turn, itertools.repeat(candidate)))
        times: list[float] = []
        ratios: list[float] = []
        for own, theirs in alternate([partial(next, own_turns), partial(self._turn, rival)]):
            times.append(own)
            ratios.append(own / theirs)
            # Interference only adds time, so one bad turn must not condemn a candidate.
            hopeless = min(*ratios, cold / theirs) > limits[min(len(ratios), len(limits)) - 1]
            if hopeless or QUICK.spent(len(ratios), (self._clock() - started) / 2):
                break
        ratio, drift = statistics.median(ratios), rival.seconds / (before or rival.seconds)
        unsteady = ratio < 1 and (drift > _MOST_DRIFT or _spread(ratios) > _MOST_SPREAD)
        return Timing(statistics.median(times), ratio, unsteady)

    def race(self, contenders: Sequence[Contender], effort: Effort = CAREFUL) -> list[Timing]:
        """Time all of them in each round. Ratios are to the first."""
        self._warm = None
        started, race = self._clock(), alternate([partial(self._turn, x) for x in contenders])
        rounds: list[list[float]] = []
        while not effort.spent(len(rounds), (self._clock() - started) / len(contenders)):
            rounds.append(next(race))
        return [
            Timing(
                statistics.median(times[n] for times in rounds),
                statistics.median(times[n] / times[0] for times in rounds),
                _spread([times[n] / times[0] for times in rounds]) > _MOST_SPREAD,
            )
            for n in range(len(contenders))
        ]

    def _turn(self, contender: Contender) -> float:
        """The best of a few samples, after a warm-up if another contender ran last."""
        seconds = contender.seconds
        if self._warm is not contender and seconds < LONG_SECONDS:
            seconds = mean_call(contender.run, seconds, WARM_SECONDS)
        count = max(1, int(TURN_SECONDS / max(seconds, SAMPLE_SECONDS)))
        contender.seconds = min(
            mean_call(contender.run, seconds, SAMPLE_SECONDS) for _ in range(count)
        )
        contender.timed_at, self._warm = self._clock(), contender
        return contender.seconds


def _spread(ratios: Sequence[float]) -> float:
    """The largest over the smallest, of the middle half."""
    ordered, outer = sorted(ratios), (len(ratios) + 1) // 4
    return ordered[-1 - outer] / ordered[outer]
