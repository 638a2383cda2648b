"""ONNX Runtime's `GroupQueryAttention`: a decoder's attention, from its norms to its cache."""

from __future__ import annotations

import math
import operator

from registry.workload import te
from registry.workload.scalar.dtypes import is_float
from registry.workload.scalar.index import Extent
from registry.workload.scalar.value import Value, as_value
from tuner.frontends.onnx.node import Call, Converter
from tuner.frontends.onnx.operators.attention import attend, cached, in_heads, merged, parts, rotate
from tuner.graph.errors import ModelError
from tuner.graph.ops import norms
from tuner.graph.ops.pointwise import pointwise
from tuner.graph.ops.quantized import Quantized, dequantize, quantize
from tuner.graph.sizes import agree, fixed
from tuner.graph.view import View, compute

# The places of its inputs. The one for values, or for keys, follows that for keys, or for queries.
_PAST, _LASTS, _TOTAL, _COS, _SIN, _POSITIONS, _BIAS, _SINK, _SCALE, _NORM = 3, *range(5, 13), 14


def _group_query_attention(call: Call) -> list[View]:
    if call.has(_SINK) or call.attribute("smooth_softmax", -1) > 0:
        raise ModelError("a smooth softmax, or a sink, is not supported")
    call.only("sliding_window_cache", 0)
    call.only("qk_output", 0)
    call.ignore(_TOTAL)  # It is the greatest of the rows' lengths, which the mask checks.
    causal, window = call.only("causal", 1, 0), call.attribute("local_window_size", -1)
    if window != -1 and (window < 1 or not causal):
        raise ModelError(f"local_window_size={window} with causal={causal} is not supported")
    counts = [call.attribute(name) for name in ("num_heads", "kv_num_heads", "kv_num_heads")]
    if call.has(1):
        given = [call.view(n) for n in range(3)]
    else:
        given = parts(x := call.view(0), [x.shape[-1] // sum(counts) * n for n in counts])
    q, k, v = map(in_heads, given, counts)
    if k.shape[2] != 0:  # A layer that shares another's cache brings no keys.
        agree(q.shape[2], k.shape[2], "the lengths of its queries and keys")
    keys = k.shape[2] + (call.shape(_PAST)[2] if call.has(_PAST) else 0)
    past = keys - q.shape[2]
    call.assume.at_most(0, past)
    q, k = (_turned(call, _normalised(call, x, n), past) for n, x in enumerate((q, k)))
    (k, present_k), (v, present_v) = _stored(call, k, 0), _stored(call, v, 1)
    mask = _padding(call, q, keys, past)
    result = attend(
        *(call, q, k, v),
        pointwise(operator.add, mask, call.view(_BIAS), name="add") if call.has(_BIAS) else mask,
        causal=causal,
        scale=call.attribute("scale", 0.0) or None,
        cap=max(call.attribute("softcap", 0.0), 0.0),
        past=past,
        window=max(window, 0),
    )
    return [merged(result), present_k, present_v]


def _normalised(call: Call, x: View, which: int) -> View:
    """Each head of the queries, or of the keys."""
    epsilon = call.attribute(f"{'qk'[which]}_norm_epsilon", call.attribute("qk_norm_epsilon", 1e-6))
    if not (call.has(_NORM) or call.has(_NORM + 1)):
        return x
    return norms.layer_norm(x, 3, call.data(_NORM + which), None, epsilon, centre=False)[0]


def _turned(call: Call, x: View, past: Extent) -> View:
    """By its rotary embedding."""
    interleaved, (batch, _, length, _) = call.attribute("rotary_interleaved", 0), x.shape
    if not call.attribute("do_rotary", 0) or length == 0:
        call.ignore(_COS, _SIN, _POSITIONS)
        return x
    if call.has(_POSITIONS):
        given = call.view(_POSITIONS).simple().expand([batch, length])

        # A first call counts on from the first position alone.
        def position(at: list[Value]) -> Value:
            return te.where(as_value(past) == 0, given[[0, 0]] + at[1], given[at])

        places = compute([batch, length], position, "positions")
    else:
        places = compute([1, length], lambda at: at[1] + past, "positions")
    cos, sin = call.view(_COS), call.view(_SIN)
    return rotate(x, cos, sin, places, rotated=2 * fixed(cos.shape[1:])[0], interleaved=interleaved)


def _stored(call: Call, new: View, which: int) -> tuple[View, View]:
    """All the keys, or all the values: as attention reads them, and as the cache holds them."""
    call.only("kv_cache_bit_width", 8, 0)
    kind = call.only(f"{'kv'[which]}_quant_type", "NONE", "PER_TENSOR", "PER_CHANNEL")
    dtype = str(call.dtypes[_PAST + which]) if call.has(_PAST + which) else new.dtype
    if not (is_float(dtype) if kind == "NONE" else dtype == "int8"):
        raise ModelError(f"a cache of {dtype} with the quantisation {kind} is not supported")
    if kind == "NONE":
        return (whole := cached(call, _PAST + which, new)), whole
    shape = [] if kind == "PER_TENSOR" else [1, new.shape[1], 1, new.shape[3]]
    scale = call.view(_SCALE + which).reshape(shape)
    whole = cached(call, _PAST + which, quantize(new, Quantized(new, scale), dtype))
    return dequantize(Quantized(whole, scale)), whole


def _padding(call: Call, q: View, keys: Extent, past: Extent) -> View:
    """What to add to the scores, so that the keys after each row's last are hidden."""
    batch = q.shape[0]
    lasts = call.view(_LASTS).reshape([batch]).simple()

    def shown(at: list[Value]) -> Value:
        # Only a first call may have padding. In a later one, this reads out of range, and says so.
        whole = (lasts[at[:1]] + 1 == keys) | (as_value(past) == 0)
        last = lasts.tensor()[te.where(whole, at[0], as_value(batch))]
        return te.where(at[3] <= last, te.cast(0, q.dtype), -math.inf)

    return compute([batch, 1, 1, keys], shown, "mask")


OPERATORS: dict[str, Converter] = {"com.microsoft.GroupQueryAttention": _group_query_attention}
