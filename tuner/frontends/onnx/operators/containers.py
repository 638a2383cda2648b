"""Sequences and optionals, where ONNX spells them otherwise than the graph."""

from __future__ import annotations

import numpy as np

from registry.errors import ModelError
from tuner.frontends.onnx.node import Call, Converter, dtype_named
from tuner.graph.operators import containers


def _optional(call: Call) -> str:
    call.ignore("type")
    if call.has(0):
        return call.emit(containers.OptionalOf(), call.input(0))
    kind = call.attribute("type")
    if kind.HasField("sequence_type"):
        dtype = dtype_named(kind.sequence_type.elem_type.tensor_type.elem_type)
        stand_in = call.emit(containers.EmptySequence(dtype))
    elif kind.HasField("tensor_type"):
        shape = [0] * len(kind.tensor_type.shape.dim) if kind.tensor_type.HasField("shape") else [0]
        stand_in = call.constant(np.zeros(shape, dtype_named(kind.tensor_type.elem_type)))
    else:
        raise ModelError("an optional of anything but a tensor or a sequence is not supported")
    return call.emit(containers.OptionalOf(is_present=False), stand_in)


CONVERTERS: dict[str, Converter] = {
    "ConcatFromSequence": lambda call: call.apply(
        containers.ConcatFromSequence(call.attribute("axis"), bool(call.attribute("new_axis", 0)))
    ),
    "Optional": _optional,
    "SequenceEmpty": lambda call: call.emit(
        containers.EmptySequence(dtype_named(call.attribute("dtype", 1)))
    ),
}
