"""Moves the beams of a source between the batch and the queries of attention."""

from __future__ import annotations

from registry.workload.scalar.index import Extent, product
from tuner.graph import assume
from tuner.graph.data import Data, size_array
from tuner.graph.operators.base import Operator
from tuner.graph.operators.heads import SWAP
from tuner.graph.quantized import Held, shape_of
from tuner.graph.tensors import alias
from tuner.graph.view import View


class FoldBeams(Operator):
    """[sources * beams, heads, length, depth]  ->  [sources, heads, beams * length, depth]

    It is first broadcast along the batch and the length of the `queries`.
    """

    picks = True

    def define(self, x: View, queries: Held, keys: Held, told: Held) -> View:
        batch, _, length, _ = shape_of(queries)
        sources, beams = shape_of(keys)[0], shape_of(told)[1]
        assume.equal(batch, product([sources, beams]))
        _, heads, _, depth = (1,) * (4 - x.ndim) + x.shape
        return _regrouped(
            x.expand([batch, heads, length, depth]), sources, product([beams, length])
        )


class UnfoldBeams(Operator):
    picks = True

    def define(self, x: View, queries: Held) -> View:
        batch, _, length, _ = shape_of(queries)
        return _regrouped(x, batch, length)


class ShapeByBeam(Operator):
    """A part of the shape that keys would have, if they had a row for each of another value's."""

    start: int
    end: int | None
    typed_by = (None,)

    def define(self, keys: Held, rows: Held) -> Data:
        return size_array([shape_of(rows)[0], *shape_of(keys)[1:]][self.start : self.end])


def _regrouped(x: View, batch: Extent, length: Extent) -> View:
    """Projections write their rows before their heads, so this moves nothing."""
    _, heads, _, depth = x.shape
    return View.of(alias(x.transpose(SWAP).stored(), [batch, length, heads, depth])).transpose(SWAP)
