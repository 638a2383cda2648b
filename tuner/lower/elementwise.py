"""The nest of a stage without a reduction."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from registry.workload.scalar.decide import conjuncts
from registry.workload.scalar.expr import Const, Expr, Load, Op, all_of, loads, op
from tuner.lower.ir import Block, If, Store
from tuner.lower.levels import Guards, Level, holds, nest


def elementwise(
    levels: Sequence[Level], guards: Guards, hints: Block, target: Load, value: Expr
) -> Block:
    """`target = value`. Where padding is decided for a whole tile, a branch replaces its masks."""

    def store(loops: Sequence[Level], left: Guards, result: Expr) -> Block:
        return nest(loops, left, lambda g: [*hints, Store(target, result, holds(g))])

    tile = list(itertools.takewhile(lambda level: level.static, reversed(levels)))[::-1]
    match value:
        case Op("where", (condition, inside, Const() as fill)) if tile and not loads(condition):
            varying = {level.var for level in tile}
            common = [test for test in conjuncts(condition) if test.vars.isdisjoint(varying)]
            rest = all_of([test for test in conjuncts(condition) if test not in common])

            def branch(left: Guards) -> Block:
                then = store(tile, left, op("where", rest, inside, fill))
                return [If(all_of(common), then, store(tile, left, fill))]

            if common:
                return nest(levels[: -len(tile)], guards, branch, tile)
    return store(levels, guards, value)
