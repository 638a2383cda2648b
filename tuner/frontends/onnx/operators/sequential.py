"""Operators that scatter, sort, select or run along a sequence."""

from __future__ import annotations

from tuner.frontends.onnx.node import Call, Converter
from tuner.graph.operators import scatters


def _how(call: Call) -> scatters.How:
    given = call.only("reduction", "none", "add", "mul", "min", "max", "mean")
    return "set" if given == "none" else given


def _scatter_elements(call: Call) -> str:
    scatter = scatters.ScatterAlongAxis(_how(call), call.attribute("axis", 0))
    return call.emit(scatter, *map(call.input, range(3)))


def _tensor_scatter(call: Call) -> str:
    wraps = call.only("mode", "linear", "circular") == "circular"
    write = scatters.WriteAlongAxis("set", call.attribute("axis", -2), wraps)
    return call.emit(write, call.input(0), call.input(1), call.optional(2))


CONVERTERS: dict[str, Converter] = {
    "Scatter": _scatter_elements,
    "ScatterElements": _scatter_elements,
    "ScatterND": lambda call: call.emit(scatters.Scatter(_how(call)), *map(call.input, range(3))),
    "TensorScatter": _tensor_scatter,
}
