"""What the GPU rules ask about a stage, and the steps that they have in common."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from registry.analysis.footprint import extent
from registry.analysis.operations import terms
from registry.analysis.view import AccessPattern, view
from registry.errors import ScheduleError
from registry.rules.common.stages import is_placed, left_alone
from registry.schedule import Loop, Stage
from registry.schedule.flow import Definition
from registry.schedule.launch import check_launches
from registry.target.gpu import VECTOR_BYTES, WARP
from registry.workload.scalar.expr import Expr, loads

_MOST_ROUNDS_UNROLLED = 8
FEW_VECTORS = 8


def has_reuse(stage: Definition) -> bool:
    """Whether it is a reduction in which an operand of the terms serves several results.

    What stands still along the reduction, as a row's mean does in its variance, does not count.
    """
    wide = {axis for axis in stage.tensor.axes if extent(axis) > 1}
    reduced = set(stage.tensor.reduce_axes)
    return any(wide - read.vars and reduced & read.vars for read in stage.operands)


class Sides(NamedTuple):
    """A product's spatial axes, by position: those that move both factors or none, and then those
    that move one. `across` has the innermost."""

    batch: list[int]
    down: list[int]
    across: list[int]


def sides_of(stage: Definition, first: Expr, second: Expr) -> Sides:
    groups: dict[tuple[bool, bool], list[int]] = {}
    for n, axis in enumerate(stage.tensor.axes):
        moved = (axis in first.vars, axis in second.vars)
        groups.setdefault(moved if extent(axis) > 1 and any(moved) else (True, True), []).append(n)
    one, other = groups.get((True, False), []), groups.get((False, True), [])
    return Sides(groups.get((True, True), []), *sorted((one, other), key=lambda side: side[-1:]))


def matrix_read(stage: Stage) -> AccessPattern:
    """The largest of the reads in its terms."""
    seen = view(stage, whole=True)
    return max(seen.reads, key=seen.bytes)


def streams_rows(stage: Stage) -> bool:
    """Whether it multiplies a few vectors by a matrix whose rows lie along the reduction."""
    seen, matrix = view(stage, whole=True), matrix_read(stage)
    still = (n for n, x in enumerate(seen.loops) if x.kind == "spatial" and matrix.strides[n] == 0)
    few = math.prod(seen.extents[n] for n in still) <= FEW_VECTORS
    return few and terms(stage.definition) >= WARP and _term_step(stage, matrix) <= 1


def _term_step(stage: Stage, read: AccessPattern) -> float:
    """The elements from one term to the next. Several may share one, as packed weights do."""
    seen, definition = view(stage, whole=True), stage.definition
    last = max(n for n, x in enumerate(seen.loops) if x.kind == "reduce" and seen.extents[n] > 1)
    if (step := read.strides[last]) is not None:
        return abs(step)
    axis = definition.axes[last]
    sources = loads(stage.steps.plan.flow.expand(definition.operands[read.slot or 0]))
    return 0.5 if any(axis in x.indices[-1].vars for x in sources if x.indices) else math.inf


def is_bound(stage: Stage) -> bool:
    loops = stage.steps.plan.loops[stage.handle]
    return any(map(loops.is_bound, loops.order))


def of_kind(stage: Stage, kind: str) -> list[Loop]:
    return [loop for loop in stage.loops if loop.kind == kind]


def fused(stage: Stage, loops: Sequence[Loop]) -> Loop:
    return stage.fuse(*loops) if len(loops) > 1 else loops[0]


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


def is_unclaimed(stage: Stage) -> bool:
    """Whether it is a launch of its own that no rule has scheduled yet."""
    return left_alone(stage) and not is_placed(stage)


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


def lane_bytes(stage: Stage) -> float:
    """What one more term adds to its largest read."""
    matrix = matrix_read(stage)
    return matrix.item_bytes * min(_term_step(stage, matrix) or 1, 1)
