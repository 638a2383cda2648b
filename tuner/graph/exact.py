"""Recovers sizes that a model computes in floats, such as `ceil(height / 2)`, from their stages."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from registry.workload import Tensor, te
from registry.workload.scalar import index
from registry.workload.scalar.decide import decide
from registry.workload.scalar.dtypes import is_float
from registry.workload.scalar.expr import COMPARISONS, Const, Expr, Load, Op, substitute
from registry.workload.scalar.index import Extent, Index, as_extent
from registry.workload.scalar.ranges import bounds
from registry.workload.scalar.value import Value
from tuner.graph import assume
from tuner.graph.data import (
    Data,
    as_array,
    size_array,
)
from tuner.graph.sizes import fixed, greatest, least, truncated, typical
from tuner.graph.tensors import Alias, Captured, Weight
from tuner.graph.view import View
from tuner.runtime.memory import Array

_MOST_ELEMENTS = 64
# Floats hold multiples of a small power of two exactly, so no rounding has to be imitated.
_FINEST = 256


class _Ratio(NamedTuple):
    over: Extent
    under: int = 1


class Inexact(Exception):
    """The value is no expression over dimensions, so a kernel has to compute it."""


def known_values(x: Data) -> Array | None:
    """Its elements, if it is a constant or follows from shapes."""
    if not isinstance(x, View) or x.base.constant:
        return as_array(x)
    if x.shape == (0,):
        return size_array([])
    sizes = exact_sizes(x, guesses=True)
    return None if sizes is None else size_array(sizes, fixed(x.shape))


def exact_sizes(view: View, guesses: bool = False) -> list[Extent] | None:
    """Its elements in row-major order, if they are whole and depend on dimensions alone.

    If it `guesses`, a comparison that the sizes leave open is taken to go as at a typical size.
    """
    if not _is_short(view.shape):
        return None
    elements, stored = _Elements(guesses), view.stored()
    try:
        return [elements.size(stored, n) for n in range(math.prod(fixed(view.shape)))]
    except Inexact:
        return None


def scalars(x: Data) -> list[Any]:
    """Its elements in row-major order: each a number or a size, or else the `Value` that reads it
    where it was computed. So two lists that have an element in common show that."""
    if not isinstance(x, View) or x.base.constant:
        return [as_extent(n) if isinstance(n, Index) else n for n in as_array(x).ravel().tolist()]
    elements, stored = _Elements(guesses=False), x.stored()

    def scalar(position: int) -> Extent | Value:
        try:
            return elements.size(stored, position)
        except Inexact:
            return te.cast(_first_read(stored, position), x.dtype)

    return list(map(scalar, range(math.prod(fixed(x.shape)))))


def _is_short(shape: Sequence[Extent]) -> bool:
    return isinstance(count := index.product(shape), int) and count <= _MOST_ELEMENTS


def _places(tensor: Tensor, position: int) -> list[int]:
    return [int(n) for n in np.unravel_index(position, fixed(tensor.shape))]


def _body_at(stage: Tensor, position: int) -> Expr:
    if stage.body is None or stage.reducer:
        raise Inexact
    return substitute(stage.body, dict(zip(stage.axes, _places(stage, position), strict=True)))


def _position_of(read: Load) -> int:
    places = [x.const for x in read.indices if isinstance(x, Index) and x.is_const]
    if len(places) < len(read.indices) or not _is_short(read.source.shape):
        raise Inexact
    return int(np.ravel_multi_index(places, fixed(read.source.shape))) if places else 0


def _first_read(tensor: Tensor, position: int) -> Value:
    """An element, followed back through the stages that only copy it."""
    if isinstance(tensor, Alias) and tensor.dtype == tensor.of.dtype and _is_short(tensor.of.shape):
        return _first_read(tensor.of, position)
    with contextlib.suppress(Inexact):
        if isinstance(read := decide(_body_at(tensor, position)), Load):
            return _first_read(read.source, _position_of(read))
    return tensor[tuple(_places(tensor, position))]


class _Elements:
    def __init__(self, guesses: bool) -> None:
        self._guesses, self._known = guesses, dict[tuple[Tensor, int], _Ratio]()

    def size(self, tensor: Tensor, position: int) -> Extent:
        try:
            found = self._element(tensor, position)
        except RecursionError:
            raise Inexact from None
        if found.under != 1:
            raise Inexact
        return found.over

    def _element(self, tensor: Tensor, position: int) -> _Ratio:
        if not _is_short(tensor.shape):
            raise Inexact
        if isinstance(tensor, Alias) and tensor.dtype == tensor.of.dtype:
            return self._element(tensor.of, position)
        if isinstance(tensor, Captured):
            return self._element(tensor.outer, position)
        if (key := (tensor, position)) not in self._known:
            if isinstance(tensor, Weight):
                self._known[key] = _number(tensor.read().item(position))
            else:
                self._known[key] = self._value(_body_at(tensor, position))
        return self._known[key]

    def _value(self, node: Expr) -> _Ratio:
        match node:
            case Index():
                return _Ratio(as_extent(node))
            case Const():
                return _number(node.value)
            case Load():
                return self._element(node.source, _position_of(node))
            case Op("where", (condition, then, otherwise)):
                return self._value(then if self._value(condition).over else otherwise)
            case Op("and" | "or", (first, second)):
                known = self._value(first)
                return known if bool(known.over) == (node.op == "or") else self._value(second)
        return _applied(node, [self._value(arg) for arg in node.args], self._guesses)


def _number(value: float) -> _Ratio:
    if not math.isfinite(value) or value.as_integer_ratio()[1] > _FINEST:
        raise Inexact
    return _Ratio(*value.as_integer_ratio())


def compared(test: Callable[..., bool], a: Extent, b: Extent, guesses: bool = False) -> bool:
    low, high = bounds(a - b)
    if len(answers := {test(n, 0) for n in (low, high, min(max(low, 0), high))}) == 1:
        return bool(answers.pop())
    if not guesses or assume.is_late(a, b):
        raise Inexact
    usual = typical(as_extent(a - b))
    answer = bool(test(usual, 0))
    # The widest range of differences around the usual one that gives the same answer.
    sign = (usual > 0) - (usual < 0)
    below, zero, above = (test(n, 0) == answer for n in (-1, 0, 1))
    if not (below and (zero or sign < 0)):
        assume.at_most(b + (not zero), a)
    if not (above and (zero or sign > 0)):
        assume.at_most(a + (not zero), b)
    return answer


def _applied(node: Op, args: Sequence[_Ratio], guesses: bool) -> _Ratio:
    under = math.lcm(*(x.under for x in args))
    match node.op, [x.over * (under // x.under) for x in args]:
        case "cast", [_] if is_float(node.dtype):
            return args[0]
        case "cast", [a] if node.dtype in ("int32", "int64"):
            return _Ratio(truncated(a, under))
        case "floor", [a]:
            return _Ratio(as_extent(a // under))
        case name, [a, b] if name in COMPARISONS:
            return _Ratio(int(compared(COMPARISONS[name], a, b, guesses)))
        case "not", [a]:
            return _Ratio(1 - a)
        case "cast", [0 | 1 as flag] if under == 1:
            return _Ratio(flag)
        case "floordiv", [a, b] if bounds(b)[0] >= 1:
            return _Ratio(as_extent(a // b))
        case "mod", [a, b] if bounds(b)[0] >= 1:
            return _Ratio(as_extent(a % b), under)
        case "abs", [a]:
            return _Ratio(greatest(a, -a), under)
        case "neg", [a]:
            return _Ratio(-a, under)
        case "add", [a, b]:
            return _Ratio(as_extent(a + b), under)
        case "sub", [a, b]:
            return _Ratio(as_extent(a - b), under)
        case "max", [a, b]:
            return _Ratio(greatest(a, b), under)
        case "min", [a, b]:
            return _Ratio(least(a, b), under)
        case "mul", _ if (product := args[0].under * args[1].under) <= _FINEST:
            return _Ratio(as_extent(args[0].over * args[1].over), product)
    raise Inexact
