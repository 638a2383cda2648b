"""Operators that move elements without changing them."""

from __future__ import annotations

import numbers
from collections import Counter
from collections.abc import Sequence

from registry.errors import WorkloadError
from registry.workload.ops.arguments import axis_positions, check_tensors, shown
from registry.workload.scalar.dtypes import is_float
from registry.workload.scalar.index import (
    Extent,
    Index,
    as_extent,
    as_index,
    factors_of,
    maximum,
    product,
)
from registry.workload.scalar.value import Value, as_value
from registry.workload.tensor import Tensor, define
from registry.workload.validate import valid_shape


def transpose(x: Tensor, axes: Sequence[int] | None = None) -> Tensor:
    check_tensors("transpose", x=x)
    order = axis_positions("transpose", x, axes)[:: -1 if axes is None else 1]
    if len(order) != len(x.shape):
        raise WorkloadError(f"transpose: {axes} must list all {len(x.shape)} axes of {shown(x)}")
    return define(
        [x.shape[position] for position in order],
        lambda *at: x[tuple(at[order.index(position)] for position in range(len(order)))],
        "transpose",
    )


def reshape(x: Tensor, shape: Extent | Sequence[Extent]) -> Tensor:
    """One size may be -1, for whatever is left."""
    check_tensors("reshape", x=x)
    sizes = _completed(x, list(shape) if isinstance(shape, Sequence) else [shape])

    def element(*axes: Value) -> Value:
        flat = as_value(0)
        for position, axis in enumerate(axes):
            flat += axis * product(sizes[position + 1 :])
        # A size of 0 leaves nothing to compute, but must not be divided by.
        divisors = [maximum(size, 1) for size in x.shape]
        return x[
            tuple(flat // product(divisors[p + 1 :]) % size for p, size in enumerate(divisors))
        ]

    return define(sizes, element, "reshape")


def take(x: Tensor, indices: Tensor, axis: int | None = None) -> Tensor:
    """As `numpy.take`: of the flattened `x` unless `axis` is given. Checked when it runs."""
    check_tensors("take", x=x, indices=indices)
    if is_float(indices.dtype) or indices.dtype == "bool":
        raise WorkloadError(f"take: indices must be integers, but they are {shown(indices)}")
    if axis is None:
        return take(x if len(x.shape) == 1 else reshape(x, product(x.shape)), indices, 0)
    (start,) = axis_positions("take", x, [axis])
    end = start + len(indices.shape)
    return define(
        (*x.shape[:start], *indices.shape, *x.shape[start + 1 :]),
        lambda *at: x[*at[:start], indices[at[start:end]], *at[end:]],
        "take",
    )


def _completed(x: Tensor, shape: list[Extent]) -> tuple[Extent, ...]:
    free = [p for p, size in enumerate(shape) if isinstance(size, numbers.Integral) and size == -1]
    if len(free) > 1:
        raise WorkloadError("reshape: only one size can be -1")
    sizes = list(valid_shape([1 if p in free else size for p, size in enumerate(shape)]))
    if free and 0 in sizes:
        raise WorkloadError("reshape: beside a size of 0, -1 could be anything; write the size")
    if free:
        sizes[free[0]] = _quotient(x.shape, sizes)
    if product(sizes) != product(x.shape):
        raise WorkloadError(
            f"reshape: the {product(x.shape)} elements of {shown(x)} do not fill {shape}"
        )
    return tuple(sizes)


def _quotient(dividend: Sequence[Extent], divisor: Sequence[Extent]) -> Extent:
    """One product of sizes over another. Right only if it divides, which the caller checks."""
    (scale, factors), (divisor_scale, divisor_factors) = _factored(dividend), _factored(divisor)
    rest = as_index(product((factors - divisor_factors).elements()) * scale)
    terms = {term: n // divisor_scale for term, n in rest.terms.items() if n // divisor_scale}
    return as_extent(Index(terms, rest.const // divisor_scale))


def _factored(sizes: Sequence[Extent]) -> tuple[int, Counter[Index]]:
    scale = 1
    factors: Counter[Index] = Counter()
    for size in sizes:
        if isinstance(size, int):
            scale *= size
        elif size.const or len(size.terms) > 1:
            factors[size] += 1
        else:
            ((term, coefficient),) = size.terms.items()
            scale *= coefficient
            factors.update(factors_of(term))
    return scale, factors
