"""Finds the conditions under which a term adds nothing to a reduction.

They are made of *side* values alone: those that no product over the tokens has a part in, such as
masks. So they can be evaluated before any token is computed.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import NamedTuple

from registry.workload import Tensor
from registry.workload.scalar.dtypes import is_float
from registry.workload.scalar.expr import (
    FALSE,
    Const,
    Expr,
    Load,
    Op,
    const,
    load,
    op,
    substitute,
)
from registry.workload.scalar.index import Index
from registry.workload.scalar.value import Value, cast
from tuner.graph.tensors import without_broadcasts

# A score that is lowered by the first has a weight of exactly 0 beside one that is lowered by less
# than the second, unless the scores themselves differ by thousands.
_HIDDEN, _VISIBLE = -5000.0, -500.0


class Mask(NamedTuple):
    """A term may be left out where it is `hidden`, if some other term is `visible`."""

    hidden: Expr
    visible: Expr | None = None


class Masks:
    """`sides` has what stands for each input of a layer that is a side value."""

    def __init__(self, sides: Mapping[Tensor, Tensor]) -> None:
        self._sides = sides
        self._side = functools.cache(self._as_side)

    def of(self, stage: Tensor) -> Mask | None:
        assert stage.body is not None
        body = without_broadcasts(stage.body)
        if stage.reducer == "sum":
            return None if (is_zero := self._is_zero(body)) is FALSE else Mask(is_zero)
        offset = self._offset(body) if stage.reducer == "max" else None
        if offset is None:
            return None
        return Mask((Value(offset) <= _HIDDEN).expr, (Value(offset) > _VISIBLE).expr)

    def _is_zero(self, node: Expr) -> Expr:
        if (side := self._side(node)) is not None:
            if isinstance(side, Const):
                return const(side.value == 0, "bool")
            return op("not", cast(side, "bool"))
        match _inlined(node):
            case Op("mul", (a, b)):
                return op("or", self._is_zero(a), self._is_zero(b))
            case Op("div" | "cast" | "neg" | "abs", (a, *_)):
                return self._is_zero(a)
            case Op("exp", (a,)) if offset := self._offset(a):
                return (Value(offset) <= _HIDDEN).expr
            case Op("where", (test, a, b)):
                first, second = self._is_zero(a), self._is_zero(b)
                if (known := self._side(test)) is None or first is second:
                    return op("and", first, second)
                return op("where", known, first, second)
        return FALSE

    def _offset(self, node: Expr) -> Expr | None:
        """The side values that have been added to it, in `float32`."""
        if not is_float(node.dtype):
            return None
        if (side := self._side(node)) is not None:
            return cast(side, "float32")
        match _inlined(node):
            case Op("cast", (a,)):
                return self._offset(a)
            case Op("add" | "sub" | "max" as name, (a, b)):
                first, second = self._offset(a), self._offset(b)
                if name != "max" and not (first and second):
                    return first or (second if name == "add" or not second else op("neg", second))
                return (first or second) and op(name, first or _ZERO, second or _ZERO)
            case Op("mul", (Const() as factor, a) | (a, Const() as factor)):
                return (own := self._offset(a)) and op("mul", own, cast(factor, "float32"))
            case Op("div", (a, Const() as divisor)):
                return (own := self._offset(a)) and op("div", own, cast(divisor, "float32"))
            case Op("where", (test, a, b)) if (known := self._side(test)) is not None:
                return op("where", known, self._offset(a) or _ZERO, self._offset(b) or _ZERO)
        return None

    def _as_side(self, node: Expr) -> Expr | None:
        """It in terms of the layer's side inputs, if it needs no others."""
        if (inner := _inlined(node)) is not node:
            return self._side(inner)
        if isinstance(node, Index | Const):
            return node
        given = node.indices if isinstance(node, Load) else node.args
        if len(parts := [x for x in map(self._side, given) if x is not None]) < len(given):
            return None
        if isinstance(node, Op):
            return op(node.op, *parts, dtype=node.dtype)
        return load(self._sides[node.source], tuple(parts)) if node.source in self._sides else None


_ZERO = const(0, "float32")


def _inlined(node: Expr) -> Expr:
    """A read of a stage that reduces nothing, as that stage's own expression."""
    while isinstance(node, Load) and node.source.body is not None and not node.source.reducer:
        places = [index for index in node.indices if isinstance(index, Index)]
        if len(places) < len(node.indices):
            break
        body = without_broadcasts(node.source.body)
        node = substitute(body, dict(zip(node.source.axes, places, strict=True)))
    return node
