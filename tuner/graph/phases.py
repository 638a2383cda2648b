"""Decoders as Optimum exports them: a graph for the first call, and one for the later calls.

A merged file has the two as the branches of an `If`. Apart, each is an ordinary model, whose sizes
are known before it runs and whose cache can grow in place.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from registry.errors import ModelError
from registry.schedule import Task
from registry.workload import Tensor
from tuner.graph.data import dtype_of
from tuner.graph.define import define
from tuner.graph.graph import Graph, If, Region
from tuner.graph.model import Model, Wiring
from tuner.graph.operators.movement import Identity
from tuner.graph.passes.shared_keys import share_keys
from tuner.graph.passes.sizes import unify_sizes
from tuner.graph.passes.unread import drop_unread
from tuner.graph.sizes import dims_in
from tuner.runtime.program import Argument
from tuner.serving.phases import BEAMS, BEAMS_INPUT, FLAG, PAST, SOURCES, Signature, present_of


@dataclass(frozen=True, repr=False, eq=False)
class PhasedModel(Model):
    """It has the layers of both phases."""

    first: Model
    later: Model
    signature: Signature

    @staticmethod
    def of(first: Model, later: Model, signature: Signature) -> PhasedModel:
        inputs, outputs = (
            {x.name: Tensor("", x.shape, x.dtype) for x in side}
            for side in (signature.inputs, signature.outputs)
        )
        whole = later.name, (*first.layers, *later.layers), Wiring(inputs, outputs, {}, ()), None
        return PhasedModel(*whole, first, later, signature)

    @property
    def max_error(self) -> float | None:
        return self.later.max_error

    @cached_property
    def tasks(self) -> list[Task]:
        """A workload that both have counts as the later phase's, which runs more often."""
        both = (*self.first.tasks, *self.later.tasks)
        return list({(x.workload, x.workload.dims): x for x in both}.values())

    def __str__(self) -> str:
        return f"At the first call:\n{self.first}\n\nAt later calls:\n{self.later}"


def phases_of(model: Model) -> list[Model]:
    return [model.later, model.first] if isinstance(model, PhasedModel) else [model]


def with_sources(model: Model, sizes: Mapping[str, Sequence[int]]) -> dict[str, Sequence[int]]:
    """Sizes to tune a phase at. Users may give `beams`, and the sources follow from the batch."""
    rows = (x.shape[0] for x in model.inputs.values() if len(x.shape) > 1)
    batch = next((str(size) for size in rows if size != SOURCES.index), "")
    if BEAMS_INPUT not in model.inputs or batch not in sizes:
        return dict(sizes)
    beams = sizes.get(BEAMS.name, [1])
    sources = sorted({n // k for n in sizes[batch] for k in beams if k and not n % k})
    return {**sizes, BEAMS.name: beams, SOURCES.name: sources}


def branches(graph: Graph) -> tuple[Graph, Graph] | None:
    """The first and the later graph of a merged decoder. None for any other."""
    readers = [node for node in graph.nodes if FLAG in node.inputs]
    if FLAG not in graph.inputs or len(readers) != 1 or FLAG in readers[0].inputs[1:]:
        return None
    choice = readers[0]
    if not isinstance(choice.operator, If):
        return None
    place = graph.nodes.index(choice)
    before, after = graph.nodes[:place], graph.nodes[place + 1 :]
    inside = {x for each in choice.regions.values() for node in each.nodes for x in node.outputs}
    if any(node.regions or inside.intersection(filter(None, node.outputs)) for node in after):
        return None  # Their values cannot simply be renamed.

    def taking(branch: Region) -> Graph:
        inner = dict(zip(choice.outputs, branch.outputs, strict=False))
        later = (replace(x, inputs=tuple(inner.get(n, n) for n in x.inputs)) for x in after)
        return replace(
            graph,
            nodes=(*before, *branch.nodes, *later),
            fallback=None,
            constants={**graph.constants, **branch.constants},
            outputs={name: inner.get(value, value) for name, value in graph.outputs.items()},
        )

    first, later = taking(choice.operator.otherwise), taking(choice.operator.then)
    if _reads_past(_lean(first)) or not _reads_past(_lean(later)):
        return None
    if graph.fallback and any(define(unify_sizes(_lean(x))).problems for x in (first, later)):
        return None  # The other runtime takes the `If` as a whole.
    return first, later


def phased(first: Graph, later: Graph, model_of: Callable[[Graph], Model]) -> PhasedModel:
    declared = {**first.inputs, **later.inputs}
    first, later = _lean(first), _lean(later)
    if _reads_past(first) or not _reads_past(later):
        raise ModelError(f"of a decoder's two files, only the second has inputs '{PAST}X'")
    empty, echoed = _unchanged(later)
    gone = {*echoed, *(x.name for x in empty)}
    later = _lean(replace(later, outputs={a: b for a, b in later.outputs.items() if a not in gone}))
    kept = [x for x in later.inputs if present_of(x) in first.outputs.keys() - later.outputs.keys()]
    models = model_of(first), model_of(share_keys(later, kept))
    inputs = Wiring(declared, {}, {**first.fixed, **later.fixed}, ()).bound(declared)
    outputs = {**models[0].outputs, **models[1].outputs}
    return PhasedModel.of(
        *models, Signature(_arguments(inputs), _arguments(outputs), empty, echoed)
    )


def _reads_past(graph: Graph) -> bool:
    return any(name.startswith(PAST) for name in graph.inputs)


def _lean(graph: Graph) -> Graph:
    """Without the inputs that it does not read."""
    graph = drop_unread(graph, by_sources=False)
    read = {*graph.outputs.values(), *(name for node in graph.nodes for name in node.inputs)}
    inputs = {name: x for name, x in graph.inputs.items() if name in read}
    dims = dims_in(size for x in inputs.values() for size in x.shape)
    fixed = {name: size for name, size in graph.fixed.items() if name in dims}
    return replace(graph, inputs=inputs, fixed=fixed, memo={})


def _unchanged(graph: Graph) -> tuple[tuple[Argument, ...], dict[str, str]]:
    """The outputs that only stand in for a part of the cache: as `Signature` has them."""
    same = {x.outputs[0]: x.inputs[0] for x in graph.nodes if isinstance(x.operator, Identity)}
    empty, echoed = [], {}
    for past in graph.inputs:
        if (present := present_of(past)) is None or present not in graph.outputs:
            continue
        value = graph.outputs[present]
        if same.get(value, value) == past:
            echoed[present] = past
        elif isinstance(x := graph.constants.get(value), np.ndarray) and not x.size:
            empty.append(Argument(present, x.shape, dtype_of(x)))
    return tuple(empty), echoed


def _arguments(tensors: Mapping[str, Tensor]) -> tuple[Argument, ...]:
    return tuple(Argument(name, x.shape, x.dtype) for name, x in tensors.items())
