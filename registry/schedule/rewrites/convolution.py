"""The parts of a convolution that Winograd's rewrite and its guard work on."""

from __future__ import annotations

from typing import NamedTuple

from registry.schedule.rewrites.stages import length, size
from registry.workload.scalar.expr import Load
from registry.workload.scalar.index import Extent, Var, ceil_div

GROUPED_TILE = 4
_MOST_TOGETHER = 5  # More would need points at which the rounding is too coarse.


class Window(NamedTuple):
    """A dimension of the data that is read at `position + step × tap`."""

    position: Var
    tap: Var
    step: int

    @property
    def halo(self) -> int:
        return self.step * (size(self.tap) - 1)

    @property
    def width(self) -> int:
        """The taps that are transformed together. A long window is cut into groups as long as a
        tile, so that each group reads the input of a later tile, which is transformed anyway."""
        return size(self.tap) if size(self.tap) <= _MOST_TOGETHER else GROUPED_TILE

    @property
    def groups(self) -> int:
        return -(-size(self.tap) // self.width)

    @property
    def spare(self) -> int:
        """The tiles at the end that only later groups read."""
        return (self.groups - 1) * self.step

    def tiles(self, m: int) -> Extent:
        """With a dilation, `step` tiles interleave in each stretch of `m × step` positions."""
        return ceil_div(length(self.position), m * self.step) * self.step + self.spare

    def covered(self, m: int) -> Extent:
        """The positions that the tiles read."""
        return self.tiles(m) * m + self.step * (self.width - 1)


class Convolution(NamedTuple):
    """`transformed` are the last one or two windows of three taps, or else one longer window. The
    `others` stay sums."""

    data: Load
    weight: Load
    transformed: list[Window]
    others: list[Window]
    images: list[Var]  # The spatial axes that are neither transformed nor the filter's.
    channel: Var
    filter: Var
