"""Winograd's minimal filtering F(m×m, 3×3) or F(m, r): fewer multiplications for short windows.

    Y = Aᵀ [(G g Gᵀ) ⊙ (Bᵀ d B)] A

The matrices interpolate at 0, ±1 and infinity for m = 2, and also at ±2 for m = 4, and at ±½ for
more taps. They mix the elements of a tile, so `winograd_guard` has those that this would spoil
computed directly.

For bytes and m = 2 it is exact: with 2G in place of G, the transforms are sums that fit 16 bits,
and the result comes out doubled along each axis.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

from registry.schedule.flow import Definition, Flow
from registry.schedule.rewrites import winograd_guard
from registry.schedule.rewrites.convolution import GROUPED_TILE, Convolution, Window
from registry.schedule.rewrites.stages import (
    Replacement,
    factor_pairs,
    fold,
    length,
    like,
    new_stage,
    read,
    select,
    size,
    windows,
    zero_outside,
)
from registry.workload import Tensor
from registry.workload.scalar.dtypes import is_float
from registry.workload.scalar.expr import Expr, Load, const, op, substitute
from registry.workload.scalar.index import (
    Extent,
    Index,
    Kind,
    Var,
    as_extent,
    as_index,
    maximum,
    product,
)
from registry.workload.scalar.ranges import bounds, simplify

Matrix = Sequence[Sequence[float]]

_POINTS = (0, 1, -1, 2, -2, 0.5, -0.5)
_MOST_TAPS = 16


class Transforms(NamedTuple):
    input: Matrix
    filter: Matrix
    output: Matrix


@functools.cache
def transforms(m: int, taps: int = 3) -> Transforms:
    """Toom and Cook's: evaluate at some points and at infinity, multiply, and interpolate."""
    points = _POINTS[: m + taps - 2]

    def vanishing(roots: Sequence[float]) -> list[float]:
        """The coefficients of the polynomial with these roots, from the constant on."""
        terms = [1.0, *[0.0] * len(points)]
        for root in roots:
            terms = [lower - root * own for lower, own in zip([0, *terms], terms, strict=False)]
        return terms

    others = {p: [q for q in points if q != p] for p in points}
    filters = [[p**n / math.prod(p - q for q in others[p]) for n in range(taps)] for p in points]
    return Transforms(
        [*map(vanishing, (*others.values(), points))],
        [*filters, [0] * (taps - 1) + [1]],
        [[*(p**n for p in points), int(n == m - 1)] for n in range(m)],
    )


def build(flow: Flow, stage: Definition, tile: int = 4) -> Replacement | None:
    name = flow.fresh_name(f"{stage.name}_winograd")
    return _build(stage, name, tile, in_integers=False)


def build_in_integers(flow: Flow, stage: Definition) -> Replacement | None:
    return _build(stage, flow.fresh_name(f"{stage.name}_winograd"), 2, in_integers=True)


# The search asks for the same stages thousands of times.
@functools.lru_cache(maxsize=64)
def _build(stage: Definition, name: str, m: int, in_integers: bool) -> Replacement | None:
    for data, weight in factor_pairs(stage, converted=in_integers, dynamic=True):
        slides = [
            Window(position, tap, cast(Index, data.indices[d]).terms[tap])
            for d, (position, tap) in windows(data, dilated=True, dynamic=True).items()
        ]
        transformed = [window for window in slides if window.tap.extent == 3][-2:]
        if not transformed and m == GROUPED_TILE:
            transformed = [window for window in slides if 3 < size(window.tap) <= _MOST_TAPS][-1:]
        channels = [a for a in stage.tensor.reduce_axes if all(a is not w.tap for w in slides)]
        filters = [a for a in stage.tensor.axes if a in weight.vars]
        plain = len(channels) == len(filters) == 1 and filters[0] not in data.vars
        fits = _sums_fit(stage, data, weight) if in_integers else is_float(data.dtype)
        if transformed and plain and fits and all(isinstance(a.extent, int) for a in filters):
            taken = (*filters, *(window.position for window in transformed))
            images = [a for a in stage.tensor.axes if a not in taken]
            others = [window for window in slides if window not in transformed]
            conv = Convolution(data, weight, transformed, others, images, *channels, *filters)
            shifts = any(window.halo for window in others)
            if all(isinstance(a.extent, int) and a.extent for a in images[1:] if shifts):
                return _convolve(stage, conv, name, m)
    return None


