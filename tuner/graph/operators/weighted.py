"""Products and convolutions, each in the arithmetic that its operands and its precision ask for."""

from __future__ import annotations

import operator
from dataclasses import replace

from registry.errors import ModelError
from registry.workload.scalar.dtypes import is_half
from tuner.graph import assume
from tuner.graph.data import Data, as_view, dtype_of, sized
from tuner.graph.operators import products, windows
from tuner.graph.operators.base import Operator
from tuner.graph.operators.narrow import blocked, by_norms, by_rows, integer_products
from tuner.graph.operators.narrow.integer_products import depth_of, sums_fit
from tuner.graph.operators.windows import Sliding
from tuner.graph.pointwise import cast, pointwise
from tuner.graph.quantized import Held, Quantized, elements, real, shape_of
from tuner.graph.sizes import fixed
from tuner.graph.tensors import Weight, derived
from tuner.graph.view import View

_LEAST_ROWS = 32
_FLOATS = ("float32", "float16", "bfloat16")


class Weighted(Operator):
    """Its operands are `x`, weights and perhaps a bias. With a fourth, `scale`, the weights are
    codes with a scale for each output, and `x` is rounded to as many bits as it comes.

    A `precision` of 16 bits rounds both operands to that.
    """

    precision: str | None = None

    def may_round(self, x: Held, w: Held) -> bool:
        """Whether they are floats and a weight, and a narrower precision gains anything."""
        is_weight = not isinstance(w, Quantized) and (
            not isinstance(w, View) or isinstance(w.base, Weight)
        )
        is_float = isinstance(x, Quantized) or dtype_of(x) in _FLOATS
        return is_weight and is_float and elements(w).dtype in _FLOATS

    def axis_of_outputs(self, x: Held, w: View) -> int | None:
        """In the weights. None if they cannot be rounded to integers."""
        raise NotImplementedError

    def _floats(self, x: Held, w: Held, scale: Data | None) -> tuple[View, View]:
        source = as_view(real(x))
        if scale is not None:
            w = Quantized(elements(w), scale)
        if self.precision and is_half(self.precision) and self.may_round(x, w):
            return cast(source, self.precision), in_half(elements(w), self.precision)
        return source, as_view(real(w))


def in_half(w: View, dtype: str) -> View:
    if w.dtype == dtype:
        return w
    return replace(w, base=derived(w.base.shape, dtype, [w.base], lambda x: x.astype(dtype)))


class MatMul(Weighted):
    """As `numpy.matmul`."""

    def may_round(self, x: Held, w: Held) -> bool:
        return super().may_round(x, w) and not elements(x).base.constant

    def axis_of_outputs(self, x: Held, w: View) -> int | None:
        has_rows = len(shape_of(x)) > 1 and 0 not in (*shape_of(x), *w.shape)
        return 1 if w.ndim == 2 and has_rows else None

    def define(self, x: Held, w: Held, bias: Held | None = None, scale: Data | None = None) -> Held:
        left, right = elements(x), elements(w)
        if left.ndim and right.ndim:
            left = sized(left, left.ndim - 1, right.shape[-2:][0])
        x = x._replace(values=left) if isinstance(x, Quantized) else left
        if isinstance(x, Quantized) and isinstance(w, Quantized) and x.is_bytes and w.is_bytes:
            rows, columns = left.ndim - 2, right.ndim - 1
            by_sides = x.varies_only_along(rows) and w.varies_only_along(columns)
            if min(rows, columns - 1) >= 0 and by_sides and sums_fit(w, left.shape[-1]):
                return integer_products.matmul(x, w, bias)
        result = self._product(as_view(real(x)), w, scale)
        return result if bias is None else pointwise(operator.add, result, real(bias), name="add")

    def _product(self, x: View, w: Held, scale: Data | None) -> View:
        if isinstance(w, Quantized) and _is_in_blocks(w) and x.ndim:
            assume.same(x.shape[-1], w.values.shape[0], "the inner sizes")
            in_integers = self.precision in ("int8", "int4")
            return blocked.matmul(x, blocked.of_quantized(w), in_integers=in_integers)
        if scale is not None and 0 not in x.shape:
            if (codes := Quantized(elements(w), scale)).values.dtype == "int16":
                return by_norms.matmul(x, codes)
            return by_rows.matmul(x, codes, seven_bits=self.precision == "int8x7")
        if self.precision == "int16" and _is_worth_rounding(x, w):
            return by_norms.scores(x, elements(w))
        if self.precision == "bfloat16" and _is_worth_rounding(x, w):
            return products.matmul(cast(x, "bfloat16"), cast(elements(w), "bfloat16"))
        return products.matmul(*self._floats(x, w, scale))


