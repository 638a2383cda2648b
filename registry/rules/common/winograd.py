"""Use Winograd's algorithm for a convolution with a short window, where that is faster."""

from __future__ import annotations

import math

from registry.analysis.footprint import extent
from registry.analysis.operations import iterations, results
from registry.rules.common.chooser import Chooser
from registry.rules.common.dot_products import dot_product
from registry.rules.common.traits import Traits
from registry.schedule import Stage
from registry.schedule.rewrites import REWRITES
from registry.schedule.rewrites.stages import Replacement
from registry.target.cpu import VECTOR_PORTS

_LEAST_CHANNELS = 8  # With fewer, the transforms cost more than the products that they save.
_COLD_BYTES = 4.0  # That a core draws in a cycle. A model's weights are in no cache.
_TRANSFORM = 4.0  # Cycles for each vector that goes into the products, or comes out of them
_MARGIN = 1.1


@Traits(changes_rounding=True, needs_fixed_sizes=True, layout_decisions=("winograd",))
def winograd(stage: Stage, choose: Chooser) -> None:
    """It rounds more coarsely, so only for float32 on a CPU is it ever the default."""
    flow, definition = stage.steps.plan.flow, stage.definition
    built = {f"tile {m}": REWRITES["winograd"].build(flow, definition, m) for m in (4, 2)}
    made = {form: each for form, each in built.items() if each}
    # Windows of more than three taps have one form, which is offered on CPUs alone.
    if len(made) <= stage.target.is_gpu or not _is_deep(stage):
        return
    forms = ["direct", *made]
    if definition.tensor.dtype == "float32" and not stage.target.is_gpu:
        forms.sort(key=lambda form: _cycles(stage, made.get(form), terms=1))
    if (form := choose.one_of("winograd", forms)) != "direct":
        stage.rewrite("winograd", tile=int(form[-1]))


@Traits(kind="cpu", needs_fixed_sizes=True, layout_decisions=("integer_winograd",))
def integer_winograd(stage: Stage, choose: Chooser) -> None:
    """Its operands have 16 bits, so it is preferred only where bytes would be widened anyway."""
    made = REWRITES["integer_winograd"].build(stage.steps.plan.flow, stage.definition)
    if (
        made
        and _is_deep(stage)
        and stage.target.machine == "x86_64"
        and (dot := dot_product(stage))
    ):
        terms = {"pmaddwd": 1.5, "pmaddubsw": 1.95}.get(dot[1], math.inf)
        if choose.whether(
            "integer_winograd", _cycles(stage, made, 1.5) < _cycles(stage, None, terms)
        ):
            stage.rewrite("integer_winograd")


def _is_deep(stage: Stage) -> bool:
    return max(map(extent, stage.definition.tensor.reduce_axes)) >= _LEAST_CHANNELS


def _cycles(stage: Stage, made: Replacement | None, terms: float) -> float:
    """Roughly, of all cores together, if a lane takes in so many `terms` at a time."""
    lanes, definition = stage.target.vector_bytes // 4, stage.definition
    if made is None:
        steps, moved = iterations(definition), 0.0
        weights = [x.source for x in definition.operands if x.source.constant]
    else:
        *_, held, _, tiles, products = made.producers
        steps = math.prod(extent(axis) for axis in (*products.axes, *products.reduce_axes))
        moved = sum(math.prod(map(extent, x.axes)) for x in (tiles, products)) + results(definition)
        weights = [held]
        if not held.constant:  # They would be transformed at each call.
            return math.inf
    size = sum(x.static_bytes for x in weights)
    working = steps / (lanes * terms * VECTOR_PORTS)
    return (math.hypot(working, size / _COLD_BYTES) + moved / lanes * _TRANSFORM) * (
        _MARGIN if made else 1
    )
