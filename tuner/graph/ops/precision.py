"""Products and convolutions in the arithmetic of their operands, or of the model's precision."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from registry.errors import ArgumentError
from registry.workload.scalar.dtypes import is_half
from registry.workload.scalar.index import Extent
from registry.workload.scalar.ranges import bounds
from tuner.graph.data import Data, as_view, folded
from tuner.graph.graph import Assumptions
from tuner.graph.ops import blocked, by_rows, integer_products, products, windows
from tuner.graph.ops.pointwise import cast, pointwise
from tuner.graph.ops.quantized import Quantized, dequantize, widened
from tuner.graph.sizes import agree, fixed
from tuner.graph.tensors import Weight, derived
from tuner.graph.view import View
from tuner.runtime.memory import Array

PRECISIONS = ("bfloat16", "int8", "int4")
BLOCK = 32
_LEAST_ROWS = 32

Tensor: TypeAlias = Data | Quantized


def checked_precision(precision: object) -> str | None:
    if precision is not None and not (isinstance(precision, str) and precision in PRECISIONS):
        raise ArgumentError(
            f"precision is {', '.join(map(repr, PRECISIONS))}, or None for the model's own; "
            f"it is not {precision!r}"
        )
    return precision


def real(x: Tensor) -> Data:
    """As a float32 if it is quantised or has 16 bits. Each reader gets a stage of its own, so that
    what lies in memory between them is narrow."""
    if isinstance(x, Quantized):
        return folded(dequantize(x))
    return x if (wide := widened(x)) is x else folded(wide)


def matmul(
    precision: str | None,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    assume: Assumptions | None = None,
) -> Tensor:
    """As `numpy.matmul`, plus `bias`."""
    if isinstance(x, Quantized) and isinstance(w, Quantized) and x.is_bytes and w.is_bytes:
        rows, columns = x.values.ndim - 2, w.values.ndim - 1
        if (
            min(rows, columns - 1) >= 0
            and x.varies_only_along(rows)
            and w.varies_only_along(columns)
            and _sums_fit(w, x.values.shape[-1], assume)
        ):
            return integer_products.matmul(x, w, bias)
    result = _matmul(precision, as_view(real(x)), w)
    return result if bias is None else pointwise(operator.add, real(result), real(bias), name="add")


def _matmul(precision: str | None, x: View, w: Tensor) -> Tensor:
    if isinstance(w, Quantized) and _is_in_blocks(w) and x.ndim:
        agree(x.shape[-1], w.values.shape[0], "the inner sizes")
        return blocked.matmul(x, blocked.of_quantized(w), in_integers=precision in ("int8", "int4"))
    if precision == "bfloat16" and _is_worth_rounding(x, w):
        return products.matmul(cast(x, precision), cast(as_view(real(w)), precision))
    if not precision or not _is_float_weight(w) or x.dtype != "float32" or x.base.constant:
        return products.matmul(x, as_view(real(w)))
    assert not isinstance(w, Quantized)
    matrix = as_view(w)
    if is_half(precision):
        return products.matmul(*in_halves(x, matrix, precision))
    if matrix.ndim != 2 or x.ndim < 2 or 0 in (*x.shape, *matrix.shape):
        return products.matmul(x, as_view(real(w)))
    agree(x.shape[-1], matrix.shape[0], "the inner sizes")
    if precision == "int8":
        codes = _by_channel(matrix, 1)
        return by_rows.matmul(x, codes) if codes else products.matmul(x, as_view(real(w)))
    return blocked.matmul(x, blocked.of_matrix(matrix, BLOCK), in_integers=True)


def conv(
    precision: str | None,
    assume: Assumptions,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    moves: Sequence[windows.Window],
    groups: int = 1,
) -> Tensor:
    if pair := _in_bytes(x, w, 0):
        return integer_products.conv(assume, *pair, bias, moves, groups)
    source, added = as_view(real(x)), _added(bias)
    # With one channel to a group, no instruction gains from narrower operands.
    if (
        _is_float_weight(w)
        and source.dtype == "float32"
        and not isinstance(w, Quantized)
        and w.shape[1] != 1
    ):
        if precision and is_half(precision):
            halves = in_halves(source, as_view(w), precision)
            return windows.conv(assume, *halves, added, moves, groups)
        if precision == "int8" and 0 not in source.shape and (codes := _by_channel(as_view(w), 0)):
            return windows.plus_bias(by_rows.conv(assume, source, codes, moves, groups), added)
    return windows.conv(assume, source, as_view(real(w)), added, moves, groups)


def conv_transpose(
    precision: str | None,
    assume: Assumptions,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    moves: Sequence[windows.Window],
    extras: Sequence[int],
    groups: int = 1,
) -> Tensor:
    source, weight = as_view(real(x)), as_view(real(w) if isinstance(w, Quantized) else w)
    pair = _in_bytes(x, w, 1)
    if _is_float_weight(w) and source.dtype == "float32":
        if precision and is_half(precision):
            halves = in_halves(source, weight, precision)
            return windows.conv_transpose(assume, *halves, _added(bias), moves, extras, groups)
        in_bytes = precision == "int8" and groups == 1 and 0 not in source.shape
        if in_bytes and (codes := _by_channel(weight, 1)):
            return windows.plus_bias(
                by_rows.conv_transpose(assume, source, codes, moves, extras), _added(bias)
            )
    if pair and groups == 1:
        result = integer_products.conv_transpose(assume, *pair, bias, moves, extras)
        if result is not None:
            return result
    weight = as_view(real(weight))
    return windows.conv_transpose(assume, source, weight, _added(bias), moves, extras, groups)


def _in_bytes(x: Tensor, w: Tensor, outputs: int) -> tuple[Quantized, Quantized] | None:
    """Both, if they are bytes whose scales vary only along the weight's axis of `outputs`."""
    if not (isinstance(x, Quantized) and isinstance(w, Quantized)):
        return None
    by_channel = x.varies_only_along() and w.varies_only_along(outputs)
    fits = _sums_fit(w, integer_products.depth_of(w.values, outputs))
    return (x, w) if by_channel and x.is_bytes and w.is_bytes and fits else None


