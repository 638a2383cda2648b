"""Winograd's minimal filtering F(m×m, 3×3): fewer multiplications for a 3×3 convolution.

    Y = Aᵀ [(G g Gᵀ) ⊙ (Bᵀ d B)] A

The matrices interpolate at 0, ±1 and infinity for m = 2, and also at ±2 for m = 4. An infinite
or NaN input spreads to the whole of each output tile that reads it.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence

from registry.schedule.flow import Definition, Flow
from registry.schedule.rewrites.stages import (
    Replacement,
    factor_pairs,
    new_stage,
    read,
    size,
    windows,
    zero_outside,
)
from registry.workload import Tensor
from registry.workload.dtypes import is_float
from registry.workload.expr import Expr, Load, const, op, substitute
from registry.workload.index import Index, Var, as_index, product

Matrix = Sequence[Sequence[float]]

_INPUT: dict[int, Matrix] = {
    2: ((1, 0, -1, 0), (0, 1, 1, 0), (0, -1, 1, 0), (0, 1, 0, -1)),
    4: (
        (4, 0, -5, 0, 1, 0),
        (0, -4, -4, 1, 1, 0),
        (0, 4, -4, -1, 1, 0),
        (0, -2, -1, 2, 1, 0),
        (0, 2, -1, -2, 1, 0),
        (0, 4, 0, -5, 0, 1),
    ),
}
_FILTER: dict[int, Matrix] = {
    2: ((1, 0, 0), (1 / 2, 1 / 2, 1 / 2), (1 / 2, -1 / 2, 1 / 2), (0, 0, 1)),
    4: (
        (1 / 4, 0, 0),
        (-1 / 6, -1 / 6, -1 / 6),
        (-1 / 6, 1 / 6, -1 / 6),
        (1 / 24, 1 / 12, 1 / 6),
        (1 / 24, -1 / 12, 1 / 6),
        (0, 0, 1),
    ),
}
_OUTPUT: dict[int, Matrix] = {
    2: ((1, 1, 1, 0), (0, 1, -1, -1)),
    4: ((1, 1, 1, 1, 1, 0), (0, 1, -1, 2, -2, 0), (0, 1, 1, 4, 4, 0), (0, 1, -1, 8, -8, 1)),
}


def build(flow: Flow, stage: Definition, tile: int = 4) -> Replacement | None:
    name = flow.fresh_name(f"{stage.name}_winograd")
    return _build(stage, name, tile)


# The search asks for the same stages thousands of times.
@functools.lru_cache(maxsize=64)
def _build(stage: Definition, name: str, m: int) -> Replacement | None:
    for data, weight in factor_pairs(stage):
        slides = list(windows(data).values())
        if len(slides) != 2 or any(tap.extent != 3 for _, tap in slides):
            continue
        (y, ry), (x, rx) = slides
        channels = [a for a in stage.tensor.reduce_axes if a not in (ry, rx)]
        filters = [a for a in stage.tensor.axes if a in weight.vars]
        if (
            len(channels) == len(filters) == 1
            and filters[0] not in data.vars
            and is_float(data.dtype)
        ):
            (c,), (o,) = channels, filters
            images = [a for a in stage.tensor.axes if a not in (y, x, o)]
            weights = _transformed_weights(weight, (ry, rx, c, o), name, m)
            return _convolve(stage, data, weights, images, (y, x, o), (ry, rx, c), name, m)
    return None


def _transformed_weights(weight: Load, axes: Sequence[Var], name: str, m: int) -> list[Tensor]:
    own = {axis: Var(axis.name, axis.extent) for axis in axes}
    taps = new_stage(
        f"{name}_taps", list(own.values()), substitute(weight, {a: v.index for a, v in own.items()})
    )
    row, column = Var("a", m + 2), Var("r", 3)
    entries = [_select(column, [const(v, weight.dtype) for v in line]) for line in _FILTER[m]]
    table = new_stage(f"{name}_table", (row, column), _select(row, entries))

    a, b, c, o = (
        Var("a", m + 2),
        Var("b", m + 2),
        Var("c", axes[2].extent),
        Var("o", axes[3].extent),
    )
    terms = [
        op("mul", op("mul", read(table, a, i), read(table, b, j)), read(taps, i, j, c, o))
        for i, j in itertools.product(range(3), repeat=2)
    ]
    total = functools.reduce(lambda left, right: op("add", left, right), terms)
    return [taps, table, new_stage(f"{name}_weights", (a, b, c, o), total)]


def _convolve(
    stage: Definition,
    data: Load,
    weights: list[Tensor],
    images: list[Var],
    spatial: tuple[Var, Var, Var],
    reduced: tuple[Var, Var, Var],
    name: str,
    m: int,
) -> Replacement:
    (y, x, o), (ry, rx, c) = spatial, reduced
    rows, columns = -(-size(y) // m), -(-size(x) // m)
    count = product(axis.extent or 0 for axis in images)

    def unravel(flat: Index) -> dict[Var, Index]:
        places = {}
        for axis in images[:0:-1]:
            places[axis], flat = flat % size(axis), flat // size(axis)
        return places | dict.fromkeys(images[:1], flat)

    def tile_axes(side: int, last: Var) -> tuple[Var, Var, Var, Var]:
        tiles = Var("p", product((count, rows, columns)))
        return tiles, Var("a", side), Var("b", side), Var(last.name, last.extent)

    def corner(p: Var) -> tuple[Index, Index, Index]:
        return p.index // (rows * columns), p.index // columns % rows * m, p.index % columns * m

    n, h, w = Var("n", count), Var("h", rows * m + 2), Var("w", columns * m + 2)
    k = Var(c.name, c.extent)
    pixel = substitute(data, {**unravel(n.index), y: h.index, x: w.index, ry: 0, rx: 0, c: k.index})
    inside = zero_outside(pixel, (h.index, size(y) + 2), (w.index, size(x) + 2))
    image = new_stage(f"{name}_image", (n, h, w, k), inside)

    p, a, b, k = tile_axes(m + 2, c)
    at, top, left = corner(p)
    body = _sandwich(_INPUT[m], a, b, lambda i, j: read(image, at, top + i, left + j, k))
    tiles = new_stage(f"{name}_tiles", (p, a, b, k), body)

    (p, a, b, f), k = tile_axes(m + 2, o), Var(c.name, c.extent, "reduce")
    body = op("mul", read(tiles, p, a, b, k), read(weights[-1], a, b, k, f))
    products = new_stage(f"{name}_products", (p, a, b, f), body, (k,), "sum")

    p, a, b, f = tile_axes(m, o)
    body = _sandwich(_OUTPUT[m], a, b, lambda i, j: read(products, p, i, j, f))
    at, top, left = corner(p)
    axes = {**unravel(at), y: top + a.index, x: left + b.index, o: f.index}
    return Replacement(
        [*weights, image, tiles, products],
        new_stage(stage.name, (p, a, b, f), body),
        axes,
        (size(y) - 1 - axes[y], size(x) - 1 - axes[x]),
    )


def _sandwich(matrix: Matrix, a: Var, b: Var, element: Callable[[int, int], Expr]) -> Expr:
    """(M d Mᵀ)[a, b]. Once a and b are unrolled the selections fold, and rows are shared."""
    side = range(len(matrix[0]))
    rows = [
        _select(a, [_combine(line, [element(i, j) for i in side]) for line in matrix]) for j in side
    ]
    return _select(b, [_combine(line, rows) for line in matrix])


def _combine(coefficients: Sequence[float], values: Sequence[Expr]) -> Expr:
    # A term with coefficient 1 goes first, so that every product can fuse with an addition.
    terms = sorted(zip(coefficients, values, strict=True), key=lambda term: term[0] != 1)
    total = terms[0][1]
    for coefficient, value in terms[1:]:
        if abs(coefficient) == 1:
            total = op("add" if coefficient > 0 else "sub", total, value)
        elif coefficient:
            total = op("add", total, op("mul", value, const(coefficient, value.dtype)))
    return total


def _select(axis: Var, cases: Sequence[Expr]) -> Expr:
    chosen = cases[-1]
    for position in reversed(range(len(cases) - 1)):
        chosen = op("where", op("eq", axis.index, as_index(position)), cases[position], chosen)
    return chosen
