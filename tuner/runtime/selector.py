"""Picks, for a call's sizes, the variant of a dynamic kernel that was made for the nearest."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

from registry.workload.scalar.index import Extent
from tuner.runtime.program import Formula, Sizes, formula

# A schedule loses more above the size that it was made for than below, where tiles are masked.
_UPHILL = 1.5
_UNTILED = 100.0  # Further than any two sizes can be.


@dataclass(frozen=True)
class Selector:
    """Distance is in the logarithms of `measures`, each with its weight.

    A variant that was made where one of the `tiled` extents was 1 has no tile along it, and so
    serves a longer one only as a last resort.
    """

    measures: tuple[tuple[Extent, float], ...] = ()
    tiled: tuple[Extent, ...] = ()
    samples: tuple[Sizes, ...] = ()

    def nearest(self, sizes: Sizes) -> int:
        if len(self.samples) < 2:
            return 0
        asked = self._point(sizes)
        gaps = [_gap(point, asked) for point in self._points]
        return gaps.index(min(gaps))

    def distance(self, made_for: Sizes, asked: Sizes) -> float:
        return _gap(self._point(made_for), self._point(asked))

    def _point(self, sizes: Sizes) -> tuple[list[float], set[int]]:
        measures, tiled = self._formulas
        place = [weight * math.log(max(value(sizes), 0.5)) for value, weight in measures]
        return place, {n for n, value in enumerate(tiled) if value(sizes) > 1}

    @cached_property
    def _formulas(self) -> tuple[list[tuple[Formula, float]], list[Formula]]:
        return [(formula(x), weight) for x, weight in self.measures], [*map(formula, self.tiled)]

    @cached_property
    def _points(self) -> list[tuple[list[float], set[int]]]:
        return list(map(self._point, self.samples))


def _gap(made_for: tuple[list[float], set[int]], asked: tuple[list[float], set[int]]) -> float:
    pairs = zip(made_for[0], asked[0], strict=True)
    steps = [(b - a) * _UPHILL if b > a else a - b for a, b in pairs]
    return math.hypot(*steps) + _UNTILED * (not asked[1] <= made_for[1])
