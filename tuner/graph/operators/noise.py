"""Random numbers. Each element is a hash of its position and of a number that is new in each call,
so any schedule gives the same ones."""

from __future__ import annotations

import math
from collections.abc import Sequence

from registry.errors import ModelError
from registry.workload import te
from registry.workload.scalar.dtypes import is_float
from registry.workload.scalar.value import Value, as_value
from tuner.graph import assume
from tuner.graph.operators.base import Operator, Typed
from tuner.graph.quantized import shape_of
from tuner.graph.view import View, compute
from tuner.serving.controls import Draw

# Those of SplitMix64 (Steele, Lea and Flood): the step between states, and the two multipliers.
_STEP, _FIRST, _SECOND = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB


class Noise(Operator):
    """Of the shape of its operand, and by default of its type. If `is_normal`, its `parameters` are
    the mean and the deviation, and otherwise the ends. With a `seed`, every compiled model gives
    the same sequence of results."""

    is_normal: bool
    parameters: tuple[float, float]
    dtype: str | None = None
    seed: int | None = None

    def result_type(self, result: int, operands: Sequence[Typed | None]) -> str | None:
        return self.dtype or (operands[0] and operands[0].dtype)

    def define(self, like: Typed) -> View:
        if not is_float(dtype := self.dtype or like.dtype):
            raise ModelError(f"random numbers of {dtype} are not supported")
        real, digits = ("float64", 53) if dtype == "float64" else ("float32", 24)
        shape, (first, second) = shape_of(like.held), self.parameters
        count = assume.new_dim("draw")
        assume.current().controls.append(Draw(str(count), self.seed))
        key = compute([], lambda _: _mixed(te.cast(count, "uint64")), "key").in_memory()

        def element(at: list[Value]) -> Value:
            place = as_value(0)
            for i, size in zip(at, shape, strict=True):
                place = place * size + i
            bits = _mixed(key[[]] + te.cast(place, "uint64") * _word(_STEP))
            share = _fraction(bits, digits, real)
            if not self.is_normal:
                return share * (second - first) + first
            # Box and Muller's. A float32 leaves enough bits for the angle.
            turn = _fraction(bits << digits if digits < 32 else _mixed(bits), digits, real)
            return te.sqrt(te.log(1 - share) * -2) * te.cos(turn * math.tau) * second + first

        return compute(shape, element, "noise")


def _word(number: int) -> Value:
    return te.cast(number - (1 << 64), "uint64")


def _mixed(x: Value) -> Value:
    x = (x ^ x >> 30) * _word(_FIRST)
    x = (x ^ x >> 27) * _word(_SECOND)
    return x ^ x >> 31


def _fraction(bits: Value, digits: int, dtype: str) -> Value:
    """From 0 to below 1, of the leading bits."""
    whole = te.cast(bits >> 64 - digits, "int32" if digits < 32 else "int64")
    return te.cast(whole, dtype) * 2.0**-digits
