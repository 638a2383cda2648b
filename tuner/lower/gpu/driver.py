"""Lowers a GPU schedule: root stages become launches, constant ones move to `prepare`, and
barriers go in."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from registry.schedule import Schedule
from registry.schedule.arrangement import Arrangement
from registry.schedule.flow import Definition
from registry.schedule.launch import check_launches, geometry, is_dealt, size_of
from registry.schedule.loops import BLOCK_AXES
from registry.schedule.plan import Plan
from registry.schedule.warp_tile import padded
from registry.target import Target
from registry.target.gpu import VECTOR_BYTES
from registry.workload import Tensor
from registry.workload.scalar.index import Extent, Var
from tuner.lower.constants import separate_constants, touched
from tuner.lower.gpu.barriers import with_barriers
from tuner.lower.gpu.places import IN_BLOCK, Place, alignment_of
from tuner.lower.gpu.sequential import THREADS, dealt
from tuner.lower.gpu.stages import LaunchContext, ThreadProgram
from tuner.lower.gpu.threads import Threads
from tuner.lower.ir import Block, Buffer, Function, Scope, Within, dims_of
from tuner.lower.repair import roots_with_repairs
from tuner.lower.words import word_view

_MOST_AHEAD = 7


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
        for buffer in sorted(self.buffers, key=alignment_of, reverse=True):
            if buffer.scope == IN_BLOCK:
                offsets[buffer] = end = end + -end % alignment_of(buffer)
                end += padded(size_of(buffer.bytes), VECTOR_BYTES)
        return offsets, end


class Routine(NamedTuple):
    function: Function
    launches: list[Launch]


def lower_for_gpu(
    schedule: Schedule, constants: Iterable[str] = (), within: Within | None = None
) -> tuple[Routine, Routine | None]:
    """What runs at each call, and what runs once on the inputs named in `constants`."""
    workload, within = schedule.workload, within or {}
    check_launches(schedule.plan, schedule.target.limits)
    places = {t: _whole(t, "argument", within) for t in (*workload.inputs, *workload.outputs)}
    if schedule.plan.flow.sequential:
        launches = list(_in_sequence(schedule.plan, schedule.target, places))
    else:
        roots = roots_with_repairs(schedule, places)
        launches = [
            x for plan, root in roots for x in _of_root(plan, schedule.target, root, places)
        ]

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


def _of_root(
    plan: Plan, target: Target, root: Definition, places: dict[Tensor, Place]
) -> list[Launch]:
    if words := word_view(plan, root, {t: place.buffer for t, place in places.items()}):
        places[root.writes] = Place(words, tuple(range(len(words.shape))))
        return []
    places.setdefault(root.writes, _whole(root.writes, "shared", {}))
    return [] if 0 in root.tensor.shape else [_fitted(plan, target, root, places)]


def _in_sequence(plan: Plan, target: Target, places: dict[Tensor, Place]) -> Iterator[Launch]:
    flow, arrangement = plan.flow, Arrangement(plan)
    homes = {x.writes: x.writes for x in flow.live if is_dealt(flow, x)} | arrangement.homes
    for tensor, home in homes.items():
        places[tensor] = places.setdefault(home, _whole(home, "shared", {}))
    for item in arrangement.items:
        if isinstance(item, Definition) and not is_dealt(flow, item):
            yield from _of_root(plan, target, item, places)
        elif found := dealt(flow, item, {x: place.buffer for x, place in places.items()}):
            name, block, body = found
            grid, blocks = (block.extent or 0, 1, 1), {block: BLOCK_AXES[0]}
            yield Launch(name, grid, blocks, THREADS, touched([body]), body)


def _fitted(plan: Plan, target: Target, root: Definition, places: dict[Tensor, Place]) -> Launch:
    """Copies run less far ahead until shared memory has room. Padding is the last to go."""
    threads = Threads.of(geometry(plan, root).block)
    asked = (p.distance for key in plan.launch_of(root.key) for p in plan.loops[key].prefetches)
    most = min(max(asked, default=1), _MOST_AHEAD)
    for may_pad, ahead in (*((True, n) for n in range(most, 0, -1)), (False, 0)):
        launch = _launch(LaunchContext(plan, threads, places, target, may_pad, ahead), root)
        if launch.shared_offsets[1] <= target.limits.shared_bytes:
            break
    return launch


def _launch(context: LaunchContext, root: Definition) -> Launch:
    plan, threads = context.plan, context.threads
    shape, body = geometry(plan, root), ThreadProgram(context, root).build()
    variables, marks = plan.nest(root.key).loops, plan.loops[root.key].marks
    blocks = {variables[loop]: mark for loop, mark in marks.items() if mark in BLOCK_AXES}
    return Launch(root.name, shape.grid, blocks, threads, touched([body]), body)


def _whole(tensor: Tensor, scope: Scope, within: Within) -> Place:
    buffer = Buffer(tensor.name, within.get(tensor.name, tensor.shape), tensor.dtype, scope)
    return Place(buffer, tuple(range(len(tensor.shape))))
