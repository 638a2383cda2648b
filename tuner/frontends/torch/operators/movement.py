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
from tuner.graph.operators.selection import NonZero

END = sys.maxsize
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


def sliced(site: Site, name: str, dim: int, start: Any, end: Any, step: Any = 1) -> str:
    ends = (0 if start is None else start), (END if end is None else end)
    return site.emit(Slice(), name, *(site.sizes([n]) for n in (*ends, dim, step)))


def _slice(site: Site, x: Any, dim: int, start: Any, end: Any, step: Any) -> str:
    same = site.shape_of(x) == site.shape and step == 1
    return site.tensor(x) if same else sliced(site, site.tensor(x), dim, start, end, step)


def _flip(site: Site, x: Any, dims: list[int]) -> str:
    name = site.tensor(x)
    for dim in dims:
        name = sliced(site, name, dim, -1, -END, -1)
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


def places_in(site: Site, x: Any, index: Any) -> str:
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
    places = places_in(site, x, index)
    places = places if like(index).ndim else site.reshaped(places, [1])
    return site.emit(Take(dim, "not negative"), site.tensor(x), places)


def _embedding(site: Site, weight: Any, indices: Any) -> str:
    return site.emit(Take(0, "not negative"), site.tensor(weight), places_in(site, weight, indices))


def _gather(site: Site, x: Any, dim: int, index: Any) -> str:
    require(like(x).ndim == like(index).ndim, "indices of another rank")
    return site.emit(TakeAlongAxis(dim, "not negative"), site.tensor(x), places_in(site, x, index))


def index_operands(
    site: Site, x: Any, indices: list[Any]
) -> tuple[tuple[int, ...], tuple[IndexCheck, ...], list[str]]:
    """The axes that are indexed, each with its check and its positions. A mask stands for the
    positions of its flags, on as many axes as it has."""
    found: list[tuple[IndexCheck, str] | None] = []
    is_checked = not operator_name(site.node).startswith("_unsafe")
    for index in indices:
        if index is None:
            found.append(None)
        elif like(index).dtype in (torch.bool, torch.uint8):
            shape = site.shape_of(index)
            require(shape and shape == site.shape_of(x)[len(found) :][: len(shape)], "this mask")
            rows = site.emit(NonZero(), site.tensor(index))
            parts = (site.emit(Take(0), rows, site.tensor(n, "int64")) for n in range(len(shape)))
            found += [("none", part) for part in parts]
        else:  # Attention's masks are full of ranges, which are safe.
            is_safe = not is_checked or _follows_from_sizes(index)
            found.append(("none" if is_safe else "in range", places_in(site, x, index)))
    given = {axis: each for axis, each in enumerate(found) if each}
    return tuple(given), tuple(x[0] for x in given.values()), [x[1] for x in given.values()]


def _index(site: Site, x: Any, indices: list[Any]) -> str:
    axes, checks, places = index_operands(site, x, indices)
    operator = Pick(axes, checks) if len(axes) > 1 else Take(axes[0], checks[0])
    name = site.emit(operator, site.tensor(x), *places)
    has_mask = any(like(each).element_size() == 1 for each in indices if each is not None)
    return site.measured(name, site.result) if has_mask else name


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
    "split_with_sizes": _split,
}
