"""ONNX's operators, each as a function that adds the graph's nodes which stand for it.

Those that a graph operator has as they are need none: its class names them.
"""

from __future__ import annotations

import dataclasses
import functools

from registry.errors import ModelError
from registry.workload.scalar.dtypes import held
from tuner.frontends.onnx.node import Call, Converter
from tuner.frontends.onnx.operators import (
    attention,
    containers,
    control,
    fused,
    quantized,
    reductions,
    sampling,
    sequential,
    signals,
    standard,
    windows,
)
from tuner.graph.operators.base import IN_ONNX, Operator

CONVERTERS: dict[str, Converter] = {
    **attention.CONVERTERS,
    **containers.CONVERTERS,
    **control.CONVERTERS,
    **fused.CONVERTERS,
    **quantized.CONVERTERS,
    **reductions.CONVERTERS,
    **sampling.CONVERTERS,
    **sequential.CONVERTERS,
    **signals.CONVERTERS,
    **standard.CONVERTERS,
    **windows.CONVERTERS,
}


def supported() -> list[str]:
    """Others may load too, by the bodies that ONNX gives them."""
    return sorted({*CONVERTERS, *IN_ONNX})


def converter_for(op: str) -> Converter:
    if op in CONVERTERS or op in IN_ONNX:
        return CONVERTERS.get(op) or functools.partial(_as_it_is, IN_ONNX[op])
    raise ModelError("this operator is not supported")


def _as_it_is(kind: type[Operator], call: Call) -> str:
    """Its attributes are the settings. A float among them has 32 bits, and so has its default."""
    settings = {}
    for each in kind.settings():
        default = ... if each.default is dataclasses.MISSING else each.default
        value = call.attribute(each.name, default)
        if isinstance(default, bool | float):
            value = bool(value) if isinstance(default, bool) else held(value, "float32")
        settings[each.name] = value
    return call.apply(kind(**settings))
