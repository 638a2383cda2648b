"""A workload as CUDA C, with what a caller must know to launch it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from tuner.runtime.program import Argument, sized_shape

ALIGNMENT = 16  # Of every pointer that a kernel is given.


@dataclass(frozen=True)
class Launch:
    """The kernel's parameters are the routine's pointers at `slots`.

    `shared_bytes` is its dynamic shared memory.
    """

    symbol: str
    grid: tuple[Any, ...]
    block: tuple[int, ...]
    shared_bytes: int
    slots: tuple[int, ...]


@dataclass(frozen=True)
class Routine:
    """Launches that run in order. Its pointers are `inputs`, `outputs`, `bound`, then `scratch`.

    If it `checks_indices`, the last scratch array is an int32 that is set when an index read from
    data is out of range. With `dims`, the one before is a vector of their sizes, and shapes and
    grids may be indices over them.
    """

    inputs: tuple[Argument, ...]
    outputs: tuple[Argument, ...]
    bound: tuple[Argument, ...]
    scratch: tuple[Argument, ...]
    launches: tuple[Launch, ...]
    checks_indices: bool
    dims: tuple[str, ...] = ()

    @property
    def sizes_slot(self) -> int:
        """Where the vector of sizes is among the scratch arrays."""
        return len(self.scratch) - 1 - self.checks_indices

    def at(self, sizes: Mapping[str, int]) -> Routine:
        """The static description for these sizes. A launch with nothing to do is left out."""
        sides = (self.inputs, self.outputs, self.bound, self.scratch)
        inputs, outputs, bound, scratch = (tuple(a.at(sizes) for a in side) for side in sides)
        sized = (replace(x, grid=sized_shape(x.grid, sizes)) for x in self.launches)
        launches = tuple(launch for launch in sized if min(launch.grid) > 0)
        return Routine(inputs, outputs, bound, scratch, launches, self.checks_indices, self.dims)


@dataclass(frozen=True)
class Program:
    """`prepare` runs once, on constants. Each bound argument of `run` is, by name, one of its
    outputs or a constant as it was given."""

    source: str
    run: Routine
    prepare: Routine | None
