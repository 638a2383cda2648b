"""Finds a producer that can lie where its consumer's results will, and be overwritten by them.

A softmax then fetches its output's cache lines while it computes the exponentials, which hide
that wait. Its last pass has no arithmetic to hide it.
"""

from __future__ import annotations

import math

from registry.schedule.box import Box
from registry.schedule.flow import Definition
from registry.schedule.plan import Plan
from registry.workload.scalar.index import Var


def overwritten(plan: Plan, host: Definition) -> Definition | None:
    """A stage that `host` can finish in place. There is room for just one, of all its loops."""
    loops = (loop for loop in plan.loops[host.key].order if plan.attached(host.key, loop))
    return next(filter(None, (_last_at(plan, host, loop) for loop in loops)), None)


def _last_at(plan: Plan, host: Definition, loop: str) -> Definition | None:
    flow, place = plan.flow, (host.key, loop)
    if host.tensor.reducer or not host.stores_in_place or plan.loops[host.key].attach:
        return None
    around = list(plan.nest(host.key).loops.values())[: plan.loops[host.key].depth(loop)]
    for stage in reversed(plan.attached(*place)):
        reads = {read.indices for read in flow.reads(host) if read.source is stage.writes}
        others = (each for each in flow.consumers(stage) if each is not host)
        if (
            (stage.writes.shape, stage.writes.dtype) == (host.writes.shape, host.writes.dtype)
            and reads == {host.store}
            and all(plan.loops[each.key].attach == place for each in others)
            and _never_meet(plan.box(stage.key), around)
        ):
            return stage
    return None


def _never_meet(box: Box, loops: list[Var]) -> bool:
    """Whether the boxes of any two iterations of these loops are apart."""
    moving = {var for var in loops if var.extent != 1}
    for start, size in zip(box.origin, box.shape, strict=True):
        reach = size if isinstance(size, int) else math.inf
        for term, step in sorted(start.terms.items(), key=lambda pair: pair[1]):
            if not isinstance(term, Var) or step < reach:
                return False
            moving.discard(term)
            reach += step * (term.extent - 1 if isinstance(term.extent, int) else math.inf)
    return not moving
