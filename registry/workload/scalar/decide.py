"""Simplifies an expression by the extents of its variables."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from registry.workload.scalar.expr import COMPARISONS, FALSE, TRUE, Expr, Op, op, transform
from registry.workload.scalar.index import Index, as_index
from registry.workload.scalar.ranges import bounds, lowest, simplify


def at_least_zero(index: Index) -> Expr:
    if lowest(index) >= 0:
        return TRUE
    return FALSE if lowest(-index) > 0 else op("le", as_index(0), index)


def conjuncts(condition: Expr) -> Iterator[Expr]:
    if isinstance(condition, Op) and condition.op == "and":
        for side in condition.args:
            yield from conjuncts(side)
    elif condition is not TRUE:
        yield condition


@functools.lru_cache(maxsize=1024)
def decide(expr: Expr) -> Expr:
    """Indices simplified, and each inequality between them settled or put as `0 <= index`."""
    return transform(expr, decide_node)


def decide_node(node: Expr) -> Expr:
    if isinstance(node, Index):
        return simplify(node)
    if not isinstance(node, Op) or node.op not in COMPARISONS:
        return node
    left, right = node.args
    if not (isinstance(left, Index) and isinstance(right, Index)):
        return node
    if node.op in ("lt", "le"):
        return at_least_zero(right - left - (node.op == "lt"))
    low, high = bounds(right - left)
    if low == high or not low <= 0 <= high:
        return TRUE if (low == high == 0) == (node.op == "eq") else FALSE
    return node
