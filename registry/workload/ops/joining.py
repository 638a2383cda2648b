"""Joining and padding. Their elements are written once, for tensors and for a graph's views."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, Protocol

from registry.errors import WorkloadError
from registry.workload import te
from registry.workload.ops.arguments import (
    axis_positions,
    check_tensors,
    per_axis,
    shown,
    wholes,
)
from registry.workload.scalar.index import Extent, as_extent
from registry.workload.scalar.value import Operand, Value, as_value
from registry.workload.tensor import Tensor, define

Pads = Sequence[Sequence[Extent]]

_MODES = ("constant", "edge", "reflect", "wrap")


class Readable(Protocol):
    @property
    def shape(self) -> tuple[Extent, ...]: ...

    @property
    def dtype(self) -> str: ...

    def __getitem__(self, at: Any, /) -> Value: ...


def concat(tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
    """As `numpy.concatenate`."""
    if not isinstance(tensors, list | tuple) or not tensors:
        raise WorkloadError("concat: give the tensors as one list, as in concat([a, b], axis=1)")
    check_tensors("concat", **{f"part {n}": x for n, x in enumerate(tensors, 1)})
    first = tensors[0]
    (along,) = axis_positions("concat", first, [axis])
    for x in tensors:
        others = [(*t.shape[:along], *t.shape[along + 1 :]) for t in (first, x)]
        if len(x.shape) != len(first.shape) or others[0] != others[1]:
            raise WorkloadError(
                f"concat: {shown(first)} and {shown(x)} may differ only along axis {axis}"
            )
    parts = [x for x in tensors if x.shape[along] != 0] or [first]
    return define(joined_shape(parts, along), lambda *at: joined(parts, along, at), "concat")


def pad(x: Tensor, pad_width: object, mode: str = "constant", value: float = 0) -> Tensor:
    """As `numpy.pad`: `pad_width` is a number, `(before, after)`, or such a pair for each axis."""
    check_tensors("pad", x=x)
    if mode not in _MODES:
        raise WorkloadError(f"pad: mode is one of {', '.join(_MODES)}, not {mode!r}")
    nested = isinstance(pad_width, list | tuple) and any(
        isinstance(item, list | tuple) for item in pad_width
    )
    pairs = per_axis("pad", "pad_width", pad_width if nested else [pad_width], len(x.shape) or 1)
    pads = [wholes("pad", "an axis of pad_width", pair, 2, 0) for pair in pairs][: len(x.shape)]
    if mode == "constant":
        return define(padded_shape(x, pads), lambda *at: filled(x, pads, value, at), "pad")
    if any(size == 0 and any(pair) for size, pair in zip(x.shape, pads, strict=True)):
        raise WorkloadError(f"pad: {shown(x)} has an empty axis, with nothing to repeat")
    return define(padded_shape(x, pads), lambda *at: repeated(x, pads, mode, at), "pad")


def joined_shape(parts: Sequence[Readable], axis: int) -> list[Extent]:
    size = as_extent(sum(x.shape[axis] for x in parts))
    return [*parts[0].shape[:axis], size, *parts[0].shape[axis + 1 :]]


def joined(parts: Sequence[Readable], axis: int, at: Sequence[Value]) -> Value:
    starts = list(itertools.accumulate((x.shape[axis] for x in parts), initial=0))

    def pick(low: int, high: int) -> Value:
        if high - low == 1:
            return parts[low][*at[:axis], at[axis] - starts[low], *at[axis + 1 :]]
        middle = (low + high) // 2
        return te.where(at[axis] < starts[middle], pick(low, middle), pick(middle, high))

    return pick(0, len(parts))


def padded_shape(x: Readable, pads: Pads) -> list[Extent]:
    return [as_extent(size + a + b) for size, (a, b) in zip(x.shape, pads, strict=True)]


def filled(x: Readable, pads: Pads, fill: Operand, at: Sequence[Value]) -> Value:
    places = tuple(i - before for i, (before, _) in zip(at, pads, strict=True))
    inside = as_value(True)
    for place, size, pair in zip(places, x.shape, pads, strict=True):
        if any(n != 0 for n in pair):
            inside = inside & (place >= 0) & (place < size)
    return te.where(inside, x[places], te.cast(fill, x.dtype))


def repeated(x: Readable, pads: Pads, mode: str, at: Sequence[Value]) -> Value:
    def source(i: Value, size: Extent, pair: Sequence[Extent]) -> Value:
        if all(n == 0 for n in pair):
            return i
        i = i - pair[0]
        if mode == "wrap":
            return i % te.maximum(size, 1)
        if mode == "reflect":
            period = te.maximum(2 * size - 2, 1)
            i = te.minimum(i % period, period - i % period)
        return te.minimum(te.maximum(i, 0), size - 1)

    # A clamped position is in range only if the axis has an element.
    has_any = as_value(True)
    for size in x.shape:
        has_any &= as_value(size) > 0
    return te.where(has_any, x[tuple(map(source, at, x.shape, pads))], te.cast(0, x.dtype))
