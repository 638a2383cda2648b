"""Cuts a model that has external steps into parts: ours and another runtime's, in turn."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeGuard

import numpy as np

from registry.workload import Tensor
from registry.workload.scalar.index import Extent, Index, as_index, dim
from tuner.graph.external import ExternalStep
from tuner.graph.graph import Fallback, Graph
from tuner.graph.model import Layer, Model, Wiring
from tuner.graph.sizes import dims_in
from tuner.graph.tensors import storage
from tuner.serving.blueprint import Requirement
from tuner.serving.external import SIZE_OF


class Steps(NamedTuple):
    """Neighbouring steps, with the names of their results that are needed afterwards."""

    steps: Sequence[ExternalStep]
    results: Sequence[str]


@dataclass(frozen=True, repr=False, eq=False)
class SplitModel(Model):
    """`names` says what the parts call each tensor that passes between them. `passed` has the
    outputs that only the runtime understands."""

    graph: Graph
    parts: tuple[Model | Steps, ...]
    names: Mapping[Tensor, str]
    runtime: Fallback
    passed: Mapping[str, str]

    @property
    def external_steps(self) -> list[ExternalStep]:
        return [step for part in self.parts if isinstance(part, Steps) for step in part.steps]

    def __repr__(self) -> str:
        return (
            f"{super().__repr__()[:-1]}, {len(self.external_steps)} steps in {self.runtime.name}>"
        )


def size_input(name: str) -> tuple[str, Tensor]:
    return SIZE_OF + name, Tensor("", (0, dim(name).index), "bool")


def split(model: Model, external: Sequence[ExternalStep], passed: Mapping[str, str]) -> SplitModel:
    """Layers run as early as they can. Steps keep their order, as random numbers need."""
    assert model.graph is not None and model.graph.fallback is not None
    ends = model.wiring
    names = {x: name for name, x in ends.inputs.items()}
    names |= {x: name for step in external for name, x in step.writes.items() if x is not None}
    names |= {layer.result: f"\0{n}" for n, layer in enumerate(model.layers)}
    turns = _Turns(model, external, names)
    last_reads: dict[str, int] = {}
    for item, turn in turns.of.items():
        for name in _read_by(item, names):
            last_reads[name] = max(turn, last_reads.get(name, 0))
    outputs = (*(names[storage(x)] for x in ends.outputs.values()), *passed.values())
    last_reads |= dict.fromkeys(outputs, 1 + max(turns.of.values()))

    parts: list[Model | Steps] = []
    unchecked = list(model.wiring.requirements)
    for turn in sorted(set(turns.of.values())):
        items = [item for item, own in turns.of.items() if own == turn]
        if steps := [x for x in items if isinstance(x, ExternalStep)]:
            writes = ((name, x) for step in steps for name, x in step.writes.items())
            needed = (
                name
                for name, x in writes
                if last_reads.get(name, 0) > turn or name in turns.telling
            )
            parts.append(Steps(steps, list(needed)))
            continue
        layers = [x.layer for x in items if isinstance(x, _Own)]
        kept = [x.result for x in layers if last_reads.get(names[x.result], 0) > turn]
        needs = [x for x in unchecked if turns.of_sizes((x.small, x.large)) <= turn]
        unchecked = [x for x in unchecked if x not in needs]
        parts.append(_part(model, layers, kept, needs, names))
    whole = model.name, model.layers, replace(ends, requirements=tuple(unchecked)), model.graph
    return SplitModel(*whole, tuple(parts), names, model.graph.fallback, passed)


@dataclass(frozen=True, eq=False)
class _Own:
    layer: Layer


class _Turns:
    """When each layer and step runs: ours take the even turns. `telling` has the results of steps
    from which a dimension is read."""

    def __init__(
        self, model: Model, steps: Sequence[ExternalStep], names: Mapping[Tensor, str]
    ) -> None:
        self.of: dict[_Own | ExternalStep, int] = {}
        self.telling: set[str] = set()
        self._dims = dict.fromkeys(
            dims_in(n for x in model.wiring.inputs.values() for n in x.shape), 0
        )
        ready = dict.fromkeys(model.inputs, 0)  # The first of our turns that can read a value
        waiting = list(model.layers)

        def run_layers() -> None:
            blocked = []
            for layer in waiting:
                reads, dims = _read_by(own := _Own(layer), names), _dims_of(layer)
                if all(name in ready for name in reads) and dims <= self._dims.keys():
                    times = (*map(ready.__getitem__, reads), *map(self._dims.__getitem__, dims))
                    self.of[own] = ready[names[layer.result]] = max(times, default=0)
                else:
                    blocked.append(layer)
            waiting[:] = blocked

        turn, own = 1, set[str]()
        for step in steps:
            run_layers()
            # A result of this very turn can be read only under its own name, and as it is.
            others = {name: x for name, x in step.reads.items() if name not in own}
            times = [ready[names[storage(x)]] for x in others.values() if _varies(x)]
            times.append(self.of_sizes(n for x in others.values() for n in _sizes_of(x)))
            if max(times) > turn:
                turn, own = max(times) + 1, set()
            self.of[step] = turn
            for name, x in step.writes.items():
                ready[name] = turn + 1
                own.add(name)
                told = {var.name for n in _sizes_of(x) if (var := as_index(n).var)}
                if new := told - self._dims.keys():
                    self._dims |= dict.fromkeys(new, turn + 1)
                    self.telling.add(name)
        run_layers()
        assert not waiting

    def of_sizes(self, sizes: Iterable[Extent]) -> int:
        return max((self._dims.get(name, 0) for name in dims_in(sizes)), default=0)


def _varies(x: object) -> TypeGuard[Tensor]:
    return isinstance(x, Tensor) and not x.constant


def _sizes_of(x: object) -> Sequence[Extent]:
    if isinstance(x, np.ndarray):
        return [n for n in x.ravel().tolist() if isinstance(n, Index)] if x.dtype == object else []
    return x.shape if isinstance(x, Tensor) else ()


def _read_by(item: _Own | ExternalStep, names: Mapping[Tensor, str]) -> list[str]:
    if isinstance(item, _Own):
        return [names[storage(x)] for x in item.layer.arguments]
    reads = item.reads.items()
    return [
        names[storage(x)] if _varies(x) else name for name, x in reads if x is None or _varies(x)
    ]


def _dims_of(layer: Layer) -> set[str]:
    tensors = (*layer.arguments, *map(storage, layer.arguments), layer.result)
    return {*layer.workload.dims, *dims_in(n for x in tensors for n in x.shape)}


def _part(
    model: Model,
    layers: Sequence[Layer],
    kept: Sequence[Tensor],
    needs: Sequence[Requirement],
    names: Mapping[Tensor, str],
) -> Model:
    made, sizes = {layer.result for layer in layers}, model.wiring.sizes
    read = (storage(x) for layer in layers for x in layer.arguments)
    inputs, outputs = {names[x]: x for x in read if x not in made}, {names[x]: x for x in kept}
    used = dims_in(n for x in needs for n in (x.small, x.large)).union(*map(_dims_of, layers))
    told = {var.name for x in inputs.values() for n in x.shape if (var := as_index(n).var)}
    inputs |= dict(map(size_input, sorted(used - told - sizes.keys())))
    return Model(model.name, tuple(layers), Wiring(inputs, outputs, sizes, tuple(needs)), None)
