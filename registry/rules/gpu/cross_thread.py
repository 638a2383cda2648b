"""Reduce each result with many threads, which combine their parts by warp shuffles."""

from __future__ import annotations

from registry.analysis.footprint import extent
from registry.analysis.operations import results, terms
from registry.rules.common.chooser import Chooser
from registry.rules.common.stages import fused, is_placed, is_unscheduled
from registry.rules.common.traits import Traits
from registry.rules.gpu import shape
from registry.schedule import Stage
from registry.schedule.launch import geometry
from registry.target.gpu import WARP

_TERMS_A_THREAD = 16
_BLOCK = 128


@Traits(kind="cuda")
def cross_thread(stage: Stage, choose: Chooser) -> None:
    """for i, k: S[i] += x  ->  for blockIdx.x, ko, threadIdx.x: part += x; S[i] = sum(parts)

    A stage with reuse is better tiled, unless all of its results would fit in one block.
    """
    definition, device = stage.definition, stage.target.limits
    if definition.tensor.reducer is None or not is_unscheduled(stage):
        return
    count, length = results(definition), terms(definition)
    reuse = shape.has_reuse(definition)
    if not (count < length and count <= device.threads if reuse else length > WARP):
        return
    contiguous = shape.terms_are_adjacent(stage)
    if is_placed(stage):
        _reduce(stage, _block_of_host(stage), contiguous, choose)
        return
    few = count <= (4 * WARP if reuse else WARP * device.multiprocessors)
    if not choose.whether("cross_thread", contiguous or few):
        return

    # With results enough for every multiprocessor, a warp each needs no shared memory.
    plenty = count >= WARP * device.multiprocessors
    preferred = length / _TERMS_A_THREAD / (4 if plenty else 1)
    threads = choose.size("reducers", device.block_sizes(up_to=length), preferred)
    if spatial := shape.of_kind(stage, "spatial"):
        block = fused(stage, spatial)
        options = [n for n in (1, 2, 4, 8) if n * threads <= device.threads and n <= count]
        rows = choose.size("rows", options, _BLOCK / threads if plenty else 1)
        if rows > 1:
            block, row = stage.split(block, rows)
            stage.bind(row, "threadIdx.y")
        stage.bind(block, "blockIdx.x")
    _reduce(stage, threads, contiguous, choose)


def _reduce(stage: Stage, threads: int, contiguous: bool, choose: Chooser) -> None:
    loop = fused(stage, shape.of_kind(stage, "reduce"))
    lanes = choose.one_of("lanes", shape.lane_counts(extent(loop), threads)) if contiguous else 1
    shape.bind_threads(stage, loop, threads, lanes)


def _block_of_host(stage: Stage) -> int:
    plan = stage.steps.plan
    *_, (root, _) = plan.hosts(stage.handle)
    return max(geometry(plan, plan.flow.stages[root]).block[0], WARP)
