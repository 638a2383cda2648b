"""A workload on a target: the unit that is tuned and dispatched."""

from __future__ import annotations

import math
import numbers
from dataclasses import dataclass

from registry.errors import ArgumentError
from registry.target import Target
from registry.workload import Workload


@dataclass(frozen=True, init=False)
class Task:
    """`weight` is how often the task runs, which steers a tuning budget."""

    workload: Workload
    target: Target
    name: str
    weight: float

    def __init__(
        self,
        workload: Workload | str,
        target: Target | str = "cpu",
        *,
        name: str | None = None,
        weight: float = 1,
    ) -> None:
        if isinstance(workload, str):
            workload = Workload.parse(workload)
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

    @staticmethod
    def of(what: Task | Workload | str, target: Target | str = "cpu") -> Task:
        """`what` as a task. A task keeps its own target unless another than "cpu" is named."""
        if not isinstance(what, Task):
            return Task(what, target)
        if target == "cpu":
            return what
        return Task(what.workload, target, name=what.name, weight=what.weight)
