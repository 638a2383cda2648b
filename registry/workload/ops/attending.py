"""Scaled dot-product attention, as specs and models both compute it."""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Sequence

from registry.errors import WorkloadError
from registry.workload import te
from registry.workload.ops.arguments import check_inner, check_tensors, shown
from registry.workload.ops.builder import TENSORS, Builder, Rows, T
from registry.workload.ops.pointwise import as_float
from registry.workload.scalar.index import Extent
from registry.workload.scalar.value import Operand, Value
from registry.workload.tensor import Tensor, broadcast_shape, define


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

    products = define(
        shape, lambda *at: te.sum(q[*at[:-1], d] * k[*shared(at), at[-1], d], d), "products"
    )
    given = None if mask is None else Rows(mask)
    scores = masked_scores(TENSORS, scaled(TENSORS, Rows(products), scale), given, causal)
    weights = attention_weights(TENSORS, scores, len(shape) - 1, given is not None).tensor
    return define(
        (*q.shape[:-1], v.shape[-1]),
        lambda *at: te.sum(weights[*at[:-1], j] * v[*shared(at), j, at[-1]], j),
        "attention",
    )


def scaled(build: Builder[T], products: T, scale: float, cap: float = 0.0) -> T:
    """The scores, from the products of queries and keys. `cap` bounds them softly."""
    return build.pointwise(
        lambda x: te.tanh(x * (scale / cap)) * cap if cap else as_float(x) * scale,
        products,
        name="mul",
    )


def masked_scores(
    build: Builder[T], scores: T, mask: T | None, causal: bool, past: Extent = 0, window: int = 0
) -> T:
    """If `causal`, the first query follows `past` keys, and each sees at most `window` of them."""

    def masked(score: Value, given: Value) -> Value:
        return te.where(given, score, -math.inf) if given.dtype == "bool" else score + given

    def if_earlier(score: Value, at: Sequence[Value]) -> Value:
        seen = at[-1] <= at[-2] + past
        seen = seen & (at[-1] > at[-2] + past - window) if window else seen
        return te.where(seen, score, -math.inf)

    if mask is not None:
        scores = build.pointwise(masked, scores, mask, name="add")
    return build.by_position(if_earlier, scores, "causal") if causal else scores


def attention_weights(build: Builder[T], scores: T, last_axis: int, has_mask: bool) -> T:
    """Only a mask can hide all keys from a query."""
    return (
        masked_softmax(build, scores, last_axis) if has_mask else build.softmax(scores, last_axis)
    )


def masked_softmax(build: Builder[T], x: T, axis: int) -> T:
    """A row in which everything is minus infinity gives zeros."""

    def shift_of(top: Value) -> Value:
        return te.cast(te.where(top == -math.inf, 0, top), top.dtype)

    def scale_of(total: Value) -> Value:
        return te.cast(te.where(total == 0, 0, 1 / total), total.dtype)

    shift = build.pointwise(shift_of, build.largest(x, [axis]), name="shift")
    powers = build.pointwise(lambda v, by: te.exp(v - by), x, shift, name="exp")
    scale = build.pointwise(scale_of, build.total(powers, [axis]), name="scale")
    return build.pointwise(operator.mul, powers, scale, name="softmax")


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
