"""Gives an update the memory of what it updates, where nothing needs the old value."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import replace

from registry.workload import Tensor
from registry.workload.scalar.index import Index
from registry.workload.updates import Update
from tuner.graph.model import Layer, Model
from tuner.graph.tensors import Alias, storage
from tuner.serving.blueprint import Overwrite
from tuner.serving.controls import Choice, Repeat, Routine, Swap, buffers_in, items_in


def updating_in_place(model: Model) -> Model:
    """a = f(x); b = update(a)  ->  b = f(x); b = update(b)"""
    given, writers = {storage(x) for x in model.wiring.outputs.values()}, defaultdict(list)
    for position, layer in enumerate(model.layers):
        writers[layer.result].append(position)
    homes: dict[Tensor, Tensor] = {}
    routines = list(_routines_in(model.wiring.routine or tuple(range(len(model.layers)))))
    swapped = {x for each in routines for item in each for x in buffers_in(item)}
    peers = {x: n for n, routine in enumerate(routines) for x in routine if isinstance(x, int)}
    for position, old in reversed(_last_updates(model, range(len(model.layers))).items()):
        new = model.layers[position].result
        is_own = (
            old not in given and old not in swapped and len(writers[old]) == len(writers[new]) == 1
        )
        # Or else a loop would update it again, or a branch leave it as it was.
        if is_own and peers[writers[old][0]] == peers[position]:
            homes[old] = homes.get(new, new)
    model = _moved(model, homes)
    kept = {x for routine in routines for x in _needless_swaps(model, routine)}
    routine = _without(model.wiring.routine, kept)
    model = _moved(model, {swap.other: swap.buffer for swap in kept})
    return replace(model, wiring=replace(model.wiring, routine=routine)) if kept else model


def _needless_swaps(model: Model, body: Routine) -> Iterator[Swap]:
    """Those of the values that a turn of a loop only updates, which then need one buffer."""
    if swaps := [item for item in body if isinstance(item, Swap)]:
        inside = [item for item in items_in(body) if isinstance(item, int)]
        updates = _last_updates(model, inside)
        for swap in swaps:
            first = next(n for n in inside if model.layers[n].result is swap.other)
            if updates.get(first) is swap.buffer:
                yield swap


def _routines_in(routine: Routine) -> Iterator[Routine]:
    yield routine
    regions = (item for item in items_in(routine) if isinstance(item, Choice | Repeat))
    yield from (inner for item in regions for inner in item.routines)


def _without(routine: Routine, swaps: Set[Swap]) -> Routine:
    return tuple(
        replace(item, routines=tuple(_without(inner, swaps) for inner in item.routines))
        if isinstance(item, Choice | Repeat)
        else item
        for item in routine
        if not (isinstance(item, Swap) and item in swaps)
    )


def _moved(model: Model, homes: Mapping[Tensor, Tensor]) -> Model:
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
    found, once = {}, _run_once(model)
    for position, old in _last_updates(model, range(len(model.layers))).items():
        result = model.layers[position].result
        if old in inputs and result in outputs and once >= _users(model, old, result):
            past, present = model.inputs[inputs[old]], model.outputs[outputs[result]]
            axes = {_axis(x, past) for x in model.layers if x.result is result}
            if past.shape == present.shape:
                found[outputs[result]] = Overwrite(
                    inputs[old], None if len(axes) > 1 else axes.pop()
                )
    return found


def _last_updates(model: Model, positions: Sequence[int]) -> dict[int, Tensor]:
    """Which of these layers update a buffer that none of them reads beside or after that."""
    reads = defaultdict(list)
    for position in positions:
        for x in model.layers[position].arguments:
            reads[storage(x)].append(position)
    # A control may look at these at any time, or has their place only when they are written.
    controls = (item for item in items_in(model.wiring.routine) if not isinstance(item, Swap))
    controlled, found = {x for item in controls for x in buffers_in(item)}, {}
    for position in positions:
        if (updated := (layer := model.layers[position]).updates) is not None:
            readers = reads[old := storage(updated)]
            is_last = readers[-1] == position and readers.count(position) == 1
            if is_last and controlled.isdisjoint((old, layer.result)):
                found[position] = old
    return found


def _users(model: Model, *buffers: Tensor) -> set[int]:
    used = ({layer.result, *map(storage, layer.arguments)} for layer in model.layers)
    return {position for position, own in enumerate(used) if not own.isdisjoint(buffers)}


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
