"""Turns a schedule's prefetches into hints."""

from __future__ import annotations

from collections.abc import Sequence

from registry.target import CACHE_LINE
from registry.workload.scalar.dtypes import ITEM_BYTES
from registry.workload.scalar.expr import (
    Expr,
    Load,
    load,
    loads,
)
from registry.workload.scalar.index import Index, Var, as_index
from registry.workload.scalar.ranges import bounds
from tuner.lower.ir import Block, Hint
from tuner.lower.levels import Level

_MOST_HINTS = 8


def plain_hints(operand: Expr, var: Var, distance: int) -> Block:
    """Fetch what `operand` will read `distance` steps of `var` from now."""
    hints: list[Hint] = []
    for read in loads(operand):
        (offset,) = read.indices
        if isinstance(offset, Index) and var in offset.vars:
            ahead = offset.substitute({var: var.index + distance})
            hints.append(Hint(load(read.source, (ahead,))))
    return hints


def spread_hints(packed: Expr, levels: Sequence[Level], var: Var, distance: int) -> Block:
    """Where the loops inside `var` read one packed panel many times, each of their steps
    fetches its share of the panel ahead, so that memory is never asked for a burst."""
    order = [level.var for level in levels]
    if not isinstance(packed, Load) or var not in order:
        return ()
    (offset,), position = packed.indices, order.index(var)
    rolled = [x.var for x in levels[position + 1 :] if not x.static and x.extent != 1]
    apart = offset.stride(var) if isinstance(offset, Index) else None
    if not isinstance(offset, Index) or not apart or offset.vars.issuperset(rolled):
        return ()
    step, steps = as_index(0), 1
    for inner in rolled:
        # Of a dynamic loop, the first iteration is the only one that is sure to come.
        if isinstance(inner.extent, int):
            step, steps = step * inner.extent + inner.index, steps * inner.extent
    first, within = offset.partition(set(order[position + 1 :]))
    panel = int(min(apart, bounds(within)[1] + 1))
    share, line = -(-panel // max(steps, 1)), CACHE_LINE // ITEM_BYTES[packed.dtype]
    start = first + apart * distance + step * share
    lines = range(0, min(share, _MOST_HINTS * line), line)
    return [Hint(load(packed.source, (start + at,)), near=False) for at in lines]
