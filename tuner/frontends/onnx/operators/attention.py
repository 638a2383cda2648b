"""Attention and rotary embeddings: ONNX's own, and those that ONNX Runtime's tools write."""

from __future__ import annotations

import math
import operator

from registry.workload import ops, te
from registry.workload.scalar.dtypes import is_half
from registry.workload.scalar.index import Extent
from registry.workload.scalar.value import Value
from tuner.frontends.onnx.node import Call, Converter, dtype_code
from tuner.frontends.onnx.operators.products import multiplied
from tuner.graph.data import as_view
from tuner.graph.errors import ModelError
from tuner.graph.ops import attention, indexing
from tuner.graph.ops.pointwise import cast, pointwise
from tuner.graph.ops.precision import real
from tuner.graph.ops.quantized import Quantized
from tuner.graph.view import View, compute

_SWAP = [0, 2, 1, 3]


def in_heads(x: View, heads: Extent) -> View:
    """[batch, heads, length, depth]"""
    if x.ndim == 4:
        return x
    return x.reshape([*x.shape[:2], heads, x.shape[2] // heads]).transpose(_SWAP)


def merged(x: View) -> View:
    batch, heads, length, depth = x.shape
    return x.transpose(_SWAP).reshape([batch, length, heads * depth])


def cached(call: Call, position: int, new: View) -> View:
    """The keys or values after those of an optional input, in its type."""
    if not call.has(position):
        return new
    past = call.given(position)
    past = as_view(real(past) if isinstance(past, Quantized) else past)
    return as_view(indexing.concat(call.assume, [past, cast(new, past.dtype)], 2))


def attend(call: Call, q: View, k: View, v: View, mask: View | None, **options: object) -> View:
    k, v = (cast(x, "float32") if is_half(x.dtype) else x for x in (k, v))
    return attention.attention(q, k, v, mask, precision=call.precision, **options)  # type: ignore[arg-type]


def _over_all_keys(call: Call, keys: Extent) -> View:
    """The mask, which hides the keys beyond its end. Before opset 24, one column was broadcast."""
    mask = call.view(3)
    # A dynamic length is taken to be that of the keys, and a call that shows otherwise fixes it.
    width = mask.shape[-1] if mask.ndim else keys
    if not isinstance(width, int) or width == keys or (width == 1 and call.opset < 24):
        return mask
    call.assume.at_most(width, keys)
    pads = [*[(0, 0)] * (mask.ndim - 1), (0, keys - width)]
    hidden = False if mask.dtype == "bool" else -math.inf
    return indexing.padded(mask.simple(), pads, hidden, mask.order)


def _attention(call: Call) -> list[View]:
    if call.has(6):
        raise ModelError("a cache with padding (nonpad_kv_seqlen) is not supported")
    call.only("left_window_size", -1)
    call.only("right_window_size", -1)
    call.only(
        "softmax_precision",
        *map(dtype_code, ("float32", "float16", "bfloat16", call.view(0).dtype)),
    )
    names = "q_num_heads", "kv_num_heads", "kv_num_heads"
    call.ignore(*names)  # Operands of four axes show their heads.
    call.ignore("qk_matmul_output_mode")  # The output that it describes is refused.
    q, k, v = (
        x if (x := call.view(n)).ndim == 4 else in_heads(x, call.attribute(name))
        for n, name in enumerate(names)
    )
    k, v = cached(call, 4, k), cached(call, 5, v)
    result = attend(
        *(call, q, k, v, _over_all_keys(call, k.shape[2]) if call.has(3) else None),
        causal=call.attribute("is_causal", 0),
        scale=call.attribute("scale", None),
        cap=max(call.attribute("softcap", 0.0), 0.0),
        past=call.shape(4)[2] if call.has(4) else 0,
    )
    return [result if len(call.shape(0)) == 4 else merged(result), k, v]


def rotate(x: View, cos: View, sin: View, positions: View | None, **options: int) -> View:
    """`x` and the result are [batch, heads, length, depth]."""
    if positions is not None:
        cos, sin = (View.of(ops.take(t.tensor(), positions.tensor(), 0)) for t in (cos, sin))
    rotated, interleaved = options["rotated"], bool(options["interleaved"])
    turned = attention.rotary(
        x.transpose(_SWAP), cos, sin, rotated=rotated, interleaved=interleaved
    )
    return turned.transpose(_SWAP)


def _rotary_embedding(call: Call) -> View:
    x, is_standard = call.view(0), call.node.op == "RotaryEmbedding"
    cos, sin = (call.view(n + (not is_standard)) for n in (1, 2))
    place = 3 if is_standard else 1
    positions, rotated = (
        call.view(place) if call.has(place) else None,
        call.attribute("rotary_embedding_dim", 0),
    )
    if is_standard:
        call.ignore("num_heads")  # An operand of four axes shows its heads.
        heads = x.shape[1] if x.ndim == 4 else call.attribute("num_heads")
    else:
        call.only("scale", 1.0)
        call.only("is_packed_batching", 0)
        heads = call.attribute("num_heads", 0) or x.shape[-1] // (2 * cos.shape[1])
    split = in_heads(x, heads)
    if positions is not None and not is_standard and positions.shape in ((), (1,)):
        first = positions.reshape([])[[]]
        positions = compute([1, split.shape[2]], lambda at: first + at[1], "positions")
    interleaved = call.attribute("interleaved", 0)
    result = rotate(split, cos, sin, positions, rotated=rotated, interleaved=interleaved)
    return result if x.ndim == 4 else merged(result)


def parts(x: View, sizes: list[Extent]) -> list[View]:
    return [x.slice(x.ndim - 1, sum(sizes[:n]), size) for n, size in enumerate(sizes)]


def _key_mask(call: Call, position: int, keys: Extent) -> View | None:
    """What to add to the scores, from each row's length or from zeros where keys are padding."""
    hidden = call.attribute("mask_filter_value", -10000.0)
    if not call.has(position):
        return None
    given = call.view(position).simple()
    if given.ndim == 1 and given.shape[0] == call.shape(0)[0]:
        shown = compute([given.shape[0], keys], lambda at: at[1] < given[at[:1]], "shown")
    elif given.ndim in (2, 3):
        shown = pointwise(lambda on: on > 0, given, name="shown")
    else:
        raise ModelError(f"a mask of shape {list(given.shape)} is not supported")
    mask = pointwise(lambda on: te.where(on, te.cast(0, "float32"), hidden), shown, name="mask")
    return mask.reshape([mask.shape[0], *[1] * (4 - mask.ndim), *mask.shape[1:]])


def _sum(mask: View | None, more: View) -> View:
    return more if mask is None else pointwise(operator.add, mask, more, name="add")


def _masked(call: Call, q: View, k: View, v: View, key_mask: int, past: Extent = 0) -> View:
    length, keys = q.shape[2], k.shape[2]
    mask = _key_mask(call, key_mask, keys)
    if call.has(5):
        mask = _sum(mask, call.view(5))
    causal, scale = call.attribute("unidirectional", 0), call.attribute("scale", 0.0) or None
    if causal and past + length != keys:
        # ONNX Runtime starts the diagonal after the past, and hides nothing from the last query.
        def shown(at: list[Value]) -> Value:
            seen = (at[1] <= at[0] + past) | (at[0] == length - 1)
            return te.where(seen, te.cast(0, "float32"), -math.inf)

        mask, causal = _sum(mask, compute([length, keys], shown, "causal")), False
    return merged(attend(call, q, k, v, mask, causal=causal, scale=scale, past=past))


def _multi_head_attention(call: Call) -> list[View]:
    if not (call.has(1) and call.has(2)) or call.has(8) or call.has(9):
        raise ModelError("packed inputs, and a cache of fixed length, are not supported")
    given = [call.view(n) for n in range(3)]
    if call.has(3):
        heads = call.attribute("num_heads")
        widths = [x.shape[-1] * (heads if x.ndim == 4 else 1) for x in given]
        pairs = zip(given, parts(call.view(3), widths), strict=True)
        given = [x if x.ndim == 4 else pointwise(operator.add, x, b, name="add") for x, b in pairs]
    q, k, v = (in_heads(x, call.attribute("num_heads")) for x in given)
    k, v = cached(call, 6, k), cached(call, 7, v)
    return [_masked(call, q, k, v, 4, call.shape(6)[2] if call.has(6) else 0), k, v]


def _projected_attention(call: Call) -> View:
    if call.has(4):
        raise ModelError("a past is not supported")
    call.only("past_present_share_buffer", 0)
    call.only("do_rotary", 0)
    call.ignore("rotary_embedding_dim")
    x = as_view(real(multiplied(call, call.given(0), call.given(1), call.optional(2))))
    sizes = call.attribute("qkv_hidden_sizes", [x.shape[-1] // 3] * 3)
    q, k, v = (in_heads(part, call.attribute("num_heads")) for part in parts(x, sizes))
    return _masked(call, q, k, v, 3)


OPERATORS: dict[str, Converter] = {
    "Attention": _attention,
    "RotaryEmbedding": _rotary_embedding,
    "com.microsoft.Attention": _projected_attention,
    "com.microsoft.MultiHeadAttention": _multi_head_attention,
    "com.microsoft.RotaryEmbedding": _rotary_embedding,
}
