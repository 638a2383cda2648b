"""One recurrent layer, as `recurrence.py` leaves it in a graph."""

from __future__ import annotations

from typing import Any

from tuner.frontends.torch.site import Site, Translator
from tuner.graph.operators import recurrent
from tuner.graph.operators.indexing import Concat, Take
from tuner.graph.operators.movement import Transpose

# Each kind's class, its functions, its own settings, and where PyTorch has each of its gates.
_KINDS: dict[str, tuple[type[recurrent.Recurrent], tuple[str, ...], dict[str, Any], list[int]]] = {
    "gru": (recurrent.GatedRecurrent, ("sigmoid", "tanh"), {"resets_after": True}, [1, 0, 2]),
    "lstm": (recurrent.LongShortTerm, ("sigmoid", "tanh", "tanh"), {}, [0, 3, 1, 2]),
    "rnn_relu": (recurrent.Elman, ("relu",), {}, [0]),
    "rnn_tanh": (recurrent.Elman, ("tanh",), {}, [0]),
}


def _layer(site: Site, x: Any, state: list[Any], weights: list[Any], kind: str) -> list[str]:
    """Each direction has its two matrices, and then perhaps two biases."""
    layer, functions, settings, gates = _KINDS[kind]
    sides, _, hidden = site.shape_of(state[0])
    assert isinstance(sides, int)
    each = len(weights) // sides

    def reordered(weight: Any) -> str:
        inner = site.shape_of(weight)[1:]
        by_gate = site.reshaped(site.tensor(weight), [len(gates), hidden, *inner])
        taken = site.emit(Take(0), by_gate, site.sizes(gates))
        return site.reshaped(taken, [1, len(gates) * hidden, *inner])

    w, r, *biases = (site.emit(Concat(0), *map(reordered, weights[n::each])) for n in range(each))
    bias = site.emit(Concat(1), *biases) if biases else ""
    activations = tuple((name, ()) for name in functions) * sides
    operator = layer(activations, "bidirectional" if sides == 2 else "forward", **settings)
    operands = site.tensor(x), w, r, bias, "", *map(site.tensor, state)
    outputs, *lasts = site.emit_several(1 + len(state), operator, *operands)
    return [site.reshaped(site.emit(Transpose((0, 2, 1, 3)), outputs), site.shape), *lasts]


OPERATORS: dict[str, Translator] = {"tunebook.recurrent": _layer}
