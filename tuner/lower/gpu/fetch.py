"""Fills a buffer in shared memory with all of a block's threads: coalesced, in vectors where they
are aligned, and if asked, some iterations ahead of its use."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from registry.schedule.launch import size_of
from registry.schedule.plan import undecided
from registry.target.gpu import VECTOR_BYTES
from registry.workload.scalar.decide import conjuncts, decide
from registry.workload.scalar.dtypes import ITEM_BYTES
from registry.workload.scalar.expr import (
    Const,
    Expr,
    Load,
    Op,
    all_of,
    const,
    loads,
    op,
    substitute,
)
from registry.workload.scalar.index import Index, Var, as_index, maximum, minimum
from tuner.lower.copies import joinable
from tuner.lower.gpu.instructions import BARRIER, call, sync
from tuner.lower.gpu.nests import Loop, for_all_lanes, guarded, is_vector, uniform, vectors_in, when
from tuner.lower.gpu.threads import Threads
from tuner.lower.ir import Block, Buffer, For, Lanes, Statement
from tuner.lower.levels import as_guard, holds

MOST_ROUNDS_UNROLLED = 32
LEAST_COPY_BYTES = 4  # Of one that runs in the background.
PREFETCHED = "next"  # The registers that hold a copy until its iteration comes.
_SECTOR = 32


class Fetch(NamedTuple):
    """`target = value` where the guards are at least 0, over the loops in any order. With `zeros`,
    the target is zero elsewhere."""

    loops: Sequence[Var]
    target: Load
    value: Expr
    guards: tuple[Index, ...]
    zeros: bool = False

    def moved(self, values: Mapping[Var, Index | int]) -> Fetch:
        target, value = (decide(substitute(x, values)) for x in (self.target, self.value))
        assert isinstance(target, Load)
        guards = tuple(guard.substitute(values) for guard in self.guards)
        return self._replace(target=target, value=value, guards=guards)


class Lookahead(NamedTuple):
    """Copies run `distance` iterations ahead of the loop `turn`, which has `turns` of them."""

    turn: Var
    turns: Index
    distance: int


class Phases(NamedTuple):
    """What runs before a loop, at its head, and once everything at its head has run.

    `start` gives the copies for an iteration, which go on in the background.
    """

    before: Block = ()
    head: Block = ()
    after: Block = ()
    start: Callable[[Mapping[Var, Index]], Block] | None = None


def fetch(
    whole: Fetch, threads: Threads, ahead: Lookahead | None, background: bool = False
) -> Phases:
    """Copies go straight to shared memory in the `background` if they can. Otherwise each
    iteration stores what the last one loaded into registers. Either way, with `ahead` the wait for
    global memory overlaps the arithmetic."""
    whole = _coalesced(whole)
    if background and (start := _in_background(whole, threads)):
        return Phases(start=start)
    loops, own, in_range = _dealt_in_vectors(whole, threads)
    if ahead is None and not (whole.zeros and undecided(own.guards)):
        return Phases(head=guarded(loops, (in_range, *own.guards), own.target, own.value))
    shape = tuple(loop.extent for loop in loops)
    held = Buffer(PREFETCHED, shape, own.target.dtype, "register").at([x.var.index for x in loops])
    cleared = guarded(loops, (), held, const(0, held.dtype)) if whole.zeros else ()
    stored = guarded(loops, (in_range,), own.target, held)

    def load(moved: Fetch, *guards: Index) -> Block:
        return [*cleared, *guarded(loops, (*guards, in_range, *moved.guards), held, moved.value)]

    if ahead is None:
        return Phases(head=[*load(own), *stored])
    turn, count, _ = ahead
    following = load(own.moved({turn: turn.index + 1}), count - 2 - turn.index)
    return Phases(load(own.moved({turn: 0}), count - 1), stored, following)


def merge_phases(steps: Sequence[Phases], ahead: Lookahead | None, publish: Block = ()) -> Phases:
    """The phases of all the copies at one loop, merged. `publish` runs before their barrier."""
    before = [statement for step in steps for statement in step.before]
    head = [statement for step in steps for statement in step.head]
    after = [statement for step in steps for statement in step.after]
    starts = [step.start for step in steps if step.start]

    def started(at: Mapping[Var, Index], *guards: Index) -> list[Statement]:
        return [*when(guards, [copy for start in starts for copy in start(at)]), sync("commit")]

    if starts and ahead:
        turn, count, distance = ahead
        early, later = Var("early", distance), turn.index + distance
        first = started({turn: early.index}, count - 1 - early.index)
        before.append(For(early, as_index(distance), "unroll", first))
        head.append(sync(f"wait_{distance - 1}"))
        after[:0] = started({turn: later}, count - 1 - later)
    elif starts:
        head = [*started({}), *head, sync("wait_0")]
    return Phases(before, [*head, *publish, BARRIER] if starts or publish else head, after)


def plain_read(value: Expr) -> tuple[Load, list[Expr]] | None:
    """If it is one read at a regular place, or else zero: the read, and its conditions."""
    match value:
        case Load(_, (Index(),)):
            return value, []
        case Op("where", (test, then, Const(0) as zero)) if zero is const(0, value.dtype):
            if (inner := plain_read(then)) and not loads(test):
                return inner[0], [*conjuncts(test), *inner[1]]
    return None


def memory_order(loops: Sequence[Var], value: Expr) -> list[Var]:
    """The loops that do run, with the one that takes the shortest steps through memory last."""
    offsets = [read.indices[0] for read in loads(value)]

    def step(var: Var) -> float:
        last = size_of(var.extent) - 1
        for offset in offsets:
            if isinstance(offset, Index) and var in offset.vars:
                start: dict[Var, Index | int] = {v: 64 * (v.kind == "dim") for v in offset.vars}
                ends = offset.substitute({**start, var: last}) - offset.substitute(start)
                return abs(ends.const / last)
        return float("inf")

    return sorted((var for var in loops if var.extent != 1), key=step, reverse=True)


def _coalesced(whole: Fetch) -> Fetch:
    """The loops in the order of global memory. A copy that transposes takes a sector of each row at
    a time: further along the row, its threads would write to the same banks again."""
    whole = whole._replace(loops=memory_order(whole.loops, whole.value))
    # Joined, short rows such as a filter's fill vectors, and no thread divides to find its place.
    while found := joinable(whole.loops, whole.target, whole.value, *whole.guards):
        whole = whole.moved(found[1])._replace(loops=found[0])
    (offset,), run = whole.target.indices, _SECTOR // ITEM_BYTES[whole.target.dtype]
    if len(whole.loops) < 2 or not isinstance(offset, Index):
        return whole
    *others, last = whole.loops
    extent = size_of(last.extent)
    if offset.stride(last) in (1, None) or extent <= run or extent % run:
        return whole
    outer, inner = Var(last.name, extent // run), Var(last.name, run)
    moved = whole.moved({last: outer.index * run + inner.index})
    return moved._replace(loops=[outer, *others, inner])


def _in_lanes(whole: Fetch, width: int) -> tuple[Fetch, Lanes] | None:
    """With `width` iterations of the last loop as lanes, which its loops then leave out."""
    lanes = Lanes(Var("lane", width), width)
    if width == 1:
        return whole, lanes
    if not whole.loops or size_of(whole.loops[-1].extent) % width:
        return None
    *others, last = whole.loops
    outer = Var(last.name, size_of(last.extent) // width)
    split = whole.moved({last: outer.index * width + lanes.var.index})
    return split._replace(loops=[*others, outer]), lanes


def _shared_out(whole: Fetch, threads: Threads) -> tuple[Loop, Fetch, Index]:
    """One thread's loop, what it does in it, and the guard for the last round."""
    rounds, values, in_range = threads.share(whole.loops)
    dealt = Loop(rounds, "unroll" if size_of(rounds.extent) <= MOST_ROUNDS_UNROLLED else "serial")
    return dealt, whole.moved(values), in_range


