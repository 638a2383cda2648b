"""Keep elementwise stages out of memory: in a producer's write-back, or in their consumers."""

from __future__ import annotations

from collections.abc import Mapping

from registry.analysis.operations import iterations, operations, operations_in
from registry.analysis.view import body
from registry.rules.common.chooser import Chooser
from registry.rules.common.stages import feeds_tensor_cores, is_unclaimed
from registry.rules.common.traits import Traits
from registry.schedule import Stage
from registry.schedule.launch import size_of
from registry.schedule.primitives.placement import can_merge
from registry.workload.scalar.expr import BY_LANES, Expr, Load, loads, walk
from registry.workload.scalar.index import Index, Var

_MOST_NODES = 80
_MOST_REPEATS = 1.6
_MOST_INDEX_TERMS = 200


# Producers go first, so that a chain of elementwise stages joins a write-back one by one.
@Traits(producers_first=True, essential=True)
def inline(stage: Stage, choose: Chooser) -> None:
    """A stage is inlined where that repeats little or no work."""
    definition, flow = stage.definition, stage.steps.plan.flow
    if definition.tensor.reducer or not definition.stores_in_place:
        return
    if not is_unclaimed(stage) or feeds_tensor_cores(stage):
        return
    value, consumers = body(stage), flow.consumers(definition)
    if any(c.sweep for c in consumers) and definition.writes not in flow.workload.stages:
        return  # The rewrite made this copy for its layout.
    readers = [(c, r) for c in consumers for r in flow.reads(c) if r.source is definition.writes]
    # A constant stage that stays apart from the others is computed once, not at every call.
    movable = not flow.is_output(definition) and all(
        consumer.writes.constant == definition.writes.constant for consumer in consumers
    )
    movable = movable and keeps_indices_small(stage)
    made = iterations(definition) * max(size_of(flow.runs(definition)), 1)
    repeats = sum(iterations(c, read) * size_of(flow.runs(c)) for c, read in readers) / made
    is_view = isinstance(value, Load) and len(loads(value)) == 1
    if movable and is_view and len(readers) <= len(consumers):
        stage.inline()
        return

    for source in dict.fromkeys(read.source for read in flow.reads(definition)):
        producer = flow.producers.get(source)
        if producer is None or producer.writes.constant != definition.writes.constant:
            continue
        if _size(producer.epilogue) < _MOST_NODES and can_merge(flow, definition, producer):
            stage.inline(Stage(stage.steps, producer.key))
            return

    if not movable or _size(value) > _MOST_NODES:
        return
    # Attention in one pass reads keys and values as scalars, so computing them there is slow.
    wide = [(c.sweep, read) for c, read in readers if c.sweep and not c.sweep.parts]
    if any(sweep.row not in read.vars and sweep.key in read.vars for sweep, read in wide):
        if not loads(value):
            stage.inline()
    elif repeats <= _MOST_REPEATS:
        stage.inline()
    elif len(readers) == len(consumers) and repeats <= 10 and len(loads(value)) <= 2:
        pads = any(node.op == "where" for node in operations_in(value))
        cheap = not pads and operations(value) * repeats <= 6
        if (pads or operations(value) <= 4) and choose.whether("inline", cheap):
            stage.inline()


def keeps_indices_small(stage: Stage) -> bool:
    """A reshape repeats its index for each axis, so in a chain of them it grows exponentially."""
    definition, flow = stage.definition, stage.steps.plan.flow
    own = [node for node in walk(flow.expand(definition.body)) if isinstance(node, Index)]
    reads = (read for consumer in flow.consumers(definition) for read in flow.reads(consumer))
    for read in (read for read in reads if read.source is definition.writes):
        places = zip(definition.tensor.axes, read.indices, strict=True)
        sizes = {axis: _terms(index, {}) for axis, index in places if isinstance(index, Index)}
        if any(_terms(index, sizes) > _MOST_INDEX_TERMS for index in own):
            return False
    return True


def _terms(index: Index, sizes: Mapping[Var, int]) -> int:
    """How many variables it names when written out, if each of `sizes` stands for that many."""
    return sum(
        sizes.get(term, 1) if isinstance(term, Var) else sum(_terms(a, sizes) for a in term.args)
        for term in index.terms
    )


def _size(expr: Expr | None) -> int:
    """An index from data, or a division lane by lane, becomes several operations."""
    nodes = () if expr is None else operations_in(expr)
    return sum(8 if node.op == "checked" or node.op in BY_LANES else 1 for node in nodes)
