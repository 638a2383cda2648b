"""Operators into and out of quantised values."""

from __future__ import annotations

import operator
from collections.abc import Sequence

from registry.workload.scalar.dtypes import SMALL_TYPES, is_float, is_half
from registry.workload.scalar.index import product
from tuner.graph import small_types
from tuner.graph.data import Data, as_view, reshaped
from tuner.graph.operators.base import Operator, Typed
from tuner.graph.pointwise import cast
from tuner.graph.quantized import (
    Held,
    Quantized,
    computed,
    dequantize,
    elements,
    quantize,
    quantize_dynamically,
    real,
    with_scales,
)
from tuner.graph.view import View

NIBBLES = ("uint4", "int4")


def as_stored(x: Held) -> Data:
    """Scales of 16 bits stay so in memory."""
    return real(x) if isinstance(x, Quantized) else x


class Dequantize(Operator):
    """It only notes the scale and the zero, so that its readers may use the integers. Those two
    lie along `axis`, where each may serve a `block`."""

    axis: int = 1
    block: int = 0
    dtype: str | None = None

    def result_type(self, result: int, operands: Sequence[Typed | None]) -> str | None:
        return self.dtype or (operands[1] and operands[1].dtype)

    def define(self, x: Typed, scale: Held, zero: Data | None = None) -> Held:
        noted = with_scales(as_view(real(x.held)), as_stored(scale), zero, self.axis, self.block)
        noted = noted._replace(bits=4 if x.dtype in NIBBLES else 8)
        if self.dtype and is_half(self.dtype):
            return cast(dequantize(noted), self.dtype)
        return dequantize(noted) if is_float(noted.values.dtype) else noted


class Quantize(Operator):
    """The inverse, to `dtype` or else to the type of the zero, or of `like`, or to `uint8`.
    Only floats may overflow, unless it `saturates`."""

    axis: int = 1
    block: int = 0
    dtype: str | None = None
    saturates: bool = True

    def result_type(self, result: int, operands: Sequence[Typed | None]) -> str:
        return self.dtype or next((x.dtype for x in operands[2:] if x), "uint8")

    def define(
        self, x: Typed, scale: Data, zero: Typed | None = None, like: Typed | None = None
    ) -> View:
        dtype = self.result_type(0, [x, None, zero, like])
        source = x.held if isinstance(x.held, Quantized) else as_view(real(x.held))
        offset = None if zero is None else real(zero.held)
        form = with_scales(elements(source), scale, offset, self.axis, self.block)
        if dtype not in SMALL_TYPES:
            return quantize(source, form, dtype, inexact=x.is_rounded)
        wide = quantize(source, form, SMALL_TYPES[dtype].held_in)
        if is_float(wide.dtype):
            return small_types.rounded(wide, dtype, self.saturates)
        return small_types.clipped(wide, dtype)


class QuantizeDynamically(Operator):
    """Gives bytes, a scale and a zero, over the range of the whole tensor."""

    typed_by = (None,)

    def define(self, x: Typed) -> list[Data]:
        found = quantize_dynamically(as_view(real(x.held)), x.is_rounded)
        assert found.zero is not None
        return [found.values, found.scale, cast(found.zero, "uint8")]


class RoundDynamically(Operator):
    """The same three as one quantised value."""

    def define(self, x: View) -> Quantized:
        return quantize_dynamically(x, True)


class BiasOfSums(Operator):
    """A bias in `int32`, whose scale is that of the products of two quantised values."""

    typed_by = (1,)

    def define(self, bias: View, x: Held, w: Held) -> Quantized:
        assert isinstance(x, Quantized) and isinstance(w, Quantized)
        scale = computed(operator.mul, x.scale, w.scale)
        return Quantized(bias, reshaped(scale, [product(scale.shape)]))
