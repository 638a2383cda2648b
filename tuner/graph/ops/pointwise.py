"""Operators that map elements, broadcasting their operands."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence

import numpy as np

from registry.workload import te
from registry.workload.scalar.dtypes import is_float
from registry.workload.scalar.expr import Op, const
from registry.workload.scalar.index import Index, product
from registry.workload.scalar.value import Operand, Value
from tuner.graph.data import Data, as_view, dtype_of, folded
from tuner.graph.ops import formulas
from tuner.graph.sizes import broadcast
from tuner.graph.view import View, compute

Function = Callable[..., Operand]


MOST_OPERANDS = 32  # Of one stage.


def pointwise(function: Function, *operands: Data, name: str) -> View:
    """The result lies in memory as its newest operand of full size does, so they can fuse."""
    shape = broadcast(*(operand.shape for operand in operands))
    if all(_is_scalar(x) and x.dtype != object for x in operands):
        # Only a stage that reads a constant counts as one, and is folded.
        operands = (as_view(operands[0]), *operands[1:])
    given = [_literal(x) if _is_scalar(x) else _squeezed(x).expand(shape) for x in operands]
    full = [
        x
        for x in given
        if isinstance(x, View)
        and not x.base.constant
        and all(digit.axis is not None for digits in x.axes for digit in digits)
    ]
    lead = max(full, key=lambda x: max((a.serial for a in x.base.axes), default=0), default=None)
    parts = lead.split_digits() if lead and 0 not in shape else None
    sizes = parts.shape if parts else shape
    read = [x.reshape(sizes).readable() if isinstance(x, View) else x for x in given]

    def element(at: list[Value]) -> Operand:
        return function(*(x[at] if isinstance(x, View) else x for x in read))

    return compute(sizes, element, name, parts.order if parts else None).reshape(shape)


def _is_scalar(data: Data) -> bool:
    return not isinstance(data, View) and data.size == 1


def _literal(data: Data) -> Value:
    assert not isinstance(data, View)
    item = data.item()
    return Value(item if isinstance(item, Index) else const(item, dtype_of(data)))


def _squeezed(data: Data) -> View:
    """A constant without its unit axes, so that a bias is the same however it was written."""
    return as_view(data if isinstance(data, View) else data.squeeze()).reshape(data.shape)


def mapped(function: Callable[[Value], Value], x: View, name: str) -> View:
    """The result keeps the dtype of `x`."""
    return pointwise(lambda value: te.cast(function(value), x.dtype), x, name=name)


def cast(x: Data, dtype: str) -> View:
    if dtype_of(x) == dtype:
        return as_view(x)
    return pointwise(lambda value: te.cast(value, dtype), x, name="cast")


def combined(
    function: Function, operands: Sequence[Data], name: str, finish: Function = lambda total: total
) -> View:
    """From the first operand to the last. Very many take several stages."""

    def reduced(*xs: Operand) -> Operand:
        return functools.reduce(function, xs)

    while len(operands) > MOST_OPERANDS:
        first = folded(pointwise(reduced, *operands[:MOST_OPERANDS], name=name))
        operands = [first, *operands[MOST_OPERANDS:]]
    return pointwise(lambda *xs: finish(reduced(*xs)), *operands, name=name)


def divide(a: Data, b: Data, *, inexact: bool = False) -> View:
    """Integers round toward zero. If `inexact`, a multiplication may cost the last digit."""
    if not is_float(dtype_of(a)):
        return pointwise(formulas.truncated_div, a, b, name="div")
    # These two kinds of divisor have a reciprocal that cannot overflow.
    if isinstance(b, View):
        is_root = isinstance(b.base.body, Op) and b.base.body.op == "sqrt"
        if inexact and is_root and product(b.shape) != product(a.shape):
            scale = pointwise(lambda x: 1 / x, b, name="reciprocal")
            return pointwise(operator.mul, a, scale, name="mul")
    elif b.size == 1 and 1e-18 < abs(b.item()) < 1e18:
        is_power_of_two = abs(math.frexp(b.item())[0]) == 0.5
        if is_power_of_two or inexact:
            return pointwise(operator.mul, a, np.asarray(1 / b), name="mul")
    return pointwise(operator.truediv, a, b, name="div")


def power(base: Data, exponent: Data) -> View:
    known = None if isinstance(exponent, View) or exponent.size != 1 else exponent.item()
    return pointwise(lambda x, y: formulas.power(x, y, known), base, exponent, name="pow")


def clip(x: Data, low: Data | None, high: Data | None) -> View:
    ends = {limit: n for limit, n in ((te.maximum, low), (te.minimum, high)) if n is not None}

    def element(value: Value, *given: Value) -> Value:
        for limit, end in zip(ends, given, strict=True):
            value = limit(value, end)
        return value

    return pointwise(element, x, *ends.values(), name="clip")
