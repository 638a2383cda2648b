"""A decoder that has one program for its first call and another for the later ones."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from registry.errors import ArgumentError
from registry.workload.scalar.index import dim
from tuner.runtime.memory import Array
from tuner.runtime.program import Argument
from tuner.serving.external import SIZE_OF

# What Optimum calls a cache on its way in and out, and the input that chooses a branch.
PAST, PRESENT, FLAG = "past_key_values.", "present.", "use_cache_branch"
STATE, NEW_STATE = "state.", "new_state."  # The same of a buffer that a PyTorch module changes
# An input that has a row for each source serves so many neighbouring rows of the batch.
SOURCES, BEAMS = dim("sources"), dim("beams")
BEAMS_INPUT = SIZE_OF + BEAMS.name


def present_of(past: str) -> str | None:
    pairs = (PAST, PRESENT), (STATE, NEW_STATE)
    return next((b + past.removeprefix(a) for a, b in pairs if past.startswith(a)), None)


def is_shared(x: Argument) -> bool:
    """Whether one row of it serves all beams of a source."""
    return x.shape[:1] == (SOURCES.index,)


def beams_input(beams: int) -> Array:
    return np.empty((0, beams), bool)


@dataclass(frozen=True)
class Signature:
    """What callers pass and get. Each phase takes only the `inputs` that it reads.

    The later one does not write the part of the cache that stays as it is. The file gives such an
    output as one of the `empty` arrays, or has `echoed` the input of that name.
    """

    inputs: tuple[Argument, ...]
    outputs: tuple[Argument, ...]
    empty: tuple[Argument, ...]
    echoed: Mapping[str, str]

    def is_later(self, inputs: object) -> bool:
        """Without the flag, a call that brings a cache is a later one."""
        if not isinstance(inputs, Mapping):
            return False
        if FLAG not in inputs:
            return any(isinstance(name, str) and name.startswith(PAST) for name in inputs)
        flag = np.asarray(inputs[FLAG])
        if (flag.dtype.name, flag.size) != ("bool", 1):
            raise ArgumentError(
                f"input {FLAG!r} must be one bool on the host, which says whether there is a cache"
            )
        return bool(flag.item())

    def inputs_for(self, taken: Collection[str], inputs: Any) -> Any:
        """Those of a call, for the phase that has `taken`. Mistakes are left for it to explain."""
        if not isinstance(inputs, Mapping):
            return inputs
        unread = {x.name for x in self.inputs}.difference(taken)
        given = {name: x for name, x in inputs.items() if name not in unread}
        return given | ({BEAMS_INPUT: beams_input(1)} if BEAMS_INPUT in taken else {})
