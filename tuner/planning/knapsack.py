"""Chooses an arithmetic for each site: the least time, within a sum of squared errors."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tuner.build.plans import Assignment

_LEAST_GAIN = 0.03  # Of a site's time. Less is noise, and not worth an error.


class Option(NamedTuple):
    """`square` is that of the model's error when this site alone is computed so."""

    square: float
    seconds: float
    arithmetic: str


def fastest(options: Sequence[Sequence[Option]], error: float) -> tuple[Assignment, float]:
    """And the error that is predicted for it. Each site has an option without error.

    Steps to faster options are taken by the time that each saves for its error, where they fit.
    """
    chosen, room = [min(own) for own in options], error**2
    steps = [(rate, n, a, b) for n, own in enumerate(options) for rate, a, b in _steps(own)]
    for _, n, before, after in sorted(steps, key=lambda step: -step[0]):
        if chosen[n] == before and after.square - before.square <= room:
            chosen[n], room = after, room - (after.square - before.square)
    for n, own in enumerate(options):  # A smaller step may fit where the best one did not.
        fitting = (
            x for x in own if x.square - chosen[n].square <= room and _is_faster(x, chosen[n])
        )
        after = min(fitting, key=lambda x: x.seconds, default=chosen[n])
        chosen[n], room = after, room - (after.square - chosen[n].square)
    return tuple(x.arithmetic for x in chosen), sum(x.square for x in chosen) ** 0.5


def _steps(options: Sequence[Option]) -> Iterator[tuple[float, Option, Option]]:
    """Along the lower convex hull, so that each saves less for its error than the one before."""
    at = min(options)
    while faster := [x for x in options if _is_faster(x, at) and x.square > at.square]:
        rate, best = max(((at.seconds - x.seconds) / (x.square - at.square), x) for x in faster)
        yield rate, at, best
        at = best


def _is_faster(option: Option, other: Option) -> bool:
    return option.seconds < other.seconds * (1 - _LEAST_GAIN)
