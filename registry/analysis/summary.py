"""What a plan will do when it runs, in numbers. The estimate and the cost model both read these."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from registry.analysis.footprint import Walk
from registry.analysis.operations import Operations
from registry.target.instructions import AMX

Role = Literal["read", "epilogue", "store"]


class Level(NamedTuple):
    """One loop. `mark` is `parallel`, `unroll`, `vectorize`, `amx` or None."""

    extent: int
    mark: str | None
    reduces: bool


class Tile(NamedTuple):
    """One version of the tile, full or tail, which runs `steps` times in a call of the kernel.

    `copies` gives, by loop depth, how often the code of that loop is repeated: a vector is one.
    """

    steps: float
    copies: dict[int, int]

    @property
    def vectors(self) -> int:
        return math.prod(self.copies.values())

    def accesses(self, access: Access) -> int:
        """How many distinct loads or stores of `access` one step makes."""
        return math.prod(n for depth, n in self.copies.items() if access.walk.moves[depth])


class Access(NamedTuple):
    """A read in the body or in the write-back, or the store.

    `stride` is in elements along the innermost loop: 0 is a broadcast, and None a gather. A `local`
    buffer is refilled inside the nest, so it is read from the cache that it fits in.
    """

    name: str
    role: Role
    item_bytes: int
    stride: int | None
    walk: Walk
    constant: bool
    packed: bool
    local: bool
    prefetched: bool


class Pack(NamedTuple):
    """A copy of `elements` elements, made `runs` times inside `depth` loops.

    `stride` is the source's along the copy's innermost loop. A `constant` one is made in `prepare`.
    """

    name: str
    runs: float
    elements: int
    item_bytes: int
    depth: int
    stride: int | None
    constant: bool
    operations: Operations
    sources: tuple[Access, ...]


class Parallelism(NamedTuple):
    """Threads are woken `regions` times for `tasks` tasks, and `busy` of them work on average."""

    regions: int = 0
    tasks: int = 1
    busy: float = 1.0


@dataclass(frozen=True)
class StageSummary:
    """`levels` holds the `enclosing` loops of other stages, then the stage's own; depths index it.

    Counts are for one call of the kernel, so they include what an attached stage recomputes. A
    `constant` stage runs in `prepare`, and costs a call nothing.
    """

    name: str
    constant: bool
    reduces: bool
    levels: tuple[Level, ...]
    enclosing: int
    runs: float
    outputs: float
    points: float
    body: Operations
    epilogue: Operations
    lanes: int  # 1 without a vector loop.
    tiles: tuple[Tile, ...]  # The full one first, unless there are only tails.
    accumulators: int
    registers: int  # The accumulators, and the operands that stay live beside them.
    chain: int  # Steps for which the accumulators stay in registers.
    tile_bytes: int  # Of the accumulator tile in memory; 0 if registers hold the whole reduction.
    masked: bool  # Whether reduced terms are guarded one by one.
    parallelism: Parallelism
    accesses: tuple[Access, ...]
    packs: tuple[Pack, ...]
    steps: int = 1  # How often the scans around it run all of that.

    @property
    def vectors(self) -> float:
        """How many times the body is issued, as a vector or as a scalar."""
        return sum(tile.steps * tile.vectors for tile in self.tiles)

    @property
    def amx_depth(self) -> int:
        """How many steps one AMX instruction takes, or 0 if the stage runs on vectors."""
        return next((x.extent for x in self.levels[self.enclosing :] if x.mark == AMX), 0)

    @cached_property
    def streams(self) -> list[Access]:
        """The accesses that bring in memory of their own: a stencil's taps count once."""
        return list(dict.fromkeys(self.accesses))

    @cached_property
    def footprints(self) -> list[int]:
        """For each depth, the bytes that the loops from there inward touch."""
        return [sum(sizes) for sizes in zip(*(a.walk.bytes for a in self.streams), strict=True)]

    def fetching_loop(self, room: float) -> tuple[int, int]:
        """The depth of the outermost loop whose one iteration fits in a cache, and how often that
        loop runs. Each run fetches what it touches once."""
        fitting = (depth for depth, size in enumerate(self.footprints[1:]) if size <= room)
        depth = next(fitting, max(len(self.levels) - 1, 0))
        return depth, math.prod(level.extent for level in self.levels[:depth])

    def traffic(self, access: Access, room: float) -> float:
        """Bytes of `access` that come into a cache of this size."""
        depth, runs = self.fetching_loop(room)
        return runs * access.walk.bytes[depth]

    @property
    def lane_use(self) -> float:
        """The share of the issued lanes that do work."""
        return min(self.points / (self.vectors * self.lanes), 1.0) if self.vectors else 1.0
