"""Attention and rotary embeddings: ONNX's own, and those that ONNX Runtime's tools write."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from registry.errors import ModelError
from tuner.frontends.onnx.node import Call, Converter, dtype_code
from tuner.frontends.onnx.operators.fused import total
from tuner.graph.operators import (
    heads,
    movement,
    norms,
    weighted,
)
from tuner.graph.operators.attention import Attention, Until

# The places of GroupQueryAttention's inputs. That for values, or for keys, follows that for keys,
# or for queries.
_PAST, _LASTS, _TOTAL, _COS, _SIN, _POSITIONS, _BIAS, _SINK, _SCALE, _NORM = 3, *range(5, 13), 14
# For each `qk_matmul_output_mode`. The first is before the cap.
_SCORES: tuple[Until, ...] = ("scores", "scores", "masked", "weights")


def _in_heads(call: Call, given: Sequence[str], counts: Sequence[int | None]) -> list[str]:
    return [call.emit(heads.SplitHeads(n), x) for x, n in zip(given, counts, strict=True)]


def _cached(call: Call, position: int, new: str, starts: str = "") -> str:
    past = call.optional(position)
    return call.emit(heads.Append(), past, new, "", starts) if past else new


def _length(call: Call, position: int) -> str:
    """Of an optional cache."""
    return call.emit(movement.ShapeOf(2, 3), call.input(position)) if call.has(position) else ""


def _cap(call: Call) -> float:
    return max(float(call.attribute("softcap", 0.0)), 0.0)


def _attention(call: Call) -> list[str]:
    if call.has(6) and call.has(4):
        raise ModelError("it has both a past and a cache with padding (nonpad_kv_seqlen)")
    call.only("softmax_precision", *map(dtype_code, ("float32", "float16", "bfloat16")))
    counts = [call.attribute(f"{name}_num_heads", None) for name in ("q", "kv", "kv")]
    q, k, v = _in_heads(call, [*map(call.input, range(3))], counts)
    k, v = _cached(call, 4, k), _cached(call, 5, v)
    mask = call.optional(3) and call.emit(heads.PadMask(call.opset < 24), call.input(3), k)
    causal, scale = bool(call.attribute("is_causal", 0)), call.attribute("scale", None)
    sides = [call.attribute(f"{side}_window_size", -1) for side in ("left", "right")]
    if min(sides) < -1:
        raise ModelError(f"a window's size is -1 or more, not {min(sides)}")
    if call.has(6) or max(sides) >= 0:
        before, after = (None if size < 0 else size for size in sides)
        operands = q, k, _length(call, 4), call.optional(6)
        band = call.emit(heads.BandMask(before, 0 if causal else after), *operands)
        mask, causal = call.emit(heads.BothMasks(), mask, band) if mask else band, False

    def attended(until: Until, cap: float) -> str:
        return call.emit(
            Attention(causal, scale, cap, until=until), q, k, v, mask, _length(call, 4)
        )

    result = call.emit(heads.MergeHeads(), attended("result", _cap(call)), call.input(0))
    mode = call.only("qk_matmul_output_mode", 0, 1, 2, 3)
    wanted = any(call.node.outputs[3:])
    return [result, k, v, *([attended(_SCORES[mode], _cap(call) * (mode > 0))] if wanted else [])]


def _rotary_embedding(call: Call) -> str:
    is_standard = call.node.op == "RotaryEmbedding"
    if not is_standard:
        call.only("scale", 1.0)
        call.only("is_packed_batching", 0)
    rotary = heads.Rotary(
        call.attribute("rotary_embedding_dim", 0),
        bool(call.attribute("interleaved", 0)),
        call.attribute("num_heads", None),
        counts_on=not is_standard,
    )
    return call.emit(rotary, *map(call.optional, (0, 1, 2, 3) if is_standard else (0, 2, 3, 1)))


def _masked(call: Call, q: str, k: str, v: str, key_mask: int, past: str = "") -> str:
    keys = heads.KeyMask(call.attribute("mask_filter_value", -10000.0))
    mask = call.optional(key_mask) and call.emit(keys, call.input(key_mask), k)
    causal, scale = bool(call.attribute("unidirectional", 0)), call.attribute("scale", 0.0) or None
    attention = Attention(causal, scale, last_sees_all=causal)
    result = call.emit(attention, q, k, v, total(call, mask, call.optional(5)), past)
    return call.emit(heads.MergeHeads(), result)


def _multi_head_attention(call: Call) -> list[str]:
    if not (call.has(1) and call.has(2)) or call.has(8) or call.has(9):
        raise ModelError("packed inputs, and a cache of fixed length, are not supported")
    given, count = [*map(call.input, range(3))], call.attribute("num_heads")
    if call.has(3):
        given = call.emit_several(3, heads.AddBiases(count), *given, call.input(3))
    q, k, v = _in_heads(call, given, [count] * 3)
    k, v = _cached(call, 6, k), _cached(call, 7, v)
    return [_masked(call, q, k, v, 4, _length(call, 6)), k, v]


def _projected_attention(call: Call) -> str:
    if call.has(4):
        raise ModelError("a past is not supported")
    call.only("past_present_share_buffer", 0)
    call.only("do_rotary", 0)
    call.ignore("rotary_embedding_dim")
    x = call.emit(weighted.MatMul(), *map(call.optional, range(3)))
    sizes = call.attribute("qkv_hidden_sizes", None)
    parts = call.emit_several(
        3, movement.Split(-1, 3), x, call.constant(np.array(sizes)) if sizes else ""
    )
    q, k, v = _in_heads(call, parts, [call.attribute("num_heads")] * 3)
    return _masked(call, q, k, v, 3)


def _group_query_attention(call: Call) -> list[str]:
    if call.has(_SINK) or call.attribute("smooth_softmax", -1) > 0:
        raise ModelError("a smooth softmax, or a sink, is not supported")
    call.only("sliding_window_cache", 0)
    call.only("qk_output", 0)
    causal, window = call.only("causal", 1, 0), call.attribute("local_window_size", -1)
    if window != -1 and (window < 1 or not causal):
        raise ModelError(f"local_window_size={window} with causal={causal} is not supported")
    counts = tuple(call.attribute(name) for name in ("num_heads", "kv_num_heads", "kv_num_heads"))
    if call.has(1):
        given = [*map(call.input, range(3))]
    else:
        given = call.emit_several(3, movement.Split(-1, shares=counts), call.input(0))
    q, k, v = _in_heads(call, given, counts)
    past = call.emit(heads.KeysBefore(), q, k, call.optional(_PAST))
    lengths = call.input(_LASTS), call.input(_TOTAL)
    starts = call.emit(heads.RowStarts(may_differ=window == -1), *lengths, q, past)
    q, k = (_turned(call, _normalised(call, x, n), starts, past) for n, x in enumerate((q, k)))
    (present_k, k), (present_v, v) = _stored(call, k, 0, starts), _stored(call, v, 1, starts)
    mask = total(call, call.emit(heads.LengthMask(), lengths[0], k), call.optional(_BIAS))
    scale = call.attribute("scale", 0.0) or None
    result = call.emit(
        Attention(bool(causal), scale, _cap(call), max(window, 0)), q, k, v, mask, past
    )
    return [call.emit(heads.MergeHeads(), result), present_k, present_v]


def _normalised(call: Call, x: str, which: int) -> str:
    """Each head of the queries, or of the keys."""
    epsilon = call.attribute(f"{'qk'[which]}_norm_epsilon", call.attribute("qk_norm_epsilon", 1e-6))
    if not (call.has(_NORM) or call.has(_NORM + 1)):
        return x
    return call.emit(norms.LayerNorm(3, epsilon, centre=False), x, call.input(_NORM + which))


def _turned(call: Call, x: str, starts: str, past: str) -> str:
    """By its rotary embedding."""
    rotary = heads.Rotary(None, bool(call.attribute("rotary_interleaved", 0)))
    if not call.attribute("do_rotary", 0):
        call.ignore(_COS, _SIN, _POSITIONS)
        return x
    places = call.emit(heads.Positions(), x, starts, past, call.optional(_POSITIONS))
    return call.emit(rotary, x, call.input(_COS), call.input(_SIN), places)


def _stored(call: Call, new: str, which: int, starts: str) -> Sequence[str]:
    """All the keys, or all the values: as the cache holds them, and as attention reads them."""
    call.only("kv_cache_bit_width", 8, 0)
    kind = call.only(f"{'kv'[which]}_quant_type", "NONE", "PER_TENSOR", "PER_CHANNEL")
    if kind == "NONE":
        return [_cached(call, _PAST + which, new, starts)] * 2
    operands = call.input(_PAST + which), new, call.input(_SCALE + which), starts
    return call.emit_several(2, heads.Append(kind == "PER_CHANNEL"), *operands)


CONVERTERS: dict[str, Converter] = {
    "Attention": _attention,
    "RotaryEmbedding": _rotary_embedding,
    "com.microsoft.Attention": _projected_attention,
    "com.microsoft.GroupQueryAttention": _group_query_attention,
    "com.microsoft.MultiHeadAttention": _multi_head_attention,
    "com.microsoft.RotaryEmbedding": _rotary_embedding,
}
