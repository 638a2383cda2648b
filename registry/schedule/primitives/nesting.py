"""Primitives that reshape and mark the loops of one stage."""

from __future__ import annotations

from collections.abc import Iterable

from registry.errors import ScheduleError
from registry.schedule.legality import (
    check_placements,
    check_vector_loop,
    refusal,
    require_bare,
    require_count,
)
from registry.schedule.loops import BLOCK_AXES, THREAD_AXES, Fuse, Label, Split
from registry.schedule.primitives.step import Outcome, Step

MAX_LOOPS = 64
MAX_UNROLLED = 512


def split(step: Step, loop: str, factors: list[int]) -> Outcome:
    """for i in 20  ->  for io in 4, ii in 6, if io * 6 + ii < 20"""
    plan, stage, handle, _ = step
    loops = step.loops
    if not factors:
        raise refusal(plan, stage, "split", loop, "give at least one inner factor.")
    if len(loops.order) + len(factors) > MAX_LOOPS:
        raise refusal(plan, stage, "split", loop, f"a stage has at most {MAX_LOOPS} loops.")
    for factor in factors:
        require_count(f"a factor for loop {loops.name(loop)!r} of stage {stage.name!r}", factor)
    require_bare(plan, stage, "split", loop)

    name, kind = loops.labels[loop]
    suffixes = ["o", "i"] if len(factors) == 1 else [str(n) for n in range(len(factors) + 1)]
    children = tuple(f"{handle}.{n}" for n in range(len(suffixes)))
    labels = dict(loops.labels)
    for child, suffix in zip(children, suffixes, strict=True):
        labels[child] = Label(_fresh(name + suffix, labels.values()), kind)
    at = loops.order.index(loop)
    order = (*loops.order[:at], *children, *loops.order[at + 1 :])
    relations = (*loops.relations, Split(loop, children, tuple(factors)))
    return Outcome(step.with_loops(order=order, labels=labels, relations=relations), children)


def fuse(step: Step, loops: list[str]) -> Outcome:
    """for i in 4, j in 5  ->  for i_j in 20, with i = i_j // 5 and j = i_j % 5"""
    plan, stage, handle, _ = step
    state, parents = step.loops, tuple(loops)
    if not parents:
        raise ScheduleError(f"cannot fuse loops of stage {stage.name!r}: give at least one.")
    at = state.order.index(parents[0])
    if state.order[at : at + len(parents)] != parents:
        why = (
            f"{', '.join(map(state.name, parents))} must be adjacent and in order, but the loops "
            f"are {', '.join(map(state.name, state.order))}.\nUse reorder first."
        )
        raise refusal(plan, stage, "fuse", parents[0], why)
    for parent in parents:
        require_bare(plan, stage, "fuse", parent)
        if state.reduces(parent) != state.reduces(parents[0]):
            raise refusal(plan, stage, "fuse", parent, "spatial and reduction loops do not mix.")

    child = f"{handle}.0"
    name = _fresh("_".join(map(state.name, parents)), state.labels.values())
    plan = step.with_loops(
        order=(*state.order[:at], child, *state.order[at + len(parents) :]),
        labels={**state.labels, child: Label(name, state.labels[parents[0]].kind)},
        relations=(*state.relations, Fuse(parents, child)),
    )
    return Outcome(plan, (child,))


def reorder(step: Step, loops: list[str]) -> Outcome:
    """for i, j, k  ->  for k, j, i, given (k, i): loops that are not named keep their places"""
    if len(set(loops)) < len(loops):
        repeated = next(loop for loop in loops if loops.count(loop) > 1)
        raise refusal(step.plan, step.stage, "reorder", repeated, "it is named twice.")
    named = iter(loops)
    plan = step.with_loops(order=tuple(next(named) if x in loops else x for x in step.loops.order))
    check_vector_loop(plan, step.stage)
    if plan.placed_in.get(step.stage.key):
        check_placements(plan, plan.launch_of(step.stage.key))
    return Outcome(plan)


