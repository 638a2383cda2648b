"""What one call of a model does at given sizes, on any device: which kernel touches which bytes."""

from __future__ import annotations

import math
from collections.abc import Container, Mapping, Sequence
from typing import Literal, NamedTuple

from registry.workload import Tensor
from registry.workload.scalar.dtypes import ITEM_BYTES
from tuner.graph.buffers import Buffer, place
from tuner.graph.inputs import sizes_of
from tuner.graph.model import Model
from tuner.graph.sizes import Shape, fixed
from tuner.graph.tensors import storage
from tuner.kernel.sizes import require_defined

Shapes = tuple[tuple[int, ...], ...]  # Of a call's inputs.

_ALIGNMENT = 256  # What CUDA's allocator gives, and a whole number of any CPU's cache lines.


class Slot(NamedTuple):
    """A buffer in one shape. `at` is an offset in the arena, or which input or output it is."""

    region: Literal["arena", "input", "output"]
    at: int
    shape: tuple[int, ...]
    dtype: str


class Step(NamedTuple):
    """A layer's call, by positions in `slots`. `sizes` has its own workload's dimensions."""

    arguments: tuple[int, ...]
    result: int
    sizes: dict[str, int]


class Plan(NamedTuple):
    """`steps` follow the model's layers, and `outputs` has a shape and a dtype for each output."""

    slots: list[Slot]
    steps: list[Step]
    arena_bytes: int
    outputs: list[tuple[tuple[int, ...], str]]


def plan_for(model: Model, shapes: Sequence[tuple[int, ...]]) -> Plan:
    """The plan for inputs of these shapes, or an error that says why they do not fit."""
    sizes, wiring = sizes_of(model, shapes), model.wiring
    tensors = dict.fromkeys(x for layer in model.layers for x in (*layer.arguments, layer.result))
    shape_of = {shape: fixed(shape, sizes) for shape in {x.shape for x in tensors}}
    homes: dict[Tensor, tuple[Literal["arena", "input", "output"], int]] = {}
    homes |= {storage(x): ("input", n) for n, x in enumerate(wiring.inputs.values())}
    homes |= {storage(x): ("output", n) for n, x in enumerate(wiring.outputs.values())}

    buffers = _lifetimes(model, shape_of, homes)
    offsets, arena_bytes = place(list(buffers.values()))
    homes |= {x: ("arena", offset) for x, offset in zip(buffers, offsets, strict=True)}

    position = {x: n for n, x in enumerate(tensors)}
    steps = [
        Step(
            tuple(position[x] for x in layer.arguments),
            position[layer.result],
            {name: sizes[name] for name in layer.workload.dims},
        )
        for layer in model.layers
    ]
    pairs = zip(model.layers, steps, strict=True)
    for workload, own in {id(x.workload): (x.workload, s.sizes) for x, s in pairs}.values():
        if own:
            require_defined(workload, own)
    slots = [Slot(*homes[storage(x)], shape_of[x.shape], x.dtype) for x in tensors]
    outputs = [(fixed(x.shape, sizes), x.dtype) for x in wiring.outputs.values()]
    return Plan(slots, steps, arena_bytes, outputs)


def _lifetimes(
    model: Model, shape_of: Mapping[Shape, tuple[int, ...]], outside: Container[Tensor]
) -> dict[Tensor, Buffer]:
    buffers: dict[Tensor, Buffer] = {}
    for position, layer in enumerate(model.layers):
        for source in map(storage, layer.arguments):
            if source in buffers:
                buffers[source] = buffers[source]._replace(last=position)
        if (result := layer.result) not in outside:
            size = math.prod(shape_of[result.shape]) * ITEM_BYTES[result.dtype]
            buffers[result] = Buffer(size + -size % _ALIGNMENT, position, position)
    return buffers
