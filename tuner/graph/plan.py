"""What one call of a model does at given sizes, on any device: which kernel touches which bytes."""

from __future__ import annotations

import math
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from registry.workload import Tensor
from registry.workload.scalar.dtypes import ITEM_BYTES
from tuner.graph.buffers import Buffer, place
from tuner.graph.inputs import sizes_of
from tuner.graph.model import Model
from tuner.graph.sizes import Shape, fixed
from tuner.graph.tensors import storage
from tuner.kernel.sizes import require_defined
from tuner.runtime.memory import Array

Shapes = tuple[tuple[int, ...], ...]  # Of a call's inputs.

_ALIGNMENT = 256  # What CUDA's allocator gives, and a whole number of any CPU's cache lines.


class Plan(NamedTuple):
    """`offsets` has each buffer's place in the arena, and 0 for the inputs and outputs."""

    sizes: Mapping[str, int]
    offsets: Array
    arena_bytes: int
    outputs: list[tuple[tuple[int, ...], str]]


def places_of(model: Model) -> list[list[int]]:
    """The buffers of each layer's arguments and result. Buffers are numbered from the model's
    inputs, through its outputs, to the other layers' results."""
    outer = _outer(model)
    inner = (layer.result for layer in model.layers if layer.result not in outer)
    place = {x: n for n, x in enumerate((*outer, *inner))}
    return [[place[storage(x)] for x in (*each.arguments, each.result)] for each in model.layers]


def plan_for(model: Model, shapes: Sequence[tuple[int, ...]]) -> Plan:
    """The plan for inputs of these shapes, or an error that says why they do not fit."""
    sizes, outer = sizes_of(model, shapes), _outer(model)
    shape_of = {shape: fixed(shape, sizes) for shape in {x.result.shape for x in model.layers}}
    for workload in {id(layer.workload): layer.workload for layer in model.layers}.values():
        if workload.dims:
            require_defined(workload, {name: sizes[name] for name in workload.dims})
    offsets, arena_bytes = place(list(_lifetimes(model, shape_of, outer).values()))
    outputs = [(fixed(x.shape, sizes), x.dtype) for x in model.wiring.outputs.values()]
    return Plan(sizes, np.array([0] * len(outer) + offsets, np.int64), arena_bytes, outputs)


def _outer(model: Model) -> dict[Tensor, None]:
    wiring = model.wiring
    return dict.fromkeys(map(storage, (*wiring.inputs.values(), *wiring.outputs.values())))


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
