"""Adds what a stage's `Repair` needs to the nests of a schedule, on any kind of target.

A repair reads only tensors that the schedule holds whole. Others are computed again, so it puts no
limit on where steps place them.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

from registry.rules import default_schedule
from registry.schedule import Schedule, Stage
from registry.schedule.flow import Definition, Flow
from registry.schedule.launch import roots
from registry.schedule.plan import Plan
from registry.schedule.steps import Steps
from registry.target import Target
from registry.workload import Tensor, Workload
from registry.workload.canonical import rebuilt
from registry.workload.scalar.expr import Expr, Load, load, loads, substitute, transform
from registry.workload.scalar.index import Index

_Held = TypeVar("_Held")
_GPU_THREADS = 64


def roots_with_repairs(
    schedule: Schedule, held: dict[Tensor, _Held]
) -> Iterator[tuple[Plan, Definition]]:
    """The stages that are placed in no other, in running order, each with its plan.

    The caller notes in `held` where each lies as it comes. Here the other plans' inputs join it.
    """
    whole = set(schedule.workload.inputs)
    for stage in roots(schedule.plan):
        yield schedule.plan, stage
        if stage.repair:
            direct = _direct(stage, frozenset(whole))
            missing = tuple(x for x in _sources(direct) if x not in whole)
            ahead, given = _made_again(missing, frozenset(whole), schedule.target)
            held |= zip(ahead.workload.inputs, map(held.__getitem__, given), strict=True)
            yield from ((ahead.plan, each) for each in roots(ahead.plan))
            held |= zip(missing, map(held.__getitem__, ahead.workload.outputs), strict=True)
            yield _scheduled(direct, schedule), direct
        whole.add(stage.writes)


def _direct(stage: Definition, whole: frozenset[Tensor]) -> Definition:
    """The stage that overwrites what `stage` got wrong, through the same write-back."""
    assert stage.repair is not None
    tensor = stage.repair.direct
    assert tensor.body is not None

    def opened(node: Expr) -> Expr:
        """Elementwise stages are computed where they are read, unless once will do."""
        if not isinstance(node, Load) or node.source in whole:
            return node
        source: Tensor = node.source
        places = [index for index in node.indices if isinstance(index, Index)]
        if source.reducer or source.constant or len(places) < len(node.indices):
            return node
        assert source.body is not None
        values = dict(zip(source.axes, places, strict=True))
        return substitute(transform(source.body, opened), values)

    return replace(
        stage,
        tensor=tensor,
        body=transform(tensor.body, opened),
        epilogue=transform(stage.epilogue_for(load(tensor, ()), {}), opened),
        repair=None,
        only_if=stage.repair.needed,
    )


def _sources(stage: Definition) -> list[Tensor]:
    reads = loads(*filter(None, (stage.body, stage.epilogue, stage.only_if)))
    return list(dict.fromkeys(read.source for read in reads if read is not stage.value))


@functools.lru_cache(maxsize=64)  # Nearly every candidate of a search asks for the same.
def _made_again(
    tensors: Sequence[Tensor], whole: frozenset[Tensor], target: Target
) -> tuple[Schedule, list[Tensor]]:
    """A schedule that computes these tensors, and those of `whole` that are its inputs."""
    given: list[Tensor] = []
    copies: dict[Tensor, Tensor] = {}

    def copy(tensor: Tensor) -> Tensor:
        if tensor not in copies and tensor in whole:
            given.append(tensor)
            copies[tensor] = Tensor("", tensor.shape, tensor.dtype, tensor.constant)
        elif tensor not in copies:
            assert tensor.body is not None
            sources = {source: copy(source) for source in tensor.producers}
            copies[tensor] = rebuilt(tensor, tensor.name, tensor.body, sources, {})
        return copies[tensor]

    outputs = list(map(copy, tensors))
    return default_schedule(Workload(list(map(copy, given)), outputs), target), given


def _scheduled(direct: Definition, schedule: Schedule) -> Plan:
    """It seldom runs, so its code is kept short: one row of a tile, by one vector of filters."""
    target, plan = schedule.target, Plan.of(Flow.of(schedule.workload, [direct]))
    stage = Stage(Steps(plan, [], target), direct.key)
    tile, *rows, column, filters = (loop for loop in stage.loops if loop.kind != "reduce")
    terms = [loop for loop in stage.loops if loop.kind == "reduce"]
    width = _GPU_THREADS if target.is_gpu else plan.flow.lanes(direct, target)
    outer, inner = stage.split(filters, width)
    if target.is_gpu:
        stage.reorder(tile, inner, outer, *rows, column, *terms)
        stage.bind(tile, "blockIdx.x")
        stage.bind(inner, "threadIdx.x")
    else:
        stage.reorder(tile, outer, *rows, *terms, column, inner)
        stage.parallel(tile)
        stage.unroll(column)
        stage.vectorize(inner)
    return stage.steps.plan
