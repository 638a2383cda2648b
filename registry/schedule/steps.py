"""Applies the steps of a trace, whether they come from a stage's methods or from storage."""

from __future__ import annotations

from typing import Any

from registry.errors import ScheduleError
from registry.schedule.flow import Definition
from registry.schedule.launch import for_target
from registry.schedule.legality import check_update_order, require_update_step
from registry.schedule.plan import Plan
from registry.schedule.primitives import PRIMITIVES
from registry.schedule.primitives.step import Step
from registry.target import Target

MAX_STEPS = 10_000
_AROUND_A_SWEEP = ("split", "fuse", "reorder", "parallel", "grain", "bind")

TraceStep = dict[str, Any]


class Steps:
    """A trace, and the plan that it has led to."""

    def __init__(self, plan: Plan, trace: list[TraceStep], target: Target) -> None:
        self.target = target
        self.plan = plan
        self.trace = trace

    def apply(self, step: TraceStep) -> tuple[str, ...]:
        """Take one step and return the handles that it made. Nothing in `step` is trusted."""
        op = step.get("op") if isinstance(step, dict) else None
        if not isinstance(op, str) or op not in PRIMITIVES:
            raise ScheduleError(f"not a schedule step: {step!r:.100}")
        primitive = PRIMITIVES[op]
        if step.keys() != {"op", "stage", *primitive.params}:
            raise ScheduleError(f"a {op} step holds op, stage, {', '.join(primitive.params)}.")
        if len(self.trace) >= MAX_STEPS:
            raise ScheduleError(f"a schedule has at most {MAX_STEPS} steps.")
        stage = self._stage(op, step["stage"])
        if stage.sweep and op not in _AROUND_A_SWEEP:
            raise ScheduleError(
                f"cannot {op} in stage {stage.name!r}: its rewrite has fixed all that is inside "
                f"its loops.\nUse {', '.join(_AROUND_A_SWEEP)}."
            )
        args: dict[str, Any] = {}
        for param, kind in primitive.params.items():
            value = step[param]
            if not kind.endswith("*"):
                args[param] = self._decode(op, stage, kind, value)
            elif isinstance(value, list):
                args[param] = [self._decode(op, stage, kind[:-1], item) for item in value]
            else:
                raise ScheduleError(f"the {param} of a {op} step must be a list.")
        if stage.is_update:
            require_update_step(self.plan, stage, op, args.get("loop"))
        plan, made = primitive.apply(
            Step(self.plan, stage, f"r{len(self.trace)}", self.target), **args
        )
        if stage.is_update:
            check_update_order(plan, stage)
        self.plan = for_target(plan, op, stage.key, self.target)
        self.trace.append(step)
        return made

    def mark(self) -> tuple[Plan, int]:
        """The present state, for `undo`."""
        return self.plan, len(self.trace)

    def undo(self, mark: tuple[Plan, int]) -> None:
        self.plan = mark[0]
        del self.trace[mark[1] :]

    def _decode(self, op: str, stage: Definition, kind: str, value: Any) -> Any:
        if kind.startswith("value") or (value is None and kind.endswith("?")):
            return value
        if kind.startswith("stage"):
            return self._stage(op, value).key
        if kind == "operand":
            slots = [f"{stage.root}.o{n}" for n in range(len(stage.operands))]
            if value not in slots:
                raise ScheduleError(
                    f"{op} on stage {stage.name!r}: that is not one of its present operands."
                )
            return slots.index(value)
        if value in self.plan.loops[stage.key].order:
            return value
        return self._foreign_loop(op, stage, value, allowed=kind == "any_loop")

    def _foreign_loop(self, op: str, stage: Definition, handle: Any, allowed: bool) -> str:
        why = f"there is no loop {handle!r:.40} any more"
        for key, loops in self.plan.loops.items():
            if isinstance(handle, str) and handle in loops.labels:
                owner, name = self._stage(op, key), loops.name(handle)
                if handle not in loops.order:
                    why = f"loop {name!r} was split or fused. Use the loops that step returned"
                elif allowed:
                    return handle
                else:
                    why = f"loop {name!r} belongs to stage {owner.name!r}"
        own = self.plan.loops[stage.key]
        present = ", ".join(map(own.name, own.order)) or "none"
        raise ScheduleError(f"cannot {op} in stage {stage.name!r}: {why}.\nIts loops: {present}.")

    def _stage(self, op: str, key: Any) -> Definition:
        stage = self.plan.flow.stages.get(key) if isinstance(key, str) else None
        if stage is None:
            raise ScheduleError(f"cannot {op}: this workload has no stage {key!r:.40}.")
        if not stage.live:
            raise ScheduleError(f"cannot {op}: stage {stage.name!r} is inlined, and has no loops.")
        return stage
