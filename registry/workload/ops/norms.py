"""Layer norm and RMS norm, as specs and models both compute them."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Sequence

from registry.errors import WorkloadError
from registry.workload import te
from registry.workload.ops.arguments import check_tensors, shown
from registry.workload.ops.builder import TENSORS, Builder, Rows, T
from registry.workload.ops.pointwise import cast
from registry.workload.scalar.dtypes import is_half, promote
from registry.workload.scalar.index import Extent, product
from registry.workload.tensor import Tensor


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float = 1e-5) -> Tensor:
    """Normalise over as many trailing axes as `weight` has."""
    return _norm("layer_norm", x, eps, centre=True, weight=weight, bias=bias)


def rms_norm(x: Tensor, weight: Tensor, eps: float = 1e-5) -> Tensor:
    """Divide by the root mean square over as many trailing axes as `weight` has."""
    return _norm("rms_norm", x, eps, centre=False, weight=weight)


def _norm(op: str, x: Tensor, eps: float, centre: bool, **weights: Tensor) -> Tensor:
    check_tensors(op, x=x, **weights)
    first = len(x.shape) - len(weights["weight"].shape)
    if any(not w.shape or w.shape != x.shape[first:] for w in weights.values()):
        raise WorkloadError(
            f"{op}: {' and '.join(weights)} must have the shape of the last axes of {shown(x)}, "
            f"not {' and '.join(map(shown, weights.values()))}"
        )
    if not isinstance(eps, numbers.Real) or not float(eps) >= 0:
        raise WorkloadError(f"{op}: eps must be a number from 0 up, not {eps!r}")
    wide = promote(x.dtype, "float32")
    rows, axes = Rows(x if x.dtype == wide else cast(x, wide)), range(first, len(x.shape))
    rows = standardised(TENSORS, rows, x.shape, axes, eps, centre)[0]
    result = affine(TENSORS, rows, *map(Rows, weights.values()), name=op).tensor
    return cast(result, x.dtype) if is_half(x.dtype) else result


def standardised(
    build: Builder[T], x: T, shape: Sequence[Extent], axes: Sequence[int], eps: float, centre: bool
) -> list[T]:
    """`x` with a deviation of 1, and a mean of 0 if `centre`; its mean; its inverse deviation."""
    count = product(shape[axis] for axis in axes)

    def mean_of(values: T) -> T:
        total = build.total(values, axes)
        return build.pointwise(lambda v: te.cast(v / count, v.dtype), total, name="mean")

    mean = mean_of(x)
    centred = build.pointwise(operator.sub, x, mean, name="sub") if centre else x
    variance = mean_of(build.pointwise(lambda v: te.cast(v * v, v.dtype), centred, name="square"))
    scale = build.pointwise(lambda v: te.cast(te.rsqrt(v + eps), v.dtype), variance, name="rstd")
    return [build.pointwise(operator.mul, centred, scale, name="mul"), mean, scale]


def affine(build: Builder[T], x: T, scale: object, shift: object = None, *, name: str) -> T:
    """`scale` and `shift` are operands of `build.pointwise`, which in a graph may be arrays."""
    if shift is None:
        return build.pointwise(operator.mul, x, scale, name=name)
    return build.pointwise(lambda v, a, b: v * a + b, x, scale, shift, name=name)
