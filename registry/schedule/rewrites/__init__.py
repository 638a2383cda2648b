"""Other ways to compute a stage. Traces name them, so a released rewrite never changes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from registry.schedule.rewrites import narrow, one_pass, skip_padding, stride_phases, winograd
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
        "a floating-point convolution with stride 1, one group and a window of 3 taps, "
        "or for tiles of 4 up to 16",
        {"tile": (2, 4)},
        1e-4,
    ),
    "integer_winograd": Rewrite(
        winograd.build_in_integers,
        "a convolution of bytes with a 3-tap window, stride 1, one group and up to 16,000 terms",
        {},
    ),
    "stride_phases": Rewrite(stride_phases.build, "a window over an input dilated with zeros", {}),
    "skip_padding": Rewrite(skip_padding.build, "a window over an input padded with zeros", {}),
    "absorb_constants": Rewrite(
        narrow.absorb_constants, "to read a stage that makes constants wider", {}
    ),
    "absorb_blocks": Rewrite(
        narrow.absorb_blocks, "a reduction over the results of a short tensorized sum", {}
    ),
    "widen": Rewrite(narrow.widen, "a 16-bit operand that is not constant", {}),
    "one_pass": Rewrite(
        one_pass.build,
        "a product of values with the softmax of a product, none of them scheduled yet",
        {
            "queries": one_pass.QUERIES,
            "keys": one_pass.KEYS,
            "heads": (0, 1),
            "parts": one_pass.PARTS,
            "dense": (0, 1),
        },
    ),
}


def is_strict(trace: Iterable[Mapping[str, Any]]) -> bool:
    """Whether these steps change nothing but the order of sums. A rewrite with a tolerance also
    mixes elements, so that a result's rounding depends on neighbours that it does not read."""
    names = [step.get("name") for step in trace if step.get("op") == "rewrite"]
    return not any(rewrite.tolerance for name, rewrite in REWRITES.items() if name in names)
