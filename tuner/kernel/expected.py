"""The sizes at which a dynamic model is known to run, which its kernels' variants are made for."""

from __future__ import annotations

import contextlib
import contextvars
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from registry.workload import Workload
from tuner.kernel.roles import selector_for, typical_sizes
from tuner.kernel.sizes import evaluate
from tuner.runtime.program import Sizes

# Within these distances, a stored size stands for a typical one, and the usual size does.
_STORED_REACH, _USUAL_REACH = math.log(12), math.log(4)


class Expected(NamedTuple):
    """The first of the `sizes` is the usual one. For a `trial`, speed matters only at these."""

    sizes: Sequence[Sizes] = ()
    trial: bool = False


_expected = contextvars.ContextVar("expected", default=Expected())  # noqa: B039 (immutable)


@contextlib.contextmanager
def expecting(sizes: Sequence[Sizes], trial: bool = False) -> Iterator[None]:
    """Without any sizes, what was expected before still is."""
    token = _expected.set(Expected(sizes, trial) if any(sizes) else _expected.get())
    try:
        yield
    finally:
        _expected.reset(token)


def variant_sizes(workload: Workload, stored: Sequence[Sizes]) -> list[Sizes]:
    """The stored sizes, then the usual one, then typical ones, each unless it is near the former.
    Every variant costs a compilation, so a trial has only those that its sizes choose."""
    distance, (expected, is_trial) = selector_for(workload).distance, _expected.get()
    own = [{x: sizes[x] for x in workload.dims} for sizes in expected if _fills(workload, sizes)]

    def apart(candidates: Sequence[Sizes], taken: Sequence[Sizes], reach: float) -> list[Sizes]:
        return [x for x in candidates if all(distance(each, x) > reach for each in taken)]

    usual = apart(own[:1], stored, _STORED_REACH)
    typical = apart(apart(typical_sizes(workload), stored, _STORED_REACH), usual, _USUAL_REACH)
    found = sorted([*stored, *usual, *typical], key=lambda sizes: math.prod(sizes.values()))
    if not (is_trial and own):
        return found
    chosen = {selector_for(workload, found).nearest(sizes) for sizes in own}
    return [found[n] for n in sorted(chosen)]


def _fills(workload: Workload, sizes: Sizes) -> bool:
    extents = (extent for stage in workload.stages for extent in stage.extents)
    return sizes.keys() >= {*workload.dims} and all(evaluate(x, sizes) > 0 for x in extents)
