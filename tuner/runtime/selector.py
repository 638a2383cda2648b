"""Picks, for a call's sizes, the variant of a dynamic kernel that was made for the nearest."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

from registry.workload.scalar.index import Extent
from tuner.runtime.program import Sizes, sized_shape
from tuner.runtime.tape import Number, less, log, maximum, minimum

_STEPS = 1 << 18  # Logarithms are whole numbers of these, so that a tape can work them out.
# A schedule loses more above the size that it was made for than below, where tiles are masked.
_UPHILL, _STEEP, _DOWNHILL = 3, 20, 2
_UNTILED = (200 * _STEPS) ** 2  # Further than any two sizes can be.

_Point = tuple[list[Number], list[Number]]


@dataclass(frozen=True)
class Selector:
    """Distance is in the logarithms of `measures`, each with its weight.

    A variant that was made where one of the `tiled` extents was 1 has no tile along it, and so
    serves a longer one only as a last resort. If it `rounds_up`, a variant hardly serves above
    its own sizes.
    """

    measures: tuple[tuple[Extent, float], ...] = ()
    tiled: tuple[Extent, ...] = ()
    samples: tuple[Sizes, ...] = ()
    rounds_up: bool = False

    def nearest(self, sizes: Mapping[str, Number]) -> Any:
        """The variant's position. From registers, that is a register."""
        if len(self.samples) < 2:
            return 0
        asked = self._point(sizes)
        position, (least, *others) = 0, (self._squared_gap(point, asked) for point in self._points)
        for n, gap in enumerate(others, 1):
            position, least = maximum(position, less(gap, least) * n), minimum(gap, least)
        return position

    def distance(self, made_for: Sizes, asked: Sizes) -> float:
        gap = self._squared_gap(self._point(made_for), self._point(asked))
        return math.sqrt(cast("int", gap)) / (_STEPS * _DOWNHILL)

    def _point(self, sizes: Mapping[str, Number]) -> _Point:
        values = sized_shape(tuple(x for x, _ in self.measures), sizes)
        pairs = zip(values, self.measures, strict=True)
        place = [log(maximum(n * 2, 1), round(weight * _STEPS)) for n, (_, weight) in pairs]
        return place, [less(1, n) for n in sized_shape(self.tiled, sizes)]

    @cached_property
    def _points(self) -> list[_Point]:
        return list(map(self._point, self.samples))

    def _squared_gap(self, made_for: _Point, asked: _Point) -> Number:
        total, lacks_tile, uphill = 0, 0, _STEEP if self.rounds_up else _UPHILL
        for a, b in zip(made_for[0], asked[0], strict=True):
            step = maximum((b - a) * uphill, (b - a) * -_DOWNHILL)
            total += step * step
        for has_tile, needs_tile in zip(made_for[1], asked[1], strict=True):
            lacks_tile = lacks_tile if has_tile else maximum(lacks_tile, needs_tile)
        return total + lacks_tile * _UNTILED