def _dealt_in_vectors(whole: Fetch, threads: Threads) -> tuple[list[Loop], Fetch, Index]:
    most = VECTOR_BYTES // ITEM_BYTES[whole.target.dtype]
    for found in (_in_lanes(whole, width) for width in (16, 8, 4, 2) if width <= most):
        if found:
            split, lanes = found
            each = (split.moved({lanes.var: lane}).value for lane in range(lanes.width))
            if vectors_in(loads(*each)):
                dealt, own, in_range = _shared_out(split, threads)
                return [dealt, Loop(lanes.var, "vectorize")], own, in_range
    dealt, own, in_range = _shared_out(whole, threads)
    return [dealt], own, in_range


def _in_background(whole: Fetch, threads: Threads) -> Callable[[Mapping[Var, Index]], Block] | None:
    """Each copy says how many of its bytes are there to read, and fills the rest with zeros."""
    item = ITEM_BYTES[whole.target.dtype]
    for size in (VECTOR_BYTES, 8, LEAST_COPY_BYTES):
        found = _in_lanes(whole, size // item) if size >= item else None
        if found and _as_one_copy(*found):
            split, lanes = found
            dealt, own, in_range = _shared_out(split, threads)
            if copy := _as_one_copy(own, lanes):
                break
    else:
        return None

    def start(at: Mapping[Var, Index]) -> Block:
        target, *args = (decide(substitute(x, at)) for x in copy)
        assert isinstance(target, Load)
        return uniform([dealt], when([in_range], [call(f"copy_{size}", target, *args)]))

    return start


def _as_one_copy(whole: Fetch, lanes: Lanes) -> tuple[Expr, Expr, Expr] | None:
    """The target, the source and the valid bytes, if the lanes are one copy."""
    if (plain := plain_read(whole.value)) is None:
        return None
    (read, tests), guards = plain, list(whole.guards)
    if lanes.width > 1 and not (is_vector(read, lanes) and is_vector(whole.target, lanes)):
        return None
    others = []
    for test in tests:
        if (edge := as_guard(test)) is not None:
            guards.append(edge)
        elif lanes.var in test.vars:
            return None
        else:
            others.append(test)
    left = undecided(for_all_lanes(guard, lanes) for guard in undecided(guards))
    count = as_index(lanes.width)
    for guard in (guard for guard in left if lanes.var in guard.vars):
        if guard.stride(lanes.var) != -1:
            return None
        count = minimum(count, maximum(guard.substitute({lanes.var: 0}) + 1, 0))
    inside = all_of([holds(tuple(g for g in left if lanes.var not in g.vars)), *others])
    valid = op("where", inside, count * ITEM_BYTES[read.dtype], as_index(0))
    return substitute(whole.target, {lanes.var: 0}), substitute(read, {lanes.var: 0}), valid
