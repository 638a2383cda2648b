"""What a model does between its layers, if its data decides sizes or which layers run.

A *routine* lists layers, by their positions, and controls. Those set *late* dimensions, which no
input's shape tells. A buffer is a tensor in a model, and a place in a blueprint.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from registry.workload.scalar.index import Extent
from tuner.serving.blueprint import Requirement


@dataclass(frozen=True)
class Measure:
    """The dimension becomes one `element` of a buffer of `int64`, which must be a valid size."""

    buffer: Any
    element: int
    dim: str
    node: str


@dataclass(frozen=True)
class Assign:
    """These dimensions take new sizes, all at once."""

    sizes: Mapping[str, Extent]


@dataclass(frozen=True)
class Draw:
    """The dimension becomes another number each time: a count that starts at the `seed`, or else at
    random, when the model is compiled or loaded."""

    dim: str
    seed: int | None


@dataclass(frozen=True)
class Swap:
    """Two buffers trade their memory."""

    buffer: Any
    other: Any


@dataclass(frozen=True)
class Inside:
    """From here on, a buffer lies `offset` bytes into the `other`, which grows to hold it."""

    buffer: Any
    other: Any
    offset: Extent


@dataclass(frozen=True)
class Choice:
    """Runs the first of its two `routines` if the condition is positive, or else the second."""

    condition: Extent
    routines: tuple[tuple[Any, ...], ...]


@dataclass(frozen=True)
class Repeat:
    """Runs its one routine for as long as the condition is positive."""

    condition: Extent
    routines: tuple[tuple[Any, ...], ...]


Item: TypeAlias = int | Requirement | Measure | Assign | Draw | Swap | Inside | Choice | Repeat
Routine: TypeAlias = tuple[Item, ...]

CONTROLS = (Measure, Assign, Draw, Swap, Inside, Choice, Repeat)


def items_in(routine: Routine) -> Iterator[Item]:
    """Those in regions too."""
    for item in routine:
        yield item
        for inner in item.routines if isinstance(item, Choice | Repeat) else ():
            yield from items_in(inner)


def late_dims(routine: Routine) -> list[str]:
    found: list[str] = []
    for item in items_in(routine):
        found += [item.dim] if isinstance(item, Measure | Draw) else []
        found += item.sizes if isinstance(item, Assign) else []
    return list(dict.fromkeys(found))


def buffers_in(item: Item) -> tuple[Any, ...]:
    """Those that the control itself names."""
    if isinstance(item, Swap | Inside):
        return item.buffer, item.other
    return (item.buffer,) if isinstance(item, Measure) else ()


def with_buffers(routine: Routine, new: Callable[[Any], Any]) -> Routine:
    """With what stands for each buffer."""

    def changed(item: Item) -> Item:
        match item:
            case Measure():
                return replace(item, buffer=new(item.buffer))
            case Swap() | Inside():
                return replace(item, buffer=new(item.buffer), other=new(item.other))
            case Choice() | Repeat():
                return replace(item, routines=tuple(with_buffers(x, new) for x in item.routines))
        return item

    return tuple(map(changed, routine))
