"""A compiled model as plain data, less its code and weights. Running it takes no workload."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from registry.workload.scalar.index import Extent, as_extent, dim
from tuner.runtime.program import Argument, Sizes
from tuner.runtime.selector import Selector

CHECK = "check: "  # Starts the name of a layer that is there to fail. Its message follows.
# In a call on kept tokens: how many it takes, of which sequence, where they start in that, and how
# many of other sequences come before them. No user's dimension has a space in its name.
LENGTH, SEQUENCE, START, BEFORE = (
    dim(f"the {name}").index for name in ("length", "sequence", "start", "tokens before")
)


def bound(size: Extent, sizes: Sizes) -> Extent:
    """With these of its dimensions replaced by numbers."""
    if isinstance(size, int):
        return size
    return as_extent(size.substitute({dim(name): n for name, n in sizes.items()}))


@dataclass(frozen=True)
class Requirement:
    """A node took it for granted that `small` is at most `large`. The `wish` may say why."""

    small: Extent
    large: Extent
    node: str
    wish: str = ""

    def holds(self, sizes: Sizes) -> bool:
        """Unless these sizes rule it out."""
        slack = bound(self.large - self.small, sizes)
        return not isinstance(slack, int) or slack >= 0


@dataclass(frozen=True)
class Buffers:
    """They are numbered from the inputs, through the outputs, to the other layers' results.

    The arena is a row of `slots`, each as large as the largest of its sizes in bytes. `homes` has
    each buffer's slot, and its offset in that. Those whose sizes show only in mid-call lie
    elsewhere, each in the one of the heap's `blocks` that has its number.
    """

    inputs: tuple[Argument, ...]
    outputs: tuple[Argument, ...]
    slots: tuple[tuple[Extent, ...], ...]
    homes: tuple[tuple[int, int], ...]
    blocks: Mapping[int, int]


@dataclass(frozen=True)
class Call:
    """A kernel's call for the model's `layer`. `places` are its buffers, and `constants` has the
    key of each weight by name.

    `when` says whether it is for batches that are "whole", or for those with padding: on "all" the
    kept tokens, or on those of "each" sequence. The last two have `sizes` for some of the kernel's
    dimensions, and `offsets` in bytes into their buffers.
    """

    name: str
    layer: int
    kernel: int
    places: tuple[int, ...]
    constants: Mapping[str, str]
    when: Literal["always", "whole", "all", "each"] = "always"
    sizes: Mapping[str, Extent] = field(default_factory=dict)
    offsets: tuple[Extent, ...] = ()


@dataclass(frozen=True)
class Padding:
    """The calls before `position` fill the buffer `table`. For each of the `batch` sequences, that
    has how many kept tokens come before it and where its own start; and then how many are kept."""

    position: int
    table: int
    batch: Extent
    length: Extent


@dataclass(frozen=True)
class Growth:
    """The output named `present` is the input named `past`, and more of it along `axis`.

    If the two lie in one array, `append` does the work of the call at `position`. Its result
    has a place of its own, whose address is where the past ends. If it `is_rewritten`, a later call
    may then change any of it.
    """

    past: str
    present: str
    axis: int
    position: int
    append: Call
    is_rewritten: bool = False


@dataclass(frozen=True)
class Overwrite:
    """An output is the input named `past` with some elements changed, and can be written in its
    memory. If data chooses their places along just one axis, that is `axis`."""

    past: str
    axis: int | None


@dataclass(frozen=True)
class Blueprint:
    """`selectors` has one for each kernel.

    Kernels take what grows as the start of an array whose axis is as long as one of the dimensions
    in `rooms`. Outside a session, each of those is the extent that it has there.

    The layers are certain to be defined while all `extents` are positive, and no `counts` vast.

    `overwrites` has the outputs that the kernels can write in place, by name. `initial` is as in
    the model's graph.

    Without a `routine`, which `controls.py` describes, the calls run once each. The `late` layers
    are those whose sizes are worked out only when their turn comes.
    """

    title: str
    buffers: Buffers
    requirements: tuple[Requirement, ...]
    selectors: tuple[Selector, ...]
    calls: tuple[Call, ...]
    growths: tuple[Growth, ...]
    rooms: Mapping[str, Extent]
    extents: tuple[Extent, ...]
    counts: tuple[Extent, ...]
    padding: Padding | None
    overwrites: Mapping[str, Overwrite] = field(default_factory=dict)
    initial: Mapping[str, str] = field(default_factory=dict, kw_only=True)
    routine: tuple[Any, ...] = field(default=(), kw_only=True)
    late: frozenset[int] = field(default=frozenset(), kw_only=True)
