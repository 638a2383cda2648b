"""Stages that map elements, broadcasting their operands."""

from __future__ import annotations

from collections.abc import Callable

from registry.workload import te
from registry.workload.scalar.expr import const
from registry.workload.scalar.index import Index
from registry.workload.scalar.value import Operand, Value
from tuner.graph import assume
from tuner.graph.data import (
    Data,
    as_view,
    dtype_of,
)
from tuner.graph.view import View, compute

Function = Callable[..., Operand]


MOST_OPERANDS = 32  # Of one stage.


def pointwise(function: Function, *operands: Data, name: str) -> View:
    """The result lies in memory as its newest operand of full size does, so they can fuse."""
    shape = assume.broadcast(*(operand.shape for operand in operands))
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
