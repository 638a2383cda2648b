"""Sequences and optionals, as the tensors that `serving/containers.py` describes.

Where a sequence's table of shapes is known while defining, so are its tensors' shapes and places.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import ClassVar, NamedTuple

import numpy as np

from registry.errors import ModelError
from registry.workload import te
from registry.workload.scalar.index import Extent, as_extent, product
from registry.workload.scalar.ranges import bounds
from registry.workload.scalar.value import Value, as_value
from tuner.graph import assume
from tuner.graph.data import Data, as_view, expanded, folded, reshaped, size_array, sliced
from tuner.graph.exact import scalars
from tuner.graph.measured import measured
from tuner.graph.operators import checks
from tuner.graph.operators.base import Operator, Typed
from tuner.graph.operators.indexing import concat, padded
from tuner.graph.operators.movement import Split, in_shape
from tuner.graph.operators.reductions import Product
from tuner.graph.pointwise import mapped
from tuner.graph.quantized import real
from tuner.graph.sizes import Shape, axis_in, greatest, least
from tuner.graph.view import View, compute, inverse
from tuner.serving.containers import NO_AXIS, PRESENT, SHAPES

_YES, _NO_ROWS = np.array(True), np.zeros(0, np.int64)


class OnContainers(Operator):
    """Its `define` takes and gives values whole, with their further parts."""

    define: ClassVar[Callable[..., Typed]]
    picks = True

    def whole(self, operands: Sequence[Typed | None]) -> Typed:
        if assume.current().scope.early is None:
            raise ModelError("beside another runtime's steps, this operator is not supported")
        result = self.define(*operands)
        return result._replace(held=folded(real(result.held)))


class _Sequence(NamedTuple):
    """The `table` of one that was made empty has no second axis, since no rank is known."""

    flat: Data
    table: Data
    dtype: str

    @staticmethod
    def of(x: Typed | None) -> _Sequence:
        if x is None or SHAPES not in (parts := dict(x.parts)):
            raise ModelError("its first input must be a sequence")
        return _Sequence(real(x.held), parts[SHAPES], x.dtype)

    @staticmethod
    def holding(tensors: Sequence[Data], dtype: str) -> _Sequence:
        rows = [size_array(x.shape, (1, x.ndim)) for x in tensors]
        return _joined(
            *(_Sequence(_flat(x), row, dtype) for x, row in zip(tensors, rows, strict=True))
        )

    @property
    def length(self) -> Extent:
        return self.table.shape[0]

    @property
    def rank(self) -> int:
        if self.table.ndim < 2 or not isinstance(rank := self.table.shape[1], int):
            raise ModelError("a sequence whose tensors have no known rank is not supported here")
        return rank

    @property
    def shapes(self) -> list[Shape] | None:
        if isinstance(self.table, View):
            return None
        return [tuple(n for n in row if n != NO_AXIS) for row in self.table.tolist()]

    @property
    def common_shape(self) -> Shape | None:
        """That of all its tensors, if it is known that they have one."""
        if (shapes := self.shapes) is None:
            return _repeated(self.table)
        return shapes[0] if len(set(shapes)) == 1 else None

    def typed(self) -> Typed:
        # Any copy into one vector is made here, and not at each turn of a loop that reads it.
        flat = self.flat.simple() if isinstance(self.flat, View) else self.flat
        return Typed(flat, self.dtype, parts=((SHAPES, folded(self.table)),))

    def position(self, given: Typed, last: Extent) -> Extent:
        """From the front. It is at most `last`."""
        (n,), length = scalars(real(given.held)), self.length
        if isinstance(n, Value) or bounds(n)[0] < 0 <= bounds(n)[1]:
            n = measured(te.where(as_value(n) < 0, te.cast(n, "int64") + length, n))
        place = as_extent(n + length if bounds(n)[1] < 0 else n)
        for small, large in ((0, place), (place, last)):
            assume.at_most(small, large, f"the position {place} to be in a sequence of {length}")
        return place

    def start_of(self, position: Extent) -> Extent:
        """How many elements lie before that tensor."""
        if position in (0, self.length):
            return 0 if position == 0 else self.flat.shape[0]
        if (shape := self.common_shape) is not None:
            return product([position, *shape])
        if (shapes := self.shapes) and isinstance(position, int):
            return as_extent(sum(map(product, shapes[:position])))
        counts = Product.reduce(mapped(te.abs, as_view(self.table), "sizes"), [1]).simple()
        j = te.reduce_axis(self.length)
        total = compute([], lambda _: te.sum(te.where(j < position, counts[[j, 0]], 0), j), "start")
        return measured(total[[]])

    def shape_at(self, position: Extent) -> Shape:
        if (shape := self.common_shape) is not None:
            return shape
        if (shapes := self.shapes) and isinstance(position, int):
            return shapes[position]
        row = reshaped(sliced(self.table, 0, position, 1), [self.rank])
        return tuple(map(measured, scalars(row)))

    def between(self, first: Extent, end: Extent) -> _Sequence:
        start, stop = self.start_of(first), self.start_of(end)
        flat = sliced(self.flat, 0, start, as_extent(stop - start))
        return _Sequence(flat, sliced(self.table, 0, first, as_extent(end - first)), self.dtype)


def _repeated(x: Data) -> Shape | None:
    """The sizes in its one row, if that is only broadcast along its first axis."""
    if not isinstance(x, View) or any(digit.axis is not None for digit in x.axes[0]):
        return None
    return tuple(map(measured, scalars(replace(x, axes=x.axes[1:]))))


def _flat(x: Data) -> Data:
    return reshaped(x, [product(x.shape)])


def _joined(*sequences: _Sequence) -> _Sequence:
    filled = [x for x in sequences if x.length != 0] or sequences[-1:]
    if len(types := {x.dtype for x in filled}) > 1:
        raise ModelError(f"a sequence has one type, not {' and '.join(sorted(types))}")
    width = functools.reduce(greatest, (x.table.shape[-1] for x in filled))
    tables = [_widened(x.table, width) for x in filled]
    return _Sequence(concat([x.flat for x in filled], 0), concat(tables, 0), filled[0].dtype)


def _widened(table: Data, width: Extent) -> Data:
    if (more := as_extent(width - table.shape[-1])) == 0:
        return table
    if isinstance(table, View) or not isinstance(more, int):
        return padded(as_view(table).simple(), [(0, 0), (0, more)], NO_AXIS, [0, 1])
    return np.hstack([table, np.full((len(table), more), NO_AXIS)])


def _tensor(x: Typed | None) -> Data:
    if x is None or SHAPES in dict(x.parts):
        raise ModelError("it needs a tensor in place of a sequence, or of an input that it lacks")
    return real(x.held)


class SequenceOf(OnContainers, onnx="SequenceConstruct"):
    def define(self, *tensors: Typed) -> Typed:
        return _Sequence.holding(list(map(_tensor, tensors)), tensors[0].dtype).typed()


class EmptySequence(OnContainers):
    dtype: str

    def define(self) -> Typed:
        return _Sequence(np.zeros(0, self.dtype), _NO_ROWS, self.dtype).typed()


class JoinSequences(OnContainers):
    def define(self, *sequences: Typed) -> Typed:
        return _joined(*map(_Sequence.of, sequences)).typed()


class SequenceLength(OnContainers, onnx="SequenceLength"):
    def define(self, sequence: Typed) -> Typed:
        return Typed(size_array([_Sequence.of(sequence).length], ()), "int64")


class SequenceAt(OnContainers, onnx="SequenceAt"):
    def define(self, sequence: Typed, position: Typed) -> Typed:
        own = _Sequence.of(sequence)
        place = own.position(position, as_extent(own.length - 1))
        shape = own.shape_at(place)
        return Typed(
            reshaped(sliced(own.flat, 0, own.start_of(place), product(shape)), shape), own.dtype
        )


class SequenceInsert(OnContainers, onnx="SequenceInsert"):
    """By default at the end."""

    def define(self, sequence: Typed, x: Typed, position: Typed | None = None) -> Typed:
        own, new = _Sequence.of(sequence), _Sequence.holding([_tensor(x)], x.dtype)
        if position is None or own.length == 0:
            return _joined(own, new).typed()
        place = own.position(position, own.length)
        return _joined(own.between(0, place), new, own.between(place, own.length)).typed()


class SequenceErase(OnContainers, onnx="SequenceErase"):
    """By default the last."""

    def define(self, sequence: Typed, position: Typed | None = None) -> Typed:
        own = _Sequence.of(sequence)
        place = own.position(position or Typed(np.array(-1), "int64"), as_extent(own.length - 1))
        return _joined(own.between(0, place), own.between(as_extent(place + 1), own.length)).typed()


class SplitToSequence(OnContainers, onnx="SplitToSequence"):
    """Into parts of the sizes in a vector, or all but the last of one size. That is by default 1.
    Parts of 1 may lose the axis, unless a vector asks for them."""

    axis: int = 0
    keepdims: bool = True

    def define(self, given: Typed, split: Typed | None = None) -> Typed:
        x = _tensor(given)
        size = x.shape[axis := axis_in(self.axis, x.ndim)]
        sizes, keeps_axis = np.array(1) if split is None else _tensor(split), self.keepdims
        if not sizes.ndim:
            (each,) = map(measured, scalars(sizes))
        elif isinstance(sizes.shape[0], int):
            pieces = Split(axis).define(x, list(map(measured, scalars(sizes))))
            return _Sequence.holding(pieces, given.dtype).typed()
        elif same := _repeated(sizes):
            (each,), keeps_axis = same, True
            assume.equal(product([each, sizes.shape[0]]), size)
        else:
            return _unevenly_split(x, axis, as_view(sizes).simple(), given.dtype).typed()
        assume.at_most(1, each)
        count = as_extent(size // greatest(each, 1))
        whole = product([count, each])
        parts = in_shape(
            sliced(x, axis, 0, whole), [*x.shape[:axis], count, each, *x.shape[axis + 1 :]]
        )
        parts = parts.transpose([axis, *(n for n in range(parts.ndim) if n != axis)])
        shape = [n for a, n in enumerate(parts.shape[1:]) if a != axis or keeps_axis or each != 1]
        table = expanded(size_array(shape, (1, len(shape))), [count, len(shape)])
        even, rest = _Sequence(_flat(parts), table, given.dtype), as_extent(size - whole)
        if rest == 0:
            return even.typed()
        last = _Sequence.holding([sliced(x, axis, whole, rest)], given.dtype)
        return _joined(even, last._replace(table=sliced(last.table, 0, 0, least(rest, 1)))).typed()


def _unevenly_split(x: Data, axis: int, sizes: View, dtype: str) -> _Sequence:
    if product(x.shape[:axis]) != 1:
        raise ModelError("parts whose number is not fixed are supported only along the first axis")
    j, node = te.reduce_axis(sizes.shape[0]), assume.current().node
    total = measured(compute([], lambda _: te.sum(te.cast(sizes[[j]], "int64"), j), "sum")[[]])
    assume.equal(total, x.shape[axis], f"parts whose sum {total} is the size of the axis")
    checks.require_all(f"a part of {node!r} has a negative size", lambda n: n >= 0, sizes)
    shape = as_view(size_array(x.shape)).simple()

    def element(at: list[Value]) -> Value:
        return te.where(at[1] == axis, te.cast(sizes[at[:1]], "int64"), shape[at[1:]])

    return _Sequence(_flat(x), compute([sizes.shape[0], x.ndim], element, "shapes"), dtype)


class ConcatFromSequence(OnContainers):
    """Along an axis of its tensors, or along a `new` one."""

    axis: int
    is_new: bool

    def define(self, sequence: Typed) -> Typed:
        own = _Sequence.of(sequence)
        assume.at_most(1, own.length, "a sequence that is not empty")
        axis, shape = axis_in(self.axis, own.rank + self.is_new), own.shape_at(0)
        table = as_view(own.table).simple()

        def differs(at: list[Value]) -> Value:
            return (table[at] != table[[0, at[1]]]) & (at[1] != (-1 if self.is_new else axis))

        if own.common_shape is None:
            message = f"the tensors that {assume.current().node!r} joins differ in shape"
            checks.require_all(message, lambda x: ~x, compute(table.shape, differs, "differs"))
        if self.is_new or own.common_shape is not None:
            stacked = in_shape(own.flat, [own.length, *shape])
            result = stacked.transpose(
                inverse([axis, *(n for n in range(stacked.ndim) if n != axis)])
            )
            if not self.is_new:
                result = reshaped(
                    result, [*shape[:axis], product([own.length, shape[axis]]), *shape[axis + 1 :]]
                )
            return Typed(result, own.dtype)
        return Typed(_side_by_side(own, axis, shape), own.dtype)


def _side_by_side(own: _Sequence, axis: int, shape: Shape) -> Data:
    """Its tensors have the `shape`, but for their sizes along the axis."""
    if own.shapes:
        each = (own.between(n, n + 1).flat for n in range(len(own.shapes)))
        return concat([reshaped(*pair) for pair in zip(each, own.shapes, strict=True)], axis)
    table, j = as_view(own.table).simple(), te.reduce_axis(own.length)
    ends = compute(
        [own.length], lambda at: te.sum(te.where(j <= at[0], table[[j, axis]], 0), j), "ends"
    )
    (total,) = map(measured, scalars(ends.slice(0, as_extent(own.length - 1), 1)))
    outer, inner = product(shape[:axis]), product(shape[axis + 1 :])
    if outer == 1:
        return in_shape(own.flat, [*shape[:axis], total, *shape[axis + 1 :]])
    flat, k = as_view(own.flat).tensor(), te.reduce_axis(own.length + 1)

    def edge(is_start: bool) -> View:
        """Of the tensor that each position along the axis lies in."""

        def element(at: list[Value]) -> Value:
            end = te.where(k < own.length, ends[[k]], total)
            return (
                te.max(te.where(end <= at[0], end, 0), k)
                if is_start
                else te.min(te.where(end > at[0], end, total), k)
            )

        return compute([total], element, "edge")

    starts, stops = edge(True), edge(False)

    def element(at: list[Value]) -> Value:
        start, stop = starts[at[1:2]], stops[at[1:2]]
        return flat[(start * outer + at[0] * (stop - start) + at[1] - start) * inner + at[2]]

    joined = compute([outer, total, inner], element, "concat")
    return in_shape(joined, [*shape[:axis], total, *shape[axis + 1 :]])


class OptionalOf(OnContainers):
    """Unless it `is_present`, its operand only gives it a type."""

    is_present: bool = True

    def define(self, x: Typed) -> Typed:
        return x._replace(parts=(*_value(x).parts, (PRESENT, np.array(self.is_present))))


class HasElement(OnContainers, onnx="OptionalHasElement"):
    def define(self, x: Typed | None = None) -> Typed:
        return Typed(np.array(False) if x is None else dict(x.parts).get(PRESENT, _YES), "bool")


class GetElement(OnContainers, onnx="OptionalGetElement"):
    def define(self, x: Typed) -> Typed:
        (flag,) = scalars(dict(x.parts).get(PRESENT, _YES))
        if isinstance(flag, Value) or not flag:
            assume.at_most(1, measured(flag), "an optional that is not empty")
        return _value(x)


def _value(x: Typed) -> Typed:
    return x._replace(parts=tuple(part for part in x.parts if part[0] != PRESENT))
