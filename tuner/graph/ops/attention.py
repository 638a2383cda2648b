"""Attention, and rotary position embeddings."""

from __future__ import annotations

import math

from registry.workload import te
from registry.workload.ops.attending import attention_weights, scaled
from registry.workload.scalar.index import Extent
from registry.workload.scalar.value import Value
from tuner.graph.data import as_view
from tuner.graph.ops import norms
from tuner.graph.ops.pointwise import pointwise
from tuner.graph.ops.precision import matmul, real
from tuner.graph.sizes import fixed
from tuner.graph.view import View, compute


def attention(
    q: View,
    k: View,
    v: View,
    mask: View | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    cap: float = 0.0,
    past: Extent = 0,
    window: int = 0,
    precision: str | None = None,
) -> View:
    """Operands and result are [batch, heads, length, depth]. `cap` bounds the scores softly.

    If `causal`, the first query comes after `past` keys, and each sees at most `window` of them.
    """

    def multiplied(a: View, b: View) -> View:
        return as_view(real(matmul(precision if precision == "bfloat16" else None, a, b)))

    batch, heads, length, depth = q.shape
    groups = k.shape[1]
    # Heads that share their keys get an axis of their own, along which the keys are broadcast.
    outer = [batch, heads] if groups == heads else [batch, groups, heads // groups]
    if groups != heads:
        q = q.reshape([*outer, length, depth])
        k, v = (x.reshape([batch, groups, 1, *x.shape[2:]]) for x in (k, v))

    scale = fixed([depth])[0] ** -0.5 if scale is None else scale
    products = multiplied(q, k.transpose([*range(len(outer)), k.ndim - 1, k.ndim - 2]))
    scores = scaled(norms.VIEWS, products, scale, cap)
    if mask is not None:
        if mask.dtype == "bool":  # Made into numbers by a layer of its own.
            zero = te.cast(0, q.dtype)
            mask = pointwise(lambda on: te.where(on, zero, -math.inf), mask, name="mask")
        mask = mask.expand([batch, heads, *scores.shape[-2:]]).reshape(scores.shape)
    weights = attention_weights(norms.VIEWS, scores, scores.ndim - 1, mask, causal, past, window)
    return multiplied(weights, v).reshape([batch, heads, length, v.shape[-1]])


def rotary(x: View, cos: View, sin: View, *, rotated: int = 0, interleaved: bool = False) -> View:
    """`x` is [batch, length, heads, depth], and `rotated` of its depth turns, by default all."""
    x, (depth,) = x.simple(), fixed(x.shape[3:])
    half = (rotated or depth) // 2
    cos, sin = (t.simple().expand([*x.shape[:2], half]) for t in (cos, sin))

    def element(at: list[Value]) -> Value:
        *row, i = at
        j = te.minimum(i, 2 * half - 1) if 2 * half < depth else i
        if interleaved:
            pair, side = j // 2, j % 2
            other = pair * 2 + 1 - side
        else:
            pair, side, other = j % half, j // half, (j + half) % (2 * half)
        across = x[[*row, other]] * sin[[*row[:2], pair]]
        turned = x[at] * cos[[*row[:2], pair]] + te.where(side == 0, -across, across)
        return te.where(i < 2 * half, turned, x[at]) if 2 * half < depth else turned

    return compute(x.shape, element, "rotary", x.order)
