"""Operators that map elements."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from registry.workload import te
from registry.workload.ops.pointwise import gelu_of, sigmoid_of, silu_of
from registry.workload.scalar.dtypes import held, is_half
from registry.workload.scalar.value import Operand, Value
from tuner.frontends.onnx.node import NIBBLES, Call, Converter, dtype_named
from tuner.graph.data import Data, as_view, dtype_of
from tuner.graph.errors import ModelError
from tuner.graph.ops import formulas
from tuner.graph.ops.pointwise import cast, clip, combined, divide, pointwise, power
from tuner.graph.view import View


def _matched(call: Call, inputs: int) -> list[Data]:
    return call.assume.matched([call.data(n) for n in range(inputs)])


def _map(function: Callable[..., Operand], inputs: int = 1, **defaults: float) -> Converter:
    """`function` takes an element of each input, then the attributes."""

    def convert(call: Call) -> View:
        # An attribute is a float32, and so is its default.
        settings = [call.attribute(name, held(x, "float32")) for name, x in defaults.items()]
        operands = _matched(call, inputs)
        return pointwise(lambda *xs: function(*xs, *settings), *operands, name=call.node.op.lower())

    return convert


def _fold(function: Callable[[Value, Value], Value]) -> Converter:
    return lambda call: combined(function, call.assume.matched(call.all), call.node.op.lower())


def _mean(call: Call) -> View:
    operands = call.assume.matched(call.all)
    return combined(operator.add, operands, "mean", lambda total: total / len(operands))


def _gelu(call: Call) -> View:
    is_exact = call.only("approximate", "none", "tanh") == "none"
    return pointwise(gelu_of if is_exact else formulas.tanh_gelu, call.data(0), name="gelu")


def _div(call: Call) -> View:
    return divide(*_matched(call, 2), inexact=call.node.inexact)


def cast_type(call: Call) -> str:
    call.ignore("round_mode", "saturate")  # They are for floats of eight bits.
    if call.node.op == "Cast":
        return dtype_named(call.attribute("to"))
    call.given(1)
    if (dtype := str(call.dtypes[1])) in NIBBLES.values():
        raise ModelError(f"the element type {dtype} is not supported")
    return dtype


def _cast(call: Call) -> Data:
    dtype = cast_type(call)
    x = replace(call, as_given=is_half(dtype)).data(0)
    return x if dtype == dtype_of(x) else cast(x, dtype)


def _dropout(call: Call) -> list[Data]:
    if call.has(2) and call.known(2).any():
        raise ModelError("training mode is not supported: export the model for inference")
    call.ignore(1, "ratio", "seed")
    x = call.data(0)
    return [x, as_view(np.array(True)).expand(x.shape)]


OPERATORS: dict[str, Converter] = {
    "Abs": _map(te.abs),
    "Add": _map(operator.add, 2),
    "And": _map(operator.and_, 2),
    "Cast": _cast,
    "CastLike": _cast,
    "Ceil": _map(lambda x: -te.floor(-x)),
    "Celu": _map(formulas.celu, alpha=1.0),
    "Clip": lambda call: clip(call.data(0), call.optional(1), call.optional(2)),
    "Cos": _map(te.cos),
    "Div": _div,
    "Dropout": _dropout,
    "Elu": _map(formulas.elu, alpha=1.0),
    "Equal": _map(operator.eq, 2),
    "Erf": _map(te.erf),
    "Exp": _map(te.exp),
    "Floor": _map(te.floor),
    "Gelu": _gelu,
    "Greater": _map(operator.gt, 2),
    "GreaterOrEqual": _map(operator.ge, 2),
    "HardSigmoid": _map(formulas.hard_sigmoid, alpha=0.2, beta=0.5),
    "HardSwish": _map(formulas.hard_swish),
    "IsInf": _map(formulas.is_inf, detect_negative=1, detect_positive=1),
    "IsNaN": _map(lambda x: x != x),
    "LeakyRelu": _map(formulas.leaky_relu, alpha=0.01),
    "Less": _map(operator.lt, 2),
    "LessOrEqual": _map(operator.le, 2),
    "Log": _map(te.log),
    "Max": _fold(te.maximum),
    "Mean": _mean,
    "Min": _fold(te.minimum),
    "Mish": _map(formulas.mish),
    "Mod": _map(lambda a, b, fmod: formulas.fmod(a, b) if fmod else a % b, 2, fmod=0),
    "Mul": _map(operator.mul, 2),
    "Neg": _map(operator.neg),
    "Not": _map(operator.invert),
    "Or": _map(operator.or_, 2),
    "PRelu": _map(formulas.leaky_relu, 2),
    "Pow": lambda call: power(*_matched(call, 2)),
    "Reciprocal": _map(lambda x: 1 / x),
    "Relu": _map(lambda x: te.maximum(x, 0)),
    "Round": _map(te.round),
    "Selu": _map(formulas.selu, alpha=1.67326319, gamma=1.05070102),
    "Sigmoid": _map(sigmoid_of),
    "Sign": _map(formulas.sign),
    "Sin": _map(te.sin),
    "Softplus": _map(formulas.softplus),
    "Softsign": _map(lambda x: x / (abs(x) + 1)),
    "Sqrt": _map(te.sqrt),
    "Sub": _map(operator.sub, 2),
    "Sum": _fold(operator.add),
    "Swish": _map(silu_of, alpha=1.0),
    "Tanh": _map(te.tanh),
    "Where": _map(te.where, 3),
    "Xor": _map(operator.ne, 2),
}
