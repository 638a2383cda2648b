"""Convolutions and pools."""

from __future__ import annotations

from collections.abc import Sequence

from tuner.frontends.onnx.node import Call, Converter
from tuner.graph.data import as_view
from tuner.graph.errors import ModelError
from tuner.graph.ops import precision, windows
from tuner.graph.ops.precision import Tensor
from tuner.graph.ops.quantized import Quantized
from tuner.graph.sizes import fixed
from tuner.graph.view import View


def _windows(call: Call, x: View, kernel: Sequence[int]) -> list[windows.Window]:
    rank = len(kernel)
    if x.ndim != rank + 2 or not 1 <= rank <= 3:
        raise ModelError(f"a window of {rank} axes over {list(x.shape)} is not supported")
    strides, gaps = (call.attribute(name, [1] * rank) for name in ("strides", "dilations"))
    pads = call.attribute("pads", [0] * 2 * rank)
    call.only("kernel_shape", list(kernel))
    if _padding(call) == "VALID" and any(pads):
        raise ModelError("it has pads, though its auto_pad is VALID")
    if (len(strides), len(gaps), len(pads)) != (rank, rank, 2 * rank):
        raise ModelError(f"its strides, dilations or pads do not fit a window of {rank} axes")
    return list(map(windows.Window, kernel, strides, gaps, pads[:rank], pads[rank:]))


def _padding(call: Call) -> str:
    return str(call.only("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"))


def _sliding(call: Call, x: View, kernel: Sequence[int]) -> list[windows.Window]:
    given, padding = _windows(call, x, kernel), _padding(call)
    if not padding.startswith("SAME"):
        return given
    pairs = zip(given, x.shape[2:], strict=True)
    return [w.padded_by(w.same_padding(size), padding == "SAME_UPPER") for w, size in pairs]


def _values(x: Tensor) -> View:
    return x.values if isinstance(x, Quantized) else as_view(x)


def convolved(call: Call, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
    moves = _sliding(call, _values(x), fixed(_values(w).shape[2:]))
    groups = call.attribute("group", 1)
    return precision.conv(call.precision, call.assume, x, w, bias, moves, groups)


def _conv(call: Call) -> Tensor:
    call.only("output_padding", [0] * (len(call.shape(0)) - 2))
    return convolved(call, call.given(0), call.given(1), call.given(2) if call.has(2) else None)


def _conv_transpose(call: Call) -> Tensor:
    x, w, bias = call.given(0), call.given(1), call.given(2) if call.has(2) else None
    source = _values(x)
    moves = _windows(call, source, fixed(_values(w).shape[2:]))
    extras = list(call.attribute("output_padding", [0] * len(moves)))
    wanted = call.attribute("output_shape", None)
    for axis, window in enumerate(moves):
        if wanted or _padding(call).startswith("SAME"):
            total = extras[axis] + window.span - window.stride
            if wanted:
                total += fixed(source.shape[2:])[axis] * window.stride - wanted[axis - len(moves)]
            moves[axis] = window.padded_by(max(total, 0), _padding(call) == "SAME_UPPER")
            extras[axis] += max(-total, 0)
    groups = call.attribute("group", 1)
    return precision.conv_transpose(call.precision, call.assume, x, w, bias, moves, extras, groups)


def _pool(call: Call) -> View:
    x = call.view(0)
    call.ignore("storage_order")  # It is for the output of indices.
    moves, ceil = _sliding(call, x, call.attribute("kernel_shape")), call.attribute("ceil_mode", 0)
    if ceil and _padding(call) != "NOTSET":  # Then only a window that is alone may overhang.
        pairs = zip(moves, x.shape[2:], strict=True)
        moves, ceil = [windows.fitted(call.assume, w, size, ceil) for w, size in pairs], False
    return windows.pool(
        call.assume,
        x,
        moves,
        "max" if call.node.op == "MaxPool" else "average",
        ceil=ceil,
        count_padding=call.attribute("count_include_pad", 0),
    )


def _local_response_norm(call: Call) -> View:
    alpha, beta = call.attribute("alpha", 1e-4), call.attribute("beta", 0.75)
    size, bias = call.attribute("size"), call.attribute("bias", 1.0)
    return windows.local_response_norm(call.view(0), size, alpha, beta, bias)


OPERATORS: dict[str, Converter] = {
    "AveragePool": _pool,
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "LRN": _local_response_norm,
    "MaxPool": _pool,
}
