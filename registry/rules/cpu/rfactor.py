"""Share a long reduction among the threads when there are few results to share."""

from __future__ import annotations

from registry.analysis.footprint import extent
from registry.analysis.operations import results, terms, work
from registry.analysis.view import lanes
from registry.rules.common.chooser import Chooser
from registry.rules.common.stages import PARALLEL_FROM, is_unscheduled
from registry.rules.common.traits import Traits
from registry.schedule import Stage


@Traits(kind="cpu", layout_decisions=("rfactor", "parts"))
def rfactor(stage: Stage, choose: Chooser) -> None:
    """for k: S += x  ->  for part, k: P[part] += x; for part: S += P[part]"""
    tensor, threads, width = stage.definition.tensor, stage.target.threads, lanes(stage)
    count, length = results(stage.definition), terms(stage.definition)
    if threads == 1 or count >= length or count > 4 * width * threads or not is_unscheduled(stage):
        return
    if work(stage.steps.plan.flow, [stage.definition], width) < 2 * PARALLEL_FROM:
        return
    rows = count // extent(tensor.axes[-1]) if tensor.axes else 1
    is_narrow = rows == 1 and length >= 32 * count and not _reduces_rows(stage)
    crowded = count < 2 * threads or is_narrow
    if not choose.whether("rfactor", crowded):
        return

    loops = [loop for loop in stage.loops if loop.kind == "reduce"]
    loop = next((x for x in loops if extent(x) >= 4 * threads), max(loops, key=extent))
    parts = choose.one_of("parts", (threads * n for n in (4, 1, 16)))
    share = -(-extent(loop) // parts)
    if loop == loops[-1] and share > width:
        share = -(-share // width) * width
    stage.rfactor(stage.split(loop, share)[0])


def _reduces_rows(stage: Stage) -> bool:
    """Whether each result has a contiguous stretch to itself, so that threads can share results."""
    own = set(stage.definition.tensor.axes)
    return any(
        var.kind == "reduce"
        for read in stage.steps.plan.flow.reads(stage.definition)
        if not read.source.constant and own & read.vars
        for var in read.indices[-1].vars
    )
