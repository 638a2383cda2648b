"""Spare a convolution the products with its padding, where those are many."""

from __future__ import annotations

import math

from registry.analysis.footprint import extent
from registry.rules.common.chooser import Chooser
from registry.rules.common.stages import is_unscheduled
from registry.rules.common.traits import Traits
from registry.schedule import Stage
from registry.schedule.rewrites import REWRITES
from registry.workload.scalar.index import Index, Var

_LEAST_DEPTH = 16  # Terms for each tap: enough to outweigh the test that skips it.
_OFFERED, _PREFERRED = 0.08, 0.2  # Shares of the products


@Traits(kind="cpu", layout_decisions=("skip_padding",))
def skip_padding(stage: Stage, choose: Chooser) -> None:
    """It is the default for a widely dilated window, whose outer taps mostly miss the image."""
    made = is_unscheduled(stage) and REWRITES["skip_padding"].build(
        stage.steps.plan.flow, stage.definition
    )
    if not made:
        return
    taps = {var for edge in made.skips for var in edge.vars}
    depth = math.prod(extent(axis) for axis in made.last.reduce_axes if axis not in taps)
    missed = sum(map(_share_beyond, made.skips))
    is_dilated = any(abs(edge.stride(tap) or 0) > 1 for edge in made.skips for tap in _taps(edge))
    preferred = is_dilated and missed >= _PREFERRED
    if depth >= _LEAST_DEPTH and missed >= _OFFERED and choose.whether("skip_padding", preferred):
        stage.rewrite("skip_padding")


def _taps(edge: Index) -> list[Var]:
    return [var for var in edge.vars if var.kind == "reduce"]


def _share_beyond(edge: Index) -> float:
    """The share of the pairs of a position and a tap for which the index is negative."""
    terms = [(var, step) for var, step in edge.terms.items() if isinstance(var, Var)]
    if len(terms) != 2 or len(edge.terms) != 2:
        return 0
    (tap, step), (position, stride) = sorted(terms, key=lambda term: term[0].kind != "reduce")
    count = extent(position)
    least = edge.const + min(stride, 0) * (count - 1)
    beyond = (-((least + step * n) // abs(stride)) for n in range(extent(tap)))
    return sum(min(max(n, 0), count) for n in beyond) / count / extent(tap)
