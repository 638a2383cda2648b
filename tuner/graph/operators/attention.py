"""Scaled dot-product attention."""

from __future__ import annotations

import math
import operator
from typing import Literal, TypeAlias

from registry.workload import te
from registry.workload.ops.attending import attention_weights, masked_scores, scaled
from registry.workload.scalar.index import Extent
from registry.workload.scalar.value import Value
from tuner.graph.data import as_view
from tuner.graph.operators import norms
from tuner.graph.operators.base import Numbers, Operator
from tuner.graph.operators.weighted import MatMul
from tuner.graph.pointwise import pointwise
from tuner.graph.quantized import real
from tuner.graph.sizes import fixed
from tuner.graph.view import View, compute

Until: TypeAlias = Literal["scores", "masked", "weights", "result"]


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
    until: Until = "result",
) -> View:
    """Operands and result are [batch, heads, length, depth]. `cap` bounds the scores softly.

    If `causal`, the first query comes after `past` keys, and each sees at most `window` of them.
    `until` may ask for an earlier value, which has the keys in the place of the depth.
    """

    def multiplied(a: View, b: View, *narrow: str) -> View:
        return as_view(real(MatMul(precision if precision in narrow else None).define(a, b)))

    batch, heads, length, depth = q.shape
    groups = k.shape[1]
    # Heads that share their keys get an axis of their own, along which the keys are broadcast.
    outer = [batch, heads] if groups == heads else [batch, groups, heads // groups]
    if groups != heads:
        q = q.reshape([*outer, length, depth])
        k, v = (x.reshape([batch, groups, 1, *x.shape[2:]]) for x in (k, v))

    scale = fixed([depth])[0] ** -0.5 if scale is None else scale
    products = multiplied(
        q, k.transpose([*range(len(outer)), k.ndim - 1, k.ndim - 2]), "bfloat16", "int16"
    )
    scores = scaled(norms.VIEWS, products, scale, cap)
    if mask is not None:
        if mask.dtype == "bool":  # Made into numbers by a layer of its own.
            zero = te.cast(0, q.dtype)
            mask = pointwise(lambda on: te.where(on, zero, -math.inf), mask, name="mask")
        mask = mask.expand([batch, heads, *scores.shape[-2:]]).reshape(scores.shape)
    masked = masked_scores(norms.VIEWS, scores, mask, causal, past, window)
    weights = attention_weights(norms.VIEWS, masked, scores.ndim - 1, mask is not None)
    earlier = {"scores": scores, "masked": masked, "weights": weights}
    value = multiplied(weights, v, "bfloat16") if until == "result" else earlier[until]
    return value.reshape([batch, heads, length, value.shape[-1]])


class Attention(Operator):
    """Its settings are those of `attention`. With `last_sees_all`, a causal mask whose diagonal
    stops short of the last key hides nothing from the last query, as in ONNX Runtime."""

    causal: bool = False
    scale: float | None = None
    cap: float = 0.0
    window: int = 0
    last_sees_all: bool = False
    precision: str | None = None
    until: Until = "result"

    def define(
        self, q: View, k: View, v: View, mask: View | None = None, earlier: Numbers | None = None
    ) -> View:
        (past,), causal, length, keys = earlier or [0], self.causal, q.shape[2], k.shape[2]
        if causal and self.last_sees_all and past + length != keys:

            def shown(at: list[Value]) -> Value:
                seen = (at[1] <= at[0] + past) | (at[0] == length - 1)
                return te.where(seen, te.cast(0, "float32"), -math.inf)

            own, causal = compute([length, keys], shown, "causal"), False
            mask = own if mask is None else pointwise(operator.add, mask, own, name="add")
        return attention(
            *(q, k, v, mask),
            causal=causal,
            scale=self.scale,
            cap=self.cap,
            past=past,
            window=self.window,
            precision=self.precision,
            until=self.until,
        )
