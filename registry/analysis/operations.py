"""How many operations of each cost an expression takes."""

from __future__ import annotations

import functools
import itertools
from typing import NamedTuple

from registry.analysis.footprint import fixed
from registry.workload.scalar.expr import TRANSCENDENTAL, Expr, Op, substitute, walk
from registry.workload.scalar.index import Var

_DIVISIONS = frozenset({"div", "sqrt", "floordiv", "mod"})
_MOST_CASES = 64


class Operations(NamedTuple):
    """Operations for one element. A product that is summed is one, as it is one instruction."""

    arithmetic: float = 0
    divisions: float = 0
    transcendentals: float = 0
    selections: float = 0


@functools.lru_cache(maxsize=1024)
def count_operations(*exprs: Expr) -> Operations:
    nodes = [node for node in walk(*exprs) if isinstance(node, Op)]
    divisions = sum(node.op in _DIVISIONS for node in nodes)
    transcendentals = sum(node.op in TRANSCENDENTAL for node in nodes)
    selections = sum(node.op in ("where", "checked") or node.dtype == "bool" for node in nodes)
    plain = len(nodes) - divisions - transcendentals - selections
    return Operations(plain, divisions, transcendentals, selections)


@functools.lru_cache(maxsize=256)
def count_unrolled(expr: Expr, axes: tuple[Var, ...]) -> Operations:
    """For each copy. Where unrolled axes pick among cases, the picking folds away and the copies
    share what their cases have in common, as in Winograd's transforms."""
    tested = [node.vars for node in walk(expr) if isinstance(node, Op) and node.op == "eq"]
    picking = [axis for axis in axes if {axis} in tested]
    ranges = (range(fixed(axis.extent)) for axis in picking)
    cases = list(itertools.islice(itertools.product(*ranges), _MOST_CASES)) or [()]
    copies = (substitute(expr, dict(zip(picking, case, strict=False))) for case in cases)
    return Operations(*(total / len(cases) for total in count_operations(*copies)))
