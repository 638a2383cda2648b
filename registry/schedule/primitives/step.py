"""What a primitive is given, and what it gives back."""

from __future__ import annotations

from typing import NamedTuple

from registry.schedule.flow import Definition
from registry.schedule.loops import Loops
from registry.schedule.plan import Plan
from registry.target import Target


class Outcome(NamedTuple):
    """The next plan, with the handles of the loops or stages that the step made."""

    plan: Plan
    made: tuple[str, ...] = ()


class Step(NamedTuple):
    """`handle` starts the handles of whatever the step makes."""

    plan: Plan
    stage: Definition
    handle: str
    target: Target

    @property
    def loops(self) -> Loops:
        return self.plan.loops[self.stage.key]

    def with_loops(self, **changes: object) -> Plan:
        return self.plan.with_loops(self.stage.key, self.loops.but(**changes))
