"""Scaled dot-product attention."""

from __future__ import annotations

import math
import numbers

from registry.errors import WorkloadError
from registry.workload import te
from registry.workload.ops.arguments import check_inner, check_tensors, shown
from registry.workload.ops.pointwise import as_float
from registry.workload.ops.reductions import masked_softmax, softmax
from registry.workload.scalar.value import Operand, Value
from registry.workload.tensor import Tensor, broadcast_shape, define, stretched


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    """As `scaled_dot_product_attention`, on [..., length, depth]. `k` and `v` may have fewer heads.

    `mask` is true where a key is seen, or is added to the scores. A query that sees none gives 0.
    """
    check_tensors("attention", q=q, k=k, v=v, **({} if mask is None else {"mask": mask}))
    group = _heads_per_key(q, k, v)
    if causal not in (True, False):
        raise WorkloadError(f"attention: causal must be True or False, not {causal!r}")
    if scale is None and isinstance(q.shape[-1], int):
        scale = max(q.shape[-1], 1) ** -0.5
    if not isinstance(scale, numbers.Real):
        raise WorkloadError("attention: scale must be a number, and a dynamic depth needs one")
    shape = (*q.shape[:-1], k.shape[-2])
    if mask is not None and broadcast_shape("attention's mask", mask.shape, shape) != shape:
        raise WorkloadError(f"attention: {shown(mask)} does not broadcast to {list(shape)}")
    d, j = te.reduce_axis(q.shape[-1], "d"), te.reduce_axis(k.shape[-2], "j")

    def shared(at: tuple[Value, ...]) -> tuple[Operand, ...]:
        return at[:-2] if group == 1 else (*at[:-3], at[-3] // group)

    def score(*at: Value) -> Value:
        value = as_float(products[at]) * scale
        if mask is not None:
            given = mask[stretched(mask.shape, at, shape)]
            value = te.where(given, value, -math.inf) if mask.dtype == "bool" else value + given
        return te.where(at[-1] <= at[-2], value, -math.inf) if causal else value

    products = define(
        shape, lambda *at: te.sum(q[*at[:-1], d] * k[*shared(at), at[-1], d], d), "products"
    )
    weights = (softmax if mask is None else masked_softmax)(define(shape, score, "scores"))
    return define(
        (*q.shape[:-1], v.shape[-1]),
        lambda *at: te.sum(weights[*at[:-1], j] * v[*shared(at), j, at[-1]], j),
        "attention",
    )


def _heads_per_key(q: Tensor, k: Tensor, v: Tensor) -> int:
    if not 2 <= len(q.shape) == len(k.shape) or k.shape[:-1] != v.shape[:-1]:
        raise WorkloadError(
            f"attention: {shown(q)}, {shown(k)} and {shown(v)} must each be [..., length, depth], "
            "with a value for each key"
        )
    check_inner("attention", q, k, q.shape[-1], k.shape[-1], "the last axis is the depth")
    if q.shape[:-2] == k.shape[:-2]:
        return 1
    heads, groups = q.shape[-3], k.shape[-3]
    fixed = isinstance(heads, int) and isinstance(groups, int) and heads * groups
    if not fixed or q.shape[:-3] != k.shape[:-3] or heads % groups:
        raise WorkloadError(
            f"attention: the leading axes of {shown(q)} and {shown(k)} must be equal, "
            "except that the heads of q may be a multiple of k's"
        )
    return int(heads // groups)  # type: ignore[arg-type]
