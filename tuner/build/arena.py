"""Works out a model's buffers: how long each lives, and where it may lie."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping

from registry.workload import Tensor
from registry.workload.scalar.dtypes import ITEM_BYTES
from registry.workload.scalar.index import Extent, product
from registry.workload.scalar.ranges import bounds
from tuner.build.buffers import Buffer, place, share
from tuner.graph.model import Model
from tuner.graph.sizes import dims_in, typical
from tuner.graph.tensors import storage
from tuner.runtime.program import DEVICE_ALIGNMENT, Argument
from tuner.serving.blueprint import Buffers, Requirement, bound
from tuner.serving.controls import (
    Choice,
    Inside,
    Repeat,
    Routine,
    Swap,
    buffers_in,
    items_in,
    late_dims,
)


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
    controlled = (x for item in items_in(model.wiring.routine) for x in buffers_in(item))
    buffers = dict.fromkeys((*outer, *(layer.result for layer in model.layers), *controlled))
    return {x: n for n, x in enumerate(buffers)}


def buffers_of(model: Model, lasting: Tensor | None = None) -> Buffers:
    """Those of fixed sizes are packed into the first slot, and the others take turns in more, or
    else in the heap's blocks. The `lasting` one is needed until the end."""
    outer, places, spans = len(model.inputs) + len(model.outputs), numbered(model), _spans(model)
    if lasting is not None:
        spans[lasting] = spans[lasting][0], max(last for _, last in spans.values())
    sizes: dict[int, list[Extent]] = {}  # Each branch may write a buffer, with a size of its own.
    for layer in model.layers:
        (result,) = layer.workload.outputs
        size = product([*result.shape, ITEM_BYTES[result.dtype]])
        sizes.setdefault(places[layer.result], []).append(size)
    lives = {
        n: Buffer(size + -size % DEVICE_ALIGNMENT, *spans[x])
        for x, n in places.items()
        if n >= outer and n in sizes
        for size in [max(map(typical, sizes[n]))]
    }
    late, apart = (sorted(map(places.__getitem__, each)) for each in _in_heap(model))
    shared = [n for n in late if n in lives and n not in apart]
    blocks = dict(zip(shared, share([lives[n] for n in shared]), strict=True))
    others = (n for n in dict.fromkeys((*late, *apart)) if n not in blocks)
    blocks |= zip(list(others), itertools.count(max(blocks.values(), default=-1) + 1))

    early = [n for n in lives if n not in blocks]
    fixed = [n for n in early if not dims_in(sizes[n])]
    dynamic = [n for n in early if dims_in(sizes[n])]
    offsets, fixed_bytes = place([lives[n] for n in fixed])
    homes = {n: (0, offset) for n, offset in zip(fixed, offsets, strict=True)}
    slots: dict[int, list[Extent]] = {0: [fixed_bytes]}
    for n, slot in zip(dynamic, share([lives[n] for n in dynamic]), strict=True):
        homes[n] = (1 + slot, 0)
        slots.setdefault(1 + slot, []).extend(sizes[n])

    return Buffers(
        arguments_of(model.inputs),
        arguments_of(model.outputs),
        tuple(undominated(slots[slot]) for slot in sorted(slots)),
        tuple(homes.get(n, (0, 0)) for n in range(len(places))),
        blocks,
    )


def _in_heap(model: Model) -> tuple[set[Tensor], set[Tensor]]:
    """The buffers whose sizes show in mid-call, and those that a loop moves or extends."""
    routine, outputs = model.wiring.routine, model.wiring.outputs.values()
    written, dims = (model.layers[n] for n in model.late), set(late_dims(routine))
    late = {layer.result for layer in written if dims_in(layer.workload.outputs[0].shape)}
    late |= {storage(x) for x in outputs if dims & dims_in(x.shape)}
    moving = (item for item in items_in(routine) if isinstance(item, Swap | Inside))
    return late, {x for item in moving for x in buffers_in(item)}


def _spans(model: Model) -> dict[Tensor, tuple[int, int]]:
    """When each buffer is first and last used. One that a loop finds there outlasts the loop."""
    spans: dict[Tensor, tuple[int, int]] = {}
    clock = itertools.count()

    def used_in(routine: Routine) -> Iterator[Tensor]:
        for item in routine:
            start = next(clock)
            if isinstance(item, Choice | Repeat):
                inner = [x for each in item.routines for x in used_in(each)]
                yield from inner
                used = [x for x in inner if spans[x][0] < start and isinstance(item, Repeat)]
            elif isinstance(item, int):
                used = [*map(storage, model.layers[item].arguments), model.layers[item].result]
            else:
                used = list(buffers_in(item))
            now = next(clock)
            spans.update({x: (spans.get(x, (now, now))[0], now) for x in used})
            yield from used

    list(used_in(model.wiring.routine or tuple(range(len(model.layers)))))
    return spans
