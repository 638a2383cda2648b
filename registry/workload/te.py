"""The tensor expression language: each element of a tensor as a function of its axes.

>>> A = placeholder((128, 768), name="A")
>>> k = reduce_axis(768, name="k")
>>> compute((128,), lambda i: sum(A[i, k] * A[i, k], axis=k), name="norms")
norms: f32[128]
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence

from registry.errors import WorkloadError
from registry.workload.scalar import index, value
from registry.workload.scalar.index import Extent, Index, Var
from registry.workload.scalar.value import Operand, Value
from registry.workload.tensor import Tensor, define, reduction
from registry.workload.validate import (
    valid_dim_name,
    valid_dtype,
    valid_extent,
    valid_name,
    valid_shape,
)

__all__ = [
    "abs",
    "cast",
    "compute",
    "cos",
    "dim",
    "erf",
    "exp",
    "floor",
    "log",
    "max",
    "maximum",
    "min",
    "minimum",
    "placeholder",
    "reduce_axis",
    "round",
    "rsqrt",
    "sin",
    "sqrt",
    "sum",
    "tanh",
    "tf32",
    "where",
]


def placeholder(
    shape: Sequence[Extent],
    dtype: object = "float32",
    name: str | None = None,
    *,
    constant: bool = False,
) -> Tensor:
    """An input. A constant one, such as a weight, may be rearranged once when compiling."""
    label = "" if name is None else valid_name(name, "an input")
    return Tensor(label, valid_shape(shape), valid_dtype(dtype), bool(constant))


def compute(
    shape: Sequence[Extent], function: Callable[..., Operand], name: str = "compute"
) -> Tensor:
    """The tensor whose elements are `function(i, j, ...)`. Its parameters name the axes."""
    sizes = valid_shape(shape)

    def element(*axes: Value) -> Operand:
        try:
            return function(*axes)
        except (TypeError, IndexError) as error:  # How Python and NumPy refuse a symbol.
            raise WorkloadError(
                f"stage '{name}' raised {type(error).__name__}: {error}. Axes and elements are "
                "symbols, not numbers: use te's functions rather than NumPy's or math's, and "
                "pass an array in as a te.placeholder."
            ) from error

    return define(sizes, element, name, _axis_names(function, len(sizes), name))


def reduce_axis(extent: Extent, name: str = "k") -> Value:
    """An axis from 0 up to `extent`, for `sum`, `max` or `min` to run over."""
    if isinstance(extent, tuple | list | range):
        raise WorkloadError(
            f"a reduction axis starts at 0: give its extent alone, not {extent!r:.60}"
        )
    return Value(Var(valid_name(name, "an axis"), valid_extent(extent), "reduce").index, weak=True)


def dim(name: str) -> Index:
    """A size that is given later. Dimensions with one name are the same dimension."""
    return index.dim(valid_dim_name(name)).index


def sum(x: Operand, axis: Value | Sequence[Value]) -> Value:
    """The sum over reduction axes. Narrow integers are multiplied and added in `int32`."""
    return reduction("sum", x, axis)


def max(x: Operand, axis: Value | Sequence[Value]) -> Value:
    """The greatest value over reduction axes; NaN if any is."""
    return reduction("max", x, axis)


def min(x: Operand, axis: Value | Sequence[Value]) -> Value:
    """The least value over reduction axes; NaN if any is."""
    return reduction("min", x, axis)


def where(condition: Operand, then: Operand, otherwise: Operand) -> Value:
    """Only the branch that is taken is read, so a condition can guard an access."""
    return value.select(condition, then, otherwise)


def maximum(a: Operand, b: Operand) -> Value:
    return value.arithmetic("max", a, b)


def minimum(a: Operand, b: Operand) -> Value:
    return value.arithmetic("min", a, b)


def cast(x: Operand, dtype: object) -> Value:
    """Integers wrap. Floats go to integers toward zero, saturating, and NaN goes to 0."""
    return Value(value.convert(value.as_value(x), valid_dtype(dtype)))


def abs(x: Operand) -> Value:
    return value.unary("abs", x)


def floor(x: Operand) -> Value:
    return value.unary("floor", x)


def round(x: Operand) -> Value:
    """Halves go to the even neighbour."""
    return value.unary("round", x)


def tf32(x: Operand) -> Value:
    """As a float32 of 11 significant bits, which tensor cores multiply. Halves go away from 0."""
    return value.unary("tf32", cast(x, "float32"))


def exp(x: Operand) -> Value:
    return value.unary("exp", x)


def log(x: Operand) -> Value:
    return value.unary("log", x)


def sqrt(x: Operand) -> Value:
    return value.unary("sqrt", x)


def rsqrt(x: Operand) -> Value:
    """`1 / sqrt(x)`, with no approximation."""
    return 1 / sqrt(x)


def tanh(x: Operand) -> Value:
    return value.unary("tanh", x)


def erf(x: Operand) -> Value:
    return value.unary("erf", x)


def sin(x: Operand) -> Value:
    return value.unary("sin", x)


def cos(x: Operand) -> Value:
    return value.unary("cos", x)


def _axis_names(function: Callable[..., Operand], rank: int, stage: str) -> list[str]:
    try:
        signature = inspect.signature(function)
        signature.bind(*range(rank))
    except (TypeError, ValueError):
        raise WorkloadError(
            f"stage '{stage}' has {rank} axes, so it needs a function of {rank} parameters"
        ) from None
    named = [
        parameter.name
        for parameter in signature.parameters.values()
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
    ]
    return named[:rank] + [f"i{position}" for position in range(len(named), rank)]
