"""Convolutions and pools. Their axes are [batch, channels, ...], stored with the channels last."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from registry.errors import ModelError
from registry.workload import Tensor, ops, te
from registry.workload.scalar.dtypes import limits
from registry.workload.scalar.index import Extent, as_extent, ceil_div, product
from registry.workload.scalar.value import Operand, Value, as_value
from tuner.graph import assume
from tuner.graph.data import (
    Data,
    by_channel,
    sized,
)
from tuner.graph.operators import indexing
from tuner.graph.operators.base import Operator
from tuner.graph.pointwise import pointwise
from tuner.graph.quantized import Quantized
from tuner.graph.sizes import Shape, fixed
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


@dataclass(frozen=True)
class Sliding:
    """How a window moves along all axes. `pads` has those before each axis, and then those after.

    With `automatic` padding, "after" and "before" pad so that the result has `size / stride`
    places, and say on which side an odd one goes.
    """

    kernel: tuple[int, ...] | None = None
    strides: tuple[int, ...] | None = None
    dilations: tuple[int, ...] | None = None
    pads: tuple[int, ...] | None = None
    automatic: Literal["none", "after", "before"] | None = None

    def __repr__(self) -> str:
        return f"({', '.join(f'{name}={x!r}' for name, x in vars(self).items() if x)})"

    def as_given(self, shape: Shape, kernel: Sequence[int]) -> list[Window]:
        rank = len(kernel)
        if len(shape) != rank + 2 or not 1 <= rank <= 3:
            raise ModelError(f"a window of {rank} axes over {list(shape)} is not supported")
        if self.kernel not in (None, tuple(kernel)):
            raise ModelError(f"its kernel_shape is not that of its weight, {list(kernel)}")
        strides, gaps = self.strides or [1] * rank, self.dilations or [1] * rank
        pads = self.pads or [0] * 2 * rank
        if (len(strides), len(gaps), len(pads)) != (rank, rank, 2 * rank):
            raise ModelError(f"its strides, dilations or pads do not fit a window of {rank} axes")
        return list(map(Window, kernel, strides, gaps, pads[:rank], pads[rank:]))

    def over(self, shape: Shape, kernel: Sequence[int]) -> list[Window]:
        given = self.as_given(shape, kernel)
        if self.automatic in (None, "none"):
            return given
        pairs = zip(given, shape[2:], strict=True)
        return [w.padded_by(w.same_padding(size), self.automatic == "after") for w, size in pairs]


def fitted(window: Window, size: Extent, ceil: bool = False) -> Window:
    room = size + window.before + window.after
    if ceil and isinstance(room, int) and max(window.span - window.stride, 0) < room < window.span:
        # A single window may overhang, and its taps beyond the padding meet nothing.
        window = window._replace(taps=(room - 1) // window.dilation + 1, stride=room)
    assume.at_most(window.span, room)
    return window


def channels_last(x: View) -> list[int]:
    return [0, *range(2, x.ndim), 1]


def _with_bias(result: Tensor, bias: Data | None) -> View:
    view = View.of(result)
    return plus_bias(view.transpose(inverse(channels_last(view))), bias)


def plus_bias(x: View, bias: Data | None) -> View:
    if bias is None:
        return x
    return pointwise(operator.add, x, by_channel(bias, x.ndim), name="add")


def conv(
    x: View,
    w: View,
    bias: Data | None,
    windows: Sequence[Window],
    groups: int = 1,
) -> View:
    """`w` is [outputs, channels / groups, ...]."""
    x = sized(x, 1, w.shape[1] * groups)
    for window, size in zip(windows, x.shape[2:], strict=True):
        fitted(window, size)
    result = _CONVOLUTIONS[len(windows) - 1](
        x.transpose(channels_last(x)).tensor(),
        w.tensor(),
        stride=[window.stride for window in windows],
        padding=[(window.before, window.after) for window in windows],
        dilation=[window.dilation for window in windows],
        groups=groups,
        layout="NHWC",
    )
    return _with_bias(result, bias)


def conv_transpose(
    x: View,
    w: View,
    bias: Data | None,
    windows: Sequence[Window],
    extras: Sequence[int],
    groups: int = 1,
) -> View:
    """`w` is [channels, outputs / groups, ...]. `extras` lengthen the result at each axis's end."""
    x, rank = sized(x, 1, w.shape[0]), x.ndim
    if rank > 4 or groups > 1 or any(window.dilation > 1 for window in windows):
        return _with_bias(_spread_and_convolved(x, w, windows, extras, groups), bias)
    if rank == 3:
        x, w = (t.reshape([*t.shape[:2], 1, t.shape[2]]) for t in (x, w))
        windows, extras = [Window(1), *windows], [0, *extras]
    result = ops.conv2d_transpose(
        x.transpose(channels_last(x)).tensor(),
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


class Pool(Operator):
    """With `ceil`, the last window may overhang the padding."""

    kind: Literal["max", "average", "sum"]
    window: Sliding
    ceil: bool = False
    counts_padding: bool = False
    picks = True

    def commutes_with_scaling(self, x: Quantized) -> bool:
        rises = not isinstance(x.scale, View) and bool(x.scale > 0)
        return self.kind == "max" and x.is_bytes and rises

    def windows_over(self, x: View) -> list[Window]:
        pairs = zip(self.window.over(x.shape, self.window.kernel or ()), x.shape[2:], strict=True)
        return [fitted(window, size, self.ceil) for window, size in pairs]

    def define(self, x: View) -> View:
        # With automatic padding, only a window that is alone may overhang.
        ceil = self.ceil and not self.window.automatic
        return _pool(x, self.windows_over(x), self.kind, ceil, self.counts_padding)


class PlacesOfLargest(Pool):
    """Where in all of `x` each element of its max pool first lies. `by_columns` counts the places
    in an image with its first axis innermost."""

    by_columns: bool = False
    typed_by, picks = (None,), False

    def commutes_with_scaling(self, x: Quantized) -> bool:
        return False

    def define(self, x: View, pooled: View) -> View:  # type: ignore[override]
        x, pooled, windows = x.simple(), pooled.simple(), self.windows_over(x)
        taps = [te.reduce_axis(window.taps, f"r{axis}") for axis, window in enumerate(windows)]
        sizes, end = x.shape[2:], product(x.shape[2:])

        def first(at: list[Value]) -> Value:
            inside, flat, places = as_value(True), as_value(0), []
            for i, w, r, size in zip(at[2:], windows, taps, sizes, strict=True):
                places.append(place := i * w.stride + r * w.dilation - w.before)
                inside, flat = inside & (place >= 0) & (place < size), flat * size + place
            value = x[[*at[:2], *places]]
            found = te.where((value == pooled[at]) | (value != value), flat, end)
            return te.min(te.where(inside, found, end), taps)

        def element(at: list[Value]) -> Value:
            place = within[at]
            if self.by_columns:
                place = sum(
                    (
                        place // product(sizes[axis + 1 :]) % size * product(sizes[:axis])
                        for axis, size in enumerate(sizes)
                    ),
                    as_value(0),
                )
            return (at[0] * x.shape[1] + at[1]) * end + place

        within = compute(pooled.shape, first, "place", pooled.order)
        return compute(pooled.shape, element, "place", pooled.order)


def _pool(x: View, windows: Sequence[Window], kind: str, ceil: bool, count_padding: bool) -> View:
    order, is_max = channels_last(x), kind == "max"
    x = x.transpose(order).simple().transpose(inverse(order))
    found = (positions(w, size, ceil) for w, size in zip(windows, x.shape[2:], strict=True))
    counts, overhangs = zip(*found, strict=True)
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
    if kind != "average":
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


def positions(window: Window, size: Extent, ceil: bool = False) -> tuple[Extent, int]:
    """How many places a window takes, and how far the last may overhang the padding."""
    room = size + window.before + window.after - window.span
    if not ceil:
        return as_extent(room // window.stride + 1), 0
    # The last window must start before the padding at the end.
    reach = min(window.stride - 1, window.span - 1 - window.after)
    count = as_extent(ceil_div(room + reach + 1, window.stride))
    overhang = (count - 1) * window.stride - room
    return count, max(overhang if isinstance(overhang, int) else reach, 0)


class LocalResponseNorm(Operator, onnx="LRN"):
    size: int
    alpha: float = 1e-4
    beta: float = 0.75
    bias: float = 1.0

    def define(self, x: View) -> View:
        size, alpha, beta, bias = self.size, self.alpha, self.beta, self.bias
        x, r = x.simple(), te.reduce_axis(size)
        pads = [((size - 1) // 2, size // 2) if axis == 1 else (0, 0) for axis in range(x.ndim)]
        source = indexing.padded(x, pads, 0, x.order)

        def squares(at: list[Value]) -> Value:
            return te.sum(source[[at[0], at[1] + r, *at[2:]]] ** 2, r)

        def element(value: Value, total: Value) -> Value:
            return value * te.exp(te.log(total * (alpha / size) + bias) * -beta)

        return pointwise(element, x, compute(x.shape, squares, "pool", x.order), name="lrn")
