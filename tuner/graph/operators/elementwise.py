"""Operators that map elements, broadcasting their operands."""

from __future__ import annotations

import functools
import math
import operator
import types
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np

from registry.errors import ModelError
from registry.workload import te
from registry.workload.ops.pointwise import gelu_of, sigmoid_of, silu_of
from registry.workload.scalar.dtypes import ITEM_BYTES, SMALL_TYPES, is_float, is_half
from registry.workload.scalar.expr import Op
from registry.workload.scalar.index import product
from registry.workload.scalar.value import Operand, Value
from tuner.graph import size_arithmetic, small_types
from tuner.graph.data import Data, dtype_of, folded, matched
from tuner.graph.measured import broadcast_late
from tuner.graph.operators import formulas
from tuner.graph.operators.base import Operator, Typed
from tuner.graph.pointwise import MOST_OPERANDS, cast, pointwise
from tuner.graph.quantized import Quantized, real
from tuner.graph.tensors import derived
from tuner.graph.view import View


class Elementwise(Operator):
    """A subclass has a method `element`, from an element of each operand to one of the result."""

    element: ClassVar[Callable[..., Operand]]
    operands: ClassVar[int | None] = 1
    on_sizes: ClassVar[str] = ""  # What it is in `size_arithmetic`

    @classmethod
    def most_operands(cls) -> int | None:
        return cls.operands

    def define(self, *given: Data) -> Data:
        if len(given) < (self.operands or 1):
            raise ModelError(f"it lacks input {len(given)}")
        known = size_arithmetic.fold(self.on_sizes, given) if self.on_sizes else None
        return self.stages(matched(broadcast_late(given)[0])) if known is None else known

    def stages(self, given: Sequence[Data]) -> View:
        return pointwise(self.element, *given, name=type(self).__name__.lower())


def _simple(
    name: str, element: Callable[..., Operand], aten: str = "", onnx: bool = True, **traits: Any
) -> type[Elementwise]:
    """An operator without settings. ONNX has it under the same name, if at all."""
    names, body = {"onnx": name * onnx, "aten": aten}, {"element": staticmethod(element), **traits}
    return types.new_class(name, (Elementwise,), names, lambda members: members.update(body))


_PAIR: dict[str, Any] = {"operands": 2}
_TEST: dict[str, Any] = {"operands": 2, "typed_by": (None,)}

Abs = _simple("Abs", te.abs, "abs", on_sizes="abs", picks=True)
Acos = _simple("Acos", formulas.acos, "acos")
Acosh = _simple("Acosh", formulas.acosh, "acosh")
Add = _simple("Add", operator.add, on_sizes="add", **_PAIR)
And = _simple("And", operator.and_, **_PAIR)
Asin = _simple("Asin", formulas.asin, "asin")
Asinh = _simple("Asinh", formulas.asinh, "asinh")
Atan = _simple("Atan", formulas.atan, "atan")
Atanh = _simple("Atanh", formulas.atanh, "atanh")
Ceil = _simple("Ceil", lambda x: -te.floor(-x))
Cos = _simple("Cos", te.cos, "cos")
Cosh = _simple("Cosh", formulas.cosh, "cosh")
Equal = _simple("Equal", operator.eq, on_sizes="eq", **_TEST)
Erf = _simple("Erf", te.erf, "erf")
Exp = _simple("Exp", te.exp, "exp")
Expm1 = _simple("Expm1", formulas.expm1, "expm1")
Floor = _simple("Floor", te.floor)
FloorDiv = _simple("FloorDiv", operator.floordiv, onnx=False, **_PAIR)
Greater = _simple("Greater", operator.gt, on_sizes="gt", **_TEST)
GreaterOrEqual = _simple("GreaterOrEqual", operator.ge, on_sizes="ge", **_TEST)
HardSwish = _simple("HardSwish", formulas.hard_swish, "hardswish")
Invert = _simple("Invert", lambda x: x ^ te.cast(-1, x.dtype), onnx=False)
IsNaN = _simple("IsNaN", lambda x: x != x, typed_by=(None,))
Less = _simple("Less", operator.lt, on_sizes="lt", **_TEST)
LessOrEqual = _simple("LessOrEqual", operator.le, on_sizes="le", **_TEST)
Log = _simple("Log", te.log, "log")
Log1p = _simple("Log1p", formulas.log1p, "log1p")
Mish = _simple("Mish", formulas.mish, "mish")
Mul = _simple("Mul", operator.mul, "mul", on_sizes="mul", **_PAIR)
Neg = _simple("Neg", operator.neg, "neg", on_sizes="neg", picks=True)
Not = _simple("Not", operator.invert)
NotEqual = _simple("NotEqual", operator.ne, onnx=False, **_TEST)
Or = _simple("Or", operator.or_, **_PAIR)
PRelu = _simple("PRelu", formulas.leaky_relu, picks=True, **_PAIR)
Reciprocal = _simple("Reciprocal", lambda x: 1 / x, "reciprocal")
Relu = _simple("Relu", lambda x: te.maximum(x, 0), "relu", picks=True)
Round = _simple("Round", te.round)
Rsqrt = _simple("Rsqrt", te.rsqrt, "rsqrt", onnx=False)
Sigmoid = _simple("Sigmoid", sigmoid_of, "sigmoid")
Sin = _simple("Sin", te.sin, "sin")
Sinh = _simple("Sinh", formulas.sinh, "sinh")
Softsign = _simple("Softsign", lambda x: x / (abs(x) + 1))
Sqrt = _simple("Sqrt", te.sqrt, "sqrt")
Sub = _simple("Sub", operator.sub, on_sizes="sub", **_PAIR)
Tan = _simple("Tan", lambda x: te.sin(x) / te.cos(x), "tan")
Tanh = _simple("Tanh", te.tanh, "tanh")
Where = _simple("Where", te.where, on_sizes="where", operands=3, typed_by=(1,), picks=True)
Xor = _simple("Xor", lambda a, b: a != b if a.dtype == "bool" else a ^ b, **_PAIR)


