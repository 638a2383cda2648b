"""Runs a model at valid sizes that its dynamic form took to be impossible.

Operators keep sizes simple by assuming the usual: that `x[:8]` has eight elements, or that two
sizes which meet are equal rather than broadcast. Where a call shows otherwise, the graph is
defined again with the dimensions in question fixed.
"""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Generic, TypeVar

from registry.errors import ArgumentError, ModelError, RegistryError, WorkloadError
from registry.workload.scalar.index import as_index, dim
from tuner.build.arena import arguments_of, requirements_of
from tuner.build.origin import require_layers_defined
from tuner.graph.assemble import specialised
from tuner.graph.graph import Graph, If
from tuner.graph.model import Model
from tuner.graph.sizes import Sizes
from tuner.serving.blueprint import bound
from tuner.serving.inputs import Shapes, read_sizes, require_met

_Compiled = TypeVar("_Compiled")

_MOST_MODELS = 16
_MOST_SHAPES = 512


class SpecialCases(Generic[_Compiled]):
    """They are compiled under the dispatch blocks that were open when this was made."""

    def __init__(self, model: Model, build: Callable[[Model], _Compiled]) -> None:
        self._model, self._build = model, build
        self._context = contextvars.copy_context()
        self._by_sizes: dict[object, tuple[Model, _Compiled]] = {}
        self._by_shapes: dict[Shapes, _Compiled | None] = {}

    def find(self, shapes: Shapes) -> _Compiled | None:
        """The model that takes these shapes, or None if the file allows none."""
        if (known := self._by_shapes.get(shapes, ...)) is not ...:
            return known
        if (graph := self._model.graph) is None:
            return None
        graph = _with_empty_axes_apart(graph, shapes)
        found = next(
            filter(None, (self._at(graph, x, shapes) for x in self._fixes(graph, shapes))), None
        )
        if len(self._by_shapes) >= _MOST_SHAPES:
            self._by_shapes.clear()
        self._by_shapes[shapes] = found
        return found

    def _fixes(self, graph: Graph, shapes: Shapes) -> Iterator[Sizes]:
        """Ever more dimensions with their sizes, since the fewer are fixed, the more calls fit."""
        try:
            sizes = read_sizes(arguments_of(graph.inputs), shapes)
        except ArgumentError:
            return
        if any(sizes.get(name, size) != size for name, size in graph.fixed.items()):
            return
        if graph is not self._model.graph:
            yield graph.fixed
            return
        wiring, involved = self._model.wiring, set[str]()
        for need in (need for need in wiring.requirements if not need.holds(sizes)):
            involved |= {var.name for var in as_index(need.large - need.small).vars}
        for declared, taken in zip(graph.inputs.values(), wiring.inputs.values(), strict=True):
            for a, b in zip(declared.shape, taken.shape, strict=True):
                if bound(a, sizes) != bound(b, sizes):
                    involved |= {var.name for var in as_index(a - b).vars}
        tiny = {name for name in involved or sizes if sizes[name] <= 1}
        for names in dict.fromkeys(map(frozenset, (tiny, involved, sizes))):
            if not names <= graph.fixed.keys():
                yield {**graph.fixed, **{name: sizes[name] for name in names}}

    def _at(self, graph: Graph, sizes: Sizes, shapes: Shapes) -> _Compiled | None:
        key = frozenset(sizes.items()), tuple(x.shape for x in graph.inputs.values())
        model, compiled = self._by_sizes.get(key, (None, None))
        try:
            model = model or specialised(replace(graph, fallback=None), sizes)
            own = read_sizes(arguments_of(model.inputs), shapes)
            require_met(requirements_of(model), own)
            require_layers_defined(model, own)
        except (ArgumentError, ModelError, WorkloadError):
            return None
        if compiled is None:
            compiled = self._compiled(model)
            if len(self._by_sizes) >= _MOST_MODELS:
                self._by_sizes, self._by_shapes = {}, {}
            self._by_sizes[key] = model, compiled
        return compiled

    def _compiled(self, model: Model) -> _Compiled:
        with contextlib.suppress(RegistryError):  # The registry may have been closed since.
            return self._context.copy().run(self._build, model)
        return contextvars.Context().run(self._build, model)


def _with_empty_axes_apart(graph: Graph, shapes: Shapes) -> Graph:
    """An input that only branches read may be empty in a call that does not take those, whatever
    its axes are called. A decoder's cache is so at first. Each such axis gets its own dimension."""
    with contextlib.suppress(ArgumentError):
        read_sizes(arguments_of(graph.inputs), shapes)
        return graph
    read = {name for node in graph.nodes for name in node.inputs}
    read -= {x for node in graph.nodes if not isinstance(node.operator, If) for x in node.inputs}
    inputs = dict(graph.inputs)
    for n, ((name, x), shape) in enumerate(zip(graph.inputs.items(), shapes, strict=True)):
        if name in read and len(shape) == len(x.shape) and 0 in shape:
            own = (
                size if given or isinstance(size, int) else dim(f"empty_{n}_{axis}").index
                for axis, (size, given) in enumerate(zip(x.shape, shape, strict=True))
            )
            inputs[name] = replace(x, shape=tuple(own))
    return graph if inputs == graph.inputs else replace(graph, inputs=inputs)
