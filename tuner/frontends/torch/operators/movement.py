"""Operators that view, join, pick or make tensors."""

from __future__ import annotations

import sys
from typing import Any

from tuner.frontends.onnx.node import Call
from tuner.frontends.torch.site import Site, Translator, like, require
from tuner.frontends.torch.values import dtype_name
from tuner.graph.ops import indexing
from tuner.graph.view import View

_END = sys.maxsize


def _same(site: Site, x: Any, **_: Any) -> str:
    return site.tensor(x)


def _view(site: Site, x: Any, **settings: Any) -> str:
    require("dtype" not in settings, "a view in another type")
    name, shape = site.values.unflattened.get(x, ("", None))
    if shape == site.shape:
        return name
    return (
        site.tensor(x)
        if site.shape_of(x) == site.shape
        else site.reshaped(site.tensor(x), site.shape)
    )


def _permute(site: Site, x: Any, dims: list[int]) -> str:
    return site.emit("Transpose", site.tensor(x), perm=[axis % len(dims) for axis in dims])


def _expanded(site: Site, name: str) -> str:
    return site.emit("Expand", name, site.sizes(site.shape))


def _expand(site: Site, x: Any, **_: Any) -> str:
    return site.tensor(x) if site.shape_of(x) == site.shape else _expanded(site, site.tensor(x))


def _filled(site: Site, value: Any) -> str:
    name, dtype = site.typed(value), dtype_name(site.result.dtype)
    return _expanded(site, name if dtype == site.dtype else site.cast(name, dtype))


def _sliced(site: Site, name: str, dim: int, start: Any, end: Any, step: Any = 1) -> str:
    ends = (0 if start is None else start), (_END if end is None else end)
    return site.emit("Slice", name, *(site.sizes([n]) for n in (*ends, dim, step)))


def _slice(site: Site, x: Any, dim: int, start: Any, end: Any, step: Any) -> str:
    same = site.shape_of(x) == site.shape and step == 1
    return site.tensor(x) if same else _sliced(site, site.tensor(x), dim, start, end, step)


def _slice_scatter(site: Site, x: Any, src: Any, dim: int, start: Any, end: Any, step: Any) -> str:
    require(step == 1 and site.shape_of(src)[dim] != 0, "assigning to an empty or strided slice")
    if site.shape_of(src) == site.shape:
        return site.typed(src)
    whole, at_end = site.tensor(x), end is None or (type(end) is int and end >= _END)
    parts = [_sliced(site, whole, dim, 0, start)] if start else []
    parts += [site.typed(src), *([] if at_end else [_sliced(site, whole, dim, end, None)])]
    return site.emit("Concat", *parts, axis=dim)


def _flip(site: Site, x: Any, dims: list[int]) -> str:
    name = site.tensor(x)
    for dim in dims:
        name = _sliced(site, name, dim, -1, -_END, -1)
    return name


def _split(site: Site, x: Any, split_sizes: list[Any], dim: int) -> tuple[str, ...]:
    sizes = site.sizes(split_sizes)
    return site.emit_several(len(split_sizes), "Split", site.tensor(x), sizes, axis=dim)


def _cat(site: Site, tensors: list[Any], dim: int) -> str:
    """A vector without elements may be joined to anything."""
    parts = [x for x in tensors if like(x).ndim == site.result.ndim]
    alike = all(like(x).dtype == site.result.dtype for x in parts)
    names = (site.tensor(x) if alike else site.cast(site.tensor(x), site.dtype) for x in parts)
    return site.emit("Concat", *names, axis=dim)


def _repeat(site: Site, x: Any, repeats: list[Any]) -> str:
    shape = [1] * (len(repeats) - like(x).ndim) + site.shape_of(x)
    return site.emit("Tile", site.reshaped(site.tensor(x), shape), site.sizes(repeats))


def _pad(site: Site, x: Any, pad: list[Any], value: Any) -> str:
    """PyTorch's pairs start at the last axis."""
    axes = [-1 - n for n in range(len(pad) // 2)]
    amounts = site.sizes([*pad[::2], *pad[1::2]])
    return site.emit("Pad", site.tensor(x), amounts, site.typed(value), site.sizes(axes))


def _arange(site: Site, end: Any, start: Any = 0, step: Any = 1, **_: Any) -> str:
    whole = not any(isinstance(n, float) for n in (start, end, step))
    ends = (site.tensor(n, "int64" if whole else "float64") for n in (start, end, step))
    return site.cast(site.emit("Range", *ends), site.dtype)


def _select(site: Site, x: Any, dim: int, index: Any) -> str:
    return site.emit("Gather", site.tensor(x), site.tensor(index, "int64"), axis=dim)


def _index_select(site: Site, x: Any, dim: int, index: Any) -> str:
    places = site.tensor(index) if like(index).ndim else site.reshaped(site.tensor(index), [1])
    return site.emit("Gather", site.tensor(x), places, axis=dim)


def _index(site: Site, x: Any, indices: list[Any]) -> str:
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    require(all(dtype_name(like(i).dtype) in ("int32", "int64") for i in given.values()), "a mask")
    if len(given) == 1:
        ((axis, index),) = given.items()
        return site.emit("Gather", site.tensor(x), site.tensor(index), axis=axis)

    def convert(call: Call) -> View:
        views = {axis: call.view(n) for n, axis in enumerate(given, 1)}
        return indexing.pick(call.view(0), views)

    return site.emit("Index", site.tensor(x), *map(site.tensor, given.values()), converter=convert)


OPERATORS: dict[str, Translator] = {
    **dict.fromkeys(("alias", "clone", "detach", "lift_fresh_copy"), _same),
    **dict.fromkeys(("_unsafe_view", "squeeze", "unsqueeze", "view"), _view),
    **dict.fromkeys(("_unsafe_index", "index"), _index),
    **dict.fromkeys(("full", "full_like"), lambda site, fill_value, **_: _filled(site, fill_value)),
    **dict.fromkeys(
        ("empty", "empty_strided", "empty_permuted"), lambda site, **_: _filled(site, 0)
    ),
    "arange": _arange,
    "cat": _cat,
    "constant_pad_nd": _pad,
    "copy": lambda site, src, **_: _filled(site, src),
    "embedding": lambda site, weight, indices, **_: site.emit(
        "Gather", site.tensor(weight), site.tensor(indices)
    ),
    "expand": _expand,
    "flip": _flip,
    "gather": lambda site, x, dim, index, **_: site.emit(
        "GatherElements", site.tensor(x), site.tensor(index), axis=dim
    ),
    "index_select": _index_select,
    "permute": _permute,
    "repeat": _repeat,
    "scalar_tensor": lambda site, s, **_: _filled(site, s),
    "select": _select,
    "slice": _slice,
    "slice_scatter": _slice_scatter,
    "split_with_sizes": _split,
}
