"""Replays a stored trace, on its own workload or on a relative."""

from __future__ import annotations

from typing import Any

from registry.errors import ScheduleError
from registry.schedule.primitives import PRIMITIVES
from registry.schedule.schedule import Schedule
from registry.schedule.steps import TraceStep
from registry.target import Target
from registry.workload import Workload


def replay(workload: Workload, target: Target | str, trace: Any, decisions: Any = None) -> Schedule:
    """The schedule that a trace gives, for any size of the family it was made for."""
    if not isinstance(trace, list):
        raise ScheduleError(f"a trace is a list of steps, not {type(trace).__name__}.")
    schedule = Schedule(workload, target)
    for step in trace:
        schedule.steps.apply(step)
    schedule.decisions = dict(decisions) if isinstance(decisions, dict) else {}
    return schedule


def replay_anchor(workload: Workload, target: Target | str, source: Schedule) -> Schedule:
    """The steps of `source` that are rooted at its anchor, taken on this workload's anchor.

    The other stages are left alone, for the default rules.
    """
    schedule = Schedule(workload, target)
    roots = {source.anchor.handle: schedule.anchor.handle}
    for number, step in enumerate(source.steps.trace):
        moved = _moved(step, roots)
        if moved is not None:
            roots[f"r{number}"] = f"r{len(schedule.steps.trace)}"
            schedule.steps.apply(moved)
    return schedule


def _moved(step: TraceStep, roots: dict[str, str]) -> TraceStep | None:
    """The step with its handles renamed, or None if one of them has no counterpart."""
    moved = dict(step)
    for param, kind in {"stage": "stage", **PRIMITIVES[step["op"]].params}.items():
        if kind.startswith("value") or step[param] is None:
            continue
        parts = [h.partition(".") for h in (step[param] if kind.endswith("*") else [step[param]])]
        if any(root not in roots for root, _, _ in parts):
            return None
        handles = [roots[root] + dot + rest for root, dot, rest in parts]
        moved[param] = handles if kind.endswith("*") else handles[0]
    return moved
