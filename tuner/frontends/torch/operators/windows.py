"""Convolutions, pools and resampling."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from registry.workload.scalar.index import Extent
from tuner.frontends.onnx.node import Call
from tuner.frontends.torch.site import Site, Translator, like, require
from tuner.graph.operators import sampling
from tuner.graph.sizes import fixed, quotient
from tuner.graph.view import View


def _each(site: Site, values: Sequence[Any], rank: int) -> list[int]:
    """One number stands for every axis."""
    return [site.number(n) for n in values] * (rank if len(values) == 1 else 1)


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
    own = {"output_padding": _each(site, output_padding, rank)} if transposed else {}
    return site.emit(
        "ConvTranspose" if transposed else "Conv",
        *map(site.typed, (x, weight, bias)),
        narrow=True,
        strides=_each(site, stride, rank),
        pads=_each(site, padding, rank) * 2,
        dilations=_each(site, dilation, rank),
        group=site.number(groups),
        **own,
    )


def _pool(op: str, rank: int) -> Translator:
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
        own = {"count_include_pad": int(count_include_pad)} if op == "AveragePool" else {}
        name = site.emit(
            op,
            site.tensor(x) if batched else site.reshaped(site.tensor(x), [1, *shape]),
            kernel_shape=_each(site, kernel_size, rank),
            strides=_each(site, stride or kernel_size, rank),
            pads=_each(site, padding, rank) * 2,
            dilations=_each(site, dilation, rank),
            ceil_mode=int(ceil_mode),
            **own,
        )
        return name if batched else site.reshaped(name, site.shape)

    return translate


def _adaptive_average(site: Site, x: Any) -> str:
    pairs = zip(fixed(site.shape_of(x)[-2:]), fixed(site.shape[-2:]), strict=True)
    window = [quotient(size, count) for size, count in pairs]
    require(all(window), "windows of uneven sizes")
    return str(_pool("AveragePool", 2)(site, x, window, window, [0], False))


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
    settings = {"mode": "linear", "coordinate_transformation_mode": mode}
    if align_corners or all(a in (None, n) for a, n in zip(factors, times, strict=True)):
        return site.emit("Resize", site.typed(x), "", "", site.sizes(site.shape), **settings)
    require(None not in factors, "a scale for only some axes")
    name = site.constant(np.array([1, 1, *factors], "float32"))
    return site.reshaped(site.emit("Resize", site.typed(x), "", name, **settings), site.shape)


def _nearest(
    site: Site,
    x: Any,
    scale_factors: list[Any] | None = None,
    scales_h: float | None = None,
    scales_w: float | None = None,
) -> str:
    pairs = zip(scale_factors or [scales_h, scales_w], _times(site, x), strict=True)
    require(all(isinstance(n, int) and a in (None, n) for a, n in pairs), "a fractional scale")
    return site.emit(
        "Resize",
        *(site.typed(x), "", "", site.sizes(site.shape)),
        mode="nearest",
        nearest_mode="floor",
        coordinate_transformation_mode="asymmetric",
    )


def _times(site: Site, x: Any) -> list[Extent | None]:
    """How many times as long each axis of an image becomes, if that is whole."""
    before = site.shape_of(x)[2:]
    site.require_elements([*before, *site.shape[2:]])
    return [quotient(a, b) for a, b in zip(site.shape[2:], before, strict=True)]


def _grid_sample(
    site: Site, x: Any, grid: Any, interpolation_mode: int, padding_mode: int, align_corners: bool
) -> str:
    require(interpolation_mode < 2 and padding_mode < 2, "bicubic sampling or reflection")

    def convert(call: Call) -> View:
        return sampling.grid_sample(
            call.view(0),
            call.view(1),
            nearest=interpolation_mode == 1,
            zeros=padding_mode == 0,
            align_corners=align_corners,
            once=True,
        )

    return site.emit("GridSample", site.typed(x), site.typed(grid), converter=convert)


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
        return site.emit("Slice", site.typed(rois), *(site.sizes([n]) for n in (start, end, 1)))

    return site.emit(
        "RoiAlign",
        *(site.typed(x), columns(1, 5), site.reshaped(columns(0, 1), site.shape[:1])),
        site.sizes(site.shape[2:]),
        spatial_scale=site.number(spatial_scale),
        sampling_ratio=site.number(sampling_ratio),
        coordinate_transformation_mode="half_pixel" if aligned else "output_half_pixel",
    )


OPERATORS: dict[str, Translator] = {
    **{f"avg_pool{rank}d": _pool("AveragePool", rank) for rank in (2, 3)},
    **{f"max_pool{rank}d_with_indices": _pool("MaxPool", rank) for rank in (2, 3)},
    "_adaptive_avg_pool2d": _adaptive_average,
    "convolution": _convolution,
    "grid_sampler_2d": _grid_sample,
    "torchvision.roi_align": _roi_align,
    "upsample_bilinear2d": _linear,
    "upsample_linear1d": _linear,
    "upsample_nearest2d": _nearest,
    "upsample_trilinear3d": _linear,
}
