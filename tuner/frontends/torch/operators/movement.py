"""Operators that view, join, pick or make tensors."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import fx

from tuner.frontends.torch.site import Site, Translator, like, operator_name, require
from tuner.frontends.torch.values import dtype_name, expression
from tuner.graph.operators.indexing import Concat, IndexCheck, Pad, Pick, Take, TakeAlongAxis
from tuner.graph.operators.movement import Expand, Range, Slice, Split, Tile, Transpose

_END = sys.maxsize
_MOST_STEPS = 16


def _same(site: Site, x: Any) -> str:
    return site.tensor(x)


def _as_strided(site: Site, x: Any, storage_offset: Any) -> str:
    """Pools use it to give an axis of one element another stride."""
    given, shape = like(x), site.shape
    require(storage_offset is None and site.shape_of(x) == shape, "a view of other elements")
    steps = zip(shape, given.stride(), site.result.stride(), strict=True)
    same = (size == 1 or expression(a) == expression(b) for size, a, b in steps)
    require(all(same), "a view of other elements")
    return site.tensor(x)


def _view(site: Site, x: Any) -> str:
    name, shape = site.values.unflattened.get(x, ("", None))
    if shape == site.shape:
        return name
    return (
        site.tensor(x)
        if site.shape_of(x) == site.shape
        else site.reshaped(site.tensor(x), site.shape)
    )


def _permute(site: Site, x: Any, dims: list[int]) -> str:
    return site.emit(Transpose(tuple(axis % len(dims) for axis in dims)), site.tensor(x))


def _expanded(site: Site, name: str) -> str:
    return site.emit(Expand(), name, site.sizes(site.shape))


def _expand(site: Site, x: Any) -> str:
    return site.tensor(x) if site.shape_of(x) == site.shape else _expanded(site, site.tensor(x))


def _filled(site: Site, value: Any) -> str:
    name, dtype = site.typed(value), dtype_name(site.result.dtype)
    return _expanded(site, name if dtype == site.dtype else site.cast(name, dtype))


def _sliced(site: Site, name: str, dim: int, start: Any, end: Any, step: Any = 1) -> str:
    ends = (0 if start is None else start), (_END if end is None else end)
    return site.emit(Slice(), name, *(site.sizes([n]) for n in (*ends, dim, step)))


def _slice(site: Site, x: Any, dim: int, start: Any, end: Any, step: Any) -> str:
    same = site.shape_of(x) == site.shape and step == 1
    return site.tensor(x) if same else _sliced(site, site.tensor(x), dim, start, end, step)


def _slice_scatter(site: Site, x: Any, src: Any, dim: int, start: Any, end: Any, step: Any) -> str:
    require(step == 1 and site.shape_of(src)[dim] != 0, "assigning to an empty or strided slice")
    require(0 not in site.shape, "assigning to a tensor without elements")
    if site.shape_of(src) == site.shape:
        return site.typed(src)
    whole, at_end = site.tensor(x), end is None or (type(end) is int and end >= _END)
    parts = [_sliced(site, whole, dim, 0, start)] if start else []
    parts += [site.typed(src), *([] if at_end else [_sliced(site, whole, dim, end, None)])]
    return site.emit(Concat(dim), *parts)


def _flip(site: Site, x: Any, dims: list[int]) -> str:
    name = site.tensor(x)
    for dim in dims:
        name = _sliced(site, name, dim, -1, -_END, -1)
    return name


def _split(site: Site, x: Any, split_sizes: list[Any], dim: int) -> list[str]:
    sizes = site.sizes(split_sizes)
    return site.emit_several(len(split_sizes), Split(dim), site.tensor(x), sizes)


def _cat(site: Site, tensors: list[Any], dim: int) -> str:
    """A vector without elements may be joined to anything."""
    parts = [x for x in tensors if like(x).ndim == site.result.ndim]
    alike = all(like(x).dtype == site.result.dtype for x in parts)
    names = (site.tensor(x) if alike else site.cast(site.tensor(x), site.dtype) for x in parts)
    return site.emit(Concat(dim), *names)


def _repeat(site: Site, x: Any, repeats: list[Any]) -> str:
    shape = [1] * (len(repeats) - like(x).ndim) + site.shape_of(x)
    return site.emit(Tile(), site.reshaped(site.tensor(x), shape), site.sizes(repeats))


def _pad(site: Site, x: Any, pad: list[Any], value: Any) -> str:
    """PyTorch's pairs start at the last axis."""
    axes = [-1 - n for n in range(len(pad) // 2)]
    amounts = site.sizes([*pad[::2], *pad[1::2]])
    return site.emit(Pad(), site.tensor(x), amounts, site.typed(value), site.sizes(axes))


def _arange(site: Site, end: Any, start: Any = 0, step: Any = 1) -> str:
    whole = not any(isinstance(n, float) for n in (start, end, step))
    ends = (site.tensor(n, "int64" if whole else "float64") for n in (start, end, step))
    return site.cast(site.emit(Range(), *ends), site.dtype)


def _select(site: Site, x: Any, dim: int, index: Any) -> str:
    return site.emit(Take(dim), site.tensor(x), site.tensor(index, "int64"))


def _places(site: Site, x: Any, index: Any) -> str:
    require(like(x).ndim, "indexing a tensor without axes")
    require(dtype_name(like(index).dtype) in ("int32", "int64"), "a mask")
    return site.tensor(index)


def _follows_from_sizes(x: fx.Node) -> bool:
    """Whether it is made of ranges, in a few steps."""
    behind = [x]
    for node in behind:
        tensors = [each for each in node.all_input_nodes if isinstance(like(each), torch.Tensor)]
        if len(behind) > _MOST_STEPS or not (tensors or operator_name(node) == "arange"):
            return False
        behind += tensors
    return True


def _index_select(site: Site, x: Any, dim: int, index: Any) -> str:
    places = _places(site, x, index)
    places = places if like(index).ndim else site.reshaped(places, [1])
    return site.emit(Take(dim, "not negative"), site.tensor(x), places)


def _embedding(site: Site, weight: Any, indices: Any) -> str:
    return site.emit(Take(0, "not negative"), site.tensor(weight), _places(site, weight, indices))


def _gather(site: Site, x: Any, dim: int, index: Any) -> str:
    require(like(x).ndim == like(index).ndim, "indices of another rank")
    return site.emit(TakeAlongAxis(dim, "not negative"), site.tensor(x), _places(site, x, index))


def _index(site: Site, x: Any, indices: list[Any]) -> str:
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    is_checked = operator_name(site.node) == "index"

    def check(index: fx.Node) -> IndexCheck:
        """Masks are full of ranges, which are safe."""
        return "in range" if is_checked and not _follows_from_sizes(index) else "none"

    axes, checks = tuple(given), tuple(map(check, given.values()))
    operator = Pick(axes, checks) if len(axes) > 1 else Take(axes[0], checks[0])
    return site.emit(operator, site.tensor(x), *(_places(site, x, i) for i in given.values()))


OPERATORS: dict[str, Translator] = {
    **dict.fromkeys(("alias", "clone", "detach", "lift_fresh_copy"), _same),
    **dict.fromkeys(("_unsafe_view", "squeeze", "unsqueeze", "view"), _view),
    **dict.fromkeys(("full", "full_like"), lambda site, fill_value: _filled(site, fill_value)),
    **dict.fromkeys(("empty", "empty_strided", "empty_permuted"), lambda site: _filled(site, 0)),
    "_unsafe_index": _index,
    "arange": _arange,
    "as_strided": _as_strided,
    "cat": _cat,
    "constant_pad_nd": _pad,
    "copy": lambda site, src: _filled(site, src),
    "embedding": _embedding,
    "expand": _expand,
    "flip": _flip,
    "gather": _gather,
    "index": _index,
    "index_select": _index_select,
    "permute": _permute,
    "repeat": _repeat,
    "scalar_tensor": lambda site, s: _filled(site, s),
    "select": _select,
    "slice": _slice,
    "slice_scatter": _slice_scatter,
    "split_with_sizes": _split,
}
