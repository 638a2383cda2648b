"""Products in `int16`, with each row of both operands scaled to the same Euclidean norm.

No element can then overflow, and by Cauchy-Schwarz no sum can, however long. So outliers do no
harm, and nothing is calibrated. A row that is not finite gets a scale that is not.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from registry.workload import te
from registry.workload.scalar.value import Value
from tuner.graph.data import as_view
from tuner.graph.operators import products, reductions
from tuner.graph.operators.narrow import by_rows
from tuner.graph.operators.narrow.by_rows import LEAST_SCALE
from tuner.graph.pointwise import pointwise
from tuner.graph.quantized import Quantized, operand
from tuner.graph.view import View, compute
from tuner.runtime.memory import Array

_NORM = 32_000


def of_weights(w: View, summed: Sequence[int]) -> Quantized:
    """With a scale for each place along the axes that are not `summed`."""

    def step(array: Array) -> Array:
        squares = np.square(array, dtype=float).sum(tuple(summed), keepdims=True)
        return np.asarray(np.sqrt(squares) / _NORM)

    return by_rows.rounded_weights(w, summed, "int16", step)


def matmul(x: View, w: Quantized, again: View | None = None) -> View:
    """The scales are found from `again`, if that is given: another view of the same elements."""
    rows = _rows(products.as_rows(x), products.as_rows(again or x))
    total = products.matmul(rows.values, w.values)
    result = pointwise(scaled, total, operand(w.scale), as_view(rows.scale), name="dequantize")
    return result.reshape([*x.shape[:-1], result.shape[-1]])


def scores(q: View, k: View) -> View:
    """Of two activations, as `numpy.matmul`. Their codes and scales are made by kernels of their
    own, so that attention can take them in one pass."""
    turned = [*range(k.ndim - 2), k.ndim - 1, k.ndim - 2]
    left, right = (_stored_rows(x) for x in (q, k.transpose(turned)))
    total = products.matmul(left.values, right.values.transpose(turned))
    return pointwise(
        scaled, total, as_view(right.scale).transpose(turned), left.scale, name="dequantize"
    )


def _stored_rows(x: View) -> Quantized:
    scale, factor = (each.in_memory() for each in steps(norms(x)))
    return Quantized(pointwise(code, x, factor, name="quantize").in_memory(), scale)


def norms(x: View) -> View:
    """Of each row, as a share of the norm that codes may have."""

    def square(value: Value) -> Value:
        return te.cast(value, "float64") ** 2  # In float32, squares leave the range.

    squares = reductions.total_of(square, x, [x.ndim - 1], "squares").reshape(x.shape[:-1])
    return pointwise(lambda v: te.cast(te.sqrt(v) / _NORM, "float32"), squares, name="norm")


def steps(sizes: View) -> tuple[View, View]:
    """From `norms`, the scales and their reciprocals, each with a last axis of one element."""
    sizes = sizes.simple()

    def parameter(at: list[Value]) -> Value:
        scale = te.maximum(sizes[at[:-1]], LEAST_SCALE)
        return te.where(at[-1] == 0, scale, 1 / scale)

    # In one tensor, they come from the kernel that finds the norm.
    table = compute([*sizes.shape, 2], parameter, "scale", [*sizes.order, sizes.ndim])
    return table.slice(sizes.ndim, 0, 1), table.slice(sizes.ndim, 1, 1)


def code(value: Value, factor: Value) -> Value:
    return te.cast(te.round(value * factor), "int16")


def scaled(total: Value, scale_of_w: Value, scale: Value) -> Value:
    return te.cast(total, "float32") * scale_of_w * scale


@functools.lru_cache(maxsize=4)  # Products that read one tensor share its codes.
def _rows(x: View, again: View) -> Quantized:
    scale, factor = steps(norms(again))
    return Quantized(pointwise(code, x, factor, name="quantize"), scale)
