"""The ways in which a stage could compute attention in one pass."""

from __future__ import annotations

from registry.analysis.operations import iterations
from registry.schedule import Stage
from registry.schedule.flow import Sweep
from registry.schedule.rewrites import one_pass as rewrite


def sweeps_of(stage: Stage) -> dict[int, Sweep]:
    """By the rewrite's `heads`: 0 for a block of queries, and 1 for one of heads."""
    flow, definition = stage.steps.plan.flow, stage.definition
    forms: dict[int, Sweep] = {}
    for heads in (0, 1):
        made = rewrite.build(flow, definition, heads=heads)
        # Unless the scores go too, they would be computed twice.
        if made and made.sweep and sum(s.tensor.reducer is not None for s in made.absorbed) >= 3:
            forms[heads] = made.sweep
    return forms if forms and iterations(definition) else {}
