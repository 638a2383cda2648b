"""A compiled model as plain data, less its code and weights. Running it takes no workload."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from registry.workload.scalar.index import Extent
from tuner.runtime.selector import Selector
from tuner.serving.plan import Planner


@dataclass(frozen=True)
class Call:
    """A layer. `places` are its buffers, and `constants` has the key of each weight by name."""

    name: str
    kernel: int
    places: tuple[int, ...]
    constants: Mapping[str, str]


@dataclass(frozen=True)
class Growth:
    """The output named `present` is the input named `past`, and more of it along `axis`.

    If the two lie in one array, `append` does the work of the call at `position`. Its result
    has a place of its own, whose address is where the past ends.
    """

    past: str
    present: str
    axis: int
    position: int
    append: Call


@dataclass(frozen=True)
class Blueprint:
    """`selectors` has one for each kernel.

    Kernels take what grows as the start of an array whose axis is as long as one of the dimensions
    in `rooms`. Outside a session, each of those is the extent that it has there.

    The layers are certain to be defined while all `extents` are positive, and no `counts` vast.
    """

    title: str
    planner: Planner
    selectors: tuple[Selector, ...]
    calls: tuple[Call, ...]
    growths: tuple[Growth, ...]
    rooms: Mapping[str, Extent]
    extents: tuple[Extent, ...]
    counts: tuple[Extent, ...]
