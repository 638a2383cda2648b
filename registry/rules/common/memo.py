"""Caches what rules did to plans, since a mutation repeats every step before its change."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

from registry.rules.common.chooser import Chooser, Question, Rule
from registry.schedule import Stage
from registry.schedule.plan import Plan
from registry.schedule.steps import TraceStep

_MOST_OUTCOMES = 32
_MOST_STAGES = 48  # Keeping the plan after every step takes memory in the square of its stages.


class _Outcome(NamedTuple):
    asked: list[Question]
    plan: Plan
    steps: list[TraceStep]


def apply_once(rule: Rule, stage: Stage, chooser: Chooser, apply: Callable[[], None]) -> None:
    """Call `apply`, unless the rule has already met this plan with the same answers."""
    steps = stage.steps
    if len(steps.plan.loops) > _MOST_STAGES:
        return apply()
    length, before = len(steps.trace), len(chooser.asked)
    outcomes = _outcomes(rule, stage.handle, steps.plan, length, steps.target)
    for known in outcomes:
        if all(map(chooser.would_choose, known.asked)):
            for question in known.asked:
                chooser.note(question)
            steps.plan = known.plan
            steps.trace += known.steps
            return
    apply()
    new = _Outcome(chooser.asked[before:], steps.plan, steps.trace[length:])
    outcomes[:] = [new, *outcomes[:_MOST_OUTCOMES]]


@functools.lru_cache(maxsize=2048)
def _outcomes(*situation: object) -> list[_Outcome]:
    return []
