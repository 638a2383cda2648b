"""From a graph to a model: settle its sizes, fuse its stages into layers, and bind dimensions."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from registry.errors import ArgumentError, WorkloadError
from registry.workload import Tensor, Workload
from registry.workload.scalar import index
from registry.workload.scalar.index import Extent, as_extent, as_index
from tuner.graph.errors import ModelError
from tuner.graph.fusion import partition
from tuner.graph.graph import Graph
from tuner.graph.model import Layer, Model, Source, Wiring
from tuner.graph.sizes import SameSize, Sizes, bound
from tuner.graph.split import split
from tuner.graph.tensors import Weight, byte_size, extract, require_proportion


def build_model(
    name: str, inputs: Mapping[str, Tensor], fill: Callable[[Graph], None], sizes: Sizes
) -> Model:
    """The model that `fill` adds to a graph of these inputs, with `sizes` for some dimensions.

    `fill` is called again whenever two sizes turn out to be one, and for a call at unusual sizes.
    """
    # Binding last gives the very workloads that the dynamic model has at these sizes, so records
    # serve both. Only what cannot be followed symbolically is bound from the start.
    source = Source(inputs, sizes, functools.partial(build_model, name, inputs, fill))
    try:
        graph, same = _filled(inputs, fill, {})
        merged = dict(sizes)
        for dropped, kept in same.items():
            if (size := merged.pop(dropped.name, None)) is not None and (var := as_index(kept).var):
                merged.setdefault(var.name, size)
        agreed = all(
            bound(kept, merged) == sizes[dropped.name]
            for dropped, kept in same.items()
            if dropped.name in sizes
        )
        if agreed and all(need.holds(merged) for need in graph.requirements):
            return _assembled(name, graph, merged, source)
    except (ModelError, WorkloadError):
        if not sizes:
            raise
    return _assembled(name, _filled(inputs, fill, sizes)[0], {}, source)


def checked_sizes(dims: Mapping[str, int], spellings: Mapping[str, str]) -> dict[str, int]:
    """The sizes that a user gave. `spellings` maps each other name of a dimension to its own."""
    if not isinstance(dims, Mapping):
        raise ArgumentError(f"dims maps names to sizes, as in {{'batch': 1}}; it is not {dims!r}")
    known = sorted(spellings.values())
    names = {**spellings, **{name: name for name in known}}
    for name, size in dims.items():
        if name not in names:
            raise ArgumentError(
                f"the model has no dimension {name!r}. It has: {', '.join(known) or 'none'}."
            )
        if isinstance(size, bool) or not isinstance(size, numbers.Integral) or size < 0:
            raise ArgumentError(
                f"{name} must be one whole number from 0 up, not {size!r}. To tune at several "
                "sizes, leave it dynamic and give them to tune."
            )
    return {names[name]: int(size) for name, size in dims.items()}


def _filled(
    inputs: Mapping[str, Tensor], fill: Callable[[Graph], None], sizes: Sizes
) -> tuple[Graph, dict[index.Var, Extent]]:
    """The graph, and each dimension that turned out to equal another size, with that size."""
    same: dict[index.Var, Extent] = {}

    def replaced(size: Extent, values: Mapping[index.Var, Extent]) -> Extent:
        return as_extent(as_index(size).substitute(values))

    while True:
        given = same | {index.dim(name): size for name, size in sizes.items()}
        shapes = {name: tuple(replaced(n, given) for n in x.shape) for name, x in inputs.items()}
        graph = Graph(
            {name: replace(x, shape=shapes[name]) for name, x in inputs.items()}, settled=given
        )
        try:
            fill(graph)
            return graph, same
        except SameSize as found:
            new = {found.dropped: found.kept}
            same = {dropped: replaced(kept, new) for dropped, kept in same.items()} | new


def _assembled(name: str, graph: Graph, sizes: Sizes, source: Source) -> Model:
    layers = []
    distinct: dict[tuple[Workload, tuple[str, ...]], Workload] = {}
    read = (x for step in graph.steps for x in step.reads.values() if isinstance(x, Tensor))
    roots = [*graph.checks, *(x for x in read if not x.constant), *graph.outputs.values()]
    for stages in partition(roots):
        workload, sources = extract(stages)
        key = (workload, workload.dims)
        main = stages[-1] if not workload.anchor.reducer else _heaviest(stages)
        label = graph.nodes.get(main, main.name)
        if key not in distinct:
            own = workload.bind(**{dim: sizes[dim] for dim in workload.dims if dim in sizes})
            distinct[key] = Workload(own.inputs, own.outputs, f"{_printable(name)}:{label}")
        layers.append(Layer(label, distinct[key], tuple(sources), stages[-1]))
    inputs, outputs = (
        {
            label: Tensor("", tuple(bound(size, sizes) for size in x.shape), x.dtype)
            for label, x in group.items()
        }
        for group in (graph.inputs, graph.outputs)
    )
    wiring = Wiring(graph.inputs, graph.outputs, sizes, tuple(dict.fromkeys(graph.requirements)))
    _require_room(layers)
    model = Model(name, inputs, outputs, tuple(layers), wiring, source)
    return split(model, graph) if graph.steps else model


def _require_room(layers: Sequence[Layer]) -> None:
    """Each layer keeps its weights, and whatever it computes from them alone."""
    weights = [x for layer in layers for x in layer.sources if isinstance(x, Weight)]
    made = [stage for layer in layers for stage in layer.workload.stages if stage.constant]
    sizes = [byte_size(x) for x in (*weights, *made) if not x.dims]
    require_proportion(max(sizes, default=0), weights)
    require_proportion(sum(sizes), weights, times=4)


def _heaviest(stages: Sequence[Tensor]) -> Tensor:
    return max((stage for stage in stages if stage.reducer), key=lambda stage: len(stage.extents))


def _printable(name: str) -> str:
    return "".join(filter(str.isprintable, name))[:80]
