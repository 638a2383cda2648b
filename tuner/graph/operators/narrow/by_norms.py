"""Products in `int16`, with each row of both operands scaled to the same Euclidean norm.

No element can then overflow, and by Cauchy-Schwarz no sum can, however long. So outliers do no
harm, and nothing is calibrated. A row that is not finite gets a scale that is not.
"""

from __future__ import annotations

import functools

import numpy as np

from registry.workload import te
from registry.workload.scalar.value import Value
from tuner.graph.data import as_view, reshaped
from tuner.graph.operators import products
from tuner.graph.operators.narrow import by_rows
from tuner.graph.operators.narrow.by_rows import LEAST_SCALE
from tuner.graph.pointwise import pointwise
from tuner.graph.quantized import Quantized, operand
from tuner.graph.view import View, compute
from tuner.runtime.memory import Array

_NORM = 32_000


def of_weights(w: View, axis: int) -> Quantized:
    """With a scale for each place along `axis`."""

    def steps(array: Array, others: tuple[int, ...]) -> Array:
        return np.asarray(np.sqrt(np.square(array, dtype=float).sum(others, keepdims=True)) / _NORM)

    return by_rows.rounded_weights(w, axis, "int16", steps)


def matmul(x: View, w: Quantized) -> View:
    rows = _rows(products.as_rows(x))
    total = products.matmul(rows.values, w.values)
    result = pointwise(_scaled, total, operand(w.scale), as_view(rows.scale), name="dequantize")
    return result.reshape([*x.shape[:-1], result.shape[-1]])


def conv(x: View, w: Quantized) -> View:
    """With one tap, so that each pixel is a row."""
    outputs, channels = w.values.shape[:2]
    matrix = w.values.reshape([outputs, channels]).transpose([1, 0])
    pixels = x.transpose([0, *range(2, x.ndim), 1])
    result = matmul(pixels, Quantized(matrix, reshaped(w.scale, [1, outputs])))
    return result.transpose([0, x.ndim - 1, *range(1, x.ndim - 1)])


def _scaled(total: Value, scale_of_w: Value, scale: Value) -> Value:
    return te.cast(total, "float32") * scale_of_w * scale


@functools.lru_cache(maxsize=4)  # Products that read one tensor share its codes.
def _rows(x: View) -> Quantized:
    rows, k, x = x.shape[:-1], te.reduce_axis(x.shape[-1]), x.simple()
    order = [axis for axis in x.order if axis < len(rows)]

    def energy(at: list[Value]) -> Value:
        value = te.cast(x[[*at, k]], "float64")  # In float32, squares leave the range.
        return te.sum(value * value, k)

    squares = compute(rows, energy, "squares", order)

    def parameter(at: list[Value]) -> Value:
        scale = te.maximum(te.cast(te.sqrt(squares[at[:-1]]) / _NORM, "float32"), LEAST_SCALE)
        return te.where(at[-1] == 0, scale, 1 / scale)

    # In one tensor, they come from the kernel that finds the norm.
    table = compute([*rows, 2], parameter, "scale", [*order, len(rows)])
    scale, factor = (table.slice(len(rows), n, 1) for n in range(2))
    codes = pointwise(lambda v, by: te.cast(te.round(v * by), "int16"), x, factor, name="quantize")
    return Quantized(codes, scale)
