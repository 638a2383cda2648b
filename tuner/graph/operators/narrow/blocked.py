"""Weights of a few bits with a scale for each block: products with them, and look-ups in them."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from registry.errors import ModelError
from registry.workload import te
from registry.workload.scalar.value import Operand, Value
from tuner.graph.channels import Channels
from tuner.graph.data import (
    Data,
    as_array,
    as_view,
    dtype_of,
    sized,
)
from tuner.graph.operators import indexing, products
from tuner.graph.operators.base import Operator, Typed
from tuner.graph.operators.narrow import feedback
from tuner.graph.operators.narrow.scaling import NIBBLES, as_stored
from tuner.graph.pointwise import pointwise
from tuner.graph.quantized import Held, Quantized, elements
from tuner.graph.sizes import axis_in, fixed
from tuner.graph.tensors import derived
from tuner.graph.view import View, compute
from tuner.runtime.memory import Array


class Blocks(NamedTuple):
    """`codes` is `uint8`, [columns, blocks, bytes], with a byte's low bits first. A weight is
    `(code - zero) * scale`, both [columns, blocks]; no `zeros` is the middle code."""

    codes: View
    scales: View
    zeros: View | None
    bits: int

    @property
    def size(self) -> int:
        return fixed(self.codes.shape)[2] * 8 // self.bits

    def code(self, column: Value, block: Value, k: Value) -> Value:
        return _code(self.codes, [column, block, k], self.bits)


class BlockMatMul(Operator):
    """`x` times a matrix of [depth, columns], whose parts are as in `Blocks` but of any shape.
    Zeros that are bytes are packed as the codes are."""

    depth: int
    columns: int
    bits: int
    block: int
    in_integers: bool

    def define(
        self,
        x: View,
        codes: View,
        scales: Held,
        zeros: Held | None = None,
        bias: Data | None = None,
    ) -> View:
        shape = [self.columns, -(-self.depth // self.block)]
        own = None if zeros is None else as_stored(zeros)
        if own is not None and dtype_of(own) == "uint8":
            packed = as_array(own).reshape(self.columns, -1)
            own = np.ascontiguousarray(unpacked(packed, self.bits)[:, : shape[1]])
        w = Blocks(
            codes.reshape([*shape, self.block * self.bits // 8]),
            as_view(as_stored(scales)).reshape(shape),
            None if own is None else as_view(own).reshape(shape),
            self.bits,
        )
        if (x := sized(x, x.ndim - 1, self.depth)).shape[-1] != self.depth:
            raise ModelError(f"the inner sizes differ: {x.shape[-1]} and {self.depth}")
        result = matmul(x, w, in_integers=self.in_integers)
        return result if bias is None else pointwise(operator.add, result, bias, name="add")


class TakeFromBlocks(Operator):
    """As `numpy.take`, but an index out of range gives zeros.

    An element is `(code - zero) * scale`, and those two serve a `block` along `block_axis`. Bytes
    hold several codes along the last axis. Types of four bits come with one in each.
    """

    axis: int
    block_axis: int
    block: int
    bits: int
    typed_by = (2,)

    def define(self, table: Typed, indices: View, steps: Held, given: View | None = None) -> View:
        if not (is_packed := table.dtype == "uint8") and table.dtype not in NIBBLES:
            raise ModelError(f"a table of {table.dtype} is not supported")
        codes, scales = elements(table.held).simple(), as_view(as_stored(steps)).simple()
        indices, zeros = indices.simple(), given and given.simple()
        bits, middle = (self.bits, 1 << self.bits - 1) if is_packed else (8, 0)
        axis, along = axis_in(self.axis, codes.ndim), axis_in(self.block_axis, codes.ndim)
        shape = [*fixed(codes.shape[:-1]), fixed(codes.shape)[-1] * 8 // bits]
        blocks = [-(-n // self.block) if a == along else n for a, n in enumerate(shape)]
        packed = [*blocks[:-1], -(-blocks[-1] * bits // 8)]
        if list(scales.shape) != blocks or (zeros and list(zeros.shape) != packed):
            raise ModelError(f"its scales or zero points do not fit {blocks} blocks")
        count, after = shape[axis], axis + indices.ndim

        def element(at: list[Value]) -> Value:
            index = te.cast(indices[at[axis:after]], "int64")
            inside = (index >= -count) & (index < count)
            row = te.where(inside, te.where(index < 0, index + count, index), 0)
            place = [*at[:axis], row, *at[after:]]
            block = [i // self.block if a == along else i for a, i in enumerate(place)]
            zero = _single(_code(zeros, block, bits)) if zeros else middle
            value = (_single(_code(codes, place, bits)) - zero) * _single(scales[block])
            return te.where(inside, value, 0)

        return compute([*shape[:axis], *indices.shape, *shape[axis + 1 :]], element, "gather")


def _code(packed: View, at: Sequence[Value], bits: int) -> Value:
    each = 8 // bits
    byte = packed[[*at[:-1], at[-1] // each]]
    return byte if each == 1 else (byte >> at[-1] % each * bits) & (1 << bits) - 1


def matmul(x: View, w: Blocks, *, in_integers: bool) -> View:
    """`x` times the matrix. `in_integers`, each block of `x` is first rounded to 8 bits."""
    w = Blocks(w.codes.simple(), w.scales.simple(), w.zeros and w.zeros.simple(), w.bits)
    (columns, blocks, _), middle = fixed(w.codes.shape), 1 << w.bits - 1
    rows, b, k = _in_blocks(x, blocks, w.size), te.reduce_axis(blocks, "b"), te.reduce_axis(w.size)
    outer = rows.shape[:-2]

    def in_floats(at: list[Value]) -> Value:
        zero: Operand = middle if w.zeros is None else _single(w.zeros[[at[-1], b]])
        weight = (_single(w.code(at[-1], b, k)) - zero) * w.scales[[at[-1], b]]
        return te.sum(rows[[*at[:-1], b, k]] * weight, [b, k])

    if not in_integers:
        return compute([*outer, columns], in_floats, "matmul").reshape([*x.shape[:-1], columns])
    values, steps, sums = _rounded(rows)

    def dot(at: list[Value]) -> Value:
        code = te.cast(w.code(at[-2], at[-1], k), "int32") - middle * (w.zeros is None)
        return te.sum(te.cast(values[[*at[:-2], at[-1], k]], "int32") * code, k)

    dots = compute([*outer, columns, blocks], dot, "dot")

    def scaled(at: list[Value]) -> Value:
        total = _single(dots[[*at, b]])
        if w.zeros is not None:
            total -= _single(w.zeros[[at[-1], b]]) * _single(sums[[*at[:-1], b]])
        return te.sum(total * (steps[[*at[:-1], b]] * w.scales[[at[-1], b]]), b)

    return compute([*outer, columns], scaled, "matmul").reshape([*x.shape[:-1], columns])


@functools.lru_cache(maxsize=4)  # Products that read one tensor share its bytes.
def _in_blocks(x: View, blocks: int, size: int) -> View:
    rows = products.as_rows(x).simple()
    if (missing := blocks * size - x.shape[-1]) != 0:
        rows = indexing.padded(rows, [*[(0, 0)] * (rows.ndim - 1), (0, missing)], 0, rows.order)
    return rows.reshape([*rows.shape[:-1], blocks, size]).simple()


@functools.lru_cache(maxsize=4)
def _rounded(rows: View) -> tuple[View, View, View]:
    """As `int8`, with each block's scale and the sum of its bytes."""
    k = te.reduce_axis(rows.shape[-1])
    largest = compute(rows.shape[:-1], lambda at: te.max(abs(rows[[*at, k]]), k), "largest")
    steps = compute(largest.shape, lambda at: largest[at] / 127, "step")
    # The tiniest blocks have no reciprocal.
    factors = compute(steps.shape, lambda at: 1 / te.maximum(steps[at], 2.0**-126), "factor")
    values = compute(
        rows.shape, lambda at: te.cast(te.round(rows[at] * factors[at[:-1]]), "int8"), "quantize"
    )
    return values, steps, compute(steps.shape, lambda at: te.sum(values[[*at, k]], k), "sum")