class BitShift(Elementwise, onnx="BitShift"):
    direction: str
    operands = 2

    def element(self, x: Value, count: Value) -> Value:
        if self.direction not in ("LEFT", "RIGHT"):
            raise ModelError(f"direction={self.direction!r} is not supported")
        return x << count if self.direction == "LEFT" else x >> count


class Selu(Elementwise, onnx="Selu"):
    alpha: float = 1.67326319
    gamma: float = 1.05070102

    def element(self, x: Value) -> Value:
        return Elu(self.alpha).element(x) * self.gamma


class Elu(Elementwise, onnx="Elu"):
    alpha: float = 1.0

    def element(self, x: Value) -> Value:
        return te.where(x < 0, formulas.exp_less_one(x) * self.alpha, x)


class Celu(Elementwise, onnx="Celu"):
    alpha: float = 1.0

    def element(self, x: Value) -> Value:
        scaled = x / self.alpha
        below = formulas.exp_less_one(scaled) if self.alpha > 0 else te.exp(scaled) - 1
        return te.where(x < 0, below * self.alpha, x)


class Gelu(Elementwise, onnx="Gelu", aten="gelu"):
    approximate: str = "none"

    def element(self, x: Value) -> Value:
        if self.approximate not in ("none", "tanh"):
            raise ModelError(f"approximate={self.approximate!r} is not supported")
        return gelu_of(x) if self.approximate == "none" else formulas.tanh_gelu(x)


class HardSigmoid(Elementwise, onnx="HardSigmoid"):
    alpha: float = 0.2
    beta: float = 0.5

    def element(self, x: Value) -> Value:
        return formulas.hard_sigmoid(x, self.alpha, self.beta)


class IsInf(Elementwise, onnx="IsInf"):
    detect_negative: bool = True
    detect_positive: bool = True
    typed_by = (None,)

    def element(self, x: Value) -> Value:
        low, high = x == -math.inf, x == math.inf
        return (low & self.detect_negative) | (high & self.detect_positive)


class LeakyRelu(Elementwise, onnx="LeakyRelu"):
    alpha: float = 0.01
    picks = True

    def element(self, x: Value) -> Value:
        return formulas.leaky_relu(x, self.alpha)


class Mod(Elementwise, onnx="Mod"):
    """With `fmod` the result has the dividend's sign, and otherwise the divisor's."""

    fmod: bool = False
    operands, on_sizes = 2, "mod"

    def element(self, a: Value, b: Value) -> Value:
        return formulas.fmod(a, b) if self.fmod else a % b


class Sign(Elementwise):
    keeps_nan: bool = True

    def element(self, x: Value) -> Value:
        above, below = te.cast(x > 0, x.dtype), te.cast(x < 0, x.dtype)
        return formulas.sign(x) if self.keeps_nan else above - below


class Softplus(Elementwise, aten="softplus"):
    """Above a `threshold`, it is the identity."""

    beta: float = 1.0
    threshold: float | None = None

    def element(self, x: Value) -> Value:
        if self.threshold is None:
            return formulas.softplus(x)
        return te.where(
            x * self.beta > self.threshold, x, formulas.softplus(x * self.beta) / self.beta
        )


class Swish(Elementwise, onnx="Swish", aten="silu"):
    alpha: float = 1.0

    def element(self, x: Value) -> Value:
        return silu_of(x, self.alpha)


