"""A graph as text."""

from __future__ import annotations

import itertools

from registry.workload.scalar.printing import format_type
from tuner.graph.define import define
from tuner.graph.graph import Graph
from tuner.graph.hashes import structural_hash
from tuner.graph.quantized import Quantized, shape_of
from tuner.graph.view import View

_MOST_SHOWN = 8  # Elements of a constant


def printed(graph: Graph) -> str:
    """Values are numbered. Each has its type, unless its node cannot be defined."""
    lines = _lines(graph)
    body = (f"{text}  # {name}" if name else text for text, name in lines)
    return "\n".join([f"# {graph.name}, graph {structural_hash(graph)[:12]}", *body])


def _lines(graph: Graph) -> list[tuple[str, str]]:
    """Each with the name of its node."""
    values, numbers = define(graph).values, itertools.count()
    shown = {"": "_", **{name: name for name in graph.inputs}}

    def type_of(name: str) -> str:
        if not (value := values.get(name)):
            return "?"
        x = value.held
        stored = f" as {x.values.dtype}" if isinstance(x, Quantized) else ""
        return format_type(value.dtype, shape_of(x)) + stored

    def operand(name: str) -> str:
        if (x := graph.constants.get(name)) is None or name in shown:
            return shown.get(name, "?")
        is_short = not isinstance(x, View) and x.size <= _MOST_SHOWN
        return str(x.tolist()) if is_short and not isinstance(x, View) else f"const.{type_of(name)}"

    lines = [(f"input {name}: {type_of(name)}", "") for name in graph.inputs]
    for node in graph.nodes:
        call = f"{node.operator!r}({', '.join(map(operand, node.inputs))})"
        results = [name for name in node.outputs if name]
        shown |= {name: f"%{next(numbers)}" for name in results}
        typed = ", ".join(f"{shown[name]}: {type_of(name)}" for name in results)
        lines.append((f"{typed} = {call}" if typed else call, node.name))
    return lines + [(f"output {name} = {operand(x)}", "") for name, x in graph.outputs.items()]
