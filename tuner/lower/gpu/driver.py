"""Lowers a GPU schedule: root stages become launches, constant ones move to `prepare`, and
barriers go in."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from registry.schedule import Schedule
from registry.schedule.flow import Definition
from registry.schedule.launch import check_launches, geometry, roots, size_of
from registry.schedule.loops import BLOCK_AXES
from registry.workload import Tensor
from registry.workload.scalar.index import Extent, Var
from tuner.lower.constants import separate_constants, touched
from tuner.lower.gpu.barriers import with_barriers
from tuner.lower.gpu.places import IN_BLOCK, Place
from tuner.lower.gpu.stages import Context, ThreadProgram
from tuner.lower.gpu.threads import Threads
from tuner.lower.ir import Block, Buffer, Function, Scope, Within, dims_of


class Launch(NamedTuple):
    """`body` is what each thread runs. `blocks` names the axis of the grid that a variable is."""

    name: str
    grid: tuple[Extent, ...]
    blocks: dict[Var, str]
    threads: Threads
    buffers: list[Buffer]
    body: Block

    @property
    def shared_offsets(self) -> tuple[dict[Buffer, int], int]:
        """Where each buffer in shared memory starts, and the bytes of them all."""
        offsets, end = {}, 0
        for buffer in self.buffers:
            if buffer.scope == IN_BLOCK:
                offsets[buffer] = end
                end += -(-max(size_of(buffer.bytes), 1) // 16) * 16
        return offsets, end


class Routine(NamedTuple):
    function: Function
    launches: list[Launch]


def lower_for_gpu(
    schedule: Schedule, constants: Iterable[str] = (), within: Within | None = None
) -> tuple[Routine, Routine | None]:
    """What runs at each call, and what runs once on the inputs named in `constants`."""
    workload, plan, within = schedule.workload, schedule.plan, within or {}
    check_launches(plan, schedule.target.limits)
    places = {t: _whole(t, "argument", within) for t in (*workload.inputs, *workload.outputs)}
    launches = []
    for root in roots(plan):
        places.setdefault(root.writes, _whole(root.writes, "shared", {}))
        if 0 not in root.tensor.shape:
            launch = _launch(schedule, root, places, roomy=True)
            if launch.shared_offsets[1] > schedule.target.limits.shared_bytes:
                launch = _launch(schedule, root, places, roomy=False)
            launches.append(launch)

    inputs, outputs = (
        tuple(places[t].buffer for t in side) for side in (workload.inputs, workload.outputs)
    )
    nests, dims = tuple(launch.body for launch in launches), dims_of(workload.dims, within)
    whole = Function(inputs, outputs, (), nests, dims)
    run, prepare = separate_constants(whole, set(constants))

    def routine(function: Function) -> Routine:
        own = [x for x in launches if any(x.body is nest for nest in function.nests)]
        return Routine(function, [x._replace(body=with_barriers(x.body)) for x in own])

    return routine(run), prepare and routine(prepare)


def _launch(
    schedule: Schedule, root: Definition, places: dict[Tensor, Place], roomy: bool
) -> Launch:
    plan = schedule.plan
    shape = geometry(plan, root)
    threads = Threads.of(shape.block)
    body = ThreadProgram(Context(plan, threads, places, roomy), root).build()
    variables, marks = plan.nest(root.key).loops, plan.loops[root.key].marks
    blocks = {variables[loop]: mark for loop, mark in marks.items() if mark in BLOCK_AXES}
    return Launch(root.name, shape.grid, blocks, threads, touched([body]), body)


def _whole(tensor: Tensor, scope: Scope, within: Within) -> Place:
    buffer = Buffer(tensor.name, within.get(tensor.name, tensor.shape), tensor.dtype, scope)
    return Place(buffer, tuple(range(len(tensor.shape))))