class Div(Elementwise):
    """Integers round toward zero. If `inexact`, a multiplication may cost the last digit."""

    inexact: bool = False
    operands, on_sizes = 2, "div"

    def stages(self, given: Sequence[Data]) -> View:
        a, b = given
        if not is_float(dtype_of(a)):
            return pointwise(formulas.truncated_div, a, b, name="div")
        # These two kinds of divisor have a reciprocal that cannot overflow.
        if isinstance(b, View):
            is_root = isinstance(b.base.body, Op) and b.base.body.op == "sqrt"
            if self.inexact and is_root and product(b.shape) != product(a.shape):
                scale = pointwise(lambda x: 1 / x, b, name="reciprocal")
                return pointwise(operator.mul, a, scale, name="mul")
        elif b.size == 1 and 1e-18 < abs(b.item()) < 1e18:
            is_power_of_two = abs(math.frexp(b.item())[0]) == 0.5
            if is_power_of_two or self.inexact:
                return pointwise(operator.mul, a, np.asarray(1 / b), name="mul")
        return pointwise(operator.truediv, a, b, name="div")


class Pow(Elementwise, onnx="Pow", aten="pow"):
    operands = 2

    def stages(self, given: Sequence[Data]) -> View:
        exponent = given[1]
        known = None if isinstance(exponent, View) or exponent.size != 1 else exponent.item()
        return pointwise(lambda x, y: formulas.power(x, y, known), *given, name="pow")


class Total(Elementwise, onnx="Sum"):
    """Any number of operands, from the first to the last. Very many take several stages."""

    operands = None
    element = staticmethod(operator.add)

    def finish(self, total: Value, count: int) -> Value:
        return total

    def stages(self, given: Sequence[Data]) -> View:
        def reduced(*xs: Any) -> Any:
            return functools.reduce(self.element, xs)

        name, count = type(self).__name__.lower(), len(given)
        while len(given) > MOST_OPERANDS:
            first = folded(pointwise(reduced, *given[:MOST_OPERANDS], name=name))
            given = [first, *given[MOST_OPERANDS:]]
        return pointwise(lambda *xs: self.finish(reduced(*xs), count), *given, name=name)


class Average(Total, onnx="Mean"):
    def finish(self, total: Value, count: int) -> Value:
        return total / count


class Max(Total, onnx="Max", aten="maximum"):
    element, on_sizes, picks = staticmethod(te.maximum), "max", True


class Min(Total, onnx="Min", aten="minimum"):
    element, on_sizes, picks = staticmethod(te.minimum), "min", True


class Clip(Operator, aten="clamp hardtanh"):
    picks = True

    def define(self, x: Data, low: Data | None = None, high: Data | None = None) -> View:
        ends = {limit: n for limit, n in ((te.maximum, low), (te.minimum, high)) if n is not None}

        def element(value: Value, *given: Value) -> Value:
            for limit, end in zip(ends, given, strict=True):
                value = limit(value, end)
            return value

        return pointwise(element, x, *ends.values(), name="clip")


class Cast(Operator):
    """To a type, or else to that of a second operand. The other settings are for small floats."""

    to: str | None = None
    saturates: bool = True
    direction: small_types.Direction = "up"
    picks = True

    def result_type(self, result: int, operands: Sequence[Typed | None]) -> str | None:
        return self.to or (operands[1] and operands[1].dtype)

    def define(self, x: Typed, like: Typed | None = None) -> Data:
        if (dtype := str(self.result_type(0, [x, like]))) in SMALL_TYPES:
            return small_types.rounded(real(x.held), dtype, self.saturates, self.direction)
        data = x.held if is_half(dtype) and not isinstance(x.held, Quantized) else real(x.held)
        if dtype == dtype_of(data):
            return data
        is_widened = (dtype_of(data), self.to) == ("int32", "int64")
        sizes = size_arithmetic.known(data) if is_widened else None
        return cast(data, dtype) if sizes is None else sizes


class BitCast(Operator):
    """The same bits as another type."""

    to: str
    typed_by = (None,)

    def define(self, x: Typed) -> View:
        if x.dtype in SMALL_TYPES or ITEM_BYTES[x.dtype] != ITEM_BYTES[self.to]:
            raise ModelError(f"the bits of {x.dtype} as {self.to} are not supported")
        source = cast(real(x.held) if isinstance(x.held, Quantized) else x.held, x.dtype)
        if not (tensor := source.tensor()).constant:
            return small_types.reinterpreted(View.of(tensor), self.to)
        return View.of(derived(tensor.shape, self.to, [tensor], lambda array: array.view(self.to)))
