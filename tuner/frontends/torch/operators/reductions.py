"""Reductions along axes, and the normalisations that are made of them."""

from __future__ import annotations

from typing import Any

import numpy as np

from registry.workload.scalar.index import product
from tuner.frontends.onnx.node import Call
from tuner.frontends.torch.site import Site, Translator, like, require
from tuner.graph.operators import norms
from tuner.graph.sizes import fixed, greatest
from tuner.graph.view import View


def _axes(x: Any, dim: Any) -> list[int]:
    """None, or an empty list, is all of them."""
    rank = like(x).ndim
    given = [dim] if isinstance(dim, int) else dim or range(rank)
    return sorted(axis % rank for axis in given) if rank else []


def _reduced(site: Site, op: str, name: str, axes: list[int], keepdim: bool) -> str:
    return site.emit(op, name, site.sizes(axes), keepdims=int(keepdim))


def _reduction(op: str) -> Translator:
    def translate(site: Site, x: Any, dim: Any = None, keepdim: bool = False) -> str:
        if op in ("ReduceMax", "ReduceMin"):
            site.require_elements([site.shape_of(x)[axis] for axis in _axes(x, dim)])
        return _reduced(site, op, site.typed(x), _axes(x, dim), keepdim)

    return translate


def _norm(site: Site, x: Any, ord: Any, dim: Any, keepdim: bool) -> str:
    require(ord in (1, 2), "a norm other than 1 or 2")
    return _reduced(site, f"ReduceL{ord:.0f}", site.typed(x), _axes(x, dim), keepdim)


def _position(op: str) -> Translator:
    def translate(site: Site, x: Any, dim: int | None, keepdim: bool) -> str:
        site.require_elements([site.shape_of(x)[axis] for axis in _axes(x, dim)])
        name = site.rounded(x, like(x).dtype)  # Rounding makes ties, which the first one wins.
        if dim is not None:
            return site.emit(op, name, axis=dim, keepdims=int(keepdim))
        flat = site.reshaped(name, [product(site.shape_of(x))])
        return site.reshaped(site.emit(op, flat, axis=0), site.shape)

    return translate


def _extreme(kind: str) -> Translator:
    def translate(site: Site, x: Any, dim: Any = None, keepdim: bool = False) -> list[str]:
        values = str(_reduction(f"Reduce{kind}")(site, x, dim, keepdim))
        return (
            [values]
            if dim is None
            else [values, str(_position(f"Arg{kind}")(site, x, dim, keepdim))]
        )

    return translate


def _any(site: Site, x: Any, dim: Any = None, keepdim: bool = False) -> str:
    require(dim != [] and site.dtype == "bool", "this form of any")
    # A sum has a value over no elements, which the largest has not.
    flags = site.cast(site.tensor(x, "bool"), "int32")
    return site.cast(_reduced(site, "ReduceSum", flags, _axes(x, dim), keepdim), "bool")


def _var_mean(site: Site, x: Any, dim: Any, correction: Any, keepdim: bool) -> list[str]:
    axes, name = _axes(x, dim), site.typed(x)
    mean = _reduced(site, "ReduceMean", name, axes, True)
    squares = _reduced(site, "ReduceSumSquare", site.emit("Sub", name, mean), axes, keepdim)
    count = product(site.shape_of(x)[axis] for axis in axes)
    lost = 1 if correction is None else site.number(correction)
    require(lost in (0, 1), "a correction other than 0 or 1")
    divisor = site.cast(site.reshaped(site.sizes([greatest(count - int(lost), 0)]), []), site.dtype)
    return [site.emit("Div", squares, divisor), site.reshaped(mean, site.shape)]


def _softmax(op: str) -> Translator:
    return lambda site, x, dim: site.emit(op, site.typed(x), axis=dim)


def _safe_softmax(site: Site, x: Any, dim: int) -> str:
    def convert(call: Call) -> View:
        return norms.masked_softmax(call.view(0), dim % call.data(0).ndim)

    return site.emit("Softmax", site.typed(x), converter=convert)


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
    return site.emit("LayerNormalization", *operands, axis=-rank, epsilon=site.number(eps))


def _native_group_norm(
    site: Site, x: Any, weight: Any, bias: Any, N: Any, C: Any, HxW: Any, group: int, eps: float
) -> str:
    told = [site.values.extent(size) for size in (N, C, HxW)]
    require(told == [*site.shape[:2], product(site.shape[2:])], "sizes other than its operand's")
    return _group_norm(site, x, weight, bias, group, eps)


def _group_norm(site: Site, x: Any, weight: Any, bias: Any, group: int, eps: float) -> str:
    channels = site.shape[1:2]
    operands = site.typed(x), _or_all(site, weight, 1, channels), _or_all(site, bias, 0, channels)
    return site.emit("GroupNormalization", *operands, num_groups=group, epsilon=site.number(eps))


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
    return site.emit(
        "BatchNormalization", site.typed(x), *affine, *statistics, epsilon=site.number(eps)
    )


def _instance_norm(site: Site, x: Any, weight: Any, bias: Any, training: bool, eps: float) -> str:
    """PyTorch makes it a batch norm that learns its statistics from a batch of one."""
    require(site.shape[0] == 1 and training, "batch norm in training")
    return _group_norm(site, x, weight, bias, fixed(site.shape[1:2])[0], eps)


OPERATORS: dict[str, Translator] = {
    "_log_softmax": _softmax("LogSoftmax"),
    "_native_batch_norm_legit": _instance_norm,
    "_native_batch_norm_legit_no_training": _batch_norm,
    "_safe_softmax": _safe_softmax,
    "_softmax": _softmax("Softmax"),
    "amax": _reduction("ReduceMax"),
    "amin": _reduction("ReduceMin"),
    "any": _any,
    "argmax": _position("ArgMax"),
    "argmin": _position("ArgMin"),
    "cumsum": lambda site, x, dim: site.emit("CumSum", site.typed(x), site.sizes([dim])),
    "linalg_vector_norm": _norm,
    "max": _extreme("Max"),
    "mean": _reduction("ReduceMean"),
    "min": _extreme("Min"),
    "native_group_norm": _native_group_norm,
    "native_layer_norm": _layer_norm,
    "sum": _reduction("ReduceSum"),
    "var": lambda site, x, dim, correction, keepdim: _var_mean(site, x, dim, correction, keepdim)[
        0
    ],
    "var_mean": _var_mean,
}
