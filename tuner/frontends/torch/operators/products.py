"""Matrix products and attention.

PyTorch flattens the leading axes of a product and restores them afterwards. That is undone here,
so that a layer is the same workload as from an ONNX file.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from tuner.frontends.torch.site import Site, Translator, like, require
from tuner.graph.operators.attention import Attention
from tuner.graph.operators.elementwise import Add
from tuner.graph.operators.movement import SwapLastAxes
from tuner.graph.operators.products import ScaledSum
from tuner.graph.operators.weighted import MatMul

_VIEWS = (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default)


def _before_flattening(site: Site, x: Any, kept: int) -> Any:
    """The tensor of which `x` is a view with the same last axes, or else `x`."""
    source = x.args[0] if x.target in _VIEWS else x
    alike = site.shape_of(source)[-kept:] == site.shape_of(x)[-kept:]
    return source if alike and like(source).ndim > like(x).ndim else x


def _flattened(site: Site, name: str, leading: list[Any]) -> str:
    shape = [*leading, *site.shape[1:]]
    if len(shape) == len(site.shape):
        return name
    site.values.unflattened[site.node] = name, shape
    return site.reshaped(name, site.shape)


def _mm(site: Site, x: Any, mat2: Any, bias: Any = None, alpha: Any = 1, beta: Any = 1) -> str:
    product, factors = MatMul(site.precision), (site.number(alpha), site.number(beta))
    plain = factors == (1, 1) and (bias is None or like(bias).ndim <= 1)
    if plain and (source := _before_flattening(site, x, 1)) is not x:
        name = site.emit(product, site.typed(source), site.typed(mat2))
        name = name if bias is None else site.emit(Add(), name, site.typed(bias))
        return _flattened(site, name, site.shape_of(source)[:-1])
    if mat2.target is torch.ops.aten.permute.default and list(mat2.args[1]) == [1, 0]:
        operands = site.typed(x), site.emit(SwapLastAxes(), site.typed(mat2.args[0]))
    else:
        operands = site.typed(x), site.typed(mat2)
    if factors == (1, 1):
        return site.emit(product, *operands, site.typed(bias))
    return site.emit(ScaledSum(*factors), site.emit(product, *operands), site.typed(bias))


def _addmm(site: Site, x: Any, mat1: Any, mat2: Any, beta: Any, alpha: Any) -> str:
    return _mm(site, mat1, mat2, x, alpha, beta)


def _bmm(site: Site, x: Any, mat2: Any) -> str:
    a, b = (_before_flattening(site, each, 2) for each in (x, mat2))
    if site.shape_of(a)[:-2] != site.shape_of(b)[:-2]:
        a, b = x, mat2
    name = site.emit(MatMul(site.precision), site.typed(a), site.typed(b))
    return _flattened(site, name, site.shape_of(a)[:-2])


def _attention(
    site: Site,
    query: fx.Node,
    key: fx.Node,
    value: fx.Node,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    attn_mask: Any = None,
    attn_bias: Any = None,
) -> str:
    require(not dropout_p, "dropout")
    mask, factor = attn_bias if attn_mask is None else attn_mask, site.number(scale)
    # Libraries differ on where the diagonal of an oblong starts, but not PyTorch's own for CPUs.
    square = site.shape_of(query)[2] == site.shape_of(key)[2]
    require(not is_causal or square or not like(query).is_cuda, "causal attention to more keys")
    attention = Attention(causal=is_causal, scale=factor, precision=site.precision)
    return site.emit(attention, *map(site.tensor, (query, key, value, mask)))


_ATTENTION = (
    "flash_attention_for_cpu",
    "flash_attention",
    "efficient_attention",
    "cudnn_attention",
)

OPERATORS: dict[str, Translator] = {
    **{f"_scaled_dot_product_{name}": _attention for name in _ATTENTION},
    "addmm": _addmm,
    "bmm": _bmm,
    "mm": _mm,
}
