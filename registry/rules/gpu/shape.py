"""What the GPU rules ask about a stage, and the steps that they have in common."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from registry.analysis.footprint import extent
from registry.analysis.operations import terms
from registry.analysis.view import view
from registry.errors import ScheduleError
from registry.rules.common.stages import flat_offset
from registry.schedule import Loop, Stage
from registry.schedule.flow import Definition
from registry.schedule.launch import check_launches
from registry.target.gpu import VECTOR_BYTES, WARP
from registry.workload.scalar.dtypes import ITEM_BYTES
from registry.workload.scalar.expr import Expr, Load, loads
from registry.workload.scalar.index import Index, Var

_MOST_ROUNDS_UNROLLED = 8
FEW_VECTORS = 8
LEAST_FILL = 0.9  # Blocks for each multiprocessor, from which a tile's shape fills the device.


def has_reuse(stage: Definition) -> bool:
    """Whether it is a reduction in which an operand of the terms serves several results.

    What stands still along the reduction, as a row's mean does in its variance, does not count.
    """
    wide = {axis for axis in stage.tensor.axes if extent(axis) > 1}
    reduced = set(stage.tensor.reduce_axes)
    return any(wide - read.vars and reduced & read.vars for read in stage.operands)


class ProductAxes(NamedTuple):
    """A product's spatial axes, by position: those that move both factors or none, and then those
    that move one. `across` has the innermost."""

    batch: list[int]
    down: list[int]
    across: list[int]


def sides_of(stage: Definition, first: Expr, second: Expr) -> ProductAxes:
    groups: dict[tuple[bool, bool], list[int]] = {}
    for n, axis in enumerate(stage.tensor.axes):
        moved = (axis in first.vars, axis in second.vars)
        groups.setdefault(moved if extent(axis) > 1 and any(moved) else (True, True), []).append(n)
    one, other = groups.get((True, False), []), groups.get((False, True), [])
    down, across = sorted((one, other), key=lambda side: side[-1:])
    return ProductAxes(groups.get((True, True), []), down, across)


def matrix_read(stage: Stage) -> Load:
    """The read of the largest tensor in the stage's terms."""
    reads = loads(stage.steps.plan.flow.expand(stage.definition.body))
    return max(reads, key=lambda x: x.source.static_bytes)


def term_bytes(stage: Stage) -> float:
    """How far the next term lies in the matrix. Packed weights have several to a byte."""
    read, axes = matrix_read(stage), stage.definition.tensor.reduce_axes
    offset, last = flat_offset(read), next(x for x in reversed(axes) if extent(x) > 1)
    if offset is None or last not in offset.vars:
        return math.inf
    start: dict[Var, Index | int] = dict.fromkeys(offset.vars, 0)
    reach = offset.substitute(start | {last: extent(last)}) - offset.substitute(start)
    return abs(reach.const) / extent(last) * ITEM_BYTES[read.dtype]


def streams_rows(stage: Stage) -> bool:
    """Whether it multiplies a few vectors by a matrix whose rows lie along the reduction."""
    definition = stage.definition
    if terms(definition) < WARP or not loads(stage.steps.plan.flow.expand(definition.body)):
        return False
    matrix = matrix_read(stage)
    vectors = math.prod(extent(axis) for axis in definition.tensor.axes if axis not in matrix.vars)
    return vectors <= FEW_VECTORS and 0 < term_bytes(stage) <= ITEM_BYTES[matrix.dtype]


def is_bound(stage: Stage) -> bool:
    loops = stage.steps.plan.loops[stage.handle]
    return any(map(loops.is_bound, loops.order))


def of_kind(stage: Stage, kind: str) -> list[Loop]:
    return [loop for loop in stage.loops if loop.kind == kind]


def require_fit(stage: Stage) -> None:
    check_launches(stage.steps.plan, stage.target.limits, stage.handle)


@contextlib.contextmanager
def if_it_fits(stage: Stage) -> Iterator[Callable[[], None]]:
    """Undoes the steps taken inside, if one is illegal or the device has no room for them.

    It gives a function that undoes them anyway.
    """
    undo = functools.partial(stage.steps.undo, stage.steps.mark())
    try:
        yield undo
        require_fit(stage)
    except ScheduleError:
        undo()


def widest_step(stage: Stage, loop: Loop) -> float:
    """The elements between neighbouring iterations, in the read that the loop moves furthest."""
    seen = view(stage, whole=True)
    steps = (read.strides[seen.loops.index(loop)] for read in seen.reads)
    return max((math.inf if step is None else abs(step) for step in steps), default=0)


def terms_are_adjacent(stage: Stage) -> bool:
    """Whether neighbouring terms of its reduction, which has several, are neighbours in memory."""
    last = next(loop for loop in reversed(of_kind(stage, "reduce")) if extent(loop) > 1)
    return widest_step(stage, last) <= 1


def bind_threads(stage: Stage, loop: Loop, threads: int, lanes: int) -> None:
    """Deal out the innermost loop to a block, `lanes` neighbours at a time."""
    rounds, thread, *vector = stage.split(loop, threads, *([lanes] if lanes > 1 else []))
    stage.bind(thread, "threadIdx.x")
    if vector:
        stage.vectorize(vector[0])
    if 1 < extent(rounds) <= _MOST_ROUNDS_UNROLLED:
        stage.unroll(rounds)


def lane_counts(total: int, threads: int, item_bytes: float = 4) -> list[int]:
    """The vector widths that leave every thread a whole vector, widest first."""
    widths = (n for n in (32, 16, 8, 4, 2) if n <= max(VECTOR_BYTES / item_bytes, 4))
    return [n for n in widths if total % n == 0 and total >= n * threads] + [1]
