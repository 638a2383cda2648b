"""Collects the nodes and constants that stand for one node of a front end's."""

from __future__ import annotations

from dataclasses import replace

from tuner.graph.data import Data
from tuner.graph.graph import Node, Source
from tuner.graph.operators.base import Operator


class Builder:
    """The values that it makes have names that start with `prefix`."""

    def __init__(self, name: str, prefix: str) -> None:
        self.name, self.prefix = name, prefix
        self.constants: dict[str, Data] = {}
        self._nodes: list[Node] = []

    def emit(self, operator: Operator, *inputs: str) -> str:
        return self.emit_several(1, operator, *inputs)[0]

    def emit_several(self, count: int, operator: Operator, *inputs: str) -> list[str]:
        outputs = [f"{self.prefix}\0{len(self._nodes)}.{n}" for n in range(count)]
        given = list(inputs)
        while given and not given[-1]:
            given.pop()
        self._nodes.append(Node(operator, tuple(given), tuple(outputs), self.name))
        return outputs

    def emit_as(self, result: str, operator: Operator, *inputs: str) -> None:
        self._nodes.append(Node(operator, inputs, (result,), self.name))

    def constant(self, data: Data) -> str:
        self.constants[name := f"{self.prefix}\0#{len(self.constants)}"] = data
        return name

    def nodes(self, source: Source | None = None) -> list[Node]:
        return [replace(x, sources=(source,) if source else ()) for x in self._nodes]
