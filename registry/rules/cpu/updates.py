"""Arrange the loops of an update: as its result lies in memory, with threads and vectors."""

from __future__ import annotations

from registry.analysis.footprint import extent
from registry.analysis.view import body, lanes
from registry.rules.common.chooser import Chooser
from registry.rules.common.stages import is_unscheduled
from registry.rules.common.traits import Traits
from registry.rules.cpu.threads import may_fork, parallelise_outermost, wants_threads
from registry.schedule import Stage
from registry.workload.scalar.index import Index
from registry.workload.updates import Update


@Traits(kind="cpu", visits_updates=True)
def updates(stage: Stage, choose: Chooser) -> None:
    """for b, c, k: out[b, rows[k], c] = ..  ->  parallel for b: for k: vectorize c"""
    if not stage.definition.is_update or not is_unscheduled(stage):
        return
    tensor, places = stage.definition.tensor, Update.of(body(stage)).target.indices
    loops = dict(zip(stage.definition.axes, stage.loops, strict=True))
    wide = [axis for axis in tensor.axes if extent(axis) > 1]
    depths = {x: max(n for n, place in enumerate(places) if x in place.vars) for x in wide}
    wide.sort(key=depths.__getitem__)
    ordered = [loops[axis] for axis in tensor.reduce_axes]
    meeting = [n for n, x in enumerate(places) if not x.vars.isdisjoint(tensor.reduce_axes)]
    outer = [loops[x] for x in wide if depths[x] <= min(meeting, default=len(places))]
    inner = [loops[x] for x in wide if loops[x] not in outer]

    vector = []
    from_data = frozenset().union(*(x.vars for x in places if not isinstance(x, Index)))
    if wide and (inner or not ordered):
        along_rows = depths[wide[-1]] == len(places) - 1 and wide[-1] not in from_data
        if choose.whether("vectorize", along_rows):
            last = inner or outer
            last[-1], *vector = stage.split(
                last[-1], lanes(stage) * choose.one_of("vectors", (2, 1, 4))
            )
    threaded = bool(wide) and may_fork(stage) and wants_threads(stage, [stage.definition], choose)
    if threaded and not outer:
        share, inner[0] = stage.split(inner[0], -(-extent(inner[0]) // stage.target.threads))
        outer = [share]
    rest = [x for x in stage.loops if x not in (*outer, *ordered, *inner, *vector)]
    stage.reorder(*rest, *outer, *ordered, *inner, *vector)
    if threaded:
        parallelise_outermost(stage, outer)
    for loop in vector:
        stage.vectorize(loop)
