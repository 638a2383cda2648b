"""Gives an update the memory of what it updates, where nothing needs the old value."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from registry.workload import Tensor
from registry.workload.scalar.index import Index
from registry.workload.updates import Update
from tuner.graph.model import Layer, Model
from tuner.graph.tensors import Alias, storage
from tuner.serving.blueprint import Overwrite
from tuner.serving.controls import buffers_in, items_in


def updating_in_place(model: Model) -> Model:
    """a = f(x); b = update(a)  ->  b = f(x); b = update(b)"""
    given, writers = {storage(x) for x in model.wiring.outputs.values()}, defaultdict(list)
    for position, layer in enumerate(model.layers):
        writers[layer.result].append(position)
    homes: dict[Tensor, Tensor] = {}
    once, updates = _run_once(model), _last_updates(model)
    for position, old in reversed(updates.items()):
        new = model.layers[position].result
        if (
            old not in given
            and len(writers[old]) == len(writers[new]) == 1
            and writers[old][0] in once
        ):
            homes[old] = homes.get(new, new)

    def moved(layer: Layer) -> Layer:
        sources = (
            Alias("", x.shape, x.dtype, of=homes[storage(x)]) if storage(x) in homes else x
            for x in layer.sources
        )
        return replace(layer, sources=tuple(sources), result=homes.get(layer.result, layer.result))

    return replace(model, layers=tuple(map(moved, model.layers))) if homes else model


def overwrites_in(model: Model) -> dict[str, Overwrite]:
    inputs = {x: name for name, x in model.wiring.inputs.items()}
    outputs = {storage(x): name for name, x in model.wiring.outputs.items()}
    found = {}
    for position, old in _last_updates(model).items():
        result = model.layers[position].result
        if old in inputs and result in outputs:
            past, present = model.inputs[inputs[old]], model.outputs[outputs[result]]
            axes = {_axis(x, past) for x in model.layers if x.result is result}
            if past.shape == present.shape:
                found[outputs[result]] = Overwrite(
                    inputs[old], None if len(axes) > 1 else axes.pop()
                )
    return found


def _last_updates(model: Model) -> dict[int, Tensor]:
    """The layers that update a buffer which nothing reads beside or after that, by position."""
    reads = defaultdict(list)
    for position, layer in enumerate(model.layers):
        for x in layer.arguments:
            reads[storage(x)].append(position)
    # A branch or a loop may move these, or look at them at any time.
    controlled = {x for item in items_in(model.wiring.routine) for x in buffers_in(item)}
    once, found = _run_once(model), {}
    for position, layer in enumerate(model.layers):
        if position in once and (updated := layer.updates) is not None:
            readers = reads[old := storage(updated)]
            is_last = readers[-1] == position and readers.count(position) == 1
            if is_last and once.issuperset(readers) and controlled.isdisjoint((old, layer.result)):
                found[position] = old
    return found


def _run_once(model: Model) -> set[int]:
    """The layers that are in no branch or loop, and whose sizes are known before a call."""
    routine = model.wiring.routine or range(len(model.layers))
    return {x for x in routine if isinstance(x, int)} - model.late


def _axis(layer: Layer, whole: Tensor) -> int | None:
    """The one axis of the `whole` along which data chooses what the layer changes, if any."""
    updates = [Update.of(x.body) for x in layer.workload.stages if x.reducer == "update"]
    if any(x.base.shape != whole.shape for x in updates):
        return None
    indices = (each for x in updates for each in enumerate(x.target.indices))
    axes = {axis for axis, index in indices if not isinstance(index, Index)}
    return axes.pop() if len(axes) == 1 else None
