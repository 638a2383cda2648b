"""Reductions over axes, and the normalisations that are built on them."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Sequence

from registry.errors import WorkloadError
from registry.workload import te
from registry.workload.ops.arguments import axis_positions, check_tensors, shown
from registry.workload.ops.pointwise import as_float
from registry.workload.scalar.dtypes import is_float
from registry.workload.scalar.index import product
from registry.workload.scalar.value import Value
from registry.workload.tensor import Tensor, define

Axes = tuple[Value, ...]


def sum(x: Tensor, axis: int | Sequence[int] | None = None, keepdims: bool = False) -> Tensor:
    """Narrow integers add up in `int32`; other types are kept."""
    over = _over("sum", x, axis, keepdims)
    return _reduce("sum", x, over, lambda at, ks: te.sum(x[at], ks), keepdims)


def max(x: Tensor, axis: int | Sequence[int] | None = None, keepdims: bool = False) -> Tensor:
    over = _over("max", x, axis, keepdims)
    return _reduce("max", x, over, lambda at, ks: te.max(x[at], ks), keepdims)


def mean(x: Tensor, axis: int | Sequence[int] | None = None, keepdims: bool = False) -> Tensor:
    over = _over("mean", x, axis, keepdims)
    dtype = x.dtype if is_float(x.dtype) else "float64"
    total = _reduce("mean_sum", x, over, lambda at, ks: te.sum(te.cast(x[at], dtype), ks), keepdims)
    count = product(x.shape[position] for position in over)
    return define(total.shape, lambda *at: total[at] / count, "mean")


def softmax(x: Tensor, axis: int = -1) -> Tensor:
    over = _over("softmax", x, axis)
    peak = _reduce("softmax_max", x, over, lambda at, ks: te.max(as_float(x[at]), ks))
    powers = define(x.shape, lambda *at: te.exp(x[at] - peak[_kept(at, over)]), "softmax_exp")
    total = _reduce("softmax_sum", x, over, lambda at, ks: te.sum(powers[at], ks))
    scale = define(total.shape, lambda *at: 1 / total[at], "softmax_scale")
    return define(x.shape, lambda *at: powers[at] * scale[_kept(at, over)], "softmax")


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float = 1e-5) -> Tensor:
    """Normalise over as many trailing axes as `weight` has."""
    check_tensors("layer_norm", x=x, weight=weight, bias=bias)
    rows = len(x.shape) - len(weight.shape)
    if not weight.shape or not x.shape[rows:] == weight.shape == bias.shape:
        raise WorkloadError(
            f"layer_norm: weight and bias must both have the shape of the last axes of "
            f"{shown(x)}, but they are {shown(weight)} and {shown(bias)}"
        )
    if not isinstance(eps, numbers.Real) or not eps >= 0:
        raise WorkloadError(f"layer_norm: eps must be a number from 0 up, not {eps!r}")
    over = list(range(rows, len(x.shape)))
    count = product(weight.shape)
    total = _reduce("norm_sum", x, over, lambda at, ks: te.sum(as_float(x[at]), ks))
    centre = define(total.shape, lambda *at: total[at] / count, "norm_mean")

    def centred(at: Axes) -> Value:
        return x[at] - centre[at[:rows]]

    squares = _reduce("norm_squares", x, over, lambda at, ks: te.sum(centred(at) ** 2, ks))
    rstd = define(total.shape, lambda *at: 1 / te.sqrt(squares[at] / count + eps), "norm_rstd")
    return define(
        x.shape,
        lambda *at: centred(at) * rstd[at[:rows]] * weight[at[rows:]] + bias[at[rows:]],
        "layer_norm",
    )


def _over(op: str, x: Tensor, axis: object, keepdims: object = False) -> list[int]:
    check_tensors(op, x=x)
    if keepdims not in (True, False):
        raise WorkloadError(f"{op}: keepdims must be True or False, not {keepdims!r}")
    return sorted(axis_positions(op, x, axis))


def _kept(axes: Axes, over: Sequence[int]) -> Axes:
    return tuple(axis for position, axis in enumerate(axes) if position not in over)


def _reduce(
    name: str,
    x: Tensor,
    over: Sequence[int],
    function: Callable[[Axes, Axes], Value],
    keepdims: bool = False,
) -> Tensor:
    """A stage of `function(the indices into x, the reduction axes among them)`."""
    ks = {p: te.reduce_axis(x.shape[p], f"k{n}" if over[1:] else "k") for n, p in enumerate(over)}
    shape = [1 if p in ks else size for p, size in enumerate(x.shape) if keepdims or p not in ks]

    def element(*axes: Value) -> Value:
        spatial = iter(_kept(axes, over) if keepdims else axes)
        at = tuple(ks[p] if p in ks else next(spatial) for p in range(len(x.shape)))
        return function(at, tuple(ks.values()))

    return define(shape, element, name)
