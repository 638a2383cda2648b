"""Lowers a schedule: stages become nests, constant nests move to `prepare`, tiles unroll."""

from __future__ import annotations

from collections.abc import Iterable

from registry.errors import WorkloadError
from registry.schedule import Schedule
from tuner.lower.constants import separate_constants
from tuner.lower.ir import Block, Buffer, Function, Module
from tuner.lower.stages import StageLowering, static
from tuner.lower.unroll import unroll


def lower(schedule: Schedule, constants: Iterable[str] = ()) -> Module:
    """`constants` names the inputs whose values will be given once, ahead of the calls."""
    workload, plan = schedule.workload, schedule.plan
    if workload.dims:
        sizes = ", ".join(f"{name}=…" for name in workload.dims)
        raise WorkloadError(
            f"workload {workload.name!r} has dimensions without a size: use bind({sizes}) first."
        )
    arguments = (*workload.inputs, *workload.outputs)
    buffers = {t: Buffer(t.name, static(t.shape), t.dtype, "argument") for t in arguments}

    nests: list[Block] = []
    for stage in plan.flow.live:
        if plan.loops[stage.key].attach is None:
            tensor = stage.writes
            buffers.setdefault(
                tensor, Buffer(tensor.name, static(tensor.shape), tensor.dtype, "shared")
            )
            lowering = StageLowering(plan, stage, schedule.target, buffers)
            block = lowering.build()
            nests += [*lowering.before, block]

    inputs, outputs = (
        tuple(buffers[t] for t in side) for side in (workload.inputs, workload.outputs)
    )
    run, prepare = separate_constants(Function(inputs, outputs, (), tuple(nests)), set(constants))
    return Module(_unrolled(run), prepare and _unrolled(prepare))


def _unrolled(function: Function) -> Function:
    return function._replace(nests=tuple(map(unroll, function.nests)))
