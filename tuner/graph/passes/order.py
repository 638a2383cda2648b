"""The passes, in the order in which they run. `partition` then cuts the result into layers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from tuner.graph.graph import Graph
from tuner.graph.passes.batch_norms import fold_batch_norms
from tuner.graph.passes.constants import fold_constants
from tuner.graph.passes.equal_nodes import merge_equal_nodes
from tuner.graph.passes.external import cut_out_external
from tuner.graph.passes.precision import lower_precision
from tuner.graph.passes.projections import merge_projections
from tuner.graph.passes.reciprocals import allow_reciprocals
from tuner.graph.passes.resizes import convolve_before_resizing
from tuner.graph.passes.sizes import unify_sizes
from tuner.graph.passes.unread import drop_unread

Pass: TypeAlias = Callable[[Graph], Graph]

PASSES: tuple[Pass, ...] = (
    drop_unread,
    allow_reciprocals,
    merge_equal_nodes,
    fold_batch_norms,
    merge_projections,
    fold_constants,
    unify_sizes,
    cut_out_external,
    convolve_before_resizing,
    lower_precision,
)


def run_passes(graph: Graph, passes: Sequence[Pass] = PASSES) -> Graph:
    for each in passes:
        graph = each(graph)
    return graph
