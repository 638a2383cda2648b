"""Operators that put elements in order, or keep as many as the data says."""

from __future__ import annotations

from typing import Any

from tuner.frontends.torch.site import Site, Translator, like, require
from tuner.graph.operators.movement import Expand, Transpose
from tuner.graph.operators.selection import Compress, NonZero
from tuner.graph.operators.sorting import Sort


def _sort(site: Site, x: Any, dim: int, descending: bool, count: Any = None) -> list[str]:
    """Equal elements keep their order."""
    operands = site.rounded(x, like(x).dtype), site.tensor(count, "int64")
    return site.emit_several(2, Sort(dim, descending), *operands)


def _nonzero(site: Site, x: Any) -> str:
    require(like(x).ndim, "the positions in a tensor without axes")
    rows = site.emit(NonZero(), site.rounded(x, like(x).dtype))
    return site.measured(site.emit(Transpose((1, 0)), rows), site.result)


def _masked_select(site: Site, x: Any, mask: Any) -> str:
    shapes = (site.sizes(site.shape_of(each)) for each in (mask, x))
    operands = (
        site.emit(Expand(), site.tensor(a), b) for a, b in zip((x, mask), shapes, strict=True)
    )
    return site.measured(site.emit(Compress(), *operands), site.result)


OPERATORS: dict[str, Translator] = {
    "masked_select": _masked_select,
    "nonzero": _nonzero,
    "sort": _sort,
    "topk": lambda site, x, k, dim, largest: _sort(site, x, dim, largest, k),
}
