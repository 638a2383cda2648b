"""The search space, one rule a file. The default schedule is its preferred choices."""

from registry.rules.common.chooser import Chooser as Chooser, Rule as Rule
from registry.rules.common.traits import traits as traits
from registry.rules.manual import ScheduleFn as ScheduleFn, apply_manual as apply_manual
from registry.rules.space import (
    GPU_RULES,
    RULES,
    complete as complete,
    default_schedule as default_schedule,
    derive,
    for_every_size as for_every_size,
    mutate,
    rules_for as rules_for,
    sample as sample,
    shapes_layout as shapes_layout,
    strict_rules as strict_rules,
)

__all__ = ["GPU_RULES", "RULES", "derive", "mutate"]
