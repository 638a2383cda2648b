"""The configurations that a function may be given."""

from __future__ import annotations

import functools
import inspect
import itertools
import math
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from registry.dispatch.resolution import Config
from registry.errors import ArgumentError
from registry.workload.custom import canonical, plain, whole_numbers

Point = tuple[int, ...]  # For each parameter, the position of its value
Given = Mapping[str, Iterable[Any]] | Sequence[Mapping[str, Any]]

MOST_LISTED = 50_000
_MOST_DRAWS = 200_000
_ABSENT = type("Absent", (), {})  # A parameter that some configurations of a list leave out


class Space:
    """The first values are the default, or else the first that `where` allows."""

    def __init__(self, given: Given, where: Callable[..., object] | None = None) -> None:
        self._where = where
        self._listed: dict[Point, None] | None = None
        if isinstance(given, Mapping):
            columns = {name: _values(name, values) for name, values in given.items()}
        elif isinstance(given, Sequence) and all(isinstance(x, Mapping) for x in given):
            names = dict.fromkeys(name for config in given for name in config)
            columns = {name: [config.get(name, _ABSENT) for config in given] for name in names}
        else:
            raise ArgumentError("a space is a dict of each parameter's values, or a list of dicts")
        if not columns or not all(isinstance(name, str) for name in columns):
            raise ArgumentError("a space needs at least one parameter, and each a name")
        distinct = [{canonical(x): x for x in values} for values in columns.values()]
        self.names, self.values = list(columns), [list(each.values()) for each in distinct]
        self._places = [
            {_as_whole(x): n for n, x in enumerate(each.values())}
            | {text: n for n, text in enumerate(each)}
            for each in distinct
        ]
        if not isinstance(given, Mapping):
            self._listed = {point: None for x in given if (point := self._located(x)) is not None}
        candidates = itertools.chain(
            itertools.islice(self._every(), MOST_LISTED), self._drawn(random.Random(0))
        )
        if (first := next(filter(self.allows, candidates), None)) is None:
            raise ArgumentError("where= allows no configuration of the space")
        self.first, self.default = first, self.config(first)

    @functools.cached_property
    def points(self) -> list[Point] | None:
        """Every allowed point, or None if there are too many to list."""
        if self._listed is None and math.prod(map(len, self.values)) > MOST_LISTED:
            return None
        return list(filter(self.allows, self._every()))

    def config(self, point: Point) -> Config:
        pairs = zip(self.names, self.values, point, strict=True)
        return {name: values[n] for name, values, n in pairs if values[n] is not _ABSENT}

    def point(self, stored: Mapping[str, Any]) -> Point | None:
        """A stored configuration's point. Parameters that have left the space are ignored."""
        point = self._located(stored)
        return point if point is not None and self.allows(point) else None

    def find(self, stored: Mapping[str, Any]) -> Config | None:
        return None if (point := self.point(stored)) is None else self.config(point)

    def allows(self, point: Point) -> bool:
        if self._listed is not None and point not in self._listed:
            return False
        if self._where is None:
            return True
        config, taken = self.config(point), self._taken
        return bool(self._where(**{k: v for k, v in config.items() if taken is None or k in taken}))

    def sample(self, count: int, rng: random.Random) -> list[Point]:
        drawn = itertools.islice(self._drawn(rng), 20 * count)
        return list(itertools.islice(filter(self.allows, drawn), count))

    def neighbours(self, point: Point) -> Iterator[Point]:
        """Those that differ in one parameter."""
        for axis, values in enumerate(self.values):
            near = range(max(point[axis] - 16, 0), min(point[axis] + 17, len(values)))
            moved = ((*point[:axis], n, *point[axis + 1 :]) for n in near if n != point[axis])
            yield from filter(self.allows, moved)

    @functools.cached_property
    def _taken(self) -> set[str] | None:
        """The parameters that `where` asks for. None is all."""
        assert self._where is not None
        own = inspect.signature(self._where).parameters.values()
        if any(x.kind is x.VAR_KEYWORD for x in own):
            return None
        if unknown := [x.name for x in own if x.default is x.empty and x.name not in self.names]:
            raise ArgumentError(f"where= takes {unknown[0]!r}, which is not in the space")
        return {x.name for x in own}

    def _located(self, stored: Mapping[str, Any]) -> Point | None:
        found = []
        for name, places in zip(self.names, self._places, strict=True):
            value = stored.get(name, _ABSENT)
            place = places.get(canonical(value))
            found.append(places.get(_as_whole(value), -1) if place is None else place)
        return None if -1 in found else tuple(found)

    def _every(self) -> Iterator[Point]:
        if self._listed is not None:
            return iter(self._listed)
        return itertools.product(*(range(len(values)) for values in self.values))

    def _drawn(self, rng: random.Random) -> Iterator[Point]:
        return (tuple(rng.randrange(len(x)) for x in self.values) for _ in range(_MOST_DRAWS))


def _as_whole(value: object) -> str:
    """An imported configuration may have 16.0 for 16, or 1 for 1.0."""
    return canonical(whole_numbers(plain(value)))


def _values(name: object, given: object) -> list[Any]:
    if isinstance(given, str | bytes) or not isinstance(given, Iterable):
        raise ArgumentError(f"the space needs a list of values for {name!r}, not {given!r}")
    values = list(itertools.islice(given, MOST_LISTED + 1))
    if not 0 < len(values) <= MOST_LISTED:
        raise ArgumentError(f"{name!r} needs from 1 to {MOST_LISTED:,} values")
    return values
