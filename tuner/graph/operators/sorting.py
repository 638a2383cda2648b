"""Operators that put elements in order. Equal ones keep theirs, and NaN is the largest."""

from __future__ import annotations

from registry.workload import te
from registry.workload.scalar.index import Extent, product
from registry.workload.scalar.value import Value
from registry.workload.scans import zeros
from tuner.graph.data import Data
from tuner.graph.measured import size_from
from tuner.graph.operators.base import Operator
from tuner.graph.operators.cumulative import CumulativeSum
from tuner.graph.operators.indexing import Take, TakeAlongAxis
from tuner.graph.operators.ordering import first_in_order, words_of
from tuner.graph.operators.scatters import updated
from tuner.graph.operators.selection import places_of
from tuner.graph.pointwise import cast
from tuner.graph.sizes import axis_in
from tuner.graph.view import View, compute, inverse


class Sort(Operator):
    """The elements along an axis in order, and their positions. With a `count`, only so many."""

    axis: int = -1
    descending: bool = False
    typed_by, picks = (0, None), True

    def define(self, x: View, count: Data | None = None) -> list[Data]:
        if not x.ndim:
            return [each.reshape([]) for each in self.define(x.reshape([1]), count)]
        size = x.shape[axis := axis_in(self.axis, x.ndim)]
        kept = size if count is None else size_from(count, size)
        order = [*(n for n in x.order if n != axis), axis]
        others = [x.shape[n] for n in order[:-1]]
        rows = x.transpose(order).reshape([product(others), size]).in_memory()
        places = first_in_order(words_of(rows, self.descending), kept)
        results = TakeAlongAxis(1).define(rows, places), places
        return [each.reshape([*others, kept]).transpose(inverse(order)) for each in results]


class Unique(Operator):
    """The distinct elements, or slices along an `axis`: in order, or else as they first come. Then
    where each first comes, which of them each given one is, and how often each comes."""

    axis: int | None = None
    in_order: bool = True
    typed_by, picks = (0, None), True

    def define(self, x: View) -> list[Data]:
        x = x.reshape([product(x.shape)]) if self.axis is None else x
        size = x.shape[axis := axis_in(self.axis or 0, x.ndim)]
        words = _words_of_slices(x, axis)
        order, k = _first_row(first_in_order(words, size)), te.reduce_axis(words.shape[0])

        def is_new(at: list[Value]) -> Value:
            pair = (words[[k, 0, order[[i]]]] for i in (at[0], te.maximum(at[0] - 1, 0)))
            return (te.sum(te.cast(next(pair) != next(pair), "int64"), k) > 0) | (at[0] == 0)

        news = compute([size], is_new, "is_new")
        (count,) = (starts := places_of(news)).shape

        def length(at: list[Value]) -> Value:
            return te.where(at[0] + 1 < count, starts[[at[0] + 1]], size) - starts[at]

        firsts, counts = _picked(order, starts), compute([count], length, "counts")
        seen = CumulativeSum().define(cast(news, "int64"), [0])
        which = _placed(compute([size], lambda at: seen[at] - 1, "which"), order)
        if not self.in_order:
            turns = _first_row(first_in_order(words_of(firsts.reshape([1, count])), count))
            firsts, counts = _picked(firsts, turns), _picked(counts, turns)
            which = _picked(_placed(_positions(count), turns), which)
        return [Take(axis).define(x, firsts), firsts, which, counts]


def _words_of_slices(x: View, axis: int) -> View:
    """Keys for one row, whose elements are the slices along `axis`."""
    others = [n for n in range(x.ndim) if n != axis]
    columns = x.transpose([*others, axis]).reshape(
        [product(x.shape[n] for n in others), x.shape[axis]]
    )
    words = words_of(columns).transpose([1, 0, 2])
    return words.reshape([product(words.shape[:2]), 1, x.shape[axis]]).simple().in_memory()


def _first_row(x: View) -> View:
    return x.reshape(x.shape[1:]).simple()


def _positions(count: Extent) -> View:
    return compute([count], lambda at: at[0], "positions")


def _picked(x: View, places: View) -> View:
    source = x.tensor()
    return compute(places.shape, lambda at: source[places[at]], "gather")


def _placed(values: View, places: View) -> View:
    return updated(View.of(zeros(values.shape, values.dtype)), values, lambda at: [places[at]])
