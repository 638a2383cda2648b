"""Convolutions and pools: a stage that pads, always, then a reduction over a sliding window."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias, TypeVar

from registry.errors import WorkloadError
from registry.workload import te
from registry.workload.ops.arguments import (
    check_rank,
    check_tensors,
    per_axis,
    shown,
    whole,
    wholes,
)
from registry.workload.scalar.dtypes import limits
from registry.workload.scalar.index import Extent, product
from registry.workload.scalar.value import Value, as_value
from registry.workload.tensor import Tensor, define

_T = TypeVar("_T")
Sizes: TypeAlias = int | Sequence[int]
# For each axis, one amount for both ends or a pair (before, after).
Padding: TypeAlias = int | Sequence[int | Sequence[int]]


class _Layout(NamedTuple):
    """Where an activation keeps its batch, channel and spatial axes."""

    rank: int
    channels_last: bool

    def split(self, axes: Sequence[_T]) -> tuple[_T, _T, Sequence[_T]]:
        if self.channels_last:
            return axes[0], axes[-1], axes[1:-1]
        return axes[0], axes[1], axes[2:]

    def join(self, batch: _T, channel: _T, spatial: Sequence[_T]) -> tuple[_T, ...]:
        return (batch, *spatial, channel) if self.channels_last else (batch, channel, *spatial)

    def names(self, channel: str, spatial: str) -> tuple[str, ...]:
        return self.join("n", channel, spatial[-self.rank :])


def conv1d(
    x: Tensor,
    w: Tensor,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    layout: str = "NCW",
) -> Tensor:
    """`w` is [outputs, channels / groups, width] in either layout, NCW or NWC."""
    return _conv(1, x, w, stride, padding, dilation, groups, layout)


def conv2d(
    x: Tensor,
    w: Tensor,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    layout: str = "NCHW",
) -> Tensor:
    """`w` is [outputs, channels / groups, height, width] in either layout, NCHW or NHWC."""
    return _conv(2, x, w, stride, padding, dilation, groups, layout)


def conv3d(
    x: Tensor,
    w: Tensor,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    layout: str = "NCDHW",
) -> Tensor:
    """`w` is [outputs, channels / groups, depth, height, width] in either layout."""
    return _conv(3, x, w, stride, padding, dilation, groups, layout)


def conv2d_transpose(
    x: Tensor,
    w: Tensor,
    stride: Sizes = 1,
    padding: Padding = 0,
    output_padding: Sizes = 0,
    layout: str = "NCHW",
) -> Tensor:
    """`w` is [channels, outputs, height, width]. Spreads `x` out, then convolves with stride 1."""
    op = "conv2d_transpose"
    check_tensors(op, x=x, w=w)
    form = _layout(op, x, layout, 2)
    check_rank(op, "w", w, "IOHW")
    batch, channels, sizes = form.split(x.shape)
    if w.shape[0] != channels:
        raise WorkloadError(
            f"{op}: {shown(x)} has {channels} channels as {layout}, but the weight {shown(w)} "
            f"takes {w.shape[0]}; it is [channels, outputs, height, width]"
        )
    kernel = _kernel(op, w)
    strides = wholes(op, "stride", stride, 2, 1)
    extras = wholes(op, "output_padding", output_padding, 2, 0)
    if any(extra >= step for extra, step in zip(extras, strides, strict=True)):
        raise WorkloadError(f"{op}: output_padding {extras} must be less than stride {strides}")
    pads = _paddings(op, padding, 2)
    outputs = [(sizes[a] - 1) * strides[a] - sum(pads[a]) + kernel[a] + extras[a] for a in (0, 1)]
    if any(isinstance(size, int) and size < 1 for size in outputs):
        raise WorkloadError(f"{op}: the padding leaves an output of size {outputs}")

    def spread_element(*axes: Value) -> Value:
        n, c, spatial = form.split(axes)
        at = [spatial[a] - (kernel[a] - 1 - pads[a][0]) for a in (0, 1)]
        inside = _inside(at, [sizes[a] * strides[a] for a in (0, 1)])
        on_grid = inside & (at[0] % strides[0] == 0) & (at[1] % strides[1] == 0)
        return te.where(on_grid, x[form.join(n, c, [at[a] // strides[a] for a in (0, 1)])], 0)

    shape = form.join(batch, channels, [outputs[a] + kernel[a] - 1 for a in (0, 1)])
    spread = define(shape, spread_element, "dilate", form.names("c", "hw"))
    rc, (ry, rx) = te.reduce_axis(channels, "rc"), _window_axes(kernel)

    def element(*axes: Value) -> Value:
        n, o, (row, column) = form.split(axes)
        weight = w[rc, o, kernel[0] - 1 - ry, kernel[1] - 1 - rx]
        return te.sum(spread[form.join(n, rc, [row + ry, column + rx])] * weight, [rc, ry, rx])

    return define(form.join(batch, w.shape[1], outputs), element, op, form.names("o", "yx"))


def max_pool2d(
    x: Tensor,
    kernel: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    layout: str = "NCHW",
) -> Tensor:
    """`stride` defaults to `kernel`."""
    check_tensors("max_pool2d", x=x)
    lowest = limits(x.dtype)[0]
    return _pool("max_pool2d", x, kernel, stride, padding, layout, lowest, te.max)


def avg_pool2d(
    x: Tensor,
    kernel: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    layout: str = "NCHW",
) -> Tensor:
    """`stride` defaults to `kernel`. Padding counts as zeros in the average."""
    check_tensors("avg_pool2d", x=x)
    count = product(wholes("avg_pool2d", "kernel", kernel, 2, 1))
    return _pool(
        "avg_pool2d", x, kernel, stride, padding, layout, 0, lambda v, rs: te.sum(v, rs) / count
    )


def _conv(
    rank: int,
    x: Tensor,
    w: Tensor,
    stride: Sizes,
    padding: Padding,
    dilation: Sizes,
    groups: int,
    layout: str,
) -> Tensor:
    op = f"conv{rank}d"
    check_tensors(op, x=x, w=w)
    form = _layout(op, x, layout, rank)
    check_rank(op, "w", w, "OI" + "DHW"[-rank:])
    batch, channels, _ = form.split(x.shape)
    filters, per_group = w.shape[:2]
    groups = whole(op, "groups", groups, 1)
    if per_group * groups != channels:
        raise WorkloadError(
            f"{op}: {shown(x)} has {channels} channels as {layout}, but the weight {shown(w)} "
            f"with groups={groups} takes {per_group * groups}"
        )
    if groups > 1 and not (isinstance(filters, int) and filters and filters % groups == 0):
        raise WorkloadError(f"{op}: {filters} output channels do not split into {groups} groups")
    kernel = _kernel(op, w)
    strides = wholes(op, "stride", stride, rank, 1)
    gaps = wholes(op, "dilation", dilation, rank, 1)
    padded = _pad(x, form, _paddings(op, padding, rank), 0)
    spans = [(size - 1) * gap + 1 for size, gap in zip(kernel, gaps, strict=True)]
    outputs = _output_sizes(op, form.split(padded.shape)[2], spans, strides)
    rc, window = te.reduce_axis(per_group, "rc"), _window_axes(kernel)

    def element(*axes: Value) -> Value:
        n, o, spatial = form.split(axes)
        channel = rc if groups == 1 else o // (filters // groups) * per_group + rc
        at = [spatial[a] * strides[a] + window[a] * gaps[a] for a in range(rank)]
        return te.sum(padded[form.join(n, channel, at)] * w[o, rc, *window], [rc, *window])

    return define(form.join(batch, filters, outputs), element, op, form.names("o", "zyx"))


def _pool(
    op: str,
    x: Tensor,
    kernel: Sizes,
    stride: Sizes | None,
    padding: Padding,
    layout: str,
    fill: float,
    reduce: Callable[[Value, Sequence[Value]], Value],
) -> Tensor:
    form = _layout(op, x, layout, 2)
    sizes = wholes(op, "kernel", kernel, 2, 1)
    strides = sizes if stride is None else wholes(op, "stride", stride, 2, 1)
    pads = _paddings(op, padding, 2)
    if any(max(pair) >= size for pair, size in zip(pads, sizes, strict=True)):
        raise WorkloadError(f"{op}: the padding must be less than the kernel, {sizes}")
    padded = _pad(x, form, pads, fill)
    batch, channels, padded_sizes = form.split(padded.shape)
    outputs = _output_sizes(op, padded_sizes, sizes, strides)
    window = _window_axes(sizes)

    def element(*axes: Value) -> Value:
        n, c, spatial = form.split(axes)
        at = [spatial[a] * strides[a] + window[a] for a in (0, 1)]
        return reduce(padded[form.join(n, c, at)], window)

    return define(form.join(batch, channels, outputs), element, op, form.names("c", "yx"))


def _pad(x: Tensor, form: _Layout, pads: Sequence[Sequence[int]], fill: float) -> Tensor:
    batch, channels, sizes = form.split(x.shape)

    def element(*axes: Value) -> Value:
        n, c, spatial = form.split(axes)
        at = [axis - before for axis, (before, _) in zip(spatial, pads, strict=True)]
        return te.where(_inside(at, sizes), x[form.join(n, c, at)], te.cast(fill, x.dtype))

    padded = [size + sum(pair) for size, pair in zip(sizes, pads, strict=True)]
    return define(form.join(batch, channels, padded), element, "pad", form.names("c", "dhw"))


def _inside(positions: Sequence[Value], sizes: Sequence[Extent]) -> Value:
    condition = as_value(True)
    for position, size in zip(positions, sizes, strict=True):
        condition = condition & (position >= 0) & (position < size)
    return condition


def _layout(op: str, x: Tensor, layout: str, rank: int) -> _Layout:
    spatial = "DHW"[-rank:]
    first, last = f"NC{spatial}", f"N{spatial}C"
    # The two-dimensional names say the same of any rank, and PyTorch calls a lone axis L.
    aliases = {"NCHW": first, "NHWC": last} | ({"NCL": first, "NLC": last} if rank == 1 else {})
    name = aliases.get(layout, layout) if isinstance(layout, str) else None
    if name is None or name not in (first, last):
        raise WorkloadError(f"{op}: layout must be '{first}' or '{last}', not {layout!r}")
    check_rank(op, "x", x, name)
    return _Layout(rank, name == last)


def _kernel(op: str, w: Tensor) -> Sequence[Extent]:
    if 0 in w.shape[2:]:
        raise WorkloadError(f"{op}: the weight {shown(w)} has an empty window")
    return w.shape[2:]


def _paddings(op: str, padding: Padding, rank: int) -> list[list[int]]:
    return [wholes(op, "padding", ends, 2, 0) for ends in per_axis(op, "padding", padding, rank)]


def _window_axes(kernel: Sequence[Extent]) -> list[Value]:
    names = ("rz", "ry", "rx")[-len(kernel) :]
    return [te.reduce_axis(size, name) for size, name in zip(kernel, names, strict=True)]


def _output_sizes(
    op: str, sizes: Sequence[Extent], spans: Sequence[Extent], strides: Sequence[int]
) -> list[Extent]:
    outputs = [(n - span) // step + 1 for n, span, step in zip(sizes, spans, strides, strict=True)]
    if any(isinstance(size, int) and size < 1 for size in outputs):
        raise WorkloadError(
            f"{op}: the window {list(spans)} is larger than the padded input {list(sizes)}"
        )
    return outputs
