"""A reduction on a GPU: a tile of accumulators in each thread, combined across threads if a
reduction loop is bound, then written back."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from registry.gpu import WARP
from registry.schedule.launch import size_of
from registry.schedule.plan import undecided
from registry.workload.dtypes import limits
from registry.workload.expr import FALSE, Expr, Load, Op, const, load, op, walk
from registry.workload.index import Index, Var
from registry.workload.ranges import bounds
from tuner.lower.gpu.nests import Loop, guarded, uniform, when
from tuner.lower.gpu.places import IN_BLOCK
from tuner.lower.gpu.threads import Threads
from tuner.lower.ir import Block, Buffer, Fold, If, Lanes
from tuner.lower.levels import holds

_COMBINE = {"sum": "add", "max": "max", "min": "min"}
_MOST_UNROLLED = 256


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
        least, greatest = limits(acc.dtype)
        identity = const({"sum": 0, "max": least, "min": greatest}[self.reducer], acc.dtype)
        common = max((n + 1 for n, x in enumerate(self.loops) if x.head), default=0)

        across: Block = ()
        writers = self.guards
        if any(x.reduces and x.kind == "parallel" for x in self.loops):
            across = self._across_threads(registers)
            writers += (-self.threads.axes["threadIdx.x"].index,)
        return [
            *guarded(tile, (), acc, identity),
            *uniform(self.loops[:common], self._update(self.loops[common:], acc)),
            *across,
            *guarded(tile, writers, self.target, self.finish(acc)),
        ]

    def _update(self, loops: Sequence[Loop], acc: Load) -> Block:
        # An accumulator past the edge is never written back, so it may take in any harmless read.
        guards = () if _is_harmless(self.term) else self.guards
        total = op(_COMBINE[self.reducer], acc, self.term)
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
        combine = _COMBINE[self.reducer]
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
