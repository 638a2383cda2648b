"""The loops of one stage: how they derive from its axes, their order, and what hangs on them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from registry.schedule.flow import Definition
from registry.target.instructions import TensorCore
from registry.workload.scalar.index import (
    Extent,
    Index,
    Kind,
    as_extent,
    as_index,
    ceil_div,
    product,
)
from registry.workload.scalar.ranges import simplify

BLOCK_AXES = ("blockIdx.x", "blockIdx.y", "blockIdx.z")
THREAD_AXES = ("threadIdx.x", "threadIdx.y", "threadIdx.z")


class Split(NamedTuple):
    parent: str
    children: tuple[str, ...]
    factors: tuple[int, ...]


class Fuse(NamedTuple):
    parents: tuple[str, ...]
    child: str


class Label(NamedTuple):
    name: str
    kind: Kind


class Prefetch(NamedTuple):
    slot: int
    loop: str
    distance: int


@dataclass(frozen=True, eq=False)
class Loops:
    """Loops go by their trace handles. Extents are derived, so that they follow a stage's box."""

    axes: tuple[str, ...]
    order: tuple[str, ...]
    labels: Mapping[str, Label]
    relations: tuple[Split | Fuse, ...] = ()
    marks: Mapping[str, str] = field(default_factory=dict)
    attach: tuple[str, str] | None = None
    tile_at: str | None = None
    packs: Mapping[int, str | None] = field(default_factory=dict)
    prefetches: tuple[Prefetch, ...] = ()
    grain: int = 1  # The fewest turns of its parallel loops that are worth a thread
    core: TensorCore | None = None  # It runs the three innermost loops.

    @staticmethod
    def of(stage: Definition) -> Loops:
        labels = {f"{stage.root}.a{i}": Label(a.name, a.kind) for i, a in enumerate(stage.axes)}
        return Loops(tuple(labels), tuple(labels), labels)

    def but(self, **changes: object) -> Loops:
        # dataclasses.replace costs several times as much, and replay does little else.
        changed = object.__new__(Loops)
        changed.__dict__.update(self.__dict__, **changes)
        return changed

    def name(self, loop: str) -> str:
        return self.labels[loop].name

    def reduces(self, loop: str) -> bool:
        return self.labels[loop].kind == "reduce"

    def is_bound(self, loop: str) -> bool:
        """Whether a GPU's blocks or threads run the loop."""
        return self.marks.get(loop) in (*BLOCK_AXES, *THREAD_AXES)

    def by_significance(self) -> list[str]:
        """The loops in the order that they would have if none had been reordered."""
        order = list(self.axes)
        for relation in self.relations:
            if isinstance(relation, Split):
                at = order.index(relation.parent)
                order[at : at + 1] = relation.children
            else:
                order[order.index(relation.parents[-1])] = relation.child
                order = [loop for loop in order if loop not in relation.parents]
        return order

    def sources(self, loop: str) -> list[int]:
        """The positions of the axes that the loop comes from, the most significant first."""
        for relation in self.relations:
            if isinstance(relation, Split) and loop in relation.children:
                return self.sources(relation.parent)
            if isinstance(relation, Fuse) and loop == relation.child:
                return [n for parent in relation.parents for n in self.sources(parent)]
        return [self.axes.index(loop)]

    def is_fused(self, loop: str) -> bool:
        """Whether the loop is, or is a part of, several loops joined."""
        for relation in reversed(self.relations):
            if isinstance(relation, Split) and loop in relation.children:
                loop = relation.parent
        return any(isinstance(r, Fuse) and r.child == loop for r in self.relations)

    def depth(self, loop: str | None) -> int:
        """How many loops enclose the body of `loop`; None stands for outside them all."""
        return 0 if loop is None else self.order.index(loop) + 1

    @property
    def tile_depth(self) -> int:
        """How many loops enclose the accumulator tile, which outlives every reduction loop."""
        spatial = next((i for i, x in enumerate(self.order) if self.reduces(x)), len(self.order))
        return spatial if self.tile_at is None else min(spatial, self.depth(self.tile_at))

    def extents(self, axis_extents: Sequence[Extent]) -> dict[str, Extent]:
        """The extent of every loop that ever was. A factor shrinks to what there is to split."""
        extents = dict(zip(self.axes, axis_extents, strict=True))
        for relation in self.relations:
            if isinstance(relation, Fuse):
                extents[relation.child] = product(extents[p] for p in relation.parents)
                continue
            left = extents[relation.parent]
            for child, factor in zip(relation.children[:0:-1], relation.factors[::-1], strict=True):
                factor = max(min(factor, left), 1) if isinstance(left, int) else factor
                extents[child] = factor
                left = as_extent(ceil_div(left, factor))
            extents[relation.children[0]] = left
        return extents


def ravel(places: Iterable[tuple[Index, Extent]]) -> Index:
    """The row-major position of these positions, each with its extent."""
    flat = as_index(0)
    for position, extent in places:
        flat = flat * extent + position
    return flat


def unravel(flat: Index, extents: Sequence[Extent]) -> list[Index]:
    """The inverse of `ravel`. The first position is not wrapped around."""
    inner = []
    for extent in extents[:0:-1]:
        inner.append(simplify(flat % (extent or 1)))
        flat = simplify(flat // (extent or 1))
    return [flat, *reversed(inner)][: len(extents)]
