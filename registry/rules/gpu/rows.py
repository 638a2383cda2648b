"""Give each row a block, which computes the row's reductions and then the row: one launch."""

from __future__ import annotations

import itertools
import math

from registry.analysis.footprint import extent
from registry.analysis.operations import results, terms
from registry.rules.common.chooser import Chooser
from registry.rules.common.stages import MOST_PLACED, fused, is_unclaimed, private_producers
from registry.rules.common.traits import Traits
from registry.rules.gpu import shape
from registry.schedule import Stage
from registry.schedule.flow import Definition, Flow
from registry.schedule.launch import size_of
from registry.target.gpu import WARP

_ELEMENTS_A_THREAD = 8
_LONG_ROW = 1 << 15


@Traits(kind="cuda")
def fuse_rows(stage: Stage, choose: Chooser) -> None:
    """for i: M[i]; for i, j: C[i, j] = f(M[i])  ->  for blockIdx.x: (M; for threadIdx.x: C)"""
    definition, device = stage.definition, stage.target.limits
    if definition.tensor.reducer or not is_unclaimed(stage):
        return
    producers = _private_producers(stage)
    depth = _row_depth(stage.steps.plan.flow, definition, producers)
    if depth is None:
        return
    loops = stage.loops
    rows = math.prod(map(extent, loops[:depth]))
    length = results(definition) // rows
    crowded = length >= _LONG_ROW and 2 * rows < device.multiprocessors
    if length < 2 or not choose.whether("fuse_rows", length >= WARP // 2 and not crowded):
        return

    contiguous = shape.widest_step(stage, loops[-1]) <= 1
    column = fused(stage, loops[depth:])
    if depth:
        row = fused(stage, loops[:depth])
    else:
        row, column = stage.split(column, length)
    stage.bind(row, "blockIdx.x")
    threads = choose.size("row_threads", device.block_sizes(length), length / _ELEMENTS_A_THREAD)
    lanes = choose.one_of("lanes", shape.lane_counts(length, threads)) if contiguous else 1
    shape.bind_threads(stage, column, threads, lanes)
    for producer in producers:
        with shape.if_it_fits(stage) as undo:
            Stage(stage.steps, producer.key).compute_at(row)
            box = math.prod(map(size_of, stage.steps.plan.box(producer.key).shape))
            if box * rows > results(producer):
                undo()  # Several rows would compute the same element.


def _private_producers(stage: Stage) -> list[Definition]:
    """The untiled stages that only this one needs, nearest first."""
    flow = stage.steps.plan.flow
    found: dict[str, Definition] = {}
    for producer in itertools.islice(private_producers(flow, stage.definition, found), MOST_PLACED):
        fixed = flow.is_output(producer) or producer.writes.constant or not producer.stores_in_place
        sized = all(producer.tensor.extents)
        free = is_unclaimed(Stage(stage.steps, producer.key))
        if sized and free and not fixed and not shape.has_reuse(producer):
            found[producer.key] = producer
    return list(found.values())


def _row_depth(flow: Flow, stage: Definition, producers: list[Definition]) -> int | None:
    """How many leading axes pick a row: the reductions' results depend on all and only those."""
    reductions = {p.writes for p in producers if p.tensor.reducer and terms(p) > 1}
    reads = [read for read in flow.reads(stage) if read.source in reductions]
    used = frozenset().union(*(read.vars for read in reads))
    axes = stage.tensor.axes
    depth = max(
        (n + 1 for n, axis in enumerate(axes) if axis in used and axis.extent != 1), default=0
    )
    leading = all(axis in used or axis.extent == 1 for axis in axes[:depth])
    return depth if reads and leading and depth < len(axes) else None
