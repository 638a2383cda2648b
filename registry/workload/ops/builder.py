"""The steps in which an operator is written once, for both tensors and a graph's views.

A graph chooses how each stage lies in memory, so it brings a `Builder` of its own. Where the
operands lie in row-major order it makes the same stages as `TENSORS`, and so the same hash.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Generic, NamedTuple, TypeVar

from registry.workload import te
from registry.workload.ops.reductions import reduce_stage, softmax
from registry.workload.scalar.index import Extent
from registry.workload.scalar.value import Operand, Value
from registry.workload.tensor import Tensor, broadcast_shape, define, stretched

T = TypeVar("T")


@dataclass(frozen=True)
class Builder(Generic[T]):
    """Operands broadcast, and a reduced axis stays with one element."""

    pointwise: Callable[..., T]  # (function of elements, *operands, name=)
    by_position: Callable[[Callable[[Value, Sequence[Value]], Value], T, str], T]
    total: Callable[[T, Sequence[int]], T]
    largest: Callable[[T, Sequence[int]], T]
    softmax: Callable[[T, int], T]


class Rows(NamedTuple):
    """A tensor that broadcasts as if it still had its last axes, which were `reduced`."""

    tensor: Tensor
    reduced: int = 0


def _pointwise(function: Callable[..., Operand], *operands: Rows, name: str) -> Rows:
    reduced = min(x.reduced for x in operands)
    whole = [x.tensor.shape for x in operands if x.reduced == reduced]
    shape: Sequence[Extent] = broadcast_shape(name, *whole)

    def element(x: Rows, at: Sequence[Value]) -> Value:
        rank = len(shape) + reduced - x.reduced
        return x.tensor[stretched(x.tensor.shape, at[:rank], shape[:rank])]

    stage = define(shape, lambda *at: function(*(element(x, at) for x in operands)), name)
    return Rows(stage, reduced)


def _by_position(function: Callable[[Value, Sequence[Value]], Value], x: Rows, name: str) -> Rows:
    return Rows(define(x.tensor.shape, lambda *at: function(x.tensor[at], at), name))


def _reduced(reducer: Callable[..., Value], x: Rows, last_axes: Sequence[int]) -> Rows:
    name, tensor = reducer.__name__, x.tensor
    stage = reduce_stage(name, tensor, last_axes, lambda at, ks: reducer(tensor[at], ks))
    return Rows(stage, len(last_axes))


TENSORS = Builder[Rows](
    _pointwise,
    _by_position,
    partial(_reduced, te.sum),
    partial(_reduced, te.max),
    lambda x, axis: Rows(softmax(x.tensor, axis)),
)
