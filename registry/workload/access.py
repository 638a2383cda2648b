"""Refuse a stage that may read outside a tensor: prove each access safe, or try every point."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from registry.errors import WorkloadError
from registry.workload.scalar.expr import (
    COMPARISONS,
    UPDATES,
    Expr,
    Load,
    Op,
    children,
    loads,
    walk,
)
from registry.workload.scalar.index import Extent, Index, Var, as_index, evaluate, product
from registry.workload.scalar.printing import format_expr
from registry.workload.scalar.prove import Either, Fact, proves
from registry.workload.scalar.ranges import bounds
from registry.workload.tensor_base import TensorBase
from registry.workload.validate import atoms

Facts = tuple[Fact, ...]
Point = dict[Var, int]

_MAX_POINTS = 2**22
_MAX_VISITS = 20_000
_MAX_FACTS = 64


def check_accesses(stage: TensorBase) -> None:
    assert stage.body is not None
    if 0 in stage.extents:
        return
    domain = _domain_facts(stage)
    _check_divisors(stage, domain)
    doubtful = {node for node in loads(stage.body) if any(_doubtful(node))}
    for node, guards in _guarded(stage, doubtful) if doubtful else ():
        facts = (*guards, *domain)
        for index, size in _doubtful(node):
            if not (proves(index, facts) and proves(size - 1 - index, facts)):
                _check_by_trying(stage, node, index, size, facts)


def _doubtful(node: Load) -> Iterator[tuple[Index, Index]]:
    """Each index, with its extent, that neither its bounds nor a run-time check keeps in range."""
    for index, size in zip(node.indices, node.source.shape, strict=True):
        if isinstance(index, Index):
            low, high = bounds(index)
            if low < 0 or not isinstance(size, int) or high >= size:
                yield index, as_index(size)


def _domain_facts(stage: TensorBase) -> Facts:
    """What is known about dimensions whenever the body runs at all."""
    facts = [extent - 1 for extent in stage.extents if isinstance(extent, Index)]
    for source in stage.producers:
        dynamic = [size for size in source.shape if isinstance(size, Index)]
        # A tensor with as many elements as the stage, as in a reshape, is not empty either.
        is_filled = bool(dynamic and stage.axes) and product(source.shape) == product(stage.shape)
        facts += [size - int(is_filled) for size in dynamic]
    return tuple(dict.fromkeys(facts))


def _check_divisors(stage: TensorBase, domain: Facts) -> None:
    assert stage.body is not None
    indices = [node for node in walk(stage.body) if isinstance(node, Index) and not node.var]
    for index in indices:
        for atom in atoms(index):
            if atom.op in ("div", "mod") and not proves(atom.args[1] - 1, domain):
                raise WorkloadError(
                    f"stage '{stage.name}' computes {atom}, whose divisor may be 0 or less; "
                    f"divide by te.maximum({atom.args[1]}, 1)"
                )


def _guarded(stage: TensorBase, wanted: set[Load]) -> Iterator[tuple[Load, Facts]]:
    """Each use of the wanted loads, with what the `where`s around it say about the axes."""
    assert stage.body is not None
    seen: set[tuple[Expr, Facts]] = set()
    stack: list[tuple[Expr, Facts]] = [(stage.body, ())]
    while stack:
        node, facts = item = stack.pop()
        if item in seen or isinstance(node, Index):
            continue
        seen.add(item)
        if len(seen) > _MAX_VISITS:
            raise WorkloadError(f"stage '{stage.name}' has too many nested conditions; split it")
        if isinstance(node, Load) and node in wanted:
            yield node, facts
        if isinstance(node, Op) and node.op == "where":
            condition, then, otherwise = node.args
            stack.append((otherwise, _both(facts, _implied(condition, False))))
            stack.append((then, _both(facts, _implied(condition, True))))
            stack.append((condition, facts))
        elif isinstance(node, Op) and node.op in UPDATES:
            *parts, when = node.args
            stack.extend((part, _both(facts, _implied(when, True))) for part in parts)
            stack.append((when, facts))
        else:
            stack.extend((child, facts) for child in reversed(children(node)))


@functools.lru_cache(maxsize=1024)
def _implied(condition: Expr, holds: bool) -> Facts:
    """What follows from a condition being true, or false. One on data says nothing."""
    if not isinstance(condition, Op):
        return ()
    if condition.op == "not":
        return _implied(condition.args[0], not holds)
    if condition.op in ("and", "or"):
        left, right = (_implied(arg, holds) for arg in condition.args)
        if (condition.op == "and") == holds:
            return _both(left, right)
        return (Either(left, right),) if left and right else ()
    if condition.op not in COMPARISONS:
        return ()
    a, b = condition.args
    if not (isinstance(a, Index) and isinstance(b, Index)):
        return ()
    if condition.op in ("lt", "le"):
        excess = b - a - int(condition.op == "lt")
        return (excess if holds else -excess - 1,)
    if (condition.op == "eq") == holds:
        return (a - b, b - a)
    return (Either((a - b - 1,), (b - a - 1,)),)


def _both(first: Facts, second: Facts) -> Facts:
    return tuple(dict.fromkeys((*first, *second)))[:_MAX_FACTS]


def _check_by_trying(
    stage: TensorBase, node: Load, index: Index, size: Index, facts: Facts
) -> None:
    """Accept the access if every point can be tried; otherwise try some, for the message."""
    axes = _related(index.vars | size.vars, facts)
    facts = tuple(fact for fact in facts if _vars(fact) <= axes)
    dims = sorted((var for var in axes if var.kind == "dim"), key=str)
    ordered = [axis for axis in (*stage.axes, *stage.reduce_axes) if axis in axes]
    advice = "Guard it with te.where, or clamp the index with te.minimum and te.maximum."
    for sizes in _trial_sizes(dims):
        extents = {axis: _at(axis.extent or 0, sizes) for axis in ordered}
        is_small = math.prod(max(n, 0) for n in extents.values()) <= _MAX_POINTS
        point = _offender(index, size, facts, extents, sizes, is_small)
        if point is not None:
            at = ", ".join(f"{var} = {value}" for var, value in point.items())
            raise WorkloadError(
                f"stage '{stage.name}' reads {format_expr(node)} out of range: "
                + (f"at {at}, " if at else "")
                + f"an index is {_at(index, point)} and the axis has {_at(size, point)} elements. "
                + advice
            )
        if is_small and not dims:
            return
    raise WorkloadError(
        f"cannot prove that stage '{stage.name}' reads {format_expr(node)} in range, "
        f"with 0 <= {index} < {size}. {advice}"
    )


def _related(start: frozenset[Var], facts: Facts) -> frozenset[Var]:
    """These variables, and all that facts or extents tie to them."""
    groups = [_vars(fact) for fact in facts]
    found, previous = start, None
    while found != previous:
        previous = found
        found = found.union(*(group for group in groups if group & found))
        found = found.union(*(v.extent.vars for v in found if isinstance(v.extent, Index)))
    return found


@functools.lru_cache(maxsize=1024)
def _vars(fact: Fact) -> frozenset[Var]:
    if isinstance(fact, Index):
        return fact.vars
    return frozenset().union(*map(_vars, (*fact.left, *fact.right)))


def _trial_sizes(dims: Sequence[Var]) -> Iterator[Point]:
    if not dims:
        yield {}
    for size in (4, 1, 2, 3, 17, 256, 0) if dims else ():
        yield dict.fromkeys(dims, size)
        for var in dims if len(dims) > 1 else ():
            yield dict.fromkeys(dims, size) | {var: size + 1}


def _offender(
    index: Index, size: Index, facts: Facts, extents: Point, dims: Point, is_small: bool
) -> Point | None:
    """A point at which the facts hold and the index is out of range. Large axes try their ends."""
    import numpy as np  # Only here, since nearly every access is settled without it.

    ends = max(int(2 ** (16 / max(len(extents), 1))) // 2, 1)
    choices = [
        np.arange(n) if is_small or n <= 2 * ends else np.r_[0:ends, n - ends : n]
        for n in extents.values()
    ]
    if math.prod(map(len, choices)) > _MAX_POINTS:
        return None
    values: dict[Var, Any] = {var: np.int64(n) for var, n in dims.items()}
    values.update(zip(extents, np.meshgrid(*choices, indexing="ij", sparse=True), strict=True))
    value = functools.partial(evaluate, values=values)

    @functools.cache
    def holds(fact: Fact) -> Any:
        return value(fact) >= 0 if isinstance(fact, Index) else every(fact.left) | every(fact.right)

    def every(parts: Facts) -> Any:
        return functools.reduce(operator.and_, map(holds, parts), np.True_)

    with np.errstate(all="ignore"):
        outside = ((value(index) < 0) | (value(index) >= value(size))) & every(facts)
    outside = np.broadcast_to(outside, [len(choice) for choice in choices])
    if not outside.any():
        return None
    first = np.unravel_index(outside.argmax(), outside.shape)
    return dims | {a: int(c[n]) for a, c, n in zip(extents, choices, first, strict=True)}


def _at(index: Extent, point: Mapping[Var, int]) -> int:
    return as_index(index).substitute(point).const
