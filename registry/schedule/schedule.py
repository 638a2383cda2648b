"""A schedule: a workload, a target, and the steps taken on it."""

from __future__ import annotations

import copy
import functools
from typing import Any

from registry.errors import ScheduleError
from registry.schedule.flow import Flow
from registry.schedule.plan import Plan
from registry.schedule.printer import loop_nest
from registry.schedule.python import to_python
from registry.schedule.rewrites import REWRITES, is_strict
from registry.schedule.stage import Stage
from registry.schedule.steps import Steps, TraceStep
from registry.schedule.task import Task
from registry.target import Target
from registry.workload import Tensor, Workload
from registry.workload.scalar.dtypes import DTYPES

_FLOAT64_GAIN = 1e-6  # How much less error is allowed than in float32.


class Schedule:
    """How to run a workload on a target. `str()` prints the loop nest."""

    def __init__(self, workload: Workload | Task | str, target: Target | str = "cpu") -> None:
        task = Task.of(workload, target)
        self.workload = task.workload
        self.target = task.target
        self.steps = Steps(_plain_plan(self.workload.stages, self.workload), [], self.target)
        # What the rules decided and what they were offered, if they made this schedule.
        self.decisions: dict[str, Any] = {}
        self.choices: dict[str, tuple[Any, ...]] = {}

    @property
    def plan(self) -> Plan:
        return self.steps.plan

    @property
    def trace(self) -> list[TraceStep]:
        """The steps so far, as JSON data. They name positions, never the user's names."""
        return [{k: copy.copy(v) for k, v in step.items()} for step in self.steps.trace]

    @property
    def stages(self) -> list[Stage]:
        """Producers before consumers, inlined stages included."""
        return [Stage(self.steps, key) for key in self.plan.flow.stages]

    @property
    def anchor(self) -> Stage:
        """The reduction with most axes; without one, the first output."""
        return Stage(self.steps, f"s{self.workload.stages.index(self.workload.anchor)}")

    def stage(self, name: str) -> Stage:
        for stage in self.stages:
            if stage.name == name:
                return stage
        names = ", ".join(stage.name for stage in self.stages)
        raise ScheduleError(f"there is no stage {name!r}. The stages are: {names}.")

    @property
    def tolerance(self) -> float | None:
        """The relative error that its rewrites may cause, if more than plain rounding."""
        used = (REWRITES[step["name"]] for step in self.steps.trace if step["op"] == "rewrite")
        most = max((rewrite.tolerance for rewrite in used if rewrite.tolerance), default=None)
        halves = (x.sweep.rounded_to for x in self.plan.flow.live if x.sweep)
        most = next((DTYPES[half].tolerance for half in halves if half), most)
        narrow = any(t.dtype == "float32" for t in (*self.workload.inputs, *self.workload.stages))
        return most if most is None or narrow else most * _FLOAT64_GAIN

    @property
    def is_strict(self) -> bool:
        """Whether it computes what the workload says, up to the order of sums."""
        return is_strict(self.steps.trace)

    def copy(self) -> Schedule:
        other = copy.copy(self)
        other.steps = Steps(self.plan, list(self.steps.trace), self.target)
        other.decisions = dict(self.decisions)
        return other

    def to_python(self) -> str:
        """A program that defines these steps as `schedule_fn`, and rebuilds them as `sch`."""
        return to_python(self.workload, self.target, self.steps.trace)

    def __str__(self) -> str:
        return loop_nest(self.plan)

    def __repr__(self) -> str:
        steps = len(self.steps.trace)
        return f"<Schedule of {self.workload.name!r} for {self.target}, {steps} steps>"


# The stages are part of the key because equal workloads may name theirs differently.
@functools.lru_cache(maxsize=64)
def _plain_plan(stages: tuple[Tensor, ...], workload: Workload) -> Plan:
    return Plan.of(Flow.of(workload))
