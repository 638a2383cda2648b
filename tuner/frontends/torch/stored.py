"""`torch.compile`'s graphs in the disk cache, from which another process runs them untraced.

A graph's entry has what tracing found out. Each of its programs has an entry of its own, whose key
adds the bytes of the weights that are compiled in, the target, and the state of the registry.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import sympy
from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch._dynamo.symbolic_convert import TensorifyState
from torch.utils._sympy import functions

from tuner.build import cached
from tuner.build.compiled import CompiledModel
from tuner.frontends.torch import convention
from tuner.frontends.torch.convention import Convention
from tuner.frontends.torch.keys import shape_env
from tuner.runtime import cache

_MOST_TRACES = 16  # Of one graph, which differ in their guards
_OF_SYMPY = "Add Mul Pow Rational Equality Unequality And Or Not Max Min Mod"
_OF_SYMPY += " LessThan StrictLessThan GreaterThan StrictGreaterThan"
_FUNCTIONS = {name: getattr(sympy, name) for name in _OF_SYMPY.split()} | {
    name: x for name, x in vars(functions).items() if isinstance(x, sympy.FunctionClass)
}


class Facts(NamedTuple):
    """Positions among a graph's arguments: of the weights to compile in, of the integers, and of
    the tensors that it writes to."""

    held: Sequence[int]
    integers: Sequence[int]
    written: Sequence[int]


class StoredGraph(NamedTuple):
    """`guards` are what tracing took for granted about sizes, as data."""

    key: str
    facts: Facts
    guards: Sequence[Any]

    def find(self, *circumstances: object) -> tuple[Convention, CompiledModel] | None:
        if (data := _read(cache.key(self, *circumstances))) is None:
            return None
        run = cached.restored(data["model"])
        return None if run is None else (convention.from_data(data["convention"]), run)

    def store(self, how: Convention, run: CompiledModel, *circumstances: object) -> None:
        if (calls := convention.to_data(how)) and (model := cached.stored(run)):
            _write(cache.key(self, *circumstances), {"convention": calls, "model": model})
            own = {"facts": self.facts, "guards": self.guards}
            traces = (_read(self.key) or {}).get("traces", [])
            others = [x for x in traces if x["guards"] != self.guards]
            _write(self.key, {"traces": [own, *others][:_MOST_TRACES]})


def recall(key: str) -> StoredGraph | None:
    """A trace whose guards hold at the sizes of this call. They become Dynamo's guards again."""
    data, known = _read(key) or {}, shape_env()
    if floats := data.get("constant floats"):
        for name in floats:
            TensorifyState.specialize(name)
        raise TensorifyScalarRestartAnalysis
    sizes = known.backed_var_to_val
    for each in data.get("traces", []):
        with contextlib.suppress(KeyError, ZeroDivisionError):
            guards = [_expression(x, _symbols()) for x in each["guards"]]
            if all(guard.xreplace(sizes) is sympy.true for guard in guards):
                for guard in guards:
                    known.evaluate_expr(guard)
                return StoredGraph(key, Facts(*each["facts"]), each["guards"])
    return None


def traced_now(key: str, facts: Facts, guards: Sequence[Any]) -> StoredGraph | None:
    """None if one of these guards, which are expressions, cannot be stored."""
    with contextlib.suppress(KeyError):
        data = list(map(_data, guards))
        if [_expression(x, _symbols()) for x in data] == list(guards):
            return StoredGraph(key, facts, data)
    return None


def note_restart(key: str) -> None:
    """Tracing has asked Dynamo to start again with some floats as constants. Next time, `recall`
    asks for that at once."""
    _write(key, {"constant floats": sorted(TensorifyState.force_specializations)})


def _symbols() -> dict[str, Any]:
    return {str(symbol): symbol for symbol in shape_env().backed_var_to_val}


def _data(expr: Any) -> Any:
    if expr.is_Symbol:
        return str(expr)
    if expr.is_Number and (expr.is_Rational or expr.is_Float):
        return float(expr) if expr.is_Float else ["Rational", int(expr.p), int(expr.q)]
    return [type(expr).__name__, *map(_data, expr.args)]


def _expression(data: Any, symbols: Mapping[str, Any]) -> Any:
    if isinstance(data, list):
        return _FUNCTIONS[data[0]](*(_expression(x, symbols) for x in data[1:]))
    return symbols[data] if isinstance(data, str) else sympy.Number(data)


def _read(key: str) -> Any:
    return None if (found := cache.find(key)) is None else json.loads(found)


def _write(key: str, data: object) -> None:
    cache.store(key, json.dumps(data, separators=(",", ":")).encode())
