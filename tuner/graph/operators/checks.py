"""Checks on a model's data, which end a call where the source would have raised."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from registry.errors import ModelError
from registry.workload import te
from registry.workload.scalar.index import Extent, Index, as_extent, as_index
from registry.workload.scalar.value import Operand, Value
from registry.workload.tensor import define
from tuner.graph import assume
from tuner.graph.data import (
    Data,
    as_array,
    as_view,
)
from tuner.graph.operators import reductions
from tuner.graph.operators.base import Numbers, Operator
from tuner.graph.sizes import least
from tuner.graph.tensors import alias
from tuner.graph.view import View, compute
from tuner.serving.controls import Assign


class Check(Operator):
    """A call fails with the `message` if any element is 0."""

    message: str
    has_effects = True

    def define(self, x: Data) -> list[Data]:
        require_all(self.message, lambda v: v if v.dtype == "bool" else v != 0, x)
        return []


class CheckSize(Operator):
    """A call fails if this size is negative."""

    has_effects = True

    def define(self, slack: Numbers) -> list[Data]:
        (size,) = map(as_index, slack)
        gains = Index({term: n for term, n in size.terms.items() if n > 0}, max(size.const, 0))
        assume.at_most(as_extent(gains - size), as_extent(gains))
        return []


class OfSize(Operator):
    """A call fails unless an axis has this size. Or else it gives the axis's size a new `name`, by
    which later nodes know it."""

    axis: int
    name: str | None = None
    has_effects = moves = True

    def define(self, x: View, sizes: Numbers | None = None) -> View:
        own = x.shape[self.axis]
        if sizes is None:
            size: Extent = assume.new_dim(name=self.name)
            assume.current().controls.append(Assign({str(size): own}))
        else:
            assume.equal(own, size := sizes[0])
        return x if size == own else x.slice(self.axis, 0, size)


def require_all(message: str, holds: Callable[[Value], Operand], x: Data) -> None:
    """Each call checks that every element of `x` `holds`.

    A kernel can fail in one way, by an index that is out of range. So one layer counts the elements
    that do not hold, and another takes that count as an index into a single element. They stay
    apart because made-up data, on which layers are tuned, would fail the two together.
    """
    x = _without_repeats(as_view(x))
    if 0 in x.shape:
        return
    broken = compute(x.shape, lambda at: te.where(holds(x[at]), 0, te.cast(1, "int32")), "fails")
    count = reductions.total(broken, range(x.ndim))
    if count.base.constant:
        if as_array(count).any():
            raise ModelError("a constant fails one of its checks")
        return
    place = alias(count.stored(), [1])
    assume.current().checks[define([1], lambda at: place[place[at]], "check")] = message


def _without_repeats(x: View) -> View:
    """Its elements as they lie, and each only once however it is broadcast."""
    x = x.split_digits()
    axes = tuple(
        (digit._replace(extent=least(digit.extent, 1)) if digit.axis is None else digit,)
        for (digit,) in x.axes
    )
    return replace(x, axes=axes).transpose(x.order)
