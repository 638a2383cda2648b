"""Operators that read between elements, and interpolate."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from registry.errors import ModelError
from registry.workload import Tensor, te
from registry.workload.scalar.index import Extent
from registry.workload.scalar.value import Value, as_value
from tuner.graph import assume
from tuner.graph.measured import size_from
from tuner.graph.operators import reductions
from tuner.graph.operators.base import Numbers, Operator
from tuner.graph.operators.indexing import padded
from tuner.graph.pointwise import cast
from tuner.graph.sizes import greatest
from tuner.graph.view import View, compute

_MOST_UNROLLED = 4


def keys_kernel(distance: Value, slope: float) -> tuple[Value, Value]:
    """The cubic kernel, as it is up to a distance of 1, and from there to 2."""
    d, a = distance, slope
    return (d * (a + 2) - (a + 3)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * a


def cubic_weights(place: Value, slope: float = -0.75) -> dict[int, Value]:
    """Of the four elements around `place`, by their offsets from its floor."""
    below = te.floor(place)
    return {n: keys_kernel(abs(below + n - place), slope)[n in (-1, 2)] for n in (-1, 0, 1, 2)}


class GridSample(Operator):
    """`x` at the places in `grid`, from -1 to 1. Outside lie `zeros`, or else its mirror images if
    it `reflects`, or else its border.

    With `once`, the last element is not read again with a weight of 0, which would make a NaN of
    an infinity.
    """

    nearest: bool
    zeros: bool
    align_corners: bool
    once: bool = False
    cubic: bool = False
    reflects: bool = False

    def define(self, x: View, grid: View) -> View:
        grid, order = grid.simple(), [0, *range(2, x.ndim), 1]
        source, sizes = x.transpose(order).tensor(), x.shape[2:]

        def element(at: list[Value]) -> Value:
            places = []
            for axis, extent in enumerate(sizes):
                size = te.cast(extent, grid.dtype)
                share = (grid[[at[0], *at[2:], len(sizes) - 1 - axis]] + 1) * 0.5
                places.append(share * (size - 1) if self.align_corners else share * size - 0.5)
            return te.cast(self.read(source, at[0], places, at[1]), x.dtype)

        assume.same(x.shape[0], grid.shape[0], "the batch sizes")
        return compute([*x.shape[:2], *grid.shape[1:-1]], element, "resize", order)

    def read(self, source: Tensor, image: Value, places: Sequence[Value], channel: Value) -> Value:
        """From [batch, ..., channels], at `places` that count elements and may lie between them."""

        def sample(found: list[Value]) -> Value:
            if (axis := len(found)) == len(places):
                return source[image, *found, channel]
            extent, place = source.shape[1 + axis], places[axis]
            size = te.cast(extent, place.dtype)
            if not self.reflects:
                # Far outside, floats are too coarse for the weights to add up to 1.
                margin = 2 if self.zeros or self.cubic else 0
                place = te.minimum(te.maximum(place, -margin), size - 1 + margin)

            def near(whole: Value) -> Value:
                i = te.cast(whole, "int64")
                i = self._mirrored(i, extent) if self.reflects else i
                value = sample([*found, te.minimum(te.maximum(i, 0), extent - 1)])
                is_cut = self.zeros or (self.once and not self.nearest)
                return te.where((whole >= 0) & (whole < size), value, 0) if is_cut else value

            if self.nearest:
                return near(te.round(place))
            below = te.floor(place)
            if self.cubic:
                return total_of(near(below + n) * w for n, w in cubic_weights(place).items())
            return near(below) * (below + 1 - place) + near(below + 1) * (place - below)

        return sample([])

    def _mirrored(self, i: Value, size: Extent) -> Value:
        period = 2 * size - 2 * self.align_corners
        return te.minimum(i % period, period - (not self.align_corners) - i % period)


class RoiAlign(Operator):
    """The mean of a grid of `samples` in each bin of each box. With 0 samples, there are as many
    as a bin has elements. A box is left, top, right and bottom, and `images` says which of the
    batch it lies in.

    `scale` takes a box to the map's units. If `aligned`, an element lies at its centre. If it
    takes the `largest`, that is of the elements around the samples, each times its weight.
    """

    scale: float
    samples: int
    aligned: bool
    largest: bool = False

    def define(self, x: View, boxes: View, images: View, bins: Numbers) -> View:
        if self.samples < 0:
            raise ModelError(f"sampling_ratio={self.samples} is not supported")
        boxes, images, order = boxes.simple(), images.simple(), [0, 2, 3, 1]
        source = x.transpose(order).tensor()
        assume.same(boxes.shape[0], images.shape[0], "the numbers of boxes")
        sides = [
            _Side(self, boxes, axis, x.shape[2 + axis], bins[axis], x.dtype) for axis in (0, 1)
        ]
        is_few = 0 < self.samples <= _MOST_UNROLLED
        most = [] if is_few else [side.most() for side in sides]
        ks = [te.reduce_axis(count, f"r{axis}") for axis, count in enumerate(most)]
        join, reduce = (te.maximum, te.max) if self.largest else (operator.add, te.sum)

        def element(at: list[Value]) -> Value:
            down, across = (
                [tap for n in range(self.samples) for tap in side.taps(at[0], i, n)]
                if is_few
                else side.looked_up(at[0], i, ks[side.axis], most[side.axis])
                for side, i in zip(sides, at[2:], strict=True)
            )
            image = te.cast(images[at[:1]], "int64")
            rows = (
                functools.reduce(join, (source[image, i, j, at[1]] * w for j, w in across)) * share
                for i, share in down
            )
            return reduce(functools.reduce(join, rows), ks)

        return compute([boxes.shape[0], x.shape[1], *bins], element, "resize", order)


class _Side(NamedTuple):
    """The boxes along one axis of a map, which has that `size`."""

    how: RoiAlign
    boxes: View
    axis: int
    size: Extent
    bins: Extent
    dtype: str

    def most(self) -> Extent:
        """Samples in a bin, of any box."""
        if self.how.samples:
            return self.how.samples
        counts = compute(self.boxes.shape[:1], lambda at: self._count(at[0]), "samples")
        counts = padded(cast(counts, "int64"), [(0, 1)], 1, [0])  # There may be no box.
        return greatest(size_from(reductions.largest(counts, [0])), 1)

    def taps(self, box: Value, position: Value, n: Value | int) -> list[tuple[Value, Value]]:
        """The two elements around sample `n` of a bin, with their weights."""
        real, size = functools.partial(te.cast, dtype=self.dtype), self.size
        (start, step), count, is_taken = self._start_and_step(box), self._count(box), as_value(True)
        if isinstance(count, Value):
            # A surplus sample repeats the last, so it moves no maximum.
            is_taken = count > (0 if self.how.largest else real(n))
            count = te.maximum(count, 1)
            n = te.minimum(real(n), count - 1)
        place = start + real(position) * step + step * ((n + 0.5) / count)
        share = real(1 if self.how.largest else 1 / count)
        share = te.where((place >= -1) & (place <= real(size)) & is_taken, share, 0)
        place = te.minimum(te.maximum(place, 0), real(size) - 1)
        below = te.floor(place)
        return [
            (te.minimum(te.maximum(te.cast(whole, "int64"), 0), size - 1), weight * share)
            for whole, weight in ((below, below + 1 - place), (below + 1, place - below))
        ]

    def looked_up(
        self, box: Value, position: Value, n: Value, most: Extent
    ) -> list[tuple[Value, Value]]:
        """As `taps`, from tables. Inside a reduction, each vector would work them out again."""

        def table(part: int) -> View:
            def element(at: list[Value]) -> Value:
                return te.where(at[3] == 0, *(tap[part] for tap in self.taps(*at[:3])))

            shape = [self.boxes.shape[0], self.bins, most, 2]
            return compute(shape, element, "taps").in_memory()

        places, weights = table(0), table(1)
        each = ([box, position, n, side] for side in (0, 1))
        return [(te.minimum(te.maximum(places[at], 0), self.size - 1), weights[at]) for at in each]

    def _start_and_step(self, box: Value) -> tuple[Value, Value]:
        how = self.how
        start, end = (
            self.boxes[[box, n - self.axis]] * how.scale - 0.5 * how.aligned for n in (1, 3)
        )
        span = end - start if how.aligned else te.maximum(end - start, 1)
        return start, span / te.cast(self.bins, self.dtype)

    def _count(self, box: Value) -> Value | int:
        return self.how.samples or -te.floor(-self._start_and_step(box)[1])


def total_of(terms: Iterable[Value]) -> Value:
    return functools.reduce(operator.add, terms)
