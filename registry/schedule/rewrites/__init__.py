"""Other ways to compute a stage. Traces name them, so a released rewrite never changes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

from registry.schedule.rewrites import stride_phases, winograd
from registry.schedule.rewrites.stages import Replacement


class Rewrite(NamedTuple):
    """`build` gives None for a stage that does not match. `tolerance` is the error to allow in
    float32, relative to the largest output, where that is more than plain rounding."""

    build: Callable[..., Replacement | None]
    needs: str
    params: Mapping[str, tuple[int, ...]]
    tolerance: float | None = None


REWRITES = {
    "winograd": Rewrite(
        winograd.build,
        "a floating-point convolution of static size with a 3-tap window, stride 1 and one group",
        {"tile": (2, 4)},
        1e-4,
    ),
    "stride_phases": Rewrite(
        stride_phases.build, "a convolution of static size over an input dilated with zeros", {}
    ),
}
