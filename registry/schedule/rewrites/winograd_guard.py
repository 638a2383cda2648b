"""Tells which tiles Winograd's transforms would spoil, and how to compute those directly.

A result's rounding error is in proportion to all that its tile reads. So a tile is sound if that is
finite, and each result's own window holds a fair share of it. The measure is *energy*: the sum of
the squares of the data, with each channel counted as heavily as the filters weigh it. Squares
overflow long before the transforms do, so the same test forestalls that.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence

from registry.schedule.flow import Repair
from registry.schedule.rewrites.convolution import Convolution
from registry.schedule.rewrites.stages import (
    fold,
    length,
    like,
    new_stage,
    read,
    size,
    zero_outside,
)
from registry.workload import Tensor
from registry.workload.scalar.expr import Expr, all_of, const, op, substitute
from registry.workload.scalar.index import Index, Var, as_index

# The least share of a tile's energy for a window, which ordinarily has a quarter or more. The
# error of a result is then at most that of data 16 times as large as what it reads.
_WINDOW_SHARE = 2.0**-10
# The same for a tap of a filter. It is laxer, since one filter that fails has every tile repaired.
_TAP_SHARE = 2.0**-16
_FILTER_ENERGIES = 2.0**-100, 2.0**80  # Below, a filter is dead. Above, its products may overflow.
_LEAST_GAIN = 2.0**-30  # So that the squares overflow in a channel that no filter weighs, too.
_HUM = 2.0**-60  # Added to each element, so that no square is a denormal, which would be slow.


def repair(conv: Convolution, name: str, axes: Sequence[Var], old: Mapping[Var, Index]) -> Repair:
    """`axes` are the tile, its sides and the filter. `old` has the convolution's axes in those."""
    taps = [window.tap for window in (*conv.others, *conv.transformed)]
    kept = (*taps, conv.channel, conv.filter)
    own = {axis: like(axis) for axis in kept}
    weight = substitute(conv.weight, {axis: var.index for axis, var in own.items()})
    filters = new_stage(f"{name}_filters", list(own.values()), weight)
    term = substitute(op("mul", conv.data, read(filters, *kept)), old)
    direct = new_stage(f"{name}_direct", axes, term, (*taps, conv.channel), "sum")
    sides = axes[1:-1]
    energy = _energy(conv, name, size(sides[0]), _gains(conv, name, filters))
    return Repair(op("not", _is_sound(conv, energy, sides, old)), direct)


def _gains(conv: Convolution, name: str, filters: Tensor) -> Tensor:
    """How heavily each channel counts, with every filter brought to one size. They are NaN if some
    filter is not finite, is vast, or has an outlier."""
    dtype, count = filters.dtype, len(conv.transformed)

    def squares(spatial: Sequence[int]) -> tuple[list[Var], Expr, list[Var]]:
        """The axes of `filters` at these positions, a weight's square, and the other axes."""
        kinds = {n % len(filters.axes) for n in spatial}
        at = [
            Var(axis.name, axis.extent, "spatial" if n in kinds else "reduce")
            for n, axis in enumerate(filters.axes)
        ]
        square = op("mul", read(filters, *at), read(filters, *at))
        return [at[n] for n in spatial], square, [x for x in at if x.kind == "reduce"]

    axes, square, summed = squares([*range(-2 - count, -2), -1])
    by_tap = new_stage(f"{name}_tap_energy", axes, square, summed, "sum")

    f, zero = like(conv.filter), const(0, dtype)
    dead, vast = (const(energy, dtype) for energy in _FILTER_ENERGIES)
    each = [read(by_tap, *tap, f) for tap in itertools.product(*map(range, map(size, axes[:-1])))]
    total = fold("add", each)
    fair = op("mul", total, const(_TAP_SHARE, dtype))
    even = all_of([op("or", op("eq", tap, zero), op("le", fair, tap)) for tap in each])
    sound = op("and", op("le", total, vast), op("or", op("le", total, dead), even))
    factor = op("div", const(1, dtype), op("max", total, dead))
    factors = new_stage(f"{name}_factors", [f], op("where", sound, factor, const(math.nan, dtype)))

    axes, square, summed = squares([-2])
    share = op("mul", square, read(factors, summed[-1]))
    shares = new_stage(f"{name}_shares", axes, share, summed, "sum")
    k = like(conv.channel)
    gain = op("add", op("sqrt", read(shares, k)), const(_LEAST_GAIN, dtype))
    return new_stage(f"{name}_gains", [k], gain)


def _energy(conv: Convolution, name: str, m: int, gains: Tensor) -> Tensor:
    """At each place that a tile reads: over the channels, and the windows that stay sums."""
    images = {axis: like(axis) for axis in conv.images}
    along = {w: Var(w.position.name, w.covered(m)) for w in conv.transformed}
    values = {axis: var.index for axis, var in images.items()}
    values |= {window.tap: as_index(0) for window in along}
    values |= {window.position: var.index for window, var in along.items()}
    edges = ((var.index, length(window.position) + window.halo) for window, var in along.items())
    element = zero_outside(substitute(conv.data, values), *edges)
    weighed = op("fma", element, read(gains, conv.channel), const(_HUM, element.dtype))
    axes = (*images.values(), *along.values())
    summed = (*(window.tap for window in conv.others), conv.channel)
    return new_stage(f"{name}_energy", axes, op("mul", weighed, weighed), summed, "sum")


def _is_sound(
    conv: Convolution, energy: Tensor, sides: Sequence[Var], old: Mapping[Var, Index]
) -> Expr:
    m, windows = size(sides[0]), conv.transformed

    def positions(at: Sequence[int]) -> list[Index]:
        return [old[w.position].substitute(dict(zip(sides, at, strict=True))) for w in windows]

    def summed(corner: Sequence[int], side: int, done: Sequence[int] = ()) -> Expr:
        """Row by row, so that neighbouring windows share their rows' sums."""
        if not corner:
            return read(energy, *(old[axis] for axis in conv.images), *positions(done))
        return fold("add", [summed(corner[1:], side, (*done, corner[0] + n)) for n in range(side)])

    last = windows[-1]
    total = summed([0] * len(sides), m + last.groups * last.width - 1)
    fair = op("mul", total, const(_WINDOW_SHARE, total.dtype))
    tests = [op("lt", total, const(math.inf, total.dtype))]
    for at in itertools.product(range(m), repeat=len(sides)):
        ends = zip(windows, positions(at), strict=True)
        beyond = [op("le", as_index(length(w.position)), position) for w, position in ends]
        tests.append(fold("or", [*beyond, op("le", fair, summed(at, size(last.tap)))]))
    return all_of(tests)
