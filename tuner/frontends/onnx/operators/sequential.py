"""Operators that scatter, sort, select or run along a sequence."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from registry.errors import ModelError
from tuner.frontends.onnx.node import Call, Converter
from tuner.graph.operators import recurrent, scatters, selection, sorting, suppression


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


def _top_k(call: Call) -> list[str]:
    call.ignore("sorted")  # Any order will do without it.
    top = sorting.Sort(call.attribute("axis", -1), bool(call.attribute("largest", 1)))
    return call.emit_several(2, top, call.input(0), call.numbers(1, "k") or call.input(1))


def _unique(call: Call) -> list[str]:
    unique = sorting.Unique(call.attribute("axis", None), bool(call.attribute("sorted", 1)))
    return call.emit_several(4, unique, call.input(0))


def _recurrent(
    call: Call, kind: type[recurrent.Recurrent], usual: Sequence[str], **own: Any
) -> list[str]:
    direction = call.only("direction", "forward", "reverse", "bidirectional")
    count = len(usual) * (1 + (direction == "bidirectional"))
    names = call.attribute("activations", [*usual, *usual])
    if len(names) < count:
        raise ModelError(f"it needs {count} activations, not {len(names)}")
    # Only the functions that have a parameter take one from the lists.
    lists = [iter(call.attribute(f"activation_{name}", ())) for name in ("alpha", "beta")]
    activations = []
    for name in (x.decode() if isinstance(x, bytes) else x for x in names[:count]):
        if name.lower() not in recurrent.ACTIVATIONS:
            raise ModelError(f"the activation {name!r} is not supported")
        defaults = recurrent.ACTIVATIONS[name.lower()][1]
        activations.append((name.lower(), tuple(map(next, lists, defaults))))
    is_batch_first, hidden = bool(call.only("layout", 0, 1)), call.attribute("hidden_size", None)
    layer = kind(
        tuple(activations), direction, is_batch_first, call.attribute("clip", None), hidden, **own
    )
    operands = map(call.optional, range(6 if kind.parts == 1 else 8))
    return call.emit_several(1 + kind.parts, layer, *operands)


def _gru(call: Call) -> list[str]:
    after = bool(call.attribute("linear_before_reset", 0))
    return _recurrent(call, recurrent.GatedRecurrent, ["Sigmoid", "Tanh"], resets_after=after)


def _lstm(call: Call) -> list[str]:
    couples = bool(call.attribute("input_forget", 0))
    return _recurrent(call, recurrent.LongShortTerm, ["Sigmoid", "Tanh", "Tanh"], couples=couples)


CONVERTERS: dict[str, Converter] = {
    "Compress": lambda call: call.apply(selection.Compress(call.attribute("axis", None))),
    "GRU": _gru,
    "LSTM": _lstm,
    "NonMaxSuppression": lambda call: call.apply(
        suppression.Suppress(bool(call.only("center_point_box", 0, 1)))
    ),
    "RNN": lambda call: _recurrent(call, recurrent.Elman, ["Tanh"]),
    "Scatter": _scatter_elements,
    "ScatterElements": _scatter_elements,
    "ScatterND": lambda call: call.emit(scatters.Scatter(_how(call)), *map(call.input, range(3))),
    "TensorScatter": _tensor_scatter,
    "TopK": _top_k,
    "Unique": _unique,
}
