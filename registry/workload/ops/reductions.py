"""Reductions over axes, and softmax."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from registry.errors import WorkloadError
from registry.workload import te
from registry.workload.ops.arguments import axis_positions, check_tensors
from registry.workload.ops.movement import reshape
from registry.workload.ops.pointwise import as_float, as_wide_as
from registry.workload.scalar.dtypes import is_float
from registry.workload.scalar.index import Extent, product
from registry.workload.scalar.value import Value
from registry.workload.tensor import Tensor, define

Axes = tuple[Value, ...]


def sum(x: Tensor, axis: int | Sequence[int] | None = None, keepdims: bool = False) -> Tensor:
    """Narrow integers add up in `int32`; other types are kept."""
    over = _over("sum", x, axis, keepdims)
    return reduce_stage("sum", x, over, lambda at, ks: te.sum(x[at], ks), keepdims)


def max(x: Tensor, axis: int | Sequence[int] | None = None, keepdims: bool = False) -> Tensor:
    over = _over("max", x, axis, keepdims)
    return reduce_stage("max", x, over, lambda at, ks: te.max(x[at], ks), keepdims)


def min(x: Tensor, axis: int | Sequence[int] | None = None, keepdims: bool = False) -> Tensor:
    over = _over("min", x, axis, keepdims)
    return reduce_stage("min", x, over, lambda at, ks: te.min(x[at], ks), keepdims)


def argmax(x: Tensor, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """Where the first greatest element lies, or the first NaN, as an `int64`."""
    return _position("argmax", max, x, axis, keepdims)


def argmin(x: Tensor, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """Where the first least element lies, or the first NaN, as an `int64`."""
    return _position("argmin", min, x, axis, keepdims)


def place_if_equal(element: Value, best: Value, place: Value, otherwise: Extent) -> Value:
    """A NaN counts as equal, since it is the extreme of whatever holds it."""
    return te.where((element == best) | (element != element), place, otherwise)


def _position(
    name: str, extreme: Callable[..., Tensor], x: Tensor, axis: int | None, keepdims: bool
) -> Tensor:
    over = _over(name, x, None if axis is None else [axis], keepdims)
    if len(over) != 1:
        found = _position(name, extreme, reshape(x, product(x.shape)), 0, False)
        return reshape(found, [1] * len(over)) if keepdims else found
    best, size = extreme(x, over), x.shape[over[0]]

    def first(at: Axes, ks: Axes) -> Value:
        place = te.cast(place_if_equal(x[at], best[_kept(at, over)], ks[0], size), "int64")
        return te.min(place, ks)

    return reduce_stage(name, x, over, first, keepdims)


def mean(x: Tensor, axis: int | Sequence[int] | None = None, keepdims: bool = False) -> Tensor:
    over = _over("mean", x, axis, keepdims)
    dtype = x.dtype if is_float(x.dtype) else "float64"
    total = reduce_stage(
        "mean_sum", x, over, lambda at, ks: te.sum(te.cast(x[at], dtype), ks), keepdims
    )
    count = product(x.shape[position] for position in over)
    return define(total.shape, lambda *at: as_wide_as(x, total[at] / count), "mean")


def softmax(x: Tensor, axis: int = -1) -> Tensor:
    over = _over("softmax", x, axis)
    peak = reduce_stage("softmax_max", x, over, lambda at, ks: te.max(as_float(x[at]), ks))
    powers = define(x.shape, lambda *at: te.exp(x[at] - peak[_kept(at, over)]), "softmax_exp")
    total = reduce_stage("softmax_sum", x, over, lambda at, ks: te.sum(powers[at], ks))
    scale = define(total.shape, lambda *at: 1 / total[at], "softmax_scale")
    return define(
        x.shape, lambda *at: as_wide_as(x, powers[at] * scale[_kept(at, over)]), "softmax"
    )


def _over(op: str, x: Tensor, axis: object, keepdims: object = False) -> list[int]:
    check_tensors(op, x=x)
    if keepdims not in (True, False):
        raise WorkloadError(f"{op}: keepdims must be True or False, not {keepdims!r}")
    return sorted(axis_positions(op, x, axis))


def _kept(axes: Axes, over: Sequence[int]) -> Axes:
    return tuple(axis for position, axis in enumerate(axes) if position not in over)


def reduce_stage(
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