def parallel(step: Step, loop: str) -> Outcome:
    """for i  ->  parallel for i"""
    loops = step.loops
    if loops.reduces(loop):
        name = loops.name(loop)
        spatial = ", ".join(loops.name(x) for x in loops.order if not loops.reduces(x))
        raise ScheduleError(
            f"cannot run loop {name!r} of stage {step.stage.name!r} in parallel: it is a reduction "
            f"loop.\nUse rfactor({name}) first"
            + (f", or parallelise one of: {spatial}." if spatial else ".")
        )
    return _mark(step, loop, "parallel")


def grain(step: Step, turns: int) -> Outcome:
    """parallel for i in 64  ->  the same, on at most 64 // turns threads"""
    require_count("a grain", turns)
    return Outcome(step.with_loops(grain=turns))


def bind(step: Step, loop: str, axis: str) -> Outcome:
    """for i in 128  ->  i = threadIdx.x, in a block of 128 threads

    Each thread of a reduction loop keeps a partial result, and they are combined at the end.
    """
    plan, stage, *_ = step
    loops, axes = step.loops, (*BLOCK_AXES, *THREAD_AXES)
    holder = next((x for x, mark in loops.marks.items() if mark == axis and x != loop), None)
    if axis not in axes:
        why = f"{axis!r:.40} is not an axis of a launch.\nUse one of {', '.join(axes)}."
    elif holder is not None:
        why = f"loop {loops.name(holder)!r} has {axis} already.\nFuse the two, or use another axis."
    elif loops.reduces(loop) and axis != THREAD_AXES[0]:
        why = (
            "it is a reduction loop, and only the threads along x can combine results.\n"
            f"Bind it to threadIdx.x, or use rfactor({loops.name(loop)}) first."
        )
    else:
        if axis in THREAD_AXES:
            _require_static(step, "bind", loop)
        return _mark(step, loop, axis)
    raise refusal(plan, stage, "bind", loop, why)


def vectorize(step: Step, loop: str) -> Outcome:
    """for j in 40  ->  vectors of 16, 16 and 8 lanes

    A reduction loop keeps a partial result in each lane, and combines the lanes at the end.
    """
    _require_static(step, "vectorize", loop)
    outcome = _mark(step, loop, "vectorize")
    check_vector_loop(outcome.plan, step.stage)
    return outcome


def unroll(step: Step, loop: str) -> Outcome:
    """for i in 3: f(i)  ->  f(0); f(1); f(2)"""
    _require_static(step, "unroll", loop)
    extents, copies = step.plan.extents(step.stage.key), 1
    for unrolled in {loop, *(x for x, mark in step.loops.marks.items() if mark == "unroll")}:
        copies *= extent if isinstance(extent := extents[unrolled], int) else 1
    if copies > MAX_UNROLLED:
        why = (
            f"that makes {copies} copies of the body, and the limit is {MAX_UNROLLED}.\n"
            "Split it and unroll the inner loop."
        )
        raise refusal(step.plan, step.stage, "unroll", loop, why)
    return _mark(step, loop, "unroll")


def _require_static(step: Step, verb: str, loop: str) -> None:
    extent = step.plan.extents(step.stage.key)[loop]
    if not isinstance(extent, int):
        why = f"its extent, {extent}, is not static.\nSplit it and {verb} the inner loop."
        raise refusal(step.plan, step.stage, verb, loop, why)


def _mark(step: Step, loop: str, mark: str) -> Outcome:
    marks = step.loops.marks
    if marks.get(loop, mark) != mark:
        why = f"it is already marked {marks[loop]}.\nSplit it first, and mark each part."
        raise refusal(step.plan, step.stage, f"apply {mark} to", loop, why)
    return Outcome(step.with_loops(marks={**marks, loop: mark}))


def _fresh(name: str, labels: Iterable[Label]) -> str:
    taken = {label.name for label in labels}
    name = name[:48]
    while name in taken:
        name += "_"
    return name
