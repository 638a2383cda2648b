"""Which task gets the next round when several share a time limit, and when one has converged."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

# After each round of a task: its trials, the seconds spent on it, and its best score.
Curve: TypeAlias = Sequence[tuple[int, float, float]]

PATIENCE = 192  # A task has converged after so many trials without a gain.
_WORTHWHILE = 0.99
_RECENT_ROUNDS = 3
_MOST_FOR_OPENING = 0.4  # The largest share of the time for tasks' first rounds


class Rounds(NamedTuple):
    """The seconds of tasks' first rounds, which mostly time their defaults, and of later ones."""

    opening: list[float]
    searching: list[float]

    def may_open(self, waiting: float, seconds_left: float) -> bool:
        """Whether the next task should start. Where the first rounds of all would leave no time to
        search, they keep to a share of it, and the lightest tasks go without."""
        usual = self.opening[1:]  # The very first also starts the workers.
        if not usual or waiting * sum(usual) / len(usual) <= _MOST_FOR_OPENING * seconds_left:
            return True
        return sum(usual) <= _MOST_FOR_OPENING * (sum(usual) + sum(self.searching))


def expected_gain(curve: Curve, weight: float, headroom: float = 0.5) -> float:
    """The seconds of weighted run time that one more second of tuning should save.

    Half rests on the latest rounds, and half on the hope that a task with few trials has far to go:
    as far as the share `headroom` of its time that lies above the roofline.
    """
    trials, seconds, best = curve[-1]
    then_trials, _, then_best = curve[max(len(curve) - 1 - _RECENT_ROUNDS, 0)]
    observed = max(then_best - best, 0) / then_best / max(trials - then_trials, 1)
    staleness = min(_stale_trials(curve) / PATIENCE, 0.9)
    hoped = 0.6 * max(headroom, 0.02) / (trials + 8) * (1 - staleness)
    # The first round also starts workers and computes the reference, so it says little of the cost.
    first_trials, first_seconds, _ = curve[0]
    cost = (seconds - first_seconds + 0.4) / (trials - first_trials + 8)
    return weight * best * (observed + hoped) / 2 / cost


def is_converging(curve: Curve) -> bool:
    """Whether it is time for coordinate descent, the last chance before `has_converged`."""
    return bool(curve) and _stale_trials(curve) >= PATIENCE * 2 // 3


def has_converged(curve: Curve) -> bool:
    return bool(curve) and _stale_trials(curve) >= PATIENCE


def final_seconds(curve: Curve) -> float:
    """About how long the race of a task's finalists takes."""
    if not curve or curve[-1][0] < 2:
        return 0.0
    (_, _, first), (_, _, best) = curve[0], curve[-1]
    return 0.5 + 12 * (first + 5 * best)


def _stale_trials(curve: Curve) -> int:
    """How many trials ago the task was already about as fast as it is."""
    trials, _, best = curve[-1]
    return trials - next(then for then, _, score in curve if score * _WORTHWHILE <= best)
