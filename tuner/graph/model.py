"""A model as a sequence of layers, each of which is one workload."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from registry.errors import ArgumentError
from registry.schedule import Task
from registry.target import Target
from registry.workload import Tensor, Workload
from registry.workload.scalar.expr import loads
from registry.workload.scalar.index import Index
from tuner.graph.graph import Graph
from tuner.graph.printing import printed
from tuner.graph.tensors import Weight, byte_size
from tuner.serving.blueprint import Requirement, bound
from tuner.serving.controls import Routine, items_in, late_dims

LayerKey = tuple[Workload, tuple[str, ...]]

_MOST_LOOKED_UP = 256 << 10


@dataclass(frozen=True)
class Layer:
    """`sources` are the graph's tensors for the workload's inputs, and `result` for its output."""

    name: str
    workload: Workload
    sources: tuple[Tensor, ...]
    result: Tensor

    @cached_property
    def arguments(self) -> tuple[Tensor, ...]:
        """The sources that its kernel takes at each call."""
        return tuple(source for source in self.sources if not isinstance(source, Weight))

    @property
    def updates(self) -> Tensor | None:
        """The argument that its result is, but for some elements. If its kernel is given one array
        for both, it touches only those. No other of its arguments may lie in that array."""
        own = self.workload.in_place.get(self.workload.outputs[0])
        return own and self.sources[self.workload.inputs.index(own)]

    @property
    def key(self) -> LayerKey:
        """Equal for layers that one kernel serves."""
        return self.workload, self.workload.dims


@dataclass(frozen=True, repr=False, eq=False)
class Wiring:
    """How layers connect, in shapes that still hold the dimensions which `sizes` binds."""

    inputs: Mapping[str, Tensor]
    outputs: Mapping[str, Tensor]
    sizes: Mapping[str, int]
    requirements: tuple[Requirement, ...]
    routine: Routine = ()  # Without one, the layers run once each.

    def bound(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {
            name: Tensor("", tuple(bound(size, self.sizes) for size in x.shape), x.dtype)
            for name, x in tensors.items()
        }


@dataclass(frozen=True, repr=False, eq=False)
class Model:
    """What a front end returns. It stands for its tasks wherever several are accepted.

    `inputs` and `outputs` map names to tensors with a `shape` and a `dtype`. `graph` is what the
    layers were cut from, which a file of the first format has not kept. `source` is the graph as it
    was read, by which plans are found. A model that has its plan has no source.
    """

    name: str
    layers: tuple[Layer, ...]
    wiring: Wiring
    graph: Graph | None
    source: Graph | None = field(default=None, kw_only=True)
    # `Registry.commit_plan` calls this, since the registry knows nothing of compiling.
    planner: Callable[..., Any] | None = field(default=None, kw_only=True)

    def manual_plans(self, precisions: Mapping[str, str], samples: Any, target: Target) -> Any:
        if self.planner is None:
            raise ArgumentError("a plan needs the model that load_onnx or from_torch returned")
        return self.planner(self, precisions, samples, target)

    @property
    def max_error(self) -> float | None:
        return self.source.max_error if self.source else None

    @cached_property
    def inputs(self) -> Mapping[str, Tensor]:
        return self.wiring.bound(self.wiring.inputs)

    @cached_property
    def outputs(self) -> Mapping[str, Tensor]:
        return self.wiring.bound(self.wiring.outputs)

    @property
    def dims(self) -> tuple[str, ...]:
        """The dimensions that were left dynamic."""
        found = (var.name for x in self.inputs.values() for var in sorted(x.dims, key=str))
        return tuple(dict.fromkeys(found))

    @cached_property
    def late(self) -> frozenset[int]:
        """The positions of the layers whose sizes are worked out in mid-call: those that have late
        dimensions, and the dynamic ones that may not run."""
        routine = self.wiring.routine
        dims, certain = {*late_dims(routine)}, {x for x in routine if isinstance(x, int)}
        own = ((n, self.layers[n].workload.dims) for n in items_in(routine) if isinstance(n, int))
        return frozenset(n for n, x in own if x and not (n in certain and dims.isdisjoint(x)))

    @cached_property
    def tasks(self) -> list[Task]:
        """One for each distinct workload, weighted by the number of layers that it serves."""
        counts = Counter(layer.key for layer in self.layers)
        return [
            Task(workload, weight=count, footprint=self.footprint)
            for (workload, _), count in counts.items()
        ]

    @cached_property
    def footprint(self) -> int:
        """The bytes of weights that one call reads: of a table, only some rows."""
        total = 0
        for layer in self.layers:
            held = sum(byte_size(x) for x in layer.sources if isinstance(x, Weight) and not x.dims)
            reuses = not any(_looks_up(stage) for stage in layer.workload.stages)
            total += held if reuses else min(held, _MOST_LOOKED_UP)
        return total

    def __iter__(self) -> Iterator[Task]:
        return iter(self.tasks)

    def __str__(self) -> str:
        return repr(self) if self.graph is None else printed(self.graph)

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(f"{name}: {tensor!r}" for name, tensor in group.items())
            for group in (self.inputs, self.outputs)
        )
        return f"<Model {self.name}({inputs}) -> ({outputs}), {len(self.layers)} layers>"


def _looks_up(stage: Tensor) -> bool:
    reads = loads(stage.body) if stage.body is not None else ()
    return any(not isinstance(index, Index) for read in reads for index in read.indices)
