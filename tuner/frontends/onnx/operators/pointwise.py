"""Operators that map elements, broadcasting their operands."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable

import numpy as np

from registry.workload import te
from registry.workload.scalar.dtypes import held, is_float
from registry.workload.scalar.expr import const
from registry.workload.scalar.index import Index, product
from registry.workload.scalar.value import Operand, Value
from tuner.frontends.onnx.node import Call, Converter, Data, as_view, dtype_named, dtype_of, folded
from tuner.frontends.onnx.operators.power import power
from tuner.graph.errors import ModelError
from tuner.graph.sizes import broadcast
from tuner.graph.view import View, compute

Function = Callable[..., Operand]

MOST_OPERANDS = 32  # Of one stage.


def pointwise(function: Function, *operands: Data, name: str) -> View:
    """The result lies in memory as its newest operand of full size does, so they can fuse."""
    shape = broadcast(*(operand.shape for operand in operands))
    if all(_is_scalar(x) and x.dtype != object for x in operands):
        # Only a stage that reads a constant counts as one, and is folded.
        operands = (as_view(operands[0]), *operands[1:])
    given = [_literal(x) if _is_scalar(x) else _squeezed(x).expand(shape) for x in operands]
    full = [
        x
        for x in given
        if isinstance(x, View)
        and not x.base.constant
        and all(digit.axis is not None for digits in x.axes for digit in digits)
    ]
    lead = max(full, key=lambda x: max((a.serial for a in x.base.axes), default=0), default=None)
    parts = lead.split_digits() if lead and 0 not in shape else None
    sizes = parts.shape if parts else shape
    read = [x.reshape(sizes).simple() if isinstance(x, View) else x for x in given]

    def element(at: list[Value]) -> Operand:
        return function(*(x[at] if isinstance(x, View) else x for x in read))

    return compute(sizes, element, name, parts.order if parts else None).reshape(shape)


def _is_scalar(data: Data) -> bool:
    return not isinstance(data, View) and data.size == 1


def _literal(data: Data) -> Value:
    assert not isinstance(data, View)
    item = data.item()
    return Value(item if isinstance(item, Index) else const(item, dtype_of(data)))


def _squeezed(data: Data) -> View:
    """A constant without its unit axes, so that a bias is the same however it was written."""
    return as_view(data if isinstance(data, View) else data.squeeze()).reshape(data.shape)


def _map(function: Function, **defaults: float) -> Converter:
    """`function` takes an element of each input, then the attributes."""

    def convert(call: Call) -> View:
        # An attribute is a float32, and so is its default.
        settings = [call.attribute(name, held(x, "float32")) for name, x in defaults.items()]
        operands = call.matched(call.all)
        return pointwise(lambda *xs: function(*xs, *settings), *operands, name=call.node.op.lower())

    return convert


def _fold(function: Callable[[Value, Value], Value]) -> Converter:
    def convert(call: Call) -> View:
        return _combined(call, function, lambda total: total)

    return convert


def _mean(call: Call) -> View:
    return _combined(call, operator.add, lambda total: total / len(call.operands))


def _combined(
    call: Call, function: Callable[[Value, Value], Value], finish: Callable[[Value], Value]
) -> View:
    """From the first operand to the last. Very many take several stages."""

    def reduced(*xs: Value) -> Value:
        return functools.reduce(function, xs)

    operands, name = call.matched(call.all), call.node.op.lower()
    while len(operands) > MOST_OPERANDS:
        operands[:MOST_OPERANDS] = [
            folded(pointwise(reduced, *operands[:MOST_OPERANDS], name=name))
        ]
    return pointwise(lambda *xs: finish(reduced(*xs)), *operands, name=name)


def _sigmoid(x: Value) -> Value:
    return 1 / (te.exp(-x) + 1)


def _softplus(x: Value) -> Value:
    small = te.exp(-abs(x))
    near_one = small + 1
    # The ratio makes up for the digits of `small` that adding 1 has lost.
    return te.maximum(x, 0) + te.where(
        near_one == 1, small, te.log(near_one) * (small / (near_one - 1))
    )


def _exp_less_one(x: Value) -> Value:
    """For x below 0. Subtracting 1 from exp(x) would leave no digits near 0."""
    half = te.tanh(x * 0.5)
    return half * 2 / (1 - half)


def _elu(x: Value, alpha: float) -> Value:
    return te.where(x < 0, _exp_less_one(x) * alpha, x)


def _celu(x: Value, alpha: float) -> Value:
    below = _exp_less_one(x / alpha) if alpha > 0 else te.exp(x / alpha) - 1
    return te.where(x < 0, below * alpha, x)


def _hard_sigmoid(x: Value, alpha: float = 1 / 6, beta: float = 0.5) -> Value:
    return te.minimum(te.maximum(x * alpha + beta, 0), 1)


def _sign(x: Value) -> Value:
    return te.where(x > 0, 1, te.where(x < 0, te.cast(-1, x.dtype), x))


def _is_inf(x: Value, negative: int, positive: int) -> Value:
    return ((x == -math.inf) & bool(negative)) | ((x == math.inf) & bool(positive))


def _truncated(a: Value, b: Value) -> Value:
    """Integer division toward zero."""
    return a // b + te.cast((a % b != 0) & ((a < 0) != (b < 0)), a.dtype)


def _mod(a: Value, b: Value, fmod: int) -> Value:
    if not fmod:
        return a % b
    if is_float(a.dtype):
        return te.where(a < 0, -(-a % abs(b)), a % abs(b))
    return a - _truncated(a, b) * b


def _gelu(call: Call) -> View:
    def exact(x: Value) -> Value:
        return x * 0.5 * (te.erf(x * math.sqrt(0.5)) + 1)

    def rough(x: Value) -> Value:
        return x * 0.5 * (te.tanh((x + x**3 * 0.044715) * math.sqrt(2 / math.pi)) + 1)

    form = rough if call.only("approximate", "none", "tanh") == "tanh" else exact
    return pointwise(form, call.data(0), name="gelu")


def _div(call: Call) -> View:
    a, b = call.matched([call.data(0), call.data(1)])
    if not is_float(dtype_of(a)):
        return pointwise(_truncated, a, b, name="div")
    # These two kinds of divisor have a reciprocal that cannot overflow.
    allowed = call.attribute("reciprocal", False)
    if isinstance(b, View):
        if allowed and b.base.name == "sqrt" and product(b.shape) != product(a.shape):
            scale = pointwise(lambda x: 1 / x, b, name="reciprocal")
            return pointwise(operator.mul, a, scale, name="mul")
    elif b.size == 1 and 1e-18 < abs(b.item()) < 1e18:
        is_power_of_two = abs(math.frexp(b.item())[0]) == 0.5
        if is_power_of_two or allowed:
            return pointwise(operator.mul, a, np.asarray(1 / b), name="mul")
    return pointwise(operator.truediv, a, b, name="div")


def _pow(call: Call) -> View:
    base, exponent = call.matched([call.data(0), call.data(1)])
    known = None if isinstance(exponent, View) or exponent.size != 1 else exponent.item()
    return pointwise(lambda x, y: power(x, y, known), base, exponent, name="pow")


def _clip(call: Call) -> View:
    limits = {n: limit for n, limit in ((1, te.maximum), (2, te.minimum)) if call.has(n)}

    def element(x: Value, *ends: Value) -> Value:
        for limit, end in zip(limits.values(), ends, strict=True):
            x = limit(x, end)
        return x

    return pointwise(element, call.data(0), *map(call.data, limits), name="clip")


def _cast(call: Call) -> Data:
    x = call.data(0)
    like = call.node.op == "CastLike"
    dtype = dtype_of(call.data(1)) if like else dtype_named(call.attribute("to"))
    if dtype == dtype_of(x):
        return x
    return pointwise(lambda value: te.cast(value, dtype), x, name="cast")


def _dropout(call: Call) -> list[Data]:
    if call.has(2) and call.known(2).any():
        raise ModelError("training mode is not supported: export the model for inference")
    x = call.data(0)
    return [x, as_view(np.array(True)).expand(x.shape)]


OPERATORS: dict[str, Converter] = {
    "Abs": _map(te.abs),
    "Add": _map(operator.add),
    "And": _map(operator.and_),
    "Cast": _cast,
    "CastLike": _cast,
    "Ceil": _map(lambda x: -te.floor(-x)),
    "Celu": _map(_celu, alpha=1.0),
    "Clip": _clip,
    "Cos": _map(te.cos),
    "Div": _div,
    "Dropout": _dropout,
    "Elu": _map(_elu, alpha=1.0),
    "Equal": _map(operator.eq),
    "Erf": _map(te.erf),
    "Exp": _map(te.exp),
    "Floor": _map(te.floor),
    "Gelu": _gelu,
    "Greater": _map(operator.gt),
    "GreaterOrEqual": _map(operator.ge),
    "HardSigmoid": _map(_hard_sigmoid, alpha=0.2, beta=0.5),
    "HardSwish": _map(lambda x: x * _hard_sigmoid(x)),
    "IsInf": _map(_is_inf, detect_negative=1, detect_positive=1),
    "IsNaN": _map(lambda x: x != x),
    "LeakyRelu": _map(lambda x, alpha: te.where(x < 0, x * alpha, x), alpha=0.01),
    "Less": _map(operator.lt),
    "LessOrEqual": _map(operator.le),
    "Log": _map(te.log),
    "Max": _fold(te.maximum),
    "Mean": _mean,
    "Min": _fold(te.minimum),
    "Mish": _map(lambda x: x * te.tanh(_softplus(x))),
    "Mod": _map(_mod, fmod=0),
    "Mul": _map(operator.mul),
    "Neg": _map(operator.neg),
    "Not": _map(operator.invert),
    "Or": _map(operator.or_),
    "PRelu": _map(lambda x, slope: te.where(x < 0, x * slope, x)),
    "Pow": _pow,
    "Reciprocal": _map(lambda x: 1 / x),
    "Relu": _map(lambda x: te.maximum(x, 0)),
    "Round": _map(te.round),
    "Selu": _map(lambda x, a, gamma: _elu(x, a) * gamma, alpha=1.67326319, gamma=1.05070102),
    "Sigmoid": _map(_sigmoid),
    "Sign": _map(_sign),
    "Sin": _map(te.sin),
    "Softplus": _map(_softplus),
    "Softsign": _map(lambda x: x / (abs(x) + 1)),
    "Sqrt": _map(te.sqrt),
    "Sub": _map(operator.sub),
    "Sum": _fold(operator.add),
    "Swish": _map(lambda x, alpha: x * _sigmoid(x * alpha), alpha=1.0),
    "Tanh": _map(te.tanh),
    "Where": _map(te.where),
    "Xor": _map(operator.ne),
}
