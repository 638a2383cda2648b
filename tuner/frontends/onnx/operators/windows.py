"""Convolutions and pools."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np

from registry.errors import ModelError
from tuner.frontends.onnx.node import Call, Converter
from tuner.graph.operators import (
    elementwise,
    patches,
    reductions,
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


def pool(call: Call, kind: Literal["max", "average", "sum"] = "average") -> windows.Pool:
    call.attribute("kernel_shape")
    flags = call.attribute("ceil_mode", 0), call.attribute("count_include_pad", 0)
    return windows.Pool(kind, sliding(call), *map(bool, flags))


def _max_pool(call: Call) -> list[str]:
    largest, by_columns = pool(call, "max"), bool(call.attribute("storage_order", 0))
    result = call.apply(largest)
    if not any(call.node.outputs[1:]):
        return [result]
    places = windows.PlacesOfLargest("max", largest.window, largest.ceil, by_columns=by_columns)
    return [result, call.emit(places, call.input(0), result)]


def _lp_pool(call: Call) -> str:
    def power(x: str, exponent: float) -> str:
        return call.emit(elementwise.Pow(), x, call.constant(np.array(exponent, np.float64)))

    if (p := call.attribute("p", 2)) < 1:
        raise ModelError(f"p={p} is not supported")
    total = pool(call, "sum") if call.node.op == "LpPool" else reductions.GlobalSum()
    return power(call.emit(total, power(call.emit(elementwise.Abs(), call.input(0)), p)), 1 / p)


def _deformable_conv(call: Call) -> str:
    groups = call.attribute("group", 1), call.attribute("offset_group", 1)
    return call.apply(patches.DeformableConv(sliding(call), *groups))


CONVERTERS: dict[str, Converter] = {
    "AveragePool": lambda call: call.apply(pool(call)),
    "Col2Im": lambda call: call.apply(patches.SumOfPatches(sliding(call))),
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "DeformConv": _deformable_conv,
    "GlobalLpPool": _lp_pool,
    "LpPool": _lp_pool,
    "MaxPool": _max_pool,
    "MaxUnpool": lambda call: call.apply(patches.Unpool(sliding(call))),
}
