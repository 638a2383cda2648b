"""The tensor expression language: each element of a tensor as a function of its axes.

>>> A = placeholder((128, 768), name="A")
>>> k = reduce_axis(768, name="k")
>>> compute((128,), lambda i: sum(A[i, k] * A[i, k], axis=k), name="norms")
norms: f32[128]
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Literal, TypeVar

from registry.errors import WorkloadError
from registry.workload import scans
from registry.workload.scalar import index, value
from registry.workload.scalar.dtypes import BITS
from registry.workload.scalar.expr import op
from registry.workload.scalar.index import Extent, Index, Var
from registry.workload.scalar.value import Operand, Value
from registry.workload.tensor import Tensor, define, reduction
from registry.workload.updates import Change, define_update
from registry.workload.validate import (
    valid_dim_name,
    valid_dtype,
    valid_extent,
    valid_name,
    valid_shape,
)

__all__ = [
    "abs",
    "bits",
    "cast",
    "compute",
    "cos",
    "dim",
    "erf",
    "exp",
    "floor",
    "fold",
    "log",
    "max",
    "maximum",
    "min",
    "minimum",
    "placeholder",
    "reduce",
    "reduce_axis",
    "round",
    "rsqrt",
    "scan",
    "sin",
    "sqrt",
    "sum",
    "tanh",
    "tf32",
    "update",
    "where",
]

_Result = TypeVar("_Result")
_States = TypeVar("_States", Tensor, tuple[Tensor, ...])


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
    names = _axis_names(function, len(sizes), name)
    return define(sizes, _on_symbols(function, name), name, names)


def update(
    base: Tensor,
    shape: Sequence[Extent],
    function: Callable[..., Change],
    how: Literal["set", "add", "mul", "min", "max"] = "set",
    name: str = "update",
) -> Tensor:
    """`base` with a change for each point of `shape`, made in row-major order.

    `function(i, j, ...)` gives the place in `base`, the value, and perhaps a condition without
    which nothing happens. A place from data is checked as it is in a read. The change is made in
    the memory of `base`, unless something needs the old elements during or after it.
    """
    sizes = valid_shape(shape)
    names = _axis_names(function, len(sizes), name)
    return define_update(base, sizes, _on_symbols(function, name), how, name, names)


def fold(
    length: Extent,
    step: Callable[..., _States],
    first: _States,
    *,
    reverse: bool = False,
    name: str = "fold",
) -> _States:
    """The states after `length` steps. They are one tensor, or a tuple, and start as `first`.

    `step(t, *states)` gives their next values, in as many stages as it likes. `t` counts from 0
    up, or with `reverse` down to 0.
    """
    return _stepped(scans.fold, length, step, first, reverse, name)


def scan(
    length: Extent,
    step: Callable[..., _States],
    first: _States,
    *,
    reverse: bool = False,
    name: str = "scan",
) -> _States:
    """As `fold`, but each result has a first axis, with the state after step `t` at `t`."""
    return _stepped(scans.stacked, length, step, first, reverse, name)


def reduce(
    shape: Sequence[Extent],
    length: Extent,
    terms: Callable[..., Sequence[Operand]],
    combine: Callable[..., Sequence[Operand]],
    identity: Sequence[Operand],
    *,
    lanes: int = 32,
    name: str = "reduce",
) -> tuple[Tensor, ...]:
    """A tensor for each part of a tuple: the tuples `terms(i, j, ..., k)` for every `k` below
    `length`, joined by `combine(a, b)`.

    They are joined in any order, `lanes` of them at a time. `identity` changes no other tuple.
    """
    if type(lanes) is not int or lanes < 1:
        raise WorkloadError(f"lanes must be a whole number from 1 up, not {lanes!r:.40}")
    if not isinstance(identity, tuple | list):
        raise WorkloadError(
            f"the identity of '{name}' must be a tuple, with a number for each part"
        )
    sizes, functions = valid_shape(shape), (_on_symbols(terms, name), _on_symbols(combine, name))
    return tuple(scans.reduced(sizes, valid_extent(length), *functions, identity, lanes, name))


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


def bits(x: Operand) -> Value:
    """The `int32` that has the bits of a `float32`, or the `int64` with those of a `float64`."""
    node = value.settled(value.as_value(x))
    if node.dtype not in BITS:
        raise WorkloadError(f"te.bits takes {' or '.join(BITS)}, not {node.dtype}")
    return Value(op("bits", node, dtype=BITS[node.dtype]))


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


def _stepped(
    run: Callable[..., list[Tensor]],
    length: Extent,
    step: Callable[..., _States],
    first: _States,
    reverse: bool,
    name: str,
) -> _States:
    def as_list(states: object) -> list[Tensor]:
        return list(states) if isinstance(states, tuple | list) else [states]  # type: ignore[list-item]

    checked = _on_symbols(step, name)
    results = run(length, lambda *given: as_list(checked(*given)), as_list(first), reverse, name)
    return results[0] if isinstance(first, Tensor) else tuple(results)


def _on_symbols(function: Callable[..., _Result], stage: str) -> Callable[..., _Result]:
    def called(*symbols: object) -> _Result:
        try:
            return function(*symbols)
        except (TypeError, IndexError) as error:  # How Python and NumPy refuse a symbol.
            raise WorkloadError(
                f"stage '{stage}' raised {type(error).__name__}: {error}. Axes and elements are "
                "symbols, not numbers: use te's functions rather than NumPy's or math's, and "
                "pass an array in as a te.placeholder."
            ) from error

    return called


def _axis_names(function: Callable[..., object], rank: int, stage: str) -> list[str]:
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
