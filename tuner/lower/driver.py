"""Lowers a schedule: stages become nests, constant nests move to `prepare`, tiles unroll."""

from __future__ import annotations

from collections.abc import Iterable

from registry.schedule import Schedule
from registry.workload.scalar.index import dim
from tuner.lower.constants import separate_constants
from tuner.lower.ir import Block, Function, Module
from tuner.lower.slide import slide
from tuner.lower.stages import StageLowering, buffer_for, buffer_of
from tuner.lower.unroll import unroll


def lower(schedule: Schedule, constants: Iterable[str] = ()) -> Module:
    """`constants` names the inputs whose values will be given once, ahead of the calls."""
    workload, plan = schedule.workload, schedule.plan
    arguments = (*workload.inputs, *workload.outputs)
    buffers = {t: buffer_of(t, t.shape, "argument") for t in arguments}

    nests: list[Block] = []
    for stage in plan.flow.live:
        if plan.loops[stage.key].attach is None:
            if not plan.flow.is_output(stage):
                buffers[stage.writes] = buffer_for(plan, stage, "shared")
            lowering = StageLowering(plan, stage, schedule.target, buffers)
            block = lowering.build()
            nests += [*lowering.before, block]

    inputs, outputs = (
        tuple(buffers[t] for t in side) for side in (workload.inputs, workload.outputs)
    )
    whole = Function(inputs, outputs, (), tuple(nests), tuple(map(dim, workload.dims)))
    run, prepare = separate_constants(whole, set(constants))
    return Module(_unrolled(run), prepare and _unrolled(prepare))


def _unrolled(function: Function) -> Function:
    return function._replace(nests=tuple(slide(unroll(nest)) for nest in function.nests))
