"""What a rule declares about itself, so that nothing else needs to know it by name."""

from __future__ import annotations

from dataclasses import dataclass

from registry.rules.common.chooser import Rule


@dataclass(frozen=True)
class Traits:
    """Decorates a rule. A plain function has the defaults."""

    kind: str | None = None  # The kind of target that the rule is for, or None for all.
    changes_rounding: bool = False  # By more than the order of sums, which `strict` forbids.
    needs_fixed_sizes: bool = False  # Its steps may not replay where an axis is dynamic.
    essential: bool = False  # It is kept when a GPU's other rules fail on a dynamic workload.
    producers_first: bool = False
    visits_scheduled: bool = False  # It also sees the stages that were scheduled by hand.
    visits_sweeps: bool = False  # It also sees attention that has been rewritten into one pass.
    visits_updates: bool = False
    layout_decisions: tuple[str, ...] = ()  # The decisions that shape a packed constant.

    def __call__(self, rule: Rule) -> Rule:
        vars(rule)["_traits"] = self
        return rule


_PLAIN = Traits()


def traits(rule: Rule) -> Traits:
    return getattr(rule, "_traits", _PLAIN)
