"""Convolutions and pools. They read and write with the channels last."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import NamedTuple

from registry.workload import Tensor, ops, te
from registry.workload.scalar.dtypes import limits
from registry.workload.scalar.index import Extent, as_extent, ceil_div
from registry.workload.scalar.value import Operand, Value, as_value
from tuner.frontends.onnx.node import Call, Converter
from tuner.frontends.onnx.operators.indexing import padded
from tuner.frontends.onnx.operators.pointwise import pointwise
from tuner.frontends.onnx.operators.reductions import by_channel
from tuner.graph.errors import ModelError
from tuner.graph.sizes import fixed
from tuner.graph.view import View, compute, inverse

_CONVOLUTIONS = (ops.conv1d, ops.conv2d, ops.conv3d)


class _Window(NamedTuple):
    """How a window moves along one axis."""

    taps: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1


def _windows(call: Call, x: View, kernel: Sequence[int]) -> list[_Window]:
    rank = len(kernel)
    if x.ndim != rank + 2 or not 1 <= rank <= 3:
        raise ModelError(f"a window of {rank} axes over {list(x.shape)} is not supported")
    strides, gaps = (call.attribute(name, [1] * rank) for name in ("strides", "dilations"))
    pads = call.attribute("pads", [0] * 2 * rank)
    return list(map(_Window, kernel, strides, gaps, pads[:rank], pads[rank:]))


def _padding(call: Call) -> str:
    return str(call.only("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"))


def _shared_out(call: Call, window: _Window, total: int) -> _Window:
    before = total // 2 if _padding(call) == "SAME_UPPER" else total - total // 2
    return window._replace(before=before, after=total - before)


def _sliding(call: Call, x: View, kernel: Sequence[int]) -> list[_Window]:
    windows = []
    for window, size in zip(_windows(call, x, kernel), x.shape[2:], strict=True):
        if _padding(call).startswith("SAME"):
            rest = 0 if window.stride == 1 else fixed([size])[0] % window.stride
            window = _shared_out(call, window, max(window.span - (rest or window.stride), 0))
        room = size + window.before + window.after
        least = max(window.span - window.stride, 0)
        if call.attribute("ceil_mode", 0) and isinstance(room, int) and least < room < window.span:
            # A single window may overhang, and its taps beyond the padding meet nothing.
            window = window._replace(taps=(room - 1) // window.dilation + 1, stride=room)
        call.require(window.span, room)
        windows.append(window)
    return windows


def _channels_last(x: View) -> list[int]:
    return [0, *range(2, x.ndim), 1]


def _with_bias(call: Call, result: Tensor) -> View:
    view = View.of(result)
    view = view.transpose(inverse(_channels_last(view)))
    if not call.has(2):
        return view
    return pointwise(operator.add, view, by_channel(call.data(2), view.ndim), name="add")


def _conv(call: Call) -> View:
    x, w = call.view(0), call.view(1)
    x = call.sized(x, 1, w.shape[1] * call.attribute("group", 1))
    windows = _sliding(call, x, fixed(w.shape[2:]))
    result = _CONVOLUTIONS[len(windows) - 1](
        x.transpose(_channels_last(x)).tensor(),
        w.tensor(),
        stride=[window.stride for window in windows],
        padding=[(window.before, window.after) for window in windows],
        dilation=[window.dilation for window in windows],
        groups=call.attribute("group", 1),
        layout="NHWC",
    )
    return _with_bias(call, result)


def _conv_transpose(call: Call) -> View:
    x, w = call.view(0), call.view(1)
    x = call.sized(x, 1, w.shape[0])
    windows = _windows(call, x, fixed(w.shape[2:]))
    extras = list(call.attribute("output_padding", [0] * len(windows)))
    wanted = call.attribute("output_shape", None)
    for axis, window in enumerate(windows):
        if wanted or _padding(call).startswith("SAME"):
            total = extras[axis] + window.span - window.stride
            if wanted:
                total += fixed(x.shape[2:])[axis] * window.stride - wanted[axis - len(windows)]
            windows[axis] = _shared_out(call, window, max(total, 0))
            extras[axis] += max(-total, 0)
    rank, groups = x.ndim, call.attribute("group", 1)
    if rank > 4 or groups > 1 or any(window.dilation > 1 for window in windows):
        return _with_bias(call, _spread_and_convolved(x, w, windows, extras, groups))
    if rank == 3:
        x, w = (t.reshape([*t.shape[:2], 1, t.shape[2]]) for t in (x, w))
        windows, extras = [_Window(1, 1, 1, 0, 0), *windows], [0, *extras]
    result = ops.conv2d_transpose(
        x.transpose(_channels_last(x)).tensor(),
        w.tensor(),
        stride=[window.stride for window in windows],
        padding=[(window.before, window.after) for window in windows],
        output_padding=extras,
        layout="NHWC",
    )
    y = _with_bias(call, result)
    return y.reshape([*y.shape[:2], *y.shape[2 - rank :]])


def _spread_and_convolved(
    x: View, w: View, windows: Sequence[_Window], extras: Sequence[int], groups: int
) -> Tensor:
    """Any transposed convolution: zeros go between the elements, and the kernel is mirrored."""
    x = x.simple()
    lengths = [
        as_extent((size - 1) * v.stride + 2 * v.span - 1 - v.before - v.after + extra)
        for size, v, extra in zip(x.shape[2:], windows, extras, strict=True)
    ]

    def element(at: list[Value]) -> Value:
        inside, places = as_value(True), []
        for i, v, size in zip(at[1:-1], windows, x.shape[2:], strict=True):
            i = i - (v.span - 1 - v.before)
            inside &= (i >= 0) & (i < size * v.stride) & (i % v.stride == 0)
            places.append(i // v.stride)
        return te.where(inside, x[[at[0], at[-1], *places]], te.cast(0, x.dtype))

    spread = compute([x.shape[0], *lengths, x.shape[1]], element, "dilate")
    ins, outs, *taps = fixed(w.shape)
    for axis, count in enumerate(taps, 2):
        w = w.slice(axis, count - 1, count, -1)
    w = w.reshape([groups, ins // groups, outs, *taps]).transpose([0, 2, 1, *range(3, w.ndim + 1)])
    return _CONVOLUTIONS[len(taps) - 1](
        spread.tensor(),
        w.reshape([groups * outs, ins // groups, *taps]).tensor(),
        dilation=[window.dilation for window in windows],
        groups=groups,
        layout="NHWC",
    )


def _pool(call: Call) -> View:
    x = call.view(0)
    order = _channels_last(x)
    x = x.transpose(order).simple().transpose(inverse(order))
    windows = _sliding(call, x, call.attribute("kernel_shape"))
    counts, overhangs = zip(
        *(_positions(call, w, size) for w, size in zip(windows, x.shape[2:], strict=True)),
        strict=True,
    )
    is_max = call.node.op == "MaxPool"
    pads = [(w.before, w.after + more) for w, more in zip(windows, overhangs, strict=True)]
    source = padded(x, [(0, 0), (0, 0), *pads], limits(x.dtype)[0] if is_max else 0, order)
    taps = [te.reduce_axis(window.taps, f"r{axis}") for axis, window in enumerate(windows)]

    def element(at: list[Value]) -> Value:
        places = [
            i * w.stride + r * w.dilation for i, w, r in zip(at[2:], windows, taps, strict=True)
        ]
        return (te.max if is_max else te.sum)(source[[*at[:2], *places]], taps)

    shape = [*x.shape[:2], *counts]
    pooled = compute(shape, element, "pool", order)
    if is_max:
        return pooled

    def average(at: list[Value]) -> Value:
        count: Operand = 1
        for i, w, size, more in zip(at[2:], windows, x.shape[2:], overhangs, strict=True):
            with_pads = call.attribute("count_include_pad", 0) or not (w.before or w.after)
            if with_pads and more == 0:
                count *= w.taps
                continue
            start, end = (
                (0, w.before + size + w.after) if with_pads else (w.before, w.before + size)
            )
            first = te.maximum(-((i * w.stride - start) // w.dilation), 0)
            count *= te.minimum((end - 1 - i * w.stride) // w.dilation + 1, w.taps) - first
        return pooled[at] / te.cast(count, x.dtype)

    return compute(shape, average, "average", order)


def _positions(call: Call, window: _Window, size: Extent) -> tuple[Extent, int]:
    """How many places a pool's window takes, and how far the last may overhang the padding."""
    room = size + window.before + window.after - window.span
    if not call.attribute("ceil_mode", 0) or _padding(call) != "NOTSET":
        return as_extent(room // window.stride + 1), 0
    # The last window must start before the padding at the end.
    reach = min(window.stride - 1, window.span - 1 - window.after)
    count = as_extent(ceil_div(room + reach + 1, window.stride))
    overhang = (count - 1) * window.stride - room
    return count, max(overhang if isinstance(overhang, int) else reach, 0)


def _local_response_norm(call: Call) -> View:
    x, size = call.view(0).simple(), call.attribute("size")
    alpha, beta = call.attribute("alpha", 1e-4), call.attribute("beta", 0.75)
    bias, r = call.attribute("bias", 1.0), te.reduce_axis(size)
    pads = [((size - 1) // 2, size // 2) if axis == 1 else (0, 0) for axis in range(x.ndim)]
    source = padded(x, pads, 0, x.order)

    def squares(at: list[Value]) -> Value:
        return te.sum(source[[at[0], at[1] + r, *at[2:]]] ** 2, r)

    def element(value: Value, total: Value) -> Value:
        return value * te.exp(te.log(total * (alpha / size) + bias) * -beta)

    return pointwise(element, x, compute(x.shape, squares, "pool", x.order), name="lrn")


OPERATORS: dict[str, Converter] = {
    "AveragePool": _pool,
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "LRN": _local_response_norm,
    "MaxPool": _pool,
}
