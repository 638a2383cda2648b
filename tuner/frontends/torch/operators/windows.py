"""Convolutions, pools and resampling."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from registry.workload.scalar.index import Extent
from tuner.frontends.torch.site import Site, Translator, like, require
from tuner.graph.operators.movement import Slice
from tuner.graph.operators.resizing import Resize
from tuner.graph.operators.sampling import GridSample, RoiAlign
from tuner.graph.operators.weighted import Conv, ConvTranspose
from tuner.graph.operators.windows import Pool, Sliding
from tuner.graph.sizes import fixed, quotient


def _each(site: Site, values: Sequence[Any], rank: int) -> tuple[int, ...]:
    """One number stands for every axis."""
    return tuple(map(site.number, values)) * (rank if len(values) == 1 else 1)


def _convolution(
    site: Site,
    x: Any,
    weight: Any,
    bias: Any,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
) -> str:
    rank = like(weight).ndim - 2
    strides, gaps, pads = (_each(site, each, rank) for each in (stride, dilation, padding))
    settings = site.precision, Sliding(None, strides, gaps, pads * 2), site.number(groups)
    extras = _each(site, output_padding, rank)
    operator = ConvTranspose(*settings, extras) if transposed else Conv(*settings)
    return site.emit(operator, *map(site.typed, (x, weight, bias)))


def _pool(kind: Literal["max", "average"], rank: int) -> Translator:
    def translate(
        site: Site,
        x: Any,
        kernel_size: list[int],
        stride: list[int],
        padding: list[int],
        ceil_mode: bool,
        dilation: Sequence[int] = (1,),
        count_include_pad: bool = False,
        divisor_override: int | None = None,
    ) -> str:
        require(divisor_override is None, "a divisor of one's own")
        shape, batched = site.shape_of(x), like(x).ndim == rank + 2
        given = kernel_size, stride or kernel_size, dilation, padding
        kernel, strides, gaps, pads = (_each(site, each, rank) for each in given)
        name = site.emit(
            Pool(kind, Sliding(kernel, strides, gaps, pads * 2), ceil_mode, count_include_pad),
            site.tensor(x) if batched else site.reshaped(site.tensor(x), [1, *shape]),
        )
        return name if batched else site.reshaped(name, site.shape)

    return translate


def _adaptive_average(site: Site, x: Any) -> str:
    pairs = zip(fixed(site.shape_of(x)[-2:]), fixed(site.shape[-2:]), strict=True)
    window = [quotient(size, count) for size, count in pairs]
    require(all(window), "windows of uneven sizes")
    return str(_pool("average", 2)(site, x, window, window, [0], False))


def _linear(
    site: Site,
    x: Any,
    align_corners: bool,
    scale_factors: list[Any] | None = None,
    scales: float | None = None,
    scales_d: float | None = None,
    scales_h: float | None = None,
    scales_w: float | None = None,
) -> str:
    """A scale that is given decides where the samples lie, unless the sizes say the same."""
    rank, mode = like(x).ndim - 2, "align_corners" if align_corners else "half_pixel"
    given = scale_factors or ([scales] if rank == 1 else [scales_d, scales_h, scales_w][-rank:])
    times = _times(site, x)
    factors = [1 if n == 1 else site.number(a) for a, n in zip(given, times, strict=True)]
    resize = Resize("linear", mode)
    if align_corners or all(a in (None, n) for a, n in zip(factors, times, strict=True)):
        return site.emit(resize, site.typed(x), "", site.sizes(site.shape))
    require(None not in factors, "a scale for only some axes")
    name = site.constant(np.array([1, 1, *factors], "float32"))
    return site.reshaped(site.emit(resize, site.typed(x), name), site.shape)


def _nearest(
    site: Site,
    x: Any,
    scale_factors: list[Any] | None = None,
    scales_h: float | None = None,
    scales_w: float | None = None,
) -> str:
    pairs = zip(scale_factors or [scales_h, scales_w], _times(site, x), strict=True)
    require(all(isinstance(n, int) and a in (None, n) for a, n in pairs), "a fractional scale")
    resize = Resize("nearest", "asymmetric", "floor")
    return site.emit(resize, site.typed(x), "", site.sizes(site.shape))


def _times(site: Site, x: Any) -> list[Extent | None]:
    """How many times as long each axis of an image becomes, if that is whole."""
    before = site.shape_of(x)[2:]
    site.require_elements([*before, *site.shape[2:]])
    return [quotient(a, b) for a, b in zip(site.shape[2:], before, strict=True)]


def _grid_sample(
    site: Site, x: Any, grid: Any, interpolation_mode: int, padding_mode: int, align_corners: bool
) -> str:
    require(interpolation_mode < 2 and padding_mode < 2, "bicubic sampling or reflection")
    sample = GridSample(interpolation_mode == 1, padding_mode == 0, align_corners, once=True)
    return site.emit(sample, site.typed(x), site.typed(grid))


def _roi_align(
    site: Site,
    x: Any,
    rois: Any,
    spatial_scale: float,
    sampling_ratio: int,
    aligned: bool,
) -> str:
    """A row of `rois` has the image's number, and then the box."""

    def columns(start: int, end: int) -> str:
        return site.emit(Slice(), site.typed(rois), *(site.sizes([n]) for n in (start, end, 1)))

    return site.emit(
        RoiAlign(site.number(spatial_scale), site.number(sampling_ratio), aligned),
        *(site.typed(x), columns(1, 5), site.reshaped(columns(0, 1), site.shape[:1])),
        site.sizes(site.shape[2:]),
    )


OPERATORS: dict[str, Translator] = {
    **{f"avg_pool{rank}d": _pool("average", rank) for rank in (2, 3)},
    **{f"max_pool{rank}d_with_indices": _pool("max", rank) for rank in (2, 3)},
    "_adaptive_avg_pool2d": _adaptive_average,
    "convolution": _convolution,
    "grid_sampler_2d": _grid_sample,
    "torchvision.roi_align": _roi_align,
    "upsample_bilinear2d": _linear,
    "upsample_linear1d": _linear,
    "upsample_nearest2d": _nearest,
    "upsample_trilinear3d": _linear,
}
