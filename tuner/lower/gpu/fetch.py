"""Fills a buffer in shared memory with all of a block's threads: coalesced, in vectors where they
are aligned, and if asked, an iteration ahead of its use."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from registry.schedule.launch import size_of
from registry.workload.scalar.decide import decide
from registry.workload.scalar.expr import Expr, Load, loads, substitute, walk
from registry.workload.scalar.index import Index, Var
from tuner.lower.gpu.nests import Loop, guarded, is_vector, most_lanes
from tuner.lower.gpu.threads import Threads
from tuner.lower.ir import Block, Buffer, Lanes

MOST_ROUNDS_UNROLLED = 32


class Fetch(NamedTuple):
    """`target = value` where the guards are at least 0, over the loops in any order."""

    loops: Sequence[Var]
    target: Load
    value: Expr
    guards: tuple[Index, ...]

    def moved(self, values: Mapping[Var, Index | int]) -> Fetch:
        target = decide(substitute(self.target, values))
        assert isinstance(target, Load)
        guards = tuple(guard.substitute(values) for guard in self.guards)
        return Fetch(self.loops, target, decide(substitute(self.value, values)), guards)


class Steps(NamedTuple):
    """What runs before a loop, at its head, and once everything at its head has run."""

    before: Block
    head: Block
    after: Block


def fetch(whole: Fetch, threads: Threads, ahead: Var | None) -> Steps:
    """With `ahead`, each iteration of that loop stores what the last one loaded into registers,
    so that the wait for global memory overlaps the arithmetic."""
    loops, own, in_range = _dealt(whole, threads)
    if ahead is None:
        return Steps((), guarded(loops, (in_range, *own.guards), own.target, own.value), ())
    shape = tuple(loop.extent for loop in loops)
    held = Buffer("next", shape, own.target.dtype, "register").at([x.var.index for x in loops])

    def load(turn: Index | int, *guards: Index) -> Block:
        moved = own.moved({ahead: turn})
        return guarded(loops, (*guards, in_range, *moved.guards), held, moved.value)

    more = (ahead.extent or 0) - 2 - ahead.index
    return Steps(
        load(0), guarded(loops, (in_range,), own.target, held), load(ahead.index + 1, more)
    )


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


def _joined(whole: Fetch) -> Fetch:
    """Neighbouring loops that walk every index as one become one: short rows, such as a filter's,
    then fill vectors, and no thread divides to find its place in them."""
    indices = [n for n in walk(whole.target, whole.value, *whole.guards) if isinstance(n, Index)]
    for at, (outer, inner) in enumerate(itertools.pairwise(whole.loops)):
        steps = [(index.stride(outer), index.stride(inner)) for index in indices]
        if all(step is not None and row == step * size_of(inner.extent) for row, step in steps):
            both = Var(inner.name, size_of(outer.extent) * size_of(inner.extent))
            moved = whole.moved({outer: 0, inner: both.index})
            return _joined(moved._replace(loops=[*whole.loops[:at], both, *whole.loops[at + 2 :]]))
    return whole


def _dealt(whole: Fetch, threads: Threads) -> tuple[list[Loop], Fetch, Index]:
    """One thread's loops, what it does in them, and the guard for the last round."""
    whole = _joined(whole._replace(loops=memory_order(whole.loops, whole.value)))
    order = list(whole.loops)
    vector: list[Loop] = []
    for width in (4, 2) if order else ():
        last, extent = order[-1], size_of(order[-1].extent)
        if extent % width or width > most_lanes(whole.value):
            continue
        outer, lane = Var(last.name, extent // width), Var("lane", width)
        split = whole.moved({last: outer.index * width + lane.index})
        if any(is_vector(read, Lanes(lane, width)) for read in loads(split.value)):
            whole, order[-1], vector = split, outer, [Loop(lane, "vectorize")]
            break
    rounds, values, in_range = threads.share(order)
    dealt = Loop(rounds, "unroll" if size_of(rounds.extent) <= MOST_ROUNDS_UNROLLED else "serial")
    return [dealt, *vector], whole.moved(values), in_range
