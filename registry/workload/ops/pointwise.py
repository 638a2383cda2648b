"""Operators that map each element by itself."""

from __future__ import annotations

import math
from collections.abc import Callable

from registry.errors import WorkloadError
from registry.workload import te
from registry.workload.ops.arguments import check_tensors
from registry.workload.scalar.dtypes import is_half, promote
from registry.workload.scalar.value import Value
from registry.workload.tensor import Tensor, elementwise


def relu(x: Tensor) -> Tensor:
    return _map("relu", x, lambda v: te.maximum(v, 0))


def gelu(x: Tensor) -> Tensor:
    """The exact form, with `erf`."""
    return _map("gelu", x, lambda v: gelu_of(as_float(v)))


def sigmoid(x: Tensor) -> Tensor:
    return _map("sigmoid", x, lambda v: sigmoid_of(as_float(v)))


def silu(x: Tensor) -> Tensor:
    return _map("silu", x, lambda v: silu_of(as_float(v)))


def tanh(x: Tensor) -> Tensor:
    return _map("tanh", x, te.tanh)


def exp(x: Tensor) -> Tensor:
    return _map("exp", x, te.exp)


def log(x: Tensor) -> Tensor:
    return _map("log", x, te.log)


def sqrt(x: Tensor) -> Tensor:
    return _map("sqrt", x, te.sqrt)


def tf32(x: Tensor) -> Tensor:
    """Rounded to TensorFloat-32. A GPU's tensor cores can multiply two such operands."""
    return _map("tf32", x, te.tf32)


def cast(x: Tensor, dtype: object) -> Tensor:
    """Integers wrap. Floats go to integers toward zero, saturating, and NaN goes to 0."""
    check_tensors("cast", x=x)
    return elementwise(lambda v: te.cast(v, dtype), x, name="cast")


def clip(x: Tensor, min: Tensor | float | None = None, max: Tensor | float | None = None) -> Tensor:
    check_tensors("clip", x=x)
    if min is None and max is None:
        raise WorkloadError("clip: give min, max or both")
    if min is None:
        return elementwise(te.minimum, x, max, name="clip")
    if max is None:
        return elementwise(te.maximum, x, min, name="clip")
    return elementwise(lambda v, a, b: te.minimum(te.maximum(v, a), b), x, min, max, name="clip")


def gelu_of(x: Value) -> Value:
    return x * 0.5 * (te.erf(x * math.sqrt(0.5)) + 1)


def sigmoid_of(x: Value) -> Value:
    return 1 / (te.exp(-x) + 1)


def silu_of(x: Value, alpha: float = 1.0) -> Value:
    return x * sigmoid_of(x * alpha)


def as_wide_as(x: Tensor, value: Value) -> Value:
    """What was computed from 16-bit floats in float32 is rounded back, once."""
    return te.cast(value, x.dtype) if is_half(x.dtype) else value


def as_float(value: Value) -> Value:
    return te.cast(value, promote(value.dtype, "float32"))


def _map(name: str, x: Tensor, function: Callable[[Value], Value]) -> Tensor:
    check_tensors(name, x=x)
    return elementwise(lambda v: as_wide_as(x, function(v)), x, name=name)
