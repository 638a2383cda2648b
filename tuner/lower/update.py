"""The nest of an update. Each part of its condition is tested as far out as it can be."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from registry.schedule.plan import undecided
from registry.workload import Tensor
from registry.workload.scalar.decide import conjuncts
from registry.workload.scalar.expr import FALSE, TRUE, Expr, Load, Op, all_of, load, op
from registry.workload.scalar.index import as_index
from registry.workload.scalar.value import Value, arithmetic
from registry.workload.updates import Update
from tuner.lower.ir import Block, Store
from tuner.lower.levels import Guards, Level, holds, nest, only_if

_ZERO = as_index(0)


def guarded_change(update: Update, result: Tensor) -> tuple[Load, Expr, list[Expr]]:
    """The element of `result`, its new value, and a test for each index from data.

    A test reports an index that is out of range, and fails, so that no other element is changed.
    """
    places, checks = [], []
    for index in update.target.indices:
        if isinstance(index, Op):
            given, size = index.args
            wrapped = op("where", op("lt", given, _ZERO), op("add", given, size), given)
            checks.append(op("where", op("eq", index, wrapped), op("lt", _ZERO, size), FALSE))
        places.append(wrapped if isinstance(index, Op) else index)
    target = load(result, tuple(places))
    if update.how == "set":
        return target, update.value, checks
    return target, arithmetic(update.how, Value(target), Value(update.value)).expr, checks


def update_nest(
    levels: Sequence[Level], guards: Guards, store: Store, checks: Sequence[Expr]
) -> Block:
    """The `checks` are made only where the store's mask holds."""
    is_vector = bool(levels) and levels[-1].kind == "vectorize"
    fixed = [n + 1 for n, level in enumerate(levels) if level.head or level.kind == "parallel"]

    def depth_of(test: Expr, least: int) -> int:
        return max([least, *(n + 1 for n, level in enumerate(levels) if level.var in test.vars)])

    tests = [(depth_of(test, max(fixed, default=0)), test) for test in conjuncts(store.mask)]
    tests.sort(key=lambda pair: pair[0])
    deepest = max((depth for depth, _ in tests), default=max(fixed, default=0))
    tests += sorted(((depth_of(x, deepest), x) for x in checks), key=lambda pair: pair[0])
    by_lanes = [test for depth, test in tests if is_vector and depth == len(levels)]
    mask = functools.reduce(_and_then, by_lanes) if by_lanes else TRUE
    branches = tests[: len(tests) - len(by_lanes)]

    def inside(start: int, left: Guards, branches: Sequence[tuple[int, Expr]]) -> Block:
        if not branches:
            return nest(levels[start:], left, lambda g: [store._replace(mask=_guarded(g, mask))])
        (depth, test), later = branches[0], levels[branches[0][0] :]

        def tested(rest: Guards) -> Block:
            return nest((), rest, lambda g: only_if(test, inside(depth, g, branches[1:])), later)

        return nest(levels[start:depth], left, tested, later)

    # A test may read what is there only if every loop has a turn.
    filled = undecided(as_index(level.extent) - 1 for level in levels) if branches else ()
    return inside(0, (*filled, *guards), branches)


def _and_then(first: Expr, second: Expr) -> Expr:
    """As one test, of which nothing is read ahead of `first`."""
    return op("where", first, second, FALSE)


def _guarded(guards: Guards, mask: Expr) -> Expr:
    return all_of([holds(guards), mask])