def _sums_fit(stage: Definition, data: Load, weight: Load) -> bool:
    """Whether they are bytes, and four times any sum of their products fits `int32`."""
    terms = bounds(product(map(length, stage.tensor.reduce_axes)))[1]
    are_bytes = {data.dtype, weight.dtype} <= {"int8", "uint8"} and stage.body.dtype == "int32"
    return (
        are_bytes
        and 4 * terms * 255 * (128 if "int8" in (data.dtype, weight.dtype) else 255) < 2**31
    )


def _widened(value: Expr, dtype: str) -> Expr:
    return value if is_float(value.dtype) else op("cast", value, dtype=dtype)


def _transformed_weights(conv: Convolution, name: str, m: int) -> list[Tensor]:
    kept = (*(window.tap for window in conv.others), conv.channel, conv.filter)
    own = {axis: like(axis) for axis in (*(window.tap for window in conv.transformed), *kept)}
    body = substitute(conv.weight, {axis: var.index for axis, var in own.items()})
    taps = new_stage(f"{name}_taps", list(own.values()), body := _widened(body, "int16"))
    scale = 1 if is_float(body.dtype) else 2
    matrix, last = transforms(m, conv.transformed[-1].width).filter, conv.transformed[-1]
    row, column = Var("a", len(matrix)), Var("r", last.width)
    entries = [select(column, [const(v * scale, body.dtype) for v in line]) for line in matrix]
    table = new_stage(f"{name}_table", (row, column), select(row, entries))

    sides, rest, groups = _sides(conv, len(matrix)), list(map(like, kept)), _groups(last)

    def tap(at: Sequence[int]) -> Expr:
        if not groups:
            return read(taps, *at, *rest)
        place = groups[0].index * last.width + at[0]
        return zero_outside(read(taps, place, *rest), (place, size(last.tap)))

    terms = [
        fold("mul", [*map(read, itertools.repeat(table), sides, at), tap(at)])
        for at in itertools.product(range(last.width), repeat=len(sides))
    ]
    total = fold("add", terms)
    return [taps, table, new_stage(f"{name}_weights", (*sides, *groups, *rest), total)]


def _groups(window: Window, kind: Kind = "spatial") -> list[Var]:
    """The axis of its groups of taps, if it has several."""
    return [Var("g", window.groups, kind)] * (window.groups > 1)


def _convolve(stage: Definition, conv: Convolution, name: str, m: int) -> Replacement:
    """Tiles are numbered along one axis, `p`, through every plane of every image."""
    slides, grid = conv.transformed, [window.tiles(m) for window in conv.transformed]
    halos = {window.position: window.halo for window in conv.others}
    written = [axis.extent or 0 for axis in conv.images]
    needed = [n + halos.get(axis, 0) for axis, n in zip(conv.images, written, strict=True)]

    matrices, spare = transforms(m, slides[-1].width), slides[-1].spare

    def tile_axes(planes: list[Extent], side: int, last: Var, fewer: int = 0) -> list[Var]:
        count = as_index(product((*planes, *grid)) - fewer)
        count = count if bounds(count)[0] >= 0 or not fewer else maximum(count, 0)
        return [Var("p", as_extent(count)), *_sides(conv, side), like(last)]

    def places(p: Var, within: Sequence[Index | int]) -> list[Index]:
        """The plane, and the position along each window."""
        plane, *tiles = _digits(p.index, [0, *grid])
        starts = (
            t * m if w.step == 1 else t // w.step * m * w.step + t % w.step
            for t, w in zip(tiles, slides, strict=True)
        )
        return [plane, *(s + i * w.step for s, i, w in zip(starts, within, slides, strict=True))]

    n, k = Var("n", product(needed)), like(conv.channel)
    along = [Var(x, w.covered(m)) for x, w in zip("hw", slides, strict=False)]
    values = dict(zip(conv.images, _digits(n.index, needed), strict=False))
    values |= {window.tap: as_index(0) for window in (*slides, *conv.others)}
    values |= {w.position: x.index for w, x in zip(slides, along, strict=True)}
    edges = ((x.index, length(w.position) + w.halo) for w, x in zip(slides, along, strict=True))
    pixel = zero_outside(substitute(conv.data, {**values, conv.channel: k.index}), *edges)
    image = new_stage(f"{name}_image", (n, *along, k), pixel)

    p, *sides, k = axes = tile_axes(needed, len(matrices.input), conv.channel)
    body = transformed_tile(
        matrices.input, sides, lambda at: _widened(read(image, *places(p, at), k), "int16")
    )
    tiles = new_stage(f"{name}_tiles", axes, body)

    weights = _transformed_weights(conv, name, m)
    p, *sides, f = axes = tile_axes(written, len(matrices.input), conv.filter, spare)
    *taps, k = summed = [
        Var(axis.name, axis.extent, "reduce")
        for axis in (*(window.tap for window in conv.others), conv.channel)
    ]
    shifts = {w.position: tap.index * w.step for w, tap in zip(conv.others, taps, strict=True)}
    source = _moved(p.index, conv.images, written, needed, product(grid), shifts)
    for group in _groups(slides[-1], "reduce"):
        source, summed = source + group.index * slides[-1].step, [group, *summed]
    factors = read(tiles, source, *sides, k), read(weights[-1], *sides, *summed, f)
    body = op("mul", *(_widened(x, "int32") for x in factors))
    products = new_stage(f"{name}_products", axes, body, summed, "sum")

    p, *sides, f = axes = tile_axes(written, m, conv.filter, spare)
    body = transformed_tile(matrices.output, sides, lambda at: read(products, p, *at, f))
    plane, *positions = places(p, [side.index for side in sides])
    old = dict(zip(conv.images, _digits(plane, written), strict=False)) | {conv.filter: f.index}
    old |= {w.position: at for w, at in zip(slides, positions, strict=True)}
    guards = tuple(length(w.position) - 1 - old[w.position] for w in slides)
    if is_float(body.dtype):
        repair = winograd_guard.repair(conv, name, axes, old)
    else:
        body, repair = op("shr", body, const(len(sides), "int32")), None
    last = new_stage(stage.name, axes, body)
    return Replacement([*weights, image, tiles, products], last, old, guards, repair=repair)


