"""Builds one thread's loops.

Every thread must reach every barrier, so loops that hold a block's common work are `uniform`: they
carry no guard. Guards go in the `guarded` loops inside them, which hold one statement.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from registry.schedule.launch import size_of
from registry.schedule.plan import undecided
from registry.target.gpu import VECTOR_BYTES
from registry.workload.scalar.dtypes import ITEM_BYTES
from registry.workload.scalar.expr import FALSE, Expr, Load
from registry.workload.scalar.index import Index, Var, as_index
from tuner.lower.ir import Block, For, If, Lanes, LoopKind, Store
from tuner.lower.levels import holds

MOST_LANES = 32


class Loop(NamedTuple):
    """`before` runs ahead of the loop and `head` first in each iteration. A loop of kind
    `parallel` is bound, so each thread runs one iteration; one of kind `vectorize` is the lanes."""

    var: Var
    kind: LoopKind = "serial"
    before: Block = ()
    head: Block = ()

    @property
    def extent(self) -> int:
        """Of a loop that must be static."""
        return size_of(self.var.extent)

    @property
    def reduces(self) -> bool:
        return self.var.kind == "reduce"

    def around(self, body: Block) -> Block:
        extent = self.var.extent
        if self.kind == "parallel" or extent == 1:
            return body
        return [For(self.var, as_index(extent), self.kind, body)] if extent else ()


def uniform(loops: Sequence[Loop], body: Block) -> Block:
    for loop in reversed(loops):
        body = [*loop.before, *loop.around([*loop.head, *body])]
    return body


def guarded(loops: Sequence[Loop], guards: Iterable[Index], target: Load, value: Expr) -> Block:
    """`target = value` over the loops, with each guard as far out as it can go."""
    loops = [loop for loop in loops if loop.kind != "parallel"]
    left = undecided(guards)
    lanes = None
    if loops and loops[-1].kind == "vectorize":
        last = loops.pop()
        lanes = Lanes(last.var, last.extent)
        left = undecided(for_all_lanes(guard, lanes) for guard in left)
    mask = tuple(guard for guard in left if lanes and lanes.var in guard.vars)
    left = tuple(guard for guard in left if guard not in mask)
    body: Block = [Store(target, value, holds(mask), lanes=lanes)]
    for loop in reversed(loops):
        own = tuple(guard for guard in left if loop.var in guard.vars)
        left = tuple(guard for guard in left if guard not in own)
        body = loop.around(when(own, body))
    return when(left, body)


def when(guards: Iterable[Index], body: Block) -> Block:
    left = undecided(guards)
    if not left:
        return body
    return () if holds(left) is FALSE else [If(holds(left), body)]


def unrolled(loops: Sequence[Var], body: Block) -> Block:
    return uniform([Loop(var, "unroll") for var in loops], body)


def vectors_in(accesses: Iterable[Load]) -> list[list[Load]]:
    """The runs among these that each fill one aligned vector in memory, the longest first."""
    rows: dict[tuple[object, Index], dict[int, Load]] = {}
    for access in accesses:
        (offset,) = access.indices
        if _allows_vectors(access) and isinstance(offset, Index):
            rows.setdefault((access.source, offset - offset.const), {})[offset.const] = access
    found = []
    for (_, start), row in rows.items():
        width = VECTOR_BYTES // ITEM_BYTES[next(iter(row.values())).dtype]
        while width > 1:
            for first in [n for n in row if _is_multiple(start + n, width)]:
                if all(first + lane in row for lane in range(width)):
                    found.append([row.pop(first + lane) for lane in range(width)])
            width //= 2
    return found


def is_vector(access: Load, lanes: Lanes) -> bool:
    """Whether the lanes touch one aligned vector in memory. Buffers are aligned to 16 bytes."""
    (offset,) = access.indices
    if not isinstance(offset, Index) or offset.stride(lanes.var) != 1:
        return False
    fits = _allows_vectors(access) and lanes.width * ITEM_BYTES[access.dtype] <= VECTOR_BYTES
    return fits and _is_multiple(offset - lanes.var.index, lanes.width)


def for_all_lanes(guard: Index, lanes: Lanes) -> Index:
    """An edge that falls between two vectors need not be tested lane by lane."""
    step = guard.stride(lanes.var)
    if step not in (1, -1):
        return guard
    least = guard.substitute({lanes.var: 0 if step == 1 else lanes.width - 1})
    return least if _is_multiple(least, lanes.width) else guard


def common_depth(loops: Sequence[Loop]) -> int:
    """How many of the loops hold work that the block does together."""
    return max((depth + 1 for depth, loop in enumerate(loops) if loop.head), default=0)


def _allows_vectors(access: Load) -> bool:
    return access.source.scope != "register" and access.dtype != "bool"


def _is_multiple(index: Index, factor: int) -> bool:
    return all(number % factor == 0 for number in (index.const, *index.terms.values()))
