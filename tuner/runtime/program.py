"""A workload as LLVM IR, with what a caller must know to run it.

Each function is `i32 @symbol(ptr %args, ptr %workspace, ptr %parallel_for)`:

- `args` holds one pointer for each of its arguments. All are C-contiguous and aligned to their
  element, and no written one overlaps another.
- `workspace` is 64-byte aligned, holds anything, and belongs to this call alone.
- `parallel_for` is `void (ptr task, ptr closure, i64 count, i64 threads)`. It covers `0..count`
  with calls of `void task(ptr closure, i64 begin, i64 end, i64 worker)`, where `worker` is below
  `threads` and no two running calls of one region share it.
- The result is 0, or `BAD_INDEX`.

The code names no outside symbol but C's memory and maths functions.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from registry.workload.scalar.index import Extent, as_index, dim

# Stored times and failures are trusted only under the same version: raise it whenever the
# generated code changes enough to change them.
COMPILER = "2"

BAD_INDEX = 1  # An index that was read from data is out of range.


def sized_shape(shape: tuple[Extent, ...], sizes: Mapping[str, int]) -> tuple[int, ...]:
    values = {dim(name): int(size) for name, size in sizes.items()}
    return tuple(as_index(extent).substitute(values).const for extent in shape)


@dataclass(frozen=True)
class Argument:
    name: str
    shape: tuple[Any, ...]  # Integers, or indices over dimensions.
    dtype: str

    def at(self, sizes: Mapping[str, int]) -> Argument:
        return Argument(self.name, sized_shape(self.shape, sizes), self.dtype)


@dataclass(frozen=True)
class Function:
    """Its `args` are `inputs`, `outputs`, `bound`, then a vector of the sizes of any `dims`."""

    symbol: str
    inputs: tuple[Argument, ...]
    outputs: tuple[Argument, ...]
    bound: tuple[Argument, ...]
    workspace_bytes: Any  # An integer, or an index over dimensions.
    dims: tuple[str, ...] = ()

    def at(self, sizes: Mapping[str, int]) -> Function:
        """The static description for these sizes. Their vector is its last bound argument."""
        vector = (Argument("sizes", (len(self.dims),), "int64"),) if self.dims else ()
        sides = (self.inputs, self.outputs, self.bound)
        inputs, outputs, bound = (tuple(a.at(sizes) for a in side) for side in sides)
        (workspace,) = sized_shape((self.workspace_bytes,), sizes)
        return Function(self.symbol, inputs, outputs, bound + vector, workspace)


@dataclass(frozen=True)
class Program:
    """`prepare` runs once: its inputs are constants, by name, and its outputs their packed forms.

    `run` takes the other inputs and the outputs. Each of its bound arguments is, by name, an
    output of `prepare` or a constant as it was given.
    """

    source: str
    run: Function
    prepare: Function | None
    # For a dynamic workload, a digest of each output of `prepare`: equal digests, equal bytes.
    layouts: Mapping[str, str] = field(default_factory=dict)