def _moved(
    p: Index,
    images: list[Var],
    written: list[Extent],
    needed: list[Extent],
    per_plane: Extent,
    shifts: dict[Var, Index],
) -> Index:
    """The input tile that output tile `p` reads, where other windows shift the plane."""
    if written == needed:
        return p
    plane = as_index(0)
    for axis, digit, count in zip(images, _digits(p // per_plane, written), needed, strict=True):
        plane = plane * count + digit + shifts.get(axis, 0)
    return simplify(plane * per_plane + p % per_plane)


def _digits(flat: Index, bases: Sequence[Extent]) -> list[Index]:
    """Most significant first. That one is unbounded, so its base may be dynamic."""
    below = [product(bases[n + 1 :]) for n in range(len(bases))]
    return [flat // unit % bases[n] if n else flat // unit for n, unit in enumerate(below)]


def _sides(conv: Convolution, side: int) -> list[Var]:
    return [Var(name, side) for name in "ab"[: len(conv.transformed)]]


def transformed_tile(
    matrix: Matrix,
    sides: Sequence[Var],
    element: Callable[[tuple[int, ...]], Expr],
    fuses: bool = True,
) -> Expr:
    """(M d Mᵀ)[a, b], or (M d)[a]. Once the sides are unrolled the selections fold, and rows are
    shared. A workload has no fused multiply-add, so only a schedule `fuses`."""
    if not sides:
        return element(())
    rows = [
        transformed_tile(matrix, sides[:-1], lambda at, j=j: element((*at, j)), fuses)  # type: ignore[misc]
        for j in range(len(matrix[0]))
    ]
    return select(sides[-1], [_combine(line, rows, fuses) for line in matrix])


def _combine(coefficients: Sequence[float], values: Sequence[Expr], fuses: bool) -> Expr:
    # A term with coefficient 1 goes first, so that every product can fuse with an addition.
    terms = sorted(zip(coefficients, values, strict=True), key=lambda term: term[0] != 1)
    total = terms[0][1]
    for coefficient, value in terms[1:]:
        if abs(coefficient) == 1:
            total = op("add" if coefficient > 0 else "sub", total, value)
        elif coefficient and fuses:
            total = op("fma", value, const(coefficient, value.dtype), total)
        elif coefficient:
            scaled = op("mul", value, const(abs(coefficient), value.dtype))
            total = op("add" if coefficient > 0 else "sub", total, scaled)
    return total
