"""Checks on a model's data, which end a call where the source would have raised."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from registry.workload import te
from registry.workload.scalar.value import Operand, Value
from registry.workload.tensor import define
from tuner.graph.data import Data, as_array, as_view
from tuner.graph.errors import ModelError
from tuner.graph.graph import Assumptions
from tuner.graph.ops import reductions
from tuner.graph.sizes import least
from tuner.graph.tensors import alias
from tuner.graph.view import View, compute


def require_all(assume: Assumptions, holds: Callable[[Value], Operand], x: Data) -> View | None:
    """Each call checks that every element of `x` `holds`. Gives the stage that does, if any must.

    A kernel can fail in one way, by an index that is out of range. So one layer counts the elements
    that do not hold, and another takes that count as an index into a single element. They stay
    apart because made-up data, on which layers are tuned, would fail the two together.
    """
    x = _without_repeats(as_view(x))
    if 0 in x.shape:
        return None
    broken = compute(x.shape, lambda at: te.where(holds(x[at]), 0, te.cast(1, "int32")), "fails")
    count = reductions.total(broken, range(x.ndim))
    if count.base.constant:
        if as_array(count).any():
            raise ModelError("a constant fails one of its checks")
        return None
    place = alias(count.stored(), [1])
    assume.checks.append(check := define([1], lambda at: place[place[at]], "check"))
    return View.of(check)


def _without_repeats(x: View) -> View:
    """Its elements as they lie, and each only once however it is broadcast."""
    x = x.split_digits()
    axes = tuple(
        (digit._replace(extent=least(digit.extent, 1)) if digit.axis is None else digit,)
        for (digit,) in x.axes
    )
    return replace(x, axes=axes).transpose(x.order)
