"""Convolutions and pools."""

from __future__ import annotations

from typing import Any, Literal

from registry.errors import ModelError
from tuner.frontends.onnx.node import Call, Converter
from tuner.graph.operators import (
    weighted,
    windows,
)
from tuner.graph.operators.base import Operator

_AUTOMATIC: dict[str, Any] = {
    "NOTSET": None,
    "VALID": "none",
    "SAME_UPPER": "after",
    "SAME_LOWER": "before",
}


def sliding(call: Call) -> windows.Sliding:
    names, automatic = ("kernel_shape", "strides", "dilations"), call.only("auto_pad", *_AUTOMATIC)
    (kernel, strides, gaps), pads = (
        (call.attribute(x, None) for x in names),
        call.attribute("pads", None),
    )
    if automatic == "VALID" and any(pads or ()):
        raise ModelError("it has pads, though its auto_pad is VALID")
    return windows.Sliding(kernel, strides, gaps, pads, _AUTOMATIC[automatic])


def conv(call: Call) -> Operator:
    return weighted.Conv(window=sliding(call), groups=call.attribute("group", 1))


def _conv(call: Call) -> str:
    if any(call.attribute("output_padding", ())):
        raise ModelError("output_padding is not supported")
    return call.emit(conv(call), *map(call.optional, range(3)))


def _conv_transpose(call: Call) -> str:
    operator = weighted.ConvTranspose(
        window=sliding(call),
        groups=call.attribute("group", 1),
        extras=call.attribute("output_padding", None),
        sizes=call.attribute("output_shape", None),
    )
    return call.emit(operator, *map(call.optional, range(3)))


def pool(call: Call) -> Operator:
    call.ignore("storage_order")  # It is for the output of indices.
    call.attribute("kernel_shape")
    flags = call.attribute("ceil_mode", 0), call.attribute("count_include_pad", 0)
    kind: Literal["max", "average"] = "max" if call.node.op == "MaxPool" else "average"
    return windows.Pool(kind, sliding(call), *map(bool, flags))


CONVERTERS: dict[str, Converter] = {
    "AveragePool": lambda call: call.apply(pool(call)),
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "MaxPool": lambda call: call.apply(pool(call)),
}
