"""Operators for audio."""

from __future__ import annotations

import numpy as np

from tuner.frontends.onnx.node import Call, Converter, dtype_named
from tuner.graph.operators import signals


def _dft(call: Call) -> str:
    flags = call.attribute("inverse", 0), call.attribute("onesided", 0)
    is_old = call.opset < 20
    axis = call.constant(np.array(call.attribute("axis", 1))) if is_old else call.optional(2)
    return call.emit(signals.Fourier(*map(bool, flags)), call.input(0), call.optional(1), axis)


CONVERTERS: dict[str, Converter] = {
    "DFT": _dft,
    "MelWeightMatrix": lambda call: call.apply(
        signals.MelFilters(dtype_named(call.attribute("output_datatype", 1)))
    ),
}
