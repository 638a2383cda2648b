"""A workload on a target: the unit that is tuned and dispatched."""

from __future__ import annotations

import functools
import math
import numbers
from dataclasses import dataclass, field, replace

from registry.errors import ArgumentError
from registry.target import Target
from registry.workload import Workload

_parse = functools.lru_cache(maxsize=256)(Workload.parse)


@dataclass(frozen=True, init=False)
class Task:
    """`weight` is how often the task runs, which steers a tuning budget.

    `footprint` is the bytes of weights that its model reads between two of its calls. Tuning
    times it with its own weights as cold as that leaves them.
    """

    workload: Workload
    target: Target
    name: str
    weight: float
    footprint: int = field(compare=False, repr=False)

    def __init__(
        self,
        workload: Workload | str,
        target: Target | str = "cpu",
        *,
        name: str | None = None,
        weight: float = 1,
        footprint: int = 0,
    ) -> None:
        if isinstance(workload, str):
            workload = _parse(workload)
        if not isinstance(workload, Workload):
            raise ArgumentError(
                f"expected a Workload, a Task or a spec, not {type(workload).__name__}; "
                "wrap tensors in Workload(inputs, outputs)"
            )
        if not isinstance(weight, numbers.Real | float | int) or not 0 < weight < math.inf:
            raise ArgumentError(f"a task's weight must be a positive number, not {weight!r}")
        object.__setattr__(self, "workload", workload)
        object.__setattr__(self, "target", Target.parse(target))
        object.__setattr__(self, "name", workload.name if name is None else name)
        object.__setattr__(self, "weight", weight)
        object.__setattr__(self, "footprint", footprint)

    @staticmethod
    def of(what: Task | Workload | str, target: Target | str = "cpu") -> Task:
        """`what` as a task. A task keeps its own target unless another than "cpu" is named."""
        if not isinstance(what, Task):
            return Task(what, target)
        if target == "cpu":
            return what
        return replace(what, target=Target.parse(target))
