"""Sizes that come from data. Each is a late dimension, which the program sets in mid-call."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Set
from dataclasses import replace

from registry.workload import Tensor, te
from registry.workload.scalar.expr import Const, Load
from registry.workload.scalar.index import Extent, Index, as_extent, as_index
from registry.workload.scalar.ranges import bounds
from registry.workload.scalar.value import Operand, as_value
from registry.workload.tensor import define
from tuner.graph import assume
from tuner.graph.data import Data, as_array, as_view
from tuner.graph.exact import scalars
from tuner.graph.sizes import Shape, dims_in, greatest, least
from tuner.graph.tensors import alias
from tuner.graph.view import View, inverse
from tuner.serving.controls import Assign, Measure


def size_from(count: Data, most: Extent | None = None) -> Extent:
    """A size whose value at run time is that of an integer scalar, or 0 if that is negative.

    Call it inside an operator's `define`. Shapes that are made of it are ordinary dynamic shapes.
    A call fails if it is above `most`. A count that follows from constants and shapes needs no new
    dimension, and is returned as it is.
    """
    (value,) = scalars(count)
    size = at_least_zero(value)
    if most is not None:
        assume.at_most(size, most)
    return size


def at_least_zero(value: Operand) -> Extent:
    """As `measured`, but 0 stands for a negative value."""
    if isinstance(value, int | Index):
        return greatest(value, 0)
    return measured(te.maximum(te.cast(value, "int64"), 0))


def measured(value: Operand) -> Extent:
    """The size that an integer expression without axes has. A call fails if it is negative."""
    if isinstance(value, int):
        return int(value)
    expr, own = te.cast(as_value(value), "int64").expr, assume.current()
    if isinstance(expr, Index | Const):
        return as_extent(expr) if isinstance(expr, Index) else int(expr.value)
    if expr in own.scope.measured:
        return own.scope.measured[expr]
    stage = define([], lambda: te.cast(value, "int64"), "size")
    if stage.constant:
        return int(as_array(View.of(stage)))
    buffer: Tensor = stage
    element = 0
    if isinstance(expr, Load) and len(expr.indices) <= 1 and not expr.vars:
        places = [x.const for x in expr.indices if isinstance(x, Index)]
        if len(places) == len(expr.indices):  # It is read where it lies, and needs no kernel.
            buffer, element = expr.source, sum(places)
    size = assume.new_dim()
    own.controls.append(Measure(buffer, element, str(size), own.node))
    own.scope = replace(own.scope, measured={**own.scope.measured, expr: size})
    return size


def signed(value: Operand) -> Extent:
    """A number from data that may be negative, as the difference of two sizes."""
    if isinstance(value, int | Index):
        return value
    return as_extent(at_least_zero(value) - at_least_zero(-te.cast(value, "int64")))


def with_plain_sizes(x: View, dims: Set[str]) -> View:
    """With a dimension of its own for each size that is made of several of these. All the sizes
    that follow from it are then simpler, and known not to be negative."""
    shape = [_named(n) if len(dims_in([n]) & dims) > 1 else n for n in x.shape]
    if tuple(shape) == x.shape:
        return x
    order = x.order
    lying = alias(x.transpose(order).stored(), [shape[axis] for axis in order])
    return View.of(lying).transpose(inverse(order))


def _named(size: Extent) -> Extent:
    assume.at_most(0, size)
    new = assume.new_dim()
    assume.current().controls.append(Assign({str(new): size}))
    return new


def broadcast_late(operands: Sequence[Data], *shapes: Shape) -> tuple[list[Data], list[Shape]]:
    """The operands and further shapes, with one size wherever unrelated late sizes meet.

    Any of those may turn out to be 1, and no other program could then take over in mid-call.
    """
    every = [*(x.shape for x in operands), *shapes]
    common: dict[int, Extent] = {}
    for axis in range(-max(map(len, every)), 0):
        sizes = list(dict.fromkeys(s[axis] for s in every if len(s) >= -axis and s[axis] != 1))
        are_related = len({frozenset(dims_in([size])) for size in sizes}) < 2
        if not are_related and not dims_in(sizes).isdisjoint(assume.current().scope.late):
            common[axis] = _common(sizes, axis)

    def widened(shape: Shape) -> Shape:
        return tuple(n if n == 1 else common.get(a, n) for a, n in enumerate(shape, -len(shape)))

    return [_stretched(x, common) for x in operands], list(map(widened, shapes))


def _common(sizes: Sequence[Extent], axis: int) -> Extent:
    certain = (n for n in sizes if bounds(n)[0] > 1 or n == 0)
    if (common := next(certain, None)) is None:
        chosen = sizes[0]
        for size in sizes[1:]:
            chosen = as_extent(chosen + (size - chosen) * _moves(size))
        common = _named(chosen)
    for size in sizes:
        wish = f"sizes of axis {axis} that broadcast, such as {size} and {common}"
        assume.equal(as_extent((size - common) * _moves(size)), 0, wish)
    return common


def _stretched(x: Data, sizes: Mapping[int, Extent]) -> Data:
    for axis, size in enumerate(x.shape):
        if size not in (1, wanted := sizes.get(axis - x.ndim, size)):
            x = as_view(x).slice(axis, 0, wanted, _moves(size))
    return x


def _moves(size: Extent) -> Extent:
    """The step along an axis that is broadcast: 0 if its size is 1, and otherwise 1."""
    gap = as_index(size) - 1
    return least(greatest(as_extent(gap), as_extent(-gap)), 1)
