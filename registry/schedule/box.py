"""The box of a tensor that covers a set of reads."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from registry.workload.scalar.expr import Expr, Load
from registry.workload.scalar.index import Atom, Extent, Index, Var, as_index
from registry.workload.scalar.ranges import bounds, simplify


class Box(NamedTuple):
    """It may reach past the tensor's edges: whoever fills it clips it."""

    origin: tuple[Index, ...]
    shape: tuple[Extent, ...]

    @staticmethod
    def whole(shape: tuple[Extent, ...]) -> Box:
        return Box((as_index(0),) * len(shape), shape)


def cover(shape: tuple[Extent, ...], reads: Sequence[Sequence[Expr]], fixed: set[Var]) -> Box:
    """A box that holds every read while the `fixed` variables stand still."""
    sides = [_side(size, [read[d] for read in reads], fixed) for d, size in enumerate(shape)]
    return Box(tuple(start for start, _ in sides), tuple(extent for _, extent in sides))


@functools.lru_cache(maxsize=1024)
def corners(reads: tuple[Load, ...]) -> list[list[Expr]]:
    """Indices with the same box as these reads. Two corners stand for all a stencil's taps."""
    stencils: dict[tuple[Expr, ...], list[tuple[Expr, ...]]] = {}
    for read in reads:
        stencils.setdefault(without_offsets(read.indices), []).append(read.indices)
    return [
        [
            end(side, key=lambda index: getattr(index, "const", 0))
            for side in zip(*taps, strict=True)
        ]
        for taps in stencils.values()
        for end in (min, max)[: len(taps)]
    ]


@functools.lru_cache(maxsize=4096)
def without_offsets(indices: tuple[Expr, ...]) -> tuple[Expr, ...]:
    return tuple(Index(index.terms) if isinstance(index, Index) else index for index in indices)


def _side(size: Extent, indices: list[Expr], fixed: set[Var]) -> tuple[Index, Extent]:
    whole = as_index(0), size
    spans = [_span(index, fixed) for index in indices if isinstance(index, Index)]
    if not spans or len(spans) < len(indices):
        return whole
    first = spans[0][0]
    if any(start.terms != first.terms or math.isinf(width) for start, width in spans):
        return whole
    low = min(start.const for start, _ in spans)
    extent = max(start.const + int(width) for start, width in spans) - low + 1
    return whole if isinstance(size, int) and extent >= size else (Index(first.terms, low), extent)


def _span(index: Index, fixed: set[Var]) -> tuple[Index, float]:
    """The least value, in the fixed variables, and how far above it the index can go."""
    start, moving = index.partition({v for v in index.vars if v not in fixed and v.kind != "dim"})
    width: float = 0
    for term, coefficient in moving.terms.items():
        low, high = bounds(Index({term: coefficient}))
        if isinstance(term, Atom) and term.op == "div" and coefficient > 0:
            inner, reach = _span(term.args[0], fixed)
            divisor = term.args[1]
            if divisor.is_const and divisor.const > 0 and math.isfinite(reach) and inner.terms:
                start += simplify(inner // divisor) * coefficient
                width += -(-reach // divisor.const) * coefficient
                continue
        if math.isinf(high - low):
            return start, math.inf
        start += int(low)
        width += high - low
    return start, width
