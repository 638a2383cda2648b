"""Share a long reduction among the threads when there are few results to share."""

from __future__ import annotations

import math

from registry.rules.common.chooser import Chooser
from registry.rules.common.traits import Traits
from registry.rules.common.view import PARALLEL_FROM, extent, lanes, left_alone, work
from registry.schedule import Stage


@Traits(kind="cpu", layout_decisions=("rfactor", "parts"))
def rfactor(stage: Stage, choose: Chooser) -> None:
    """for k: S += x  ->  for part, k: P[part] += x; for part: S += P[part]"""
    tensor, threads, width = stage.definition.tensor, stage.target.threads, lanes(stage)
    results = math.prod(map(extent, tensor.axes))
    terms = math.prod(map(extent, tensor.reduce_axes))
    if threads == 1 or results >= terms or results > 4 * width * threads or not left_alone(stage):
        return
    if work(stage.steps.plan.flow, [stage.definition], width) < 2 * PARALLEL_FROM:
        return
    rows = results // extent(tensor.axes[-1]) if tensor.axes else 1
    crowded = results < 2 * threads or (rows == 1 and terms >= 32 * results)
    if not choose.whether("rfactor", crowded):
        return

    loops = [loop for loop in stage.loops if loop.kind == "reduce"]
    loop = next((x for x in loops if extent(x) >= 4 * threads), max(loops, key=extent))
    parts = choose.one_of("parts", (threads * n for n in (4, 1, 16)))
    share = -(-extent(loop) // parts)
    if loop == loops[-1] and share > width:
        share = -(-share // width) * width
    stage.rfactor(stage.split(loop, share)[0])
