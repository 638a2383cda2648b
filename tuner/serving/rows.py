"""Gives the rows of a session's state a new order, moving as little as it can."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from registry.errors import ArgumentError
from tuner.runtime.memory import Array

Order: TypeAlias = Sequence[int]  # For each new row, the old one that it continues


def checked_order(rows: object, count: int) -> list[int]:
    try:
        order = np.asarray(rows)
    except (TypeError, ValueError):
        order = np.asarray(None)
    if order.ndim != 1 or not order.size or order.dtype.kind not in "iu":
        raise ArgumentError(f"give the rows as a list of at least one whole number, not {rows!r}")
    numbers: list[int] = order.tolist()
    for row in (row for row in numbers if not 0 <= row < count):
        raise ArgumentError(f"there is no row {row}: the session has {count}")
    return numbers


def move_rows(order: Order, part: Callable[[int, int], Array]) -> None:
    """In place. `part(row, new)` is the part of a row that the `new` one may differ in."""
    changed = {new: old for new, old in enumerate(order) if new != old}
    # They are written from the first on, so only a source before its reader can be lost.
    saved = {new: part(old, new).copy() for new, old in changed.items() if new > old in changed}
    for new, old in changed.items():
        part(new, new)[...] = saved[new] if new in saved else part(old, new)


def reordered(array: Array, axis: int, order: Order, used: tuple[slice, ...] = ()) -> Array:
    """In the array's own memory, if that can hold it. Only the `used` part of it is moved."""
    if axis or len(order) > len(array):
        return np.take(array, order, axis)
    filled = array[used]
    move_rows(order, lambda row, _: filled[row : row + 1])
    return array[: len(order)]


def beams_in(sources: Sequence[int]) -> int:
    """The most rows that can be taken at a time, so that each such group has one source."""
    return math.gcd(*(len(list(run)) for _, run in itertools.groupby(sources)))


def order_for(wanted: list[int], held: list[int]) -> list[int]:
    """Which of the rows that are `held` gives each that is `wanted`: itself, if it can."""
    return [n if held[n : n + 1] == [x] else held.index(x) for n, x in enumerate(wanted)]
