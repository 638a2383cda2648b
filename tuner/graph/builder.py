"""Collects the nodes and constants that stand for one node of a front end's."""

from __future__ import annotations

from collections.abc import Sequence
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
        self.emit_all(outputs, operator, *given)
        return outputs

    def emit_as(self, result: str, operator: Operator, *inputs: str) -> None:
        self.emit_all([result], operator, *inputs)

    def emit_all(self, results: Sequence[str], operator: Operator, *inputs: str) -> None:
        self._nodes.append(Node(operator, inputs, tuple(results), self.name))

    def constant(self, data: Data) -> str:
        self.constants[name := f"{self.prefix}\0#{len(self.constants)}"] = data
        return name

    def nodes(self, source: Source | None = None) -> list[Node]:
        return [replace(x, sources=(source,) if source else ()) for x in self._nodes]