class Conv(Weighted):
    """The weights are [outputs, channels / groups, ...]."""

    window: Sliding = Sliding()
    groups: int = 1

    def may_round(self, x: Held, w: Held) -> bool:
        # With one channel to a group, no instruction gains from narrower operands.
        return super().may_round(x, w) and shape_of(w)[1] != 1

    def axis_of_outputs(self, x: Held, w: View) -> int | None:
        return None if 0 in shape_of(x) else 0

    def define(self, x: Held, w: Held, bias: Held | None = None, scale: Data | None = None) -> Held:
        moves = self.window.over(shape_of(x), fixed(shape_of(w)[2:]))
        if pair := _in_bytes(x, w, 0):
            return integer_products.conv(*pair, bias, moves, self.groups)
        added = None if bias is None else real(bias)
        if scale is None or 0 in shape_of(x):
            return windows.conv(*self._floats(x, w, scale), added, moves, self.groups)
        source, codes = as_view(real(x)), Quantized(elements(w), scale)
        return windows.plus_bias(by_rows.conv(source, codes, moves, self.groups), added)


class ConvTranspose(Weighted):
    """The weights are [channels, outputs / groups, ...]. `extras` lengthen the result at the end of
    each axis. If its `sizes` are given, they decide the padding."""

    window: Sliding = Sliding()
    groups: int = 1
    extras: tuple[int, ...] | None = None
    sizes: tuple[int, ...] | None = None

    def axis_of_outputs(self, x: Held, w: View) -> int | None:
        return 1 if self.groups == 1 and 0 not in shape_of(x) else None

    def define(self, x: Held, w: Held, bias: Held | None = None, scale: Data | None = None) -> Held:
        moves = self.window.as_given(shape := shape_of(x), fixed(shape_of(w)[2:]))
        extras, automatic = list(self.extras or [0] * len(moves)), self.window.automatic
        for axis, move in enumerate(
            moves if self.sizes or automatic in ("after", "before") else ()
        ):
            total = extras[axis] + move.span - move.stride
            if self.sizes:
                total += fixed(shape[2:])[axis] * move.stride - self.sizes[axis - len(moves)]
            moves[axis] = move.padded_by(max(total, 0), automatic == "after")
            extras[axis] += max(-total, 0)
        if (pair := _in_bytes(x, w, 1)) and self.groups == 1:
            result = integer_products.conv_transpose(*pair, bias, moves, extras)
            if result is not None:
                return result
        added = None if bias is None else real(bias)
        if scale is None or 0 in shape:
            floats = self._floats(x, w, scale)
            return windows.conv_transpose(*floats, added, moves, extras, self.groups)
        codes = Quantized(elements(w), scale)
        rounded = by_rows.conv_transpose(as_view(real(x)), codes, moves, extras)
        return windows.plus_bias(rounded, added)


class IntegerMatMul(Operator, onnx="MatMulInteger"):
    """Of bytes less their zeros. The sums are `int32`, and wrap."""

    typed_by, quantises = (None,), True

    def define(
        self, a: View, b: View, a_zero: Data | None = None, b_zero: Data | None = None
    ) -> View:
        left = a.reshape([1, *a.shape]) if a.ndim == 1 else a
        right = b.reshape([*b.shape, 1]) if b.ndim == 1 else b
        pair = integer_products.whole(left, a_zero, -2), integer_products.whole(right, b_zero, -1)
        total = _sums(MatMul().define(*pair))
        return total.reshape([*total.shape[:-2], *a.shape[-2:-1], *b.shape[1:][-1:]])


class IntegerConv(Operator):
    """As `IntegerMatMul`."""

    window: Sliding
    groups: int
    typed_by, quantises = (None,), True

    def define(
        self, x: View, w: View, x_zero: Data | None = None, w_zero: Data | None = None
    ) -> View:
        pair = integer_products.whole(x, x_zero, 1), integer_products.whole(w, w_zero, 0)
        return _sums(Conv(window=self.window, groups=self.groups).define(*pair))


def _sums(x: Held) -> View:
    if not isinstance(x, Quantized):
        raise ModelError("these types, or zero points of this shape, are not supported")
    return x.values


def _in_bytes(x: Held, w: Held, outputs: int) -> tuple[Quantized, Quantized] | None:
    """Both, if they are bytes whose scales vary only along the weight's axis of `outputs`."""
    if not (isinstance(x, Quantized) and isinstance(w, Quantized) and x.is_bytes and w.is_bytes):
        return None
    by_channel = x.varies_only_along() and w.varies_only_along(outputs)
    return (x, w) if by_channel and sums_fit(w, depth_of(w.values, outputs)) else None


def _is_worth_rounding(x: View, w: Held) -> bool:
    """Of a product of two activations, as attention has. A few queries over a cache are not."""
    if not isinstance(w, View) or min(x.ndim, w.ndim) < 3 or {x.dtype, w.dtype} != {"float32"}:
        return False
    rows, sides = x.shape[-2], w.shape[-2:]
    many = rows >= _LEAST_ROWS if isinstance(rows, int) else rows in sides
    return many and not (x.base.constant or w.base.constant)


def _is_in_blocks(w: Quantized) -> bool:
    parts = (x for x in w[:3] if isinstance(x, View))
    whole = w.block > 1 and w.block * w.bits % 8 == 0 and w.values.dtype in ("int8", "uint8")
    return whole and (w.values.ndim, w.axis) == (2, 0) and all(x.base.constant for x in parts)