def _sums_fit(w: Quantized, depth: Extent, assume: Assumptions | None = None) -> bool:
    """Whether sums of so many products of bytes may be taken in `int32`. Longer ones are in floats.

    A dynamic depth is assumed to fit, and a call at which it does not gets a model of its own.
    """
    most = integer_products.most_terms(w)
    if w.is_whole or bounds(depth)[0] > most:
        return w.is_whole
    if assume:
        assume.at_most(depth, most)
    return True


def _added(bias: Tensor | None) -> Data | None:
    return None if bias is None else real(bias)


def in_halves(x: View, w: View, dtype: str) -> tuple[View, View]:
    """The operands of a product, if they are float32 and a weight."""
    if x.dtype != "float32" or not _is_float_weight(w):
        return x, w
    rounded = derived(w.base.shape, dtype, [w.base], lambda array: array.astype(dtype, copy=False))
    return cast(x, dtype), replace(w, base=rounded)


def _is_worth_rounding(x: View, w: Tensor) -> bool:
    """Of a product of two activations, as attention has. A few queries over a cache are not."""
    if not isinstance(w, View) or min(x.ndim, w.ndim) < 3 or {x.dtype, w.dtype} != {"float32"}:
        return False
    rows, sides = x.shape[-2], w.shape[-2:]
    many = rows >= _LEAST_ROWS if isinstance(rows, int) else rows in sides
    return many and not (x.base.constant or w.base.constant)


def _is_float_weight(w: Tensor) -> bool:
    if isinstance(w, Quantized) or str(w.dtype) not in ("float32", "float16", "bfloat16"):
        return False
    return not isinstance(w, View) or isinstance(w.base, Weight)


def _is_in_blocks(w: Quantized) -> bool:
    parts = (x for x in w[:3] if isinstance(x, View))
    whole = w.block > 1 and w.block * w.bits % 8 == 0 and w.values.dtype in ("int8", "uint8")
    return whole and (w.values.ndim, w.axis) == (2, 0) and all(x.base.constant for x in parts)


def _by_channel(w: View, axis: int) -> Quantized | None:
    """To `int8`, with a scale for each place along `axis`. None if its sums are too long."""
    shape, source = fixed(w.shape), w.stored()
    others = tuple(a for a in range(w.ndim) if a != axis)

    def scales(array: Array) -> Array:
        largest = np.abs(array.reshape(shape).astype(np.float32)).max(others, keepdims=True)
        return np.where(largest == 0, np.float32(1), np.maximum(largest / 127, by_rows.LEAST_SCALE))

    def values(array: Array) -> Array:
        with np.errstate(invalid="ignore"):  # The scale carries what is not finite.
            return np.rint(np.nan_to_num(array.reshape(shape) / scales(array))).astype(np.int8)

    kept = [n if a == axis else 1 for a, n in enumerate(shape)]
    scale = folded(View.of(derived(kept, "float32", [source], scales)))
    codes = Quantized(View.of(derived(shape, "int8", [source], values)), scale)
    return codes if _sums_fit(codes, integer_products.depth_of(w, axis)) else None
