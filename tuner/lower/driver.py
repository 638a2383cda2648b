"""Lowers a schedule: stages become nests, constant nests move to `prepare`, tiles unroll."""

from __future__ import annotations

from collections.abc import Iterable

from registry.schedule import Schedule
from tuner.lower.constants import separate_constants
from tuner.lower.ir import Block, Function, Module, Within, dims_of
from tuner.lower.repair import roots_with_repairs
from tuner.lower.sequential import sequential_nests
from tuner.lower.slide import slide
from tuner.lower.stages import buffer_of, lower_root
from tuner.lower.unroll import unroll


def lower(
    schedule: Schedule,
    constants: Iterable[str] = (),
    within: Within | None = None,
    *,
    unrolled: bool = True,
) -> Module:
    """`constants` names the inputs whose values will be given once, ahead of the calls.

    Unless `unrolled`, it is only good for telling what is prepared, in a fraction of the time.
    """
    workload, within = schedule.workload, within or {}
    arguments = (*workload.inputs, *workload.outputs)
    buffers = {t: buffer_of(t, within.get(t.name, t.shape), "argument") for t in arguments}

    nests: list[Block] = []
    if schedule.plan.flow.sequential:
        nests = sequential_nests(schedule.plan, schedule.target, buffers)
    else:
        for plan, stage in roots_with_repairs(schedule, buffers):
            nests += lower_root(plan, stage, schedule.target, buffers)[1]

    inputs, outputs = (
        tuple(buffers[t] for t in side) for side in (workload.inputs, workload.outputs)
    )
    whole = Function(inputs, outputs, (), tuple(nests), dims_of(workload.dims, within))
    run, prepare = separate_constants(whole, set(constants))
    return Module(_unrolled(run) if unrolled else run, prepare and _unrolled(prepare))


def _unrolled(function: Function) -> Function:
    return function._replace(nests=tuple(slide(unroll(nest)) for nest in function.nests))
