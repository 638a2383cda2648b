"""Recovers sizes that a model computes in floats, such as `ceil(height / 2)`, from their stages."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from registry.workload import Tensor
from registry.workload.scalar import index
from registry.workload.scalar.dtypes import is_float
from registry.workload.scalar.expr import COMPARISONS, Const, Expr, Load, Op, substitute
from registry.workload.scalar.index import Extent, Index, as_extent, as_index
from registry.workload.scalar.ranges import bounds
from tuner.graph import assume
from tuner.graph.data import (
    Data,
    as_array,
    size_array,
)
from tuner.graph.sizes import fixed, greatest, least, truncated, typical
from tuner.graph.tensors import Alias, Weight, producers_first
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
    count = index.product(view.shape)
    if not isinstance(count, int) or count > _MOST_ELEMENTS:
        return None
    stored = view.stored()
    for tensor in producers_first([stored]):
        is_input = tensor.body is None and not isinstance(tensor, Alias | Weight)
        count = index.product(tensor.shape)
        if is_input or tensor.reducer or not isinstance(count, int) or count > _MOST_ELEMENTS:
            return None

    @functools.cache
    def element(tensor: Tensor, position: int) -> _Ratio:
        if isinstance(tensor, Alias):
            if tensor.dtype != tensor.of.dtype:
                raise Inexact
            return element(tensor.of, position)
        if isinstance(tensor, Weight):
            return _number(tensor.read().item(position))
        assert tensor.body is not None
        places = {}
        for axis, size in reversed(list(zip(tensor.axes, fixed(tensor.shape), strict=True))):
            position, place = divmod(position, size)
            places[axis] = as_index(place)
        return value(substitute(tensor.body, places))

    def value(node: Expr) -> _Ratio:
        match node:
            case Index():
                return _Ratio(as_extent(node))
            case Const():
                return _number(node.value)
            case Load(source, indices):
                position = 0
                for place, size in zip(indices, fixed(source.shape), strict=True):
                    if not isinstance(place, Index) or not place.is_const:
                        raise Inexact
                    position = position * size + place.const
                return element(source, position)
            case Op("where", (condition, then, otherwise)):
                return value(then if value(condition).over else otherwise)
            case Op("and" | "or", (first, second)):
                known = value(first)
                return known if bool(known.over) == (node.op == "or") else value(second)
        return _applied(node, [value(arg) for arg in node.args], guesses)

    try:
        found = [element(stored, n) for n in range(math.prod(fixed(stored.shape)))]
    except (Inexact, RecursionError):
        return None
    return [x.over for x in found] if all(x.under == 1 for x in found) else None


def _number(value: float) -> _Ratio:
    if not math.isfinite(value) or value.as_integer_ratio()[1] > _FINEST:
        raise Inexact
    return _Ratio(*value.as_integer_ratio())


def compared(test: Callable[..., bool], a: Extent, b: Extent, guesses: bool = False) -> bool:
    low, high = bounds(a - b)
    if len(answers := {test(n, 0) for n in (low, high, min(max(low, 0), high))}) == 1:
        return bool(answers.pop())
    if not guesses:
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
