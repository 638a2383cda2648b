"""A graph as text."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias

from registry.workload.scalar.printing import format_type
from tuner.graph.data import Data, dtype_of
from tuner.graph.define import define
from tuner.graph.graph import Graph, Node
from tuner.graph.hashes import structural_hash
from tuner.graph.operators.base import Typed
from tuner.graph.quantized import Quantized, shape_of
from tuner.graph.values import Values
from tuner.graph.view import View
from tuner.serving.containers import PRESENT, SHAPES

_MOST_SHOWN = 8  # Elements of a constant

_Lines: TypeAlias = Iterator[tuple[str, str]]


def printed(graph: Graph) -> str:
    """Values are numbered. Each has its type, unless its node cannot be defined."""
    lines = _lines(graph)
    body = (f"{text}  # {name}" if name else text for text, name in lines)
    return "\n".join([f"# {graph.name}, graph {structural_hash(graph)[:12]}", *body])


def _lines(graph: Graph) -> list[tuple[str, str]]:
    """Each with the name of its node. Those of a region are indented."""
    defined, numbers = define(graph), itertools.count()
    steps = {step.node: step for step in defined.all_steps}
    shown = {"": "_", **{name: name for name in graph.inputs}}

    def operand(name: str, constants: Mapping[str, Data]) -> str:
        if (x := constants.get(name)) is None:
            return shown.get(name, "?")
        if not isinstance(x, View) and x.size <= _MOST_SHOWN:
            return str(x.tolist())
        return f"const.{format_type(graph.dtypes.get(name, dtype_of(x)), x.shape)}"

    def numbered(names: Iterable[str], values: Values) -> str:
        shown.update(new := {name: f"%{next(numbers)}" for name in names if name})
        return ", ".join(f"{number}: {_type_of(values.get(name))}" for name, number in new.items())

    def of_nodes(nodes: Sequence[Node], constants: Mapping[str, Data], indent: str) -> _Lines:
        for node in nodes:
            kind = type(node.operator).__name__ if node.regions else repr(node.operator)
            call = f"{kind}({', '.join(operand(x, constants) for x in node.inputs)})"
            typed = numbered(node.outputs, steps[node].results if node in steps else {})
            yield indent + (f"{typed} = {call}" if typed else call), node.name
            for label, region in node.regions.items():
                own = {**constants, **region.constants}
                visible = next((steps[x].visible for x in region.nodes if x in steps), {})
                yield f"{indent}  {label}({numbered(region.inputs, visible)}):", ""
                yield from of_nodes(region.nodes, own, indent + "    ")
                yield f"{indent}    give {', '.join(operand(x, own) for x in region.outputs)}", ""

    lines = [(f"input {name}: {_type_of(defined.values[name])}", "") for name in graph.inputs]
    lines += of_nodes(graph.nodes, graph.constants, "")
    outputs = graph.outputs.items()
    return lines + [(f"output {name} = {operand(x, graph.constants)}", "") for name, x in outputs]


def _type_of(value: Typed | None) -> str:
    if value is None:
        return "?"
    stored = f" as {x.values.dtype}" if isinstance(x := value.held, Quantized) else ""
    parts, own = dict(value.parts), format_type(value.dtype, shape_of(x)) + stored
    own = f"sequence of {parts[SHAPES].shape[0]} in {own}" if SHAPES in parts else own
    return "optional " * (PRESENT in parts) + own
