"""A convolution that passes over the taps for which a whole register tile reads only padding.

for c, ry: acc += pad[c, y + ry × d] × w  ->  for ry: if it meets the image: for c: acc += ..

Padding may be many times the image, so the copy keeps one zero of it on each side, and a position
beyond that reads the same zero.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from registry.schedule.flow import Definition, Flow
from registry.schedule.rewrites.stages import Replacement, factor_pairs, new_stage, read
from registry.workload.scalar.decide import conjuncts, decide
from registry.workload.scalar.expr import Const, Load, Op, load, swapped
from registry.workload.scalar.index import Index, Var, as_extent, as_index, maximum, minimum
from registry.workload.scalar.ranges import bounds, simplify


class _Image(NamedTuple):
    """Along one dimension, all is zero before `first` and after `last`."""

    first: Index
    last: Index


def build(flow: Flow, stage: Definition) -> Replacement | None:
    return _build(stage, flow.fresh_name(f"{stage.name}_input"))


@functools.lru_cache(maxsize=64)
def _build(stage: Definition, name: str) -> Replacement | None:
    for data, _ in factor_pairs(stage, converted=True, dynamic=True):
        if (images := _images(data)) and not stage.zero_guards and not stage.skips:
            return _skipping(stage, data, images, name)
    return None


def _images(data: Load) -> dict[int, _Image]:
    """Of the dimensions along which a window reaches into zeros."""
    padded = data.source
    match padded.body:
        case Op("where", (condition, _, Const(0))) if padded.reducer is None:
            tests = [t for t in conjuncts(decide(condition)) if isinstance(t, Op) and t.op == "le"]
        case _:
            return {}
    rooms = [
        b - a for a, b in (t.args for t in tests) if isinstance(a, Index) and isinstance(b, Index)
    ]
    images = {}
    for d, (axis, at) in enumerate(zip(padded.axes, data.indices, strict=True)):
        if not isinstance(at, Index):
            return {}
        whole = image = _Image(as_index(0), as_index(padded.shape[d] - 1))
        for rest, own in (room.partition({axis}) for room in rooms):
            if any(var.kind != "dim" for var in rest.vars):
                continue
            if own == axis.index and bounds(-rest)[0] > 0:
                image = image._replace(first=-rest)
            elif own == -axis.index and bounds(whole.last - rest)[0] > 0:
                image = image._replace(last=rest)
        is_sound = bounds(image.last + 1 - image.first)[0] >= 0
        if image != whole and is_sound and any(var.kind == "reduce" for var in at.vars):
            images[d] = image
    return images


def _skipping(stage: Definition, data: Load, images: dict[int, _Image], name: str) -> Replacement:
    padded = data.source
    axes = [Var(axis.name, axis.extent) for axis in padded.axes]
    source, reading = [axis.index for axis in axes], list(data.indices)
    skips: list[Index] = []
    for d, (first, last) in images.items():
        at, start, end = data.indices[d], first, last
        assert isinstance(at, Index)
        if first != as_index(0):
            skips.append(at - first)
            start = first - 1
        if last != as_index(padded.shape[d] - 1):
            skips.append(last - at)
            end = last + 1
        axes[d] = Var(axes[d].name, as_extent(end - start + 1))
        source[d] = axes[d].index + start
        reading[d] = simplify(minimum(maximum(at - start, 0), end - start))

    # The taps go outside the other terms, and what those run along becomes contiguous.
    order = sorted(range(len(axes)), key=lambda d: d not in images and _reduces(data, d))
    copy = new_stage(name, [axes[d] for d in order], read(padded, *source))
    body = swapped(stage.body, data, load(copy, tuple(reading[d] for d in order)))
    taps = frozenset().union(*(skip.vars for skip in skips))
    reduced = sorted(stage.tensor.reduce_axes, key=lambda axis: axis not in taps)
    last_stage = new_stage(stage.name, stage.tensor.axes, body, reduced, "sum")
    return Replacement([copy], last_stage, {}, skips=tuple(skips))


def _reduces(data: Load, dimension: int) -> bool:
    return any(var.kind == "reduce" for var in data.indices[dimension].vars)
