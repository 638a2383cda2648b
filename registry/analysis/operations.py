"""How many operations an expression or a stage takes."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from registry.analysis.footprint import extent
from registry.schedule.flow import Definition, Flow
from registry.target.instructions import INSTRUCTIONS
from registry.workload.scalar.expr import (
    BY_LANES,
    TRANSCENDENTAL,
    Expr,
    Load,
    Op,
    loads,
    substitute,
    walk,
)
from registry.workload.scalar.index import Index, Var

_DIVISIONS = frozenset({"div", "sqrt", "floordiv", "mod"})
_MOST_CASES = 64
LONGEST_SELECTOR = 8


class Operations(NamedTuple):
    """Operations for one element. A product that is summed is one, as it is one instruction."""

    arithmetic: float = 0
    divisions: float = 0
    transcendentals: float = 0
    selections: float = 0

    @property
    def instructions(self) -> float:
        return self.arithmetic + self.selections + 10 * self.divisions + 16 * self.transcendentals


@functools.lru_cache(maxsize=1024)
def operations_in(*exprs: Expr) -> tuple[Op, ...]:
    return tuple(node for node in walk(*exprs) if isinstance(node, Op))


@functools.lru_cache(maxsize=1024)
def count_operations(*exprs: Expr) -> Operations:
    nodes = operations_in(*exprs)
    divisions = sum(node.op in _DIVISIONS for node in nodes)
    transcendentals = sum(node.op in TRANSCENDENTAL for node in nodes)
    selections = sum(node.op in ("where", "checked") or node.dtype == "bool" for node in nodes)
    plain = len(nodes) - divisions - transcendentals - selections
    return Operations(plain, divisions, transcendentals, selections)


@functools.lru_cache(maxsize=256)
def count_unrolled(expr: Expr, axes: tuple[Var, ...]) -> Operations:
    """For each copy. Where unrolled axes pick among cases, the picking folds away and the copies
    share what their cases have in common, as in Winograd's transforms."""
    tested = [node.vars for node in operations_in(expr) if node.op == "eq"]
    picking = [axis for axis in axes if {axis} in tested]
    ranges = (range(extent(axis)) for axis in picking)
    cases = list(itertools.islice(itertools.product(*ranges), _MOST_CASES)) or [()]
    copies = (substitute(expr, dict(zip(picking, case, strict=False))) for case in cases)
    return Operations(*(total / len(cases) for total in count_operations(*copies)))


@functools.lru_cache(maxsize=1024)
def operations(expr: Expr) -> int:
    """Roughly how many instructions an expression takes."""
    weights = dict.fromkeys(TRANSCENDENTAL, 14) | {"div": 6, "sqrt": 6}
    weights |= dict.fromkeys(BY_LANES, 100)
    weights |= {each.name: 2 for each in INSTRUCTIONS if not each.accumulates}
    return sum(weights.get(node.op, 1) for node in operations_in(expr))


def selectors(expr: Expr, axes: Mapping[Var, Index] | None = None) -> set[Var]:
    """The short axes that pick among expressions, as those of Winograd's transforms do. The picking
    folds away once all of such an axis is unrolled. With `axes`, the loops that stand for them."""
    tests = (node.args for node in operations_in(expr) if node.op == "eq")
    tested = (side for sides in tests for side in sides if isinstance(side, Index) and side.var)
    picking = (side.substitute(axes or {}).var for side in tested)
    return {var for var in picking if var and extent(var) <= LONGEST_SELECTOR}


def iterations(stage: Definition, read: Load | None = None) -> int:
    """How often the stage's body runs, or how often it makes one of its reads."""
    extents = list(stage.tensor.extents)
    if (sweep := stage.sweep) and read:
        inside = read.vars & {sweep.key, sweep.inner, sweep.column}
        extents += [*map(extent, inside), sweep.queries if sweep.row in read.vars else 1]
    elif sweep:
        extents += [sweep.queries, extent(sweep.key), extent(sweep.inner) + extent(sweep.column)]
    return math.prod(e for e in extents if isinstance(e, int))


def results(stage: Definition) -> int:
    return math.prod(map(extent, stage.tensor.axes))


def terms(stage: Definition) -> int:
    return math.prod(map(extent, stage.tensor.reduce_axes))


def work(flow: Flow, stages: Sequence[Definition], width: int) -> float:
    """Roughly how many vector operations these stages take."""
    total = 0
    for stage in stages:
        total += iterations(stage) * (operations(flow.expand(stage.body)) + 1)
        if stage.epilogue is not None:
            total += results(stage) * operations(stage.epilogue)
    return total / width


def scalar_work(flow: Flow, stage: Definition) -> int:
    """Its loads, stores and operations, but for conditions, which are mostly decided ahead."""

    def steps(expr: Expr) -> int:
        conditions = sum(node.dtype == "bool" for node in operations_in(expr))
        return operations(expr) - conditions + len(loads(expr))

    finish = 1 if stage.epilogue is None else steps(stage.epilogue)
    return iterations(stage) * steps(flow.expand(stage.body)) + results(stage) * finish
