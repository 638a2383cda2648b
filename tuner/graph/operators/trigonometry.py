"""Sines and cosines as polynomials, since `te` has neither, and the rotations that use them."""

from __future__ import annotations

import math

from registry.workload import ops, te
from registry.workload.value import Value
from tuner.graph.node import Call, Converter
from tuner.graph.operators.pointwise import pointwise
from tuner.graph.sizes import fixed
from tuner.graph.view import View, compute

# Terms of Taylor's series that reach each type's precision within a quarter turn.
_TERMS = {"float32": 7, "float64": 11}
# Pi in two parts. The first is short, so that its multiples are exact.
_PI_HIGH, _PI_LOW = 3.1415926218032837, 3.178650954705639e-08


def _sine(x: Value, lead: float) -> Value:
    """sin(x + lead × pi), in float64: the angles of late positions are many thousands."""
    angle = te.cast(x, "float64")
    halves = te.round(angle * (1 / math.pi) + lead)
    rest = angle - (halves - lead) * _PI_HIGH - (halves - lead) * _PI_LOW
    # Beyond 2^53 or so the rest is noise, which must not leave the range of the series.
    rest = te.minimum(te.maximum(rest, -math.pi / 2), math.pi / 2)
    series = te.cast(0, "float64")
    for n in reversed(range(_TERMS[x.dtype])):
        series = series * (rest * rest) + (-1) ** n / math.factorial(2 * n + 1)
    sign = 1 - 2 * (halves - te.floor(halves * 0.5) * 2)
    return te.cast(series * rest * sign, x.dtype)


def _rotary_embedding(call: Call) -> View:
    given = call.view(0)
    if given.ndim == 4:
        x = given.transpose([0, 2, 1, 3]).simple()
    else:
        heads = call.attribute("num_heads")
        x = given.reshape([*given.shape[:2], heads, given.shape[2] // heads]).simple()
    (depth,) = fixed(x.shape[3:])
    half = (call.attribute("rotary_embedding_dim", 0) or depth) // 2
    tables = [call.view(1), call.view(2)]
    if call.has(3):
        tables = [View.of(ops.take(t.tensor(), call.view(3).tensor(), 0)) for t in tables]
    cos, sin = (t.simple().expand([*x.shape[:2], half]) for t in tables)

    def element(at: list[Value]) -> Value:
        *row, i = at
        j = te.minimum(i, 2 * half - 1) if 2 * half < depth else i
        if call.attribute("interleaved", 0):
            pair, side = j // 2, j % 2
            other = pair * 2 + 1 - side
        else:
            pair, side, other = j % half, j // half, (j + half) % (2 * half)
        across = x[[*row, other]] * sin[[*row[:2], pair]]
        turned = x[at] * cos[[*row[:2], pair]] + te.where(side == 0, -across, across)
        return te.where(i < 2 * half, turned, x[at]) if 2 * half < depth else turned

    result = compute(x.shape, element, "rotary", x.order)
    return result.transpose([0, 2, 1, 3]) if given.ndim == 4 else result.reshape(given.shape)


OPERATORS: dict[str, Converter] = {
    "Cos": lambda call: pointwise(lambda x: _sine(x, 0.5), call.data(0), name="cos"),
    "RotaryEmbedding": _rotary_embedding,
    "Sin": lambda call: pointwise(lambda x: _sine(x, 0.0), call.data(0), name="sin"),
}
