"""Non-maximum suppression: of boxes that overlap, only the one with the best score is kept."""

from __future__ import annotations

import math

import numpy as np

from registry.errors import ModelError
from registry.workload import Tensor, te
from registry.workload.scalar.index import Extent, as_extent, ceil_div, maximum
from registry.workload.scalar.value import Value
from registry.workload.scans import zeros
from registry.workload.updates import Change
from tuner.graph.data import Data, as_view, folded, of_shape
from tuner.graph.measured import size_from
from tuner.graph.operators.base import Operator
from tuner.graph.operators.ordering import first_in_order, words_of
from tuner.graph.operators.reductions import total_of
from tuner.graph.operators.selection import places_of
from tuner.graph.pointwise import pointwise
from tuner.graph.view import View, compute

_BLOCK = 64  # Boxes. A block that has only better ones is passed over whole.


class Suppress(Operator):
    """Rows of (image, class, box), the best first within each class.

    Boxes are [images, boxes, 4]: two corners, or if `centred` a centre and its sides. Scores are
    [images, classes, boxes]. A class keeps at `most` so many, with scores above `least_score`.
    """

    centred: bool = False
    typed_by = (None,)

    def define(
        self,
        boxes: View,
        scores: View,
        most: Data | None = None,
        most_overlap: Data | None = None,
        least_score: Data | None = None,
    ) -> View:
        if boxes.ndim != 3 or scores.ndim != 3:
            raise ModelError("its boxes and its scores must have three axes")
        images, classes, size = scores.shape
        boxes = of_shape(boxes, [images, size, 4])
        order, is_open = _candidates(scores.reshape([images * classes, size]), least_score)
        shape = [images * classes, as_extent(ceil_div(order.shape[1], _BLOCK)), _BLOCK]
        limit = pointwise(_as_count, np.zeros((), "int64") if most is None else most, name="most")
        limits = (
            _scalar(limit),
            _scalar(np.zeros((), "float32") if most_overlap is None else most_overlap),
        )

        def opened(at: list[Value]) -> Value:
            place = at[1] * _BLOCK + at[2]
            is_there = te.where(place < order.shape[1], is_open[[at[0], place]], False)
            return te.cast(is_there & (limits[0] > 0), "int32")

        alive = compute(shape, opened, "alive").in_memory().tensor()
        sides = self._sides(boxes.tensor(), order, shape, maximum(classes, 1)).in_memory().tensor()
        places = places_of(View.of(_survivors(sides, alive, order.shape[1], *limits)))
        ranked, row_size = order.tensor(), maximum(shape[1] * _BLOCK, 1)

        def element(at: list[Value]) -> Value:
            row, rank = places[at[:1]] // row_size, places[at[:1]] % row_size
            image, kind = row // maximum(classes, 1), row % maximum(classes, 1)
            return te.where(at[1] == 0, image, te.where(at[1] == 1, kind, ranked[row, rank]))

        return compute([*places.shape, 3], element, "selected")

    def _sides(self, boxes: Tensor, order: View, shape: list[Extent], classes: Extent) -> View:
        """For the boxes in their order: the two lower sides, the two upper, and the area."""

        def element(at: list[Value]) -> Value:
            place, image = (
                at[2] * _BLOCK + at[3],
                te.cast(at[1], "int64") // te.cast(classes, "int32"),
            )
            a, b, c, d = (boxes[image, order[[at[1], place]], n] for n in range(4))
            if self.centred:
                parts = [a - c / 2, b - d / 2, a + c / 2, b + d / 2]
            else:
                parts = [te.minimum(a, c), te.minimum(b, d), te.maximum(a, c), te.maximum(b, d)]
            value = (parts[2] - parts[0]) * (parts[3] - parts[1])
            for n, part in enumerate(parts):
                value = te.where(at[0] == n, part, value)
            return te.where(place < order.shape[1], value, 0)

        return compute([5, *shape], element, "sides")


def _as_count(most: Value) -> Value:
    """As narrow as the boxes, so that vectors hold as many of both."""
    return te.cast(te.minimum(te.maximum(te.cast(most, "int64"), 0), 2**31 - 1), "int32")


def _scalar(x: Data) -> Value:
    return as_view(folded(x)).reshape([]).simple().in_memory()[[]]


def _candidates(scores: View, least: Data | None) -> tuple[View, View]:
    """Each row's boxes from the best on, as far as any row has scores that are high enough; and
    whether each has."""
    rows, size = scores.shape
    if least is None:
        order = first_in_order(words_of(scores, descending=True), size)
        return order, compute(order.shape, lambda _: True, "is_open")
    passes = pointwise(lambda x, end: x > end, scores, as_view(least).reshape([]), name="passes")
    counts = total_of(lambda flag: te.cast(flag, "int64"), passes, [1], "counts")
    counts = counts.simple().in_memory()
    keys = pointwise(lambda x, is_in: te.where(is_in, x, -math.inf), scores, passes, name="scores")
    k = te.reduce_axis(rows + 1)
    most = compute([], lambda _: te.max(te.where(k < rows, counts[[k, 0]], 0), k), "most")
    order = first_in_order(words_of(keys, descending=True), size_from(most, size))
    return order, compute(order.shape, lambda at: at[1] < counts[[at[0], 0]], "is_open")


def _survivors(sides: Tensor, alive: Tensor, count: Extent, most: Value, overlap: Value) -> Tensor:
    """Each box that is still alive at its turn strikes out the later ones that it overlaps, or all
    of them if it is the last that may be kept."""
    rows = alive.shape[:1]

    def step(t: Value, kept: Tensor, alive: Tensor) -> tuple[Tensor, Tensor]:
        at = t // _BLOCK, t % _BLOCK
        stays = te.compute(rows, lambda r: alive[r, *at], "stays")
        own = te.compute((5, *rows), lambda n, r: sides[n, r, *at], "own")
        total = te.compute(rows, lambda r: kept[r] + stays[r], "kept")

        def strike(r: Value, block: Value, i: Value) -> Change:
            def shared(n: int) -> Value:
                low = te.maximum(own[n, r], sides[n, r, block, i])
                return te.maximum(te.minimum(own[n + 2, r], sides[n + 2, r, block, i]) - low, 0)

            both = shared(0) * shared(1)
            is_hidden = both / (own[4, r] + sides[4, r, block, i] - both) > overlap
            is_later = te.cast(i, "int32") > te.cast(t - block * _BLOCK, "int32")
            survives = te.cast(~(is_later & (is_hidden | (total[r] >= most))), "int32")
            return (r, block, i), survives, (stays[r] != 0) & (block >= at[0])

        return total, te.update(alive, alive.shape, strike, "min", "strike")

    return te.fold(count, step, (zeros(rows, "int32"), alive), name="survivors")[1]
