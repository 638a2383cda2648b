"""How a loop nest walks a buffer: its step along a loop, and how much it touches at each depth."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from registry.schedule import Loop
from registry.target import CACHE_LINE
from registry.workload.scalar.expr import Expr
from registry.workload.scalar.index import Index, Var, as_index
from registry.workload.scalar.ranges import simplify


class Walk(NamedTuple):
    """`moves[d]` is whether loop d changes the address. `elements[d]` counts the distinct elements
    that loop d and those inside it touch, and `bytes[d]` the cache lines that hold them. Both have
    one more entry than there are loops, for the body."""

    moves: tuple[bool, ...]
    elements: tuple[int, ...]
    bytes: tuple[int, ...]


def extent(of: Loop | Var) -> int:
    assert isinstance(of.extent, int), "only stages of static size are analysed"
    return of.extent


def stride_along(indices: Sequence[Expr], shape: Sequence[int], var: Var) -> int | None:
    """Elements between neighbouring iterations of `var`, or None if that varies."""
    offset, row = as_index(0), 1
    for index, size in zip(reversed(indices), reversed(shape), strict=True):
        if var in index.vars:
            if not isinstance(index, Index):
                return None
            offset += index * row
        row *= size
    stride = offset.stride(var)
    # The quotient and remainder of a fused loop may join up again in the flat offset.
    return simplify(offset).stride(var) if stride is None else stride


def walk_of(
    indices: Sequence[Expr], shape: Sequence[int], item: int, loops: Sequence[Var], outside: int = 0
) -> Walk:
    """The first `outside` loops enclose the buffer itself, and so do not move through it."""
    spans, counts = [1] * len(shape), [1] * len(shape)
    moves, elements, lines = [], [1], [item]
    running: dict[Var, int] = {}
    mentions = [index.vars for index in indices]
    for depth in range(len(loops) - 1, -1, -1):
        var = loops[depth]
        trips, moved = extent(var), False
        if depth >= outside and trips > 1:
            running[var] = trips
            for side, mentioned in enumerate(mentions):
                if var in mentioned:
                    index, size, moved = indices[side], shape[side], True
                    reach = _reach(index, running) if isinstance(index, Index) else size
                    spans[side] = max(min(math.ceil(reach) + 1, size), 1)
                    counts[side] = min(counts[side] * trips, spans[side])
        moves.append(moved)
        elements.append(math.prod(counts) if moved else elements[-1])
        lines.append(_line_bytes(spans, counts, shape, item) if moved else lines[-1])
    return Walk(tuple(moves[::-1]), tuple(elements[::-1]), tuple(lines[::-1]))


def dense_walk(used: frozenset[Var], item: int, loops: Sequence[Var], outside: int) -> Walk:
    """The walk of a buffer that is laid out in the order of the loops that index it."""
    moves = [d >= outside and var in used and var.extent != 1 for d, var in enumerate(loops)]
    elements = [1]
    for var, moved in zip(reversed(loops), reversed(moves), strict=True):
        elements.append(elements[-1] * extent(var) if moved else elements[-1])
    elements.reverse()
    return Walk(tuple(moves), tuple(elements), tuple(count * item for count in elements))


def _reach(index: Index, running: dict[Var, int]) -> float:
    """How far apart the index's values get while the `running` loops run."""
    total = 0.0
    for term, coefficient in index.terms.items():
        if isinstance(term, Var):
            total += abs(coefficient) * (running.get(term, 1) - 1)
            continue
        reach, last = _reach(term.args[0], running), term.args[-1]
        if term.op in ("div", "mod") and last.is_const:
            divisor = abs(last.const)
            reach = reach // divisor if term.op == "div" else min(reach, divisor - 1)
        else:
            reach = max(reach, _reach(last, running))
        total += abs(coefficient) * reach
    return total


def _line_bytes(spans: list[int], counts: list[int], shape: Sequence[int], item: int) -> int:
    """Rows that are covered whole join into one run, and each run takes whole lines."""
    run, side = item, len(shape) - 1
    while side > 0 and counts[side] == shape[side]:
        run *= shape[side]
        side -= 1
    joined, apart = _whole_lines(run * spans[side]), _whole_lines(run) * counts[side]
    touched = min(joined, apart) * math.prod(counts[:side])
    return min(touched, item * math.prod(shape))


def _whole_lines(size: int) -> int:
    return -(-size // CACHE_LINE) * CACHE_LINE
