"""The threads of a block, and how loops are dealt out to them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from registry.schedule.launch import size_of
from registry.schedule.loops import THREAD_AXES, unravel
from registry.workload.scalar.index import Index, Var
from registry.workload.scalar.ranges import simplify


class Threads(NamedTuple):
    """`axes` has a variable for each of threadIdx.x, y and z; `rank` counts through all three."""

    axes: dict[str, Var]
    rank: Var

    @staticmethod
    def of(block: Sequence[int]) -> Threads:
        sizes = zip(THREAD_AXES, block, strict=True)
        axes = {axis: Var(f"t{axis[-1]}", size) for axis, size in sizes}
        return Threads(axes, Var("rank", math.prod(block)))

    @property
    def block(self) -> tuple[int, ...]:
        return tuple(size_of(var.extent) for var in self.axes.values())

    @property
    def size(self) -> int:
        return size_of(self.rank.extent)

    def share(self, loops: Sequence[Var]) -> tuple[Var, dict[Var, Index], Index]:
        """The rounds, the iteration that a thread takes in each, and the guard that must be at
        least 0 for it. Neighbouring threads take neighbouring iterations of the last loop."""
        total = math.prod(extents := [size_of(var.extent) for var in loops])
        rounds = Var("round", -(-total // self.size))
        flat = simplify(rounds.index * self.size + self.rank.index)
        return rounds, dict(zip(loops, unravel(flat, extents), strict=True)), total - 1 - flat
