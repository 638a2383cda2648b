"""The passes, in the order in which they run. `partition` then cuts the result into layers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from tuner.graph.graph import Graph
from tuner.graph.passes.appending import append_in_loops
from tuner.graph.passes.batch_norms import fold_batch_norms
from tuner.graph.passes.constants import fold_constants
from tuner.graph.passes.equal_nodes import merge_equal_nodes
from tuner.graph.passes.external import cut_out_external
from tuner.graph.passes.precision import lower_precision
from tuner.graph.passes.projections import merge_projections
from tuner.graph.passes.reciprocals import allow_reciprocals
from tuner.graph.passes.regions import through_regions
from tuner.graph.passes.resizes import convolve_before_resizing
from tuner.graph.passes.sizes import unify_sizes
from tuner.graph.passes.unread import drop_unread

Pass: TypeAlias = Callable[[Graph], Graph]

PASSES: tuple[Pass, ...] = (
    through_regions(drop_unread),
    through_regions(allow_reciprocals),
    through_regions(merge_equal_nodes),
    through_regions(fold_batch_norms),
    through_regions(merge_projections),
    through_regions(fold_constants),
    through_regions(append_in_loops),
    unify_sizes,
    cut_out_external,
    convolve_before_resizing,
    lower_precision,
)


def run_passes(graph: Graph, passes: Sequence[Pass] = PASSES) -> Graph:
    for each in passes:
        graph = each(graph)
    return graph
