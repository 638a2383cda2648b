"""Works out a model's buffers: how long each lives, and where it may lie."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from registry.workload import Tensor
from registry.workload.scalar.dtypes import ITEM_BYTES
from registry.workload.scalar.index import Extent, product
from registry.workload.scalar.ranges import bounds
from tuner.build.buffers import Buffer, place, share
from tuner.graph.model import Model
from tuner.graph.sizes import typical
from tuner.graph.tensors import storage
from tuner.runtime.program import DEVICE_ALIGNMENT, Argument
from tuner.serving.blueprint import Buffers, Requirement, bound


def arguments_of(tensors: Mapping[str, Tensor]) -> tuple[Argument, ...]:
    return tuple(Argument(name, x.shape, x.dtype) for name, x in tensors.items())


def requirements_of(model: Model) -> tuple[Requirement, ...]:
    """In the dimensions that are still dynamic."""
    known, needs = model.wiring.sizes, model.wiring.requirements
    return tuple(Requirement(bound(x.small, known), bound(x.large, known), x.node) for x in needs)


def undominated(sizes: Iterable[Extent]) -> tuple[Extent, ...]:
    """Without those that never exceed another, which no call then needs to work out."""
    kept: list[Extent] = []
    for size in sorted(dict.fromkeys(sizes), key=typical, reverse=True):
        if all(bounds(other - size)[0] < 0 for other in kept):
            kept.append(size)
    return tuple(kept)


def numbered(model: Model) -> dict[Tensor, int]:
    """The place of each buffer: the inputs, the outputs, then the other layers' results."""
    outer = map(storage, (*model.wiring.inputs.values(), *model.wiring.outputs.values()))
    buffers = dict.fromkeys((*outer, *(layer.result for layer in model.layers)))
    return {x: n for n, x in enumerate(buffers)}


def buffers_of(model: Model, lasting: Tensor | None = None) -> Buffers:
    """Those of fixed sizes are packed into the first slot, and the others take turns in more.

    The `lasting` one is needed until the end.
    """
    outer, places = len(model.inputs) + len(model.outputs), numbered(model)
    sizes: dict[int, Extent] = {}
    lives: dict[int, Buffer] = {}
    for position, layer in enumerate(model.layers):
        read, written = (places[storage(x)] for x in layer.arguments), places[layer.result]
        lives |= {n: lives[n]._replace(last=position) for n in read if n in lives}
        if written >= outer:
            (result,) = layer.workload.outputs
            sizes[written] = product([*result.shape, ITEM_BYTES[result.dtype]])
            size = typical(sizes[written])
            lives[written] = Buffer(size + -size % DEVICE_ALIGNMENT, position, position)

    if lasting is not None:
        lives[places[lasting]] = lives[places[lasting]]._replace(last=len(model.layers))
    fixed = [n for n, size in sizes.items() if isinstance(size, int)]
    dynamic = [n for n, size in sizes.items() if not isinstance(size, int)]
    offsets, fixed_bytes = place([lives[n] for n in fixed])
    homes = {n: (0, offset) for n, offset in zip(fixed, offsets, strict=True)}
    slots: dict[int, dict[Extent, None]] = {0: {fixed_bytes: None}}
    for n, slot in zip(dynamic, share([lives[n] for n in dynamic]), strict=True):
        homes[n] = (1 + slot, 0)
        slots.setdefault(1 + slot, {})[sizes[n]] = None

    return Buffers(
        arguments_of(model.inputs),
        arguments_of(model.outputs),
        tuple(undominated(slots[slot]) for slot in sorted(slots)),
        tuple(homes.get(n, (0, 0)) for n in range(len(places))),
    )
