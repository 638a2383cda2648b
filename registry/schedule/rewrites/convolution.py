"""The parts of a convolution that Winograd's rewrite and its guard work on."""

from __future__ import annotations

from typing import NamedTuple

from registry.schedule.rewrites.stages import length, size
from registry.workload.scalar.expr import Load
from registry.workload.scalar.index import Extent, Var, ceil_div


class Window(NamedTuple):
    """A dimension of the data that is read at `position + step × tap`."""

    position: Var
    tap: Var
    step: int

    @property
    def halo(self) -> int:
        return self.step * (size(self.tap) - 1)

    def tiles(self, m: int) -> Extent:
        """With a dilation, `step` tiles interleave in each stretch of `m × step` positions."""
        return ceil_div(length(self.position), m * self.step) * self.step


class Convolution(NamedTuple):
    """`transformed` are the last one or two windows of three taps. The `others` stay sums."""

    data: Load
    weight: Load
    transformed: list[Window]
    others: list[Window]
    images: list[Var]  # The spatial axes that are neither transformed nor the filter's.
    channel: Var
    filter: Var
