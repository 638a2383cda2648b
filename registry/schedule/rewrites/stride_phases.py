"""A transposed convolution as one small convolution for each phase of its stride.

Its input is dilated with zeros, so each output position meets only every s-th tap. Writing the
position as `q × s + phase` leaves a dense convolution over q, with no products of those zeros.
"""

from __future__ import annotations

import functools

from registry.schedule.flow import Definition, Flow
from registry.schedule.rewrites.stages import (
    Replacement,
    factor_pairs,
    length,
    new_stage,
    read,
    size,
    windows,
    zero_outside,
)
from registry.workload import Tensor
from registry.workload.scalar.decide import conjuncts
from registry.workload.scalar.dtypes import is_float
from registry.workload.scalar.expr import Const, Load, Op, load, op, substitute
from registry.workload.scalar.index import Atom, Index, Var, as_extent, as_index
from registry.workload.scalar.ranges import bounds


def build(flow: Flow, stage: Definition) -> Replacement | None:
    return _build(stage, flow.fresh_name(f"{stage.name}_phase"))


@functools.lru_cache(maxsize=64)
def _build(stage: Definition, name: str) -> Replacement | None:
    for data, weight in factor_pairs(stage, converted=True, dynamic=True):
        slides = windows(data, dynamic=True)
        grids = {
            dimension: grid
            for dimension, grid in _grids(data.source).items()
            if dimension in slides and slides[dimension][0] not in weight.vars
        }
        if grids:
            return _phased(stage, data, weight, grids, name)
    return None


def _grids(tensor: Tensor) -> dict[int, tuple[int, int]]:
    """For each dimension that is zero off a grid: the grid's first position and its step."""
    match tensor.body:
        case Op("where", (condition, _, Const(0))) if tensor.reducer is None:
            tests = conjuncts(condition)
        case _:
            return {}
    grids = {}
    for test in tests:
        if isinstance(test, Op) and test.op == "eq" and as_index(0) in test.args:
            for side in test.args:
                term = side.term if isinstance(side, Index) else None
                if isinstance(term, Atom) and term.op == "mod" and term.args[1].is_const:
                    position, step = term.args[0], term.args[1].const
                    axis = Index(position.terms).var
                    if axis in tensor.axes and step > 1:
                        grids[tensor.axes.index(axis)] = -position.const, step
    return grids


def _phased(
    stage: Definition, data: Load, weight: Load, grids: dict[int, tuple[int, int]], name: str
) -> Replacement:
    dilated: Tensor = data.source
    slides = windows(data, dynamic=True)
    spatial, reduced = list(stage.tensor.axes), list(stage.tensor.reduce_axes)
    dense_axes = [Var(axis.name, axis.extent) for axis in dilated.axes]
    on_grid = [axis.index for axis in dense_axes]
    dense_at = list(data.indices)
    positions: dict[Var, Index] = {}
    taps: dict[Var, Index] = {}
    for dimension, (first, step) in grids.items():
        position, tap = slides[dimension]
        # position + shift = q × step + phase, and the taps that meet the grid count down by step.
        shift = size(tap) - 1 - first
        low, high = shift // step, (length(position) - 1 + shift) // step
        depth = -(-size(tap) // step)
        q, phase = (
            Var(position.name, as_extent(high - low + 1)),
            Var(f"{position.name}_phase", step),
        )
        u = Var(tap.name, depth, "reduce")
        positions[position] = (q.index + low) * step + phase.index - shift
        taps[tap] = size(tap) - 1 - phase.index - (depth - 1 - u.index) * step
        at = spatial.index(position)
        spatial[at : at + 1] = q, phase
        reduced[reduced.index(tap)] = u
        dense_axes[dimension] = Var(position.name, as_extent(length(q) + depth - 1))
        on_grid[dimension] = (dense_axes[dimension].index + low - (depth - 1)) * step + first
        dense_at[dimension] = q.index + u.index

    limits = [(on_grid[d], dilated.shape[d]) for d in grids]
    dense = new_stage(f"{name}_input", dense_axes, zero_outside(read(dilated, *on_grid), *limits))

    tapped = zero_outside(substitute(weight, taps), *((i, size(tap)) for tap, i in taps.items()))
    used = [axis for axis in (*spatial, *reduced) if axis in tapped.vars]
    own = {axis: Var(axis.name, axis.extent) for axis in used}
    body = substitute(tapped, {axis: var.index for axis, var in own.items()})
    weights = new_stage(f"{name}_weights", list(own.values()), body)

    factors = load(dense, tuple(dense_at)), read(weights, *used)
    product = op("mul", *(op("cast", x, dtype=stage.body.dtype) for x in factors))
    edges = [edge for axis, i in positions.items() for edge in (i, length(axis) - 1 - i)]
    last = new_stage(stage.name, spatial, product, reduced, "sum")
    # Where the stride does not divide the window, some phases have a tap too many.
    real = [index for index in taps.values() if is_float(last.dtype) and bounds(index)[0] < 0]
    return Replacement([dense, weights], last, positions, tuple(edges), tuple(real))
