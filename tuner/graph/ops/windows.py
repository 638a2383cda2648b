"""Convolutions and pools. Their axes are [batch, channels, ...], stored with the channels last."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Literal, NamedTuple

from registry.workload import Tensor, ops, te
from registry.workload.scalar.dtypes import limits
from registry.workload.scalar.index import Extent, as_extent, ceil_div
from registry.workload.scalar.value import Operand, Value, as_value
from tuner.graph.data import Data
from tuner.graph.graph import Assumptions
from tuner.graph.ops import indexing, movement
from tuner.graph.ops.pointwise import pointwise
from tuner.graph.sizes import fixed
from tuner.graph.view import View, compute, inverse

_CONVOLUTIONS = (ops.conv1d, ops.conv2d, ops.conv3d)


class Window(NamedTuple):
    """How a window moves along one axis."""

    taps: int
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    def padded_by(self, total: int, more_after: bool = True) -> Window:
        before = total // 2 if more_after else total - total // 2
        return self._replace(before=before, after=total - before)

    def same_padding(self, size: Extent) -> int:
        """How much padding gives the window `size / stride` places, rounded up."""
        rest = 0 if self.stride == 1 else fixed([size])[0] % self.stride
        return max(self.span - (rest or self.stride), 0)


def fitted(assume: Assumptions, window: Window, size: Extent, ceil: bool = False) -> Window:
    room = size + window.before + window.after
    if ceil and isinstance(room, int) and max(window.span - window.stride, 0) < room < window.span:
        # A single window may overhang, and its taps beyond the padding meet nothing.
        window = window._replace(taps=(room - 1) // window.dilation + 1, stride=room)
    assume.at_most(window.span, room)
    return window


def _channels_last(x: View) -> list[int]:
    return [0, *range(2, x.ndim), 1]


def _with_bias(result: Tensor, bias: Data | None) -> View:
    view = View.of(result)
    return plus_bias(view.transpose(inverse(_channels_last(view))), bias)


def plus_bias(x: View, bias: Data | None) -> View:
    if bias is None:
        return x
    return pointwise(operator.add, x, movement.by_channel(bias, x.ndim), name="add")


def conv(
    assume: Assumptions,
    x: View,
    w: View,
    bias: Data | None,
    windows: Sequence[Window],
    groups: int = 1,
) -> View:
    """`w` is [outputs, channels / groups, ...]."""
    x = assume.sized(x, 1, w.shape[1] * groups)
    for window, size in zip(windows, x.shape[2:], strict=True):
        fitted(assume, window, size)
    result = _CONVOLUTIONS[len(windows) - 1](
        x.transpose(_channels_last(x)).tensor(),
        w.tensor(),
        stride=[window.stride for window in windows],
        padding=[(window.before, window.after) for window in windows],
        dilation=[window.dilation for window in windows],
        groups=groups,
        layout="NHWC",
    )
    return _with_bias(result, bias)


def conv_transpose(
    assume: Assumptions,
    x: View,
    w: View,
    bias: Data | None,
    windows: Sequence[Window],
    extras: Sequence[int],
    groups: int = 1,
) -> View:
    """`w` is [channels, outputs / groups, ...]. `extras` lengthen the result at each axis's end."""
    x, rank = assume.sized(x, 1, w.shape[0]), x.ndim
    if rank > 4 or groups > 1 or any(window.dilation > 1 for window in windows):
        return _with_bias(_spread_and_convolved(x, w, windows, extras, groups), bias)
    if rank == 3:
        x, w = (t.reshape([*t.shape[:2], 1, t.shape[2]]) for t in (x, w))
        windows, extras = [Window(1), *windows], [0, *extras]
    result = ops.conv2d_transpose(
        x.transpose(_channels_last(x)).tensor(),
        w.tensor(),
        stride=[window.stride for window in windows],
        padding=[(window.before, window.after) for window in windows],
        output_padding=extras,
        layout="NHWC",
    )
    y = _with_bias(result, bias)
    return y.reshape([*y.shape[:2], *y.shape[2 - rank :]])


def _spread_and_convolved(
    x: View, w: View, windows: Sequence[Window], extras: Sequence[int], groups: int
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


def pool(
    assume: Assumptions,
    x: View,
    windows: Sequence[Window],
    kind: Literal["max", "average"],
    *,
    ceil: bool = False,
    count_padding: bool = False,
) -> View:
    """With `ceil`, the last window may overhang the padding."""
    order = _channels_last(x)
    x = x.transpose(order).simple().transpose(inverse(order))
    windows = [fitted(assume, w, size, ceil) for w, size in zip(windows, x.shape[2:], strict=True)]
    positions = (_positions(w, size, ceil) for w, size in zip(windows, x.shape[2:], strict=True))
    counts, overhangs = zip(*positions, strict=True)
    is_max = kind == "max"
    pads = [(w.before, w.after + more) for w, more in zip(windows, overhangs, strict=True)]
    source = indexing.padded(x, [(0, 0), (0, 0), *pads], limits(x.dtype)[0] if is_max else 0, order)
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
            with_pads = count_padding or not (w.before or w.after)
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


def _positions(window: Window, size: Extent, ceil: bool) -> tuple[Extent, int]:
    """How many places a pool's window takes, and how far the last may overhang the padding."""
    room = size + window.before + window.after - window.span
    if not ceil:
        return as_extent(room // window.stride + 1), 0
    # The last window must start before the padding at the end.
    reach = min(window.stride - 1, window.span - 1 - window.after)
    count = as_extent(ceil_div(room + reach + 1, window.stride))
    overhang = (count - 1) * window.stride - room
    return count, max(overhang if isinstance(overhang, int) else reach, 0)


def local_response_norm(x: View, size: int, alpha: float, beta: float, bias: float) -> View:
    x, r = x.simple(), te.reduce_axis(size)
    pads = [((size - 1) // 2, size // 2) if axis == 1 else (0, 0) for axis in range(x.ndim)]
    source = indexing.padded(x, pads, 0, x.order)

    def squares(at: list[Value]) -> Value:
        return te.sum(source[[at[0], at[1] + r, *at[2:]]] ** 2, r)

    def element(value: Value, total: Value) -> Value:
        return value * te.exp(te.log(total * (alpha / size) + bias) * -beta)

    return pointwise(element, x, compute(x.shape, squares, "pool", x.order), name="lrn")
