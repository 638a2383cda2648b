"""Who makes and who reads each value, for the passes that match several nodes."""

from __future__ import annotations

from collections import defaultdict

from tuner.graph.graph import Graph, Node, Source
from tuner.graph.operators.base import Operator


class Uses:
    def __init__(self, graph: Graph) -> None:
        self._outputs = set(graph.outputs.values())
        self.makers = {name: node for node in graph.nodes for name in node.outputs}
        self.readers: dict[str, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            for name in node.inputs:
                self.readers[name].append(node)

    def only_reader(self, node: Node, kind: type[Operator]) -> Node | None:
        """The one reader of the node's result, if it is of this kind."""
        readers = self.readers[node.outputs[0]]
        alone = len(readers) == 1 and node.outputs[0] not in self._outputs
        return readers[0] if alone and isinstance(readers[0].operator, kind) else None

    def comes_from(self, name: str, kind: type[Operator], *before: type[Operator]) -> bool:
        """Whether an operator of this kind makes it from a result of the next kind, and so on."""
        node = self.makers.get(name)
        if node is None or not isinstance(node.operator, kind):
            return False
        return not before or any(self.comes_from(source, *before) for source in node.inputs)


def sources_of(*nodes: Node) -> tuple[Source, ...]:
    return tuple(dict.fromkeys(source for node in nodes for source in node.sources))
