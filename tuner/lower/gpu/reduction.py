"""A reduction on a GPU: a tile of accumulators in each thread, combined across threads if a
reduction loop is bound, then written back."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from registry.schedule.launch import size_of
from registry.schedule.plan import undecided
from registry.target.gpu import WARP
from registry.workload.scalar.expr import FALSE, Expr, Load, Op, const, load, op, walk
from registry.workload.scalar.index import Index, Var, as_index
from registry.workload.scalar.ranges import bounds
from registry.workload.scalar.reducers import REDUCERS
from tuner.lower.accumulate import RUN, WIDE, Runs, accumulate, added, find_runs, identity
from tuner.lower.gpu.nests import Loop, common_depth, guarded, uniform, when
from tuner.lower.gpu.places import IN_BLOCK
from tuner.lower.gpu.threads import Threads
from tuner.lower.ir import Block, Buffer, Fold, If, Lanes
from tuner.lower.levels import holds

_MOST_UNROLLED = 256
# A second set of accumulators costs a large tile its occupancy, so only very long sums get one.
_SMALL_TILE, _MOST_IN_A_LARGE_TILE = 8, 1 << 15


@dataclass(frozen=True)
class Reduction:
    """`target = finish(reducer(term))`, over `loops`: those inside the accumulator tile."""

    loops: Sequence[Loop]
    reducer: str
    term: Expr
    guards: tuple[Index, ...]
    term_guards: tuple[Index, ...]
    target: Load
    finish: Callable[[Expr], Expr]
    threads: Threads

    def build(self) -> Block:
        tile = [Loop(x.var, x.kind) for x in self.loops if not x.reduces and x.kind != "parallel"]
        registers = Buffer("acc", tuple(x.extent for x in tile), self.term.dtype, "register")
        acc = registers.at([x.var.index for x in tile])
        small = size_of(registers.size) <= _SMALL_TILE
        most = RUN if small else _MOST_IN_A_LARGE_TILE
        cut = find_runs(self.reducer, acc.dtype, self.loops, most, RUN)
        before, loops, after = in_runs(self.loops, cut, tile, acc, WIDE if small else acc.dtype)
        common = common_depth(loops)
        across: Block = ()
        writers = self.guards
        if any(x.reduces and x.kind == "parallel" for x in self.loops):
            across = self._across_threads(registers)
            writers += (-self.threads.axes["threadIdx.x"].index,)
        return [
            *guarded(tile, (), acc, identity(self.reducer, acc.dtype)),
            *before,
            *uniform(loops[:common], self._update(loops[common:], acc)),
            *after,
            *across,
            *guarded(tile, writers, self.target, self.finish(acc)),
        ]

    def _update(self, loops: Sequence[Loop], acc: Load) -> Block:
        # An accumulator past the edge is never written back, so it may take in any harmless read.
        guards = () if _is_harmless(self.term) else self.guards
        total = accumulate(self.reducer, acc, self.term)
        masked = guarded(loops, (*guards, *self.term_guards), acc, total)
        running = [x for x in loops if x.kind != "parallel"]
        if not self.term_guards or any(x.kind == "serial" and x.var.extent != 1 for x in running):
            return masked
        # Only the last slice of an unrolled reduction is ragged: the others test nothing.
        parts = (guard.partition({x.var for x in running}) for guard in self.term_guards)
        full = holds(tuple(outer + int(bounds(inner)[0]) for outer, inner in parts))
        if full is FALSE or math.prod(x.extent for x in running) < 16:
            return masked
        rolled = [Loop(x.var) if x.reduces and x.kind == "unroll" else x for x in running]
        ragged = guarded(rolled, (*guards, *self.term_guards), acc, total)
        return [If(full, guarded(loops, guards, acc, total), ragged)]

    def _across_threads(self, registers: Buffer) -> Block:
        """Shuffles within each warp, then shared memory between the warps of a row."""
        x, y, z = self.threads.axes.values()
        width, rows, layers = self.threads.block
        size = size_of(registers.size)
        each = Loop(Var("e", size), "unroll" if size <= _MOST_UNROLLED else "serial")
        acc = load(registers, (each.var.index,))
        combine = REDUCERS[self.reducer].op
        folded = each.around([Fold(acc, combine, acc, Lanes(x, min(width, WARP)))])
        if width <= WARP:
            return folded
        partials = Buffer("partials", (layers, rows, size, width // WARP), acc.dtype, IN_BLOCK)
        row = [z.index, y.index, each.var.index]
        other = Loop(Var("warp", width // WARP - 1), "unroll")
        total = op(combine, acc, partials.at([*row, other.var.index + 1]))
        return [
            *folded,
            *guarded([each], [-(x.index % WARP)], partials.at([*row, x.index // WARP]), acc),
            *when([-x.index], guarded([each, other], (), acc, total)),
        ]


def in_runs(
    loops: Sequence[Loop], cut: Runs | None, tile: Sequence[Loop], acc: Load, dtype: str
) -> tuple[Block, Sequence[Loop], Block]:
    """for k: acc += x  ->  for k: (as a run starts: wide += acc, acc = 0; ..); acc += wide"""
    if cut is None:
        return (), loops, ()
    registers = Buffer("runs", acc.source.shape, dtype, "register")
    wide, loops = load(registers, acc.indices), list(loops)
    empty = [
        *guarded(tile, (), wide, added(wide, acc)),
        *guarded(tile, (), acc, const(0, acc.dtype)),
    ]
    loop = loops[cut.position]
    turns = min(cut.turns, bounds(as_index(loop.var.extent or 0))[1])
    # A loop of dynamic length may never reach a run's end, but it always starts one.
    first = -(loop.var.index % int(turns))
    loops[cut.position] = loop._replace(head=[*loop.head, *when([first], empty)])
    return (
        guarded(tile, (), wide, const(0, wide.dtype)),
        loops,
        guarded(tile, (), acc, op("cast", added(wide, acc), dtype=acc.dtype)),
    )


def _is_harmless(term: Expr) -> bool:
    """Whether every read stays in its buffer whatever the loops' values, and none can fail."""
    for node in walk(term):
        if isinstance(node, Op) and node.op == "checked":
            return False
        if isinstance(node, Load):
            (offset,) = node.indices
            if not isinstance(offset, Index) or undecided((offset, node.source.size - 1 - offset)):
                return False
    return True
