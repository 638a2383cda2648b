"""Reductions along axes, and the normalisations that are made of them."""

from __future__ import annotations

from typing import Any

import numpy as np

from registry.workload.scalar.index import product
from tuner.frontends.torch.site import Site, Translator, like, require
from tuner.graph.operators import norms, reductions as ops
from tuner.graph.operators.cumulative import CumulativeProduct, CumulativeSum
from tuner.graph.operators.elementwise import Div, Sub
from tuner.graph.sizes import fixed, greatest


def _axes(x: Any, dim: Any) -> list[int]:
    """None, or an empty list, is all of them."""
    rank = like(x).ndim
    given = [dim] if isinstance(dim, int) else dim or range(rank)
    return sorted(axis % rank for axis in given) if rank else []


def _reduced(site: Site, op: type[ops.Reduce], name: str, axes: list[int], keepdim: bool) -> str:
    return site.emit(op(keepdim), name, site.sizes(axes))


def _reduction(op: type[ops.Reduce]) -> Translator:
    def translate(site: Site, x: Any, dim: Any = None, keepdim: bool = False) -> str:
        if op in (ops.Largest, ops.Smallest):
            site.require_elements([site.shape_of(x)[axis] for axis in _axes(x, dim)])
        return _reduced(site, op, site.typed(x), _axes(x, dim), keepdim)

    return translate


def _norm(site: Site, x: Any, ord: Any, dim: Any, keepdim: bool) -> str:
    require(ord in (1, 2), "a norm other than 1 or 2")
    return _reduced(
        site, ops.L1Norm if ord == 1 else ops.L2Norm, site.typed(x), _axes(x, dim), keepdim
    )


def _position(of_largest: bool) -> Translator:
    def translate(site: Site, x: Any, dim: int | None, keepdim: bool) -> str:
        site.require_elements([site.shape_of(x)[axis] for axis in _axes(x, dim)])
        name = site.rounded(x, like(x).dtype)  # Rounding makes ties, which the first one wins.
        if dim is not None:
            return site.emit(ops.Position(of_largest, dim, keepdim), name)
        flat = site.reshaped(name, [product(site.shape_of(x))])
        return site.reshaped(site.emit(ops.Position(of_largest, 0), flat), site.shape)

    return translate


def _extreme(op: type[ops.Reduce]) -> Translator:
    def translate(site: Site, x: Any, dim: Any = None, keepdim: bool = False) -> list[str]:
        parts = [_reduction(op)] if dim is None else [_reduction(op), _position(op is ops.Largest)]
        return [str(part(site, x, dim, keepdim)) for part in parts]

    return translate


def _any(site: Site, x: Any, dim: Any = None, keepdim: bool = False) -> str:
    require(dim != [] and site.dtype == "bool", "this form of any")
    # A sum has a value over no elements, which the largest has not.
    flags = site.cast(site.tensor(x, "bool"), "int32")
    return site.cast(_reduced(site, ops.Sum, flags, _axes(x, dim), keepdim), "bool")


def _var_mean(site: Site, x: Any, dim: Any, correction: Any, keepdim: bool) -> list[str]:
    axes, name = _axes(x, dim), site.typed(x)
    mean = _reduced(site, ops.Mean, name, axes, True)
    squares = _reduced(site, ops.SumOfSquares, site.emit(Sub(), name, mean), axes, keepdim)
    count = product(site.shape_of(x)[axis] for axis in axes)
    lost = 1 if correction is None else site.number(correction)
    require(lost in (0, 1), "a correction other than 0 or 1")
    divisor = site.cast(site.reshaped(site.sizes([greatest(count - int(lost), 0)]), []), site.dtype)
    return [site.emit(Div(), squares, divisor), site.reshaped(mean, site.shape)]


def _or_all(site: Site, given: Any, value: int, shape: Any) -> str:
    """An optional scale or shift."""
    if given is not None:
        return site.typed(given)
    return site.constant(np.full(fixed(shape), value, site.dtype))


def _layer_norm(
    site: Site, x: Any, normalized_shape: Any, weight: Any, bias: Any, eps: float
) -> str:
    rank = len(normalized_shape)
    operands = site.typed(x), _or_all(site, weight, 1, [1]), site.typed(bias)
    return site.emit(norms.LayerNorm(-rank, site.number(eps)), *operands)


def _native_group_norm(
    site: Site, x: Any, weight: Any, bias: Any, N: Any, C: Any, HxW: Any, group: int, eps: float
) -> str:
    told = [site.values.extent(size) for size in (N, C, HxW)]
    require(told == [*site.shape[:2], product(site.shape[2:])], "sizes other than its operand's")
    return _group_norm(site, x, weight, bias, group, eps)


def _group_norm(site: Site, x: Any, weight: Any, bias: Any, group: int, eps: float) -> str:
    channels = site.shape[1:2]
    operands = site.typed(x), _or_all(site, weight, 1, channels), _or_all(site, bias, 0, channels)
    return site.emit(norms.GroupNorm(group, site.number(eps)), *operands)


def _batch_norm(
    site: Site,
    x: Any,
    weight: Any,
    bias: Any,
    running_mean: Any,
    running_var: Any,
    eps: float,
) -> str:
    channels = site.shape[1:2]
    affine = _or_all(site, weight, 1, channels), _or_all(site, bias, 0, channels)
    statistics = site.typed(running_mean), site.typed(running_var)
    return site.emit(norms.BatchNorm(site.number(eps)), site.typed(x), *affine, *statistics)


def _instance_norm(site: Site, x: Any, weight: Any, bias: Any, training: bool, eps: float) -> str:
    """PyTorch makes it a batch norm that learns its statistics from a batch of one."""
    require(site.shape[0] == 1 and training, "batch norm in training")
    return _group_norm(site, x, weight, bias, fixed(site.shape[1:2])[0], eps)


OPERATORS: dict[str, Translator] = {
    "_log_softmax": lambda site, x, dim: site.emit(norms.LogSoftmax(dim), site.typed(x)),
    "_native_batch_norm_legit": _instance_norm,
    "_native_batch_norm_legit_no_training": _batch_norm,
    "_safe_softmax": lambda site, x, dim: site.emit(norms.Softmax(dim, masked=True), site.typed(x)),
    "_softmax": lambda site, x, dim: site.emit(norms.Softmax(dim), site.typed(x)),
    "amax": _reduction(ops.Largest),
    "amin": _reduction(ops.Smallest),
    "any": _any,
    "argmax": _position(of_largest=True),
    "argmin": _position(of_largest=False),
    "cumprod": lambda site, x, dim: site.emit(
        CumulativeProduct(), site.typed(x), site.sizes([dim])
    ),
    "cumsum": lambda site, x, dim: site.emit(CumulativeSum(), site.typed(x), site.sizes([dim])),
    "linalg_vector_norm": _norm,
    "max": _extreme(ops.Largest),
    "mean": _reduction(ops.Mean),
    "min": _extreme(ops.Smallest),
    "native_group_norm": _native_group_norm,
    "native_layer_norm": _layer_norm,
    "sum": _reduction(ops.Sum),
    "var": _var_mean,
    "var_mean": _var_mean,
}
