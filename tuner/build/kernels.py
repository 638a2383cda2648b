"""Gives each layer of a model its kernel, and has the distinct ones compiled."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace

from registry.dispatch import Resolution
from registry.rules import default_schedule
from registry.schedule import Task
from registry.target import Target
from registry.workload import Tensor, Workload
from registry.workload.scalar.index import Extent
from tuner.build.compilers import Compilers
from tuner.build.growth import GrowingArrays, Joining
from tuner.build.origin import weight_keys
from tuner.build.packings import Packings
from tuner.graph.model import Layer, LayerKey, Model
from tuner.graph.passes.padding.kernels import KEPT_BATCH, KEPT_LENGTH
from tuner.graph.passes.padding.trim import Part, Trimmed
from tuner.graph.tensors import Weight, storage
from tuner.kernel.selection import Selection, select, select_beside
from tuner.lower.ir import Within
from tuner.serving.blueprint import LENGTH, Call


class Kernels:
    """`selections` has those of the model's own tasks, and `chosen` that of each kernel."""

    def __init__(
        self,
        model: Model,
        target: Target,
        known: Mapping[LayerKey, Selection],
        places: Mapping[Tensor, int],
        compilers: Compilers,
        packings: Packings | None,
    ) -> None:
        self._model, self._target, self._places, self._compilers = model, target, places, compilers
        self._select = packings.select if packings else select
        self._counts = Counter(layer.key for layer in model.layers)
        self.selections, self.keys = dict(known), weight_keys(model)
        self.chosen: list[Selection] = []
        self._numbers: dict[object, int] = {}

    def calls(self, part: Part, within: Within) -> Iterator[Call]:
        whole = self._call(part.layer, part.owner, within, part.is_own)
        if part.runs_whole:
            yield replace(whole, when="whole" if part.trimmed else "always")
        if part.trimmed:
            yield self._trimmed(whole, part, part.trimmed)

    def append(self, joining: Joining, result: int, growing: GrowingArrays) -> Call:
        call = self._call(joining.append, joining.position, growing.within(joining.append), False)
        return replace(call, places=(*call.places[:-1], result))

    def _call(self, layer: Layer, owner: int, within: Within, is_own: bool) -> Call:
        """A layer that is not the model's own is short, and no task for dispatch."""
        pairs = zip(layer.workload.inputs, layer.sources, strict=True)
        constants = {x.name: self.keys[source] for x, source in pairs if isinstance(source, Weight)}
        if (key := (layer.key, is_own, *within.items())) not in self._numbers:
            task = self._task(layer.workload, self._counts[layer.key])
            if is_own:
                selection = self.selections.get(layer.key) or self._select(task, constants)
                self.selections[layer.key] = selection
            else:
                default = Resolution("default", task, default_schedule(task.workload, self._target))
                selection = select(task, constants, default)
            self._add(key, selection, constants, within)
        places = tuple(self._places[storage(x)] for x in (*layer.arguments, layer.result))
        return Call(layer.name, owner, self._numbers[key], places, constants)

    def _trimmed(self, whole: Call, part: Part, trimmed: Trimmed) -> Call:
        """A layer that is dynamic in the batch and the length needs no second kernel."""
        workload, own = trimmed.workload, part.layer.workload
        values: dict[str, Extent] = {KEPT_BATCH.name: 1, KEPT_LENGTH.name: LENGTH}
        call = replace(whole, when="each" if trimmed.each else "all", offsets=trimmed.offsets)
        names = dict(zip(own.dims, workload.dims, strict=False))
        if workload == own and not trimmed.within:
            return replace(call, sizes={a: values[b] for a, b in names.items() if b in values})
        workload = workload.bind(**{name: 1 for name in workload.dims if name == KEPT_BATCH.name})
        if (key := (workload, workload.dims, *trimmed.within.items())) not in self._numbers:
            leaders = [x.sample.resolution.schedule for x in self.chosen[whole.kernel].variants]
            selection = select_beside(self._task(workload, 1), whole.constants, leaders[::-1])
            self._add(key, selection, whole.constants, trimmed.within)
        return replace(call, kernel=self._numbers[key], sizes={KEPT_LENGTH.name: LENGTH})

    def _task(self, workload: Workload, weight: int) -> Task:
        return Task(workload, self._target, weight=weight or 1, footprint=self._model.footprint)

    def _add(
        self, key: object, selection: Selection, constants: Mapping[str, str], within: Within
    ) -> None:
        self._numbers[key] = len(self.chosen)
        self.chosen.append(selection)
        self._compilers.submit(selection.schedules, constants, within)
