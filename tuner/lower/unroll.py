"""Expands unrolled and vector loops into straight-line statements on whole vectors."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator

from registry.workload.scalar.decide import conjuncts, decide_node
from registry.workload.scalar.expr import FALSE, TRUE, Const, Expr, Load, Op, all_of, load, op
from registry.workload.scalar.index import Index, Var, as_extent, as_index, maximum
from registry.workload.scalar.ranges import bounds, simplify
from tuner.lower.ir import Block, Fold, For, Hint, If, Lanes, Parallel, Statement, Store

Values = dict[Var, Index | int]


def unroll(block: Block) -> Block:
    """Blocks come back as tuples, so that a nest can be a key."""
    return tuple(_expand(block, {}, None))


def _expand(block: Block, values: Values, lanes: Lanes | None) -> Iterator[Statement]:
    for statement in block:
        match statement:
            case For(var, extent, "unroll", body):
                for value in range(extent.const):
                    yield from _expand(body, {**values, var: value}, lanes)
            case For(var, extent, "vectorize", body, Var(extent=int(width)) as lane):
                for start in range(0, extent.const, width):
                    active = Lanes(lane, min(width, extent.const - start))
                    yield from _expand(body, {**values, var: lane.index + start}, active)
            case For(steps=steps, start=first) if steps > 1 or first is not None:
                yield from _in_steps(statement, values, lanes)
            case For(var, extent, kind, body):
                if inner := tuple(_expand(body, values, lanes)):
                    yield For(var, extent.substitute(values), kind, inner)
            case Parallel():
                if inner := tuple(_expand(statement.body, values, lanes)):
                    yield statement._replace(body=inner)
            case If(condition, then, otherwise):
                condition = _fix(condition, values)
                then = tuple(_expand(then, values, lanes)) if condition is not FALSE else ()
                otherwise = (
                    tuple(_expand(otherwise, values, lanes)) if condition is not TRUE else ()
                )
                decided = condition is TRUE or condition is FALSE
                yield from (*then, *otherwise) if decided else [If(condition, then, otherwise)]
            case Store():
                yield from _store(statement, values, lanes)
            case Fold(target, combine, value, own):
                yield Fold(target, combine, _fix(value, values), own)
            case Hint(target, near):
                first_lane: Values = {lanes.var: 0} if lanes else {}
                yield Hint(_place(_place(target, values), first_lane), near)


def _in_steps(loop: For, values: Values, lanes: Lanes | None) -> Iterator[Statement]:
    """for k in 10  ->  (for ko in 2: four steps), (for kr in 2: one step)"""
    var, steps = loop.var, loop.steps
    count = simplify(maximum(loop.extent.substitute(values), as_index(0)))
    turns, left = simplify(count // steps), simplify(count % steps)
    start, most = as_index(0), as_index(var.extent or 0)
    if loop.start is not None:
        start, most = loop.start.substitute(values), as_index(int(bounds(count)[1]))
    turn = Var(var.name, as_extent(most // steps), var.kind)
    rest = Var(var.name, left.const if left.is_const else steps - 1, var.kind)
    for counter, extent, places in (
        (turn, turns, [turn.index * steps + step for step in range(steps)]),
        (rest, left, [turns * steps + rest.index]),
    ):
        if bounds(extent)[1] > 0:
            copies = (_expand(loop.body, {**values, var: start + place}, lanes) for place in places)
            yield For(counter, extent, "serial", tuple(itertools.chain(*copies)))


def _store(store: Store, values: Values, lanes: Lanes | None) -> Iterator[Statement]:
    """Sort the mask into a branch, a count of leading lanes, and a true vector mask."""
    scalar: list[Expr] = []
    vector: list[Expr] = []
    for test in conjuncts(_fix(store.mask, values)):
        if test is FALSE:
            return
        if lanes is None or lanes.var not in test.vars:
            scalar.append(test)
        elif (count := _leading(test, lanes.var)) is not None:
            lanes = lanes._replace(active=min(lanes.active, count))
        else:
            vector.append(test)
    target, value = _place(store.target, values), _fix(store.value, values)
    fixed = Store(target, value, all_of(vector), store.keep, lanes)
    yield If(all_of(scalar), (fixed,)) if scalar else fixed


def _leading(test: Expr, lane: Var) -> int | None:
    guard = test.args[1] if isinstance(test, Op) and test.op == "le" else None
    if isinstance(guard, Index) and list(guard.terms) == [lane] and guard.terms[lane] < 0:
        return guard.const // -guard.terms[lane] + 1
    return None


def _place(target: Load, values: Values) -> Load:
    fixed = _fix(target, values)
    assert isinstance(fixed, Load)
    return fixed


def _fix(expr: Expr, values: Values) -> Expr:
    used = tuple([pair for pair in values.items() if pair[0] in expr.vars])
    return _fixed(expr, used) if used else expr


# Most of a tile's statement depends on only some of the tile's loops, and so recurs.
@functools.lru_cache(maxsize=16384)
def _fixed(expr: Expr, pairs: tuple[tuple[Var, Index | int], ...]) -> Expr:
    values = dict(pairs)
    if isinstance(expr, Index):
        return simplify(expr.substitute(values))
    if isinstance(expr, Load):
        return load(expr.source, tuple([_fix(index, values) for index in expr.indices]))
    assert isinstance(expr, Op)
    if expr.op == "where" and isinstance(condition := _fix(expr.args[0], values), Const):
        return _fix(expr.args[1 if condition.value else 2], values)
    return decide_node(op(expr.op, *[_fix(arg, values) for arg in expr.args], dtype=expr.dtype))