def of_matrix(w: View, size: int, channels: Channels | None = None) -> Blocks:
    """A constant [depth, columns] in four bits, rounded to suit the `channels` that it meets."""
    depth, columns = fixed(w.shape)
    if channels is not None:
        channels.require_count(depth)
    count, order = -(-depth // size), w.order
    lying = w.transpose(order)  # As it is in memory, so that reading it copies nothing.
    source, shape = lying.stored(), fixed(lying.shape)
    # One rounding gives both parts. The scales are small and stay; the codes wait for one reader.
    made: dict[str, Array] = {}

    def make(array: Array) -> None:
        codes, scales = feedback.rounded(array.reshape(shape).transpose(order), size, channels)
        made["codes"] = np.ascontiguousarray(_packed((codes + 8).transpose(2, 0, 1)))
        made["scales"] = np.ascontiguousarray(scales.T)

    def part(name: str, array: Array) -> Array:
        if name not in made:
            make(array)
        return made.pop(name) if name == "codes" else made[name]

    def held(name: str, sizes: list[int], dtype: str) -> View:
        return View.of(derived(sizes, dtype, [source], functools.partial(part, name)))

    codes = held("codes", [columns, count, size // 2], "uint8")
    return Blocks(codes, held("scales", [columns, count], feedback.SCALE_TYPE), None, 4)


def of_quantized(w: Quantized) -> Blocks:
    """A constant [depth, columns] in blocks along its depth, of four bits or eight."""
    depth, columns = fixed(w.values.shape)
    lift = 1 << w.bits - 1 if w.values.dtype == "int8" else 0

    def codes(blocks: Array) -> Array:
        lifted = (blocks.astype(np.int16) + lift).astype(np.uint8)
        return _packed(lifted) if w.bits == 4 else lifted

    shape = [columns, -(-depth // w.block), w.block * w.bits // 8]
    given = np.zeros(shape[1::-1], np.int16) if w.zero is None else as_array(w.zero)
    zeros = (given.T.astype(np.int16) + lift).astype(np.uint8, order="C")
    is_middle = bool((zeros == 1 << w.bits - 1).all())
    scales = as_view(w.scale).transpose([1, 0])
    return Blocks(
        _made(w.values, shape, "uint8", w.block, codes),
        scales,
        None if is_middle else as_view(zeros),
        w.bits,
    )


def unpacked(packed: Array, bits: int) -> Array:
    """The codes in the bytes along the last axis."""
    codes = packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8) & (1 << bits) - 1
    return codes.reshape(*packed.shape[:-1], -1)


def _made(w: View, shape: list[int], dtype: str, size: int, make: Callable[[Array], Array]) -> View:
    """A weight that is made from `w` as [columns, blocks, size]."""
    depth, columns = fixed(w.shape)

    def from_matrix(array: Array) -> Array:
        rows = np.pad(array.reshape(columns, depth), [(0, 0), (0, -depth % size)])
        return make(rows.reshape(columns, -1, size))

    return View.of(derived(shape, dtype, [w.transpose([1, 0]).stored()], from_matrix))


def _packed(codes: Array) -> Array:
    whole = codes.astype(np.uint8)
    return np.asarray(whole[..., 0::2] | whole[..., 1::2] << 4)


def _single(value: Value) -> Value:
    return te.cast(value, "float32")
