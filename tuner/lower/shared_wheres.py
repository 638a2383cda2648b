"""Which `where`s inside another are computed ahead of it.

A back end computes each branch apart. If both hold the same `where`, as in a chain of leaky
ReLUs, the code would double with every link.
"""

from __future__ import annotations

import functools

from registry.workload.scalar.expr import Expr, Op, children, walk


def is_where(expr: Expr) -> bool:
    return isinstance(expr, Op) and expr.op == "where"


def shared_wheres(choice: Op) -> list[Expr]:
    """The `where`s in its branches that it needs whichever is taken, inner ones first."""
    needed = _needed(choice)
    return [node for node in walk(*choice.args[1:]) if node in needed][::-1]


@functools.lru_cache(maxsize=4096)
def _needed(expr: Expr) -> frozenset[Expr]:
    parts = list(map(_needed, children(expr)))
    if is_where(expr):
        return parts[0] | (parts[1] & parts[2]) | {expr}
    return frozenset().union(*parts)
