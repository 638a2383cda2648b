"""The search space, one rule a file. The default schedule is its preferred choices."""

from registry.rules.chooser import Chooser, Rule
from registry.rules.manual import ScheduleFn, apply_manual
from registry.rules.space import (
    GPU_RULES,
    RULES,
    complete,
    default_schedule,
    derive,
    mutate,
    sample,
)

__all__ = [
    "GPU_RULES",
    "RULES",
    "Chooser",
    "Rule",
    "ScheduleFn",
    "apply_manual",
    "complete",
    "default_schedule",
    "derive",
    "mutate",
    "sample",
]
