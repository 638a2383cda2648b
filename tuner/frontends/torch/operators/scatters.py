"""Operators that change some elements of a tensor."""

from __future__ import annotations

import math
from typing import Any

from registry.workload.scalar.dtypes import is_float, limits
from tuner.frontends.torch.operators.movement import (
    END,
    index_operands,
    places_in,
    sliced,
)
from tuner.frontends.torch.site import Site, Translator, like, require
from tuner.graph.operators.elementwise import Equal, Mul, Where
from tuner.graph.operators.indexing import Concat, IndexCheck, Take
from tuner.graph.operators.movement import Expand, Range
from tuner.graph.operators.scatters import How, Put, ScatterAlongAxis

_HOWS: dict[str | None, How] = {
    None: "set",
    "add": "add",
    "sum": "add",
    "multiply": "mul",
    "prod": "mul",
    "amax": "max",
    "amin": "min",
    "mean": "mean",
}


def _scatter(
    site: Site,
    x: Any,
    dim: int,
    index: Any,
    src: Any = None,
    value: Any = None,
    reduce: str | None = None,
    include_self: bool = True,
) -> str:
    how, places, name = _how(site, reduce), places_in(site, x, index), site.tensor(x)
    require(like(index).ndim == like(x).ndim, "indices of another rank")
    require(src is None or like(src).ndim == like(x).ndim, "values of another rank")

    def everywhere(number: Any) -> str:
        return site.emit(Expand(), site.typed(number), site.sizes(site.shape_of(index)))

    if not include_self:
        require(how != "mean", "a mean without the old elements")
        least, most = (-math.inf, math.inf) if is_float(site.dtype) else limits(site.dtype)
        neutral = everywhere({"add": 0, "mul": 1, "max": least, "min": most}[how])
        name = site.emit(ScatterAlongAxis("set", dim), name, places, neutral)
    values = everywhere(value) if src is None else site.typed(src)
    return site.emit(ScatterAlongAxis(how, dim, "not negative"), name, places, values)


def _how(site: Site, reduce: str | None) -> How:
    require(reduce in _HOWS, f"the reduction {reduce!r}")
    require(reduce is None or site.dtype != "bool", "a reduction of flags")
    return _HOWS[reduce]


def _index_put(site: Site, x: Any, indices: list[Any], values: Any, accumulate: bool) -> str:
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    require(given and like(x).ndim, "an assignment without indices")
    (axis, mask), *others = given.items()
    is_mask = not like(mask).is_floating_point() and like(mask).element_size() == 1
    if is_mask and not (others or accumulate) and all(n == 1 for n in site.shape_of(values)):
        shape = [*site.shape_of(mask), *[1] * (like(x).ndim - axis - like(mask).ndim)]
        flags, value = site.reshaped(site.tensor(mask, "bool"), shape), site.typed(values)
        return site.emit(Where(), flags, site.reshaped(value, []), site.tensor(x))
    axes, checks, places = index_operands(site, x, indices)
    put = Put(_how(site, "add" if accumulate else None), axes, checks)
    return site.emit(put, site.tensor(x), site.typed(values), *places)


def _along(
    site: Site, x: Any, dim: int, index: Any, values: str, how: How, check: IndexCheck
) -> str:
    places = site.reshaped(places_in(site, x, index), site.shape_of(index) or [1])
    return site.emit(Put(how, (dim % like(x).ndim,), (check,)), site.tensor(x), values, places)


def _fitting(site: Site, x: Any, dim: int, index: Any, source: Any) -> str:
    """These operators do not broadcast, and tracing does not always check that."""
    require(like(x).ndim and like(index).ndim <= 1, "operands of these ranks")
    shape = site.shape_of(x)
    (shape[dim],) = site.shape_of(index) or [1]
    require(site.shape_of(source) == shape, "a source of another shape")
    require(like(source).dtype == like(x).dtype, "a source of another type")
    return site.typed(source)


def _index_copy(site: Site, x: Any, dim: int, index: Any, source: Any) -> str:
    return _along(site, x, dim, index, _fitting(site, x, dim, index, source), "set", "not negative")


def _index_add(site: Site, x: Any, dim: int, index: Any, source: Any, alpha: Any) -> str:
    values = _fitting(site, x, dim, index, source)
    values = values if alpha == 1 else site.emit(Mul(), values, site.typed(alpha))
    return _along(site, x, dim, index, values, _how(site, "add"), "not negative")


def _index_fill(site: Site, x: Any, dim: int, index: Any, value: Any) -> str:
    return _along(site, x, dim, index, site.typed(value), "set", "in range")


def _positions(site: Site, dim: int) -> str:
    return site.emit(
        Range(), *(site.reshaped(site.sizes([n]), []) for n in (0, site.shape[dim], 1))
    )


def _slice_scatter(site: Site, x: Any, src: Any, dim: int, start: Any, end: Any, step: Any) -> str:
    """Only an update can be written into the caller's own tensor, but a join fuses better."""
    require(0 not in site.shape, "assigning to a tensor without elements")
    if site.shape_of(src) == site.shape:
        return site.typed(src)
    if x.op == "placeholder" or step != 1 or site.shape_of(src)[dim] == 0:
        places = sliced(site, _positions(site, dim), 0, start, end, step)
        put = Put("set", (dim % like(x).ndim,), ("none",))
        return site.emit(put, site.tensor(x), site.typed(src), places)
    whole, at_end = site.tensor(x), end is None or (type(end) is int and end >= END)
    parts = [sliced(site, whole, dim, 0, start)] if start else []
    parts += [site.typed(src), *([] if at_end else [sliced(site, whole, dim, end, None)])]
    return site.emit(Concat(dim), *parts)


def _select_scatter(site: Site, x: Any, src: Any, dim: int, index: Any) -> str:
    shape, dim = site.shape, dim % like(x).ndim
    place = site.emit(Take(0, "in range"), _positions(site, dim), site.tensor(index, "int64"))
    if x.op == "placeholder":
        return site.emit(Put("set", (dim,), ("none",)), site.tensor(x), site.typed(src), place)
    chosen = site.emit(Equal(), _positions(site, dim), place)
    flags = site.reshaped(chosen, [shape[dim], *[1] * (len(shape) - dim - 1)])
    values = site.reshaped(site.typed(src), [*shape[:dim], 1, *shape[dim + 1 :]])
    return site.emit(Where(), flags, values, site.tensor(x))


OPERATORS: dict[str, Translator] = {
    "index_add": _index_add,
    "index_copy": _index_copy,
    "index_fill": _index_fill,
    "index_put": _index_put,
    "scatter": _scatter,
    "scatter_add": lambda site, x, dim, index, src: _scatter(site, x, dim, index, src, None, "add"),
    "scatter_reduce": _scatter,
    "select_scatter": _select_scatter,
    "slice_scatter": _slice_scatter,
}
