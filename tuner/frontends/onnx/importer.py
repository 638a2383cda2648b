"""Turns the nodes of an ONNX file into a graph."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from registry.errors import ModelError
from tuner.frontends.onnx.file import Network, network_of
from tuner.frontends.onnx.node import Branch, Call, OnnxNode
from tuner.frontends.onnx.operators import converter_for
from tuner.graph.data import Data
from tuner.graph.define import MALFORMED, malformed
from tuner.graph.graph import Fallback, Graph, Node, Refused, Region, Source, nodes_in
from tuner.graph.operators.movement import Identity

if TYPE_CHECKING:
    from tuner.frontends.onnx.functions import Functions


def graph_of(name: str, network: Network, fallback: Fallback | None) -> Graph:
    """What cannot be expressed becomes a `Refused` node, which matters only if it is read."""
    importer = _Importer(network, fallback is not None)
    nodes = [Node(Refused(reason), (), (x,), x) for x, reason in network.refused.items()]
    constants = dict(network.constants)
    nodes += importer.converted(network.nodes, constants)
    outputs = {x: x for x in network.outputs}
    return Graph(
        name, network.inputs, constants, tuple(nodes), outputs, network.dtypes, fallback=fallback
    )


class _Importer:
    def __init__(self, network: Network, has_fallback: bool) -> None:
        self._network, self._used = network, {*network.outputs, *_read_by(network.nodes)}
        # ONNX Runtime gets the constants whose types we lack from the file, and not from us.
        self._apart = network.unread.keys() if has_fallback else set[str]()

    def converted(self, nodes: Sequence[OnnxNode], constants: dict[str, Data]) -> list[Node]:
        """`constants` gains those that they bring."""
        found = []
        for node in (x for x in nodes if any(x.outputs)):
            reads = tuple(x for x in node.inputs if x not in self._apart)
            source, call = (
                Source(node.op, reads, node),
                Call(self._with_regions(node), self._network.opset),
            )
            try:
                found += self._nodes(call, source)
                constants |= call.constants
            except ModelError as error:
                refused = Node(Refused(str(error)), reads, node.outputs, node.name, (source,))
                found += self._by_definition(node, source, constants) or [refused]
            except MALFORMED as error:
                raise malformed(node.name, node.op, error) from error
        return found

    def _by_definition(
        self, node: OnnxNode, source: Source, constants: dict[str, Data]
    ) -> list[Node]:
        """The nodes of the body that ONNX gives the operator, if it has one that we can express."""
        body = None if node.message is None else self._functions.body_of(node.message)
        if body is None or not self._network.refused.keys().isdisjoint(node.inputs):
            return []
        inner = network_of(body, self._network.file, {})
        nodes = _Importer(inner, False).converted(inner.nodes, own := dict(inner.constants))
        if any(isinstance(x.operator, Refused) for x in nodes_in(nodes)):
            return []
        constants |= own
        return [replace(x, name=node.name, sources=(source,)) for x in nodes]

    @functools.cached_property
    def _functions(self) -> Functions:
        from tuner.frontends.onnx.functions import Functions  # It imports all of onnx.

        return Functions(self._network.header)

    def _nodes(self, call: Call, source: Source) -> list[Node]:
        node = call.node
        for name in (x for x in node.inputs if x in self._apart and x in self._network.refused):
            raise ModelError(self._network.refused[name])
        made = converter_for(node.op)(call)
        results = [made] if isinstance(made, str) else made
        extra = [
            (n, x) for n, x in enumerate(node.outputs) if n >= len(results) and x in self._used
        ]
        if parts := [*call.unread, *(f"its output {n} ({x!r})" for n, x in extra if x)]:
            raise ModelError(f"{' and '.join(parts)} {'are' if parts[1:] else 'is'} not supported")
        nodes, names = call.nodes(source), dict[str, str]()
        own = {name for each in nodes for name in each.outputs}
        for result, name in zip(results, node.outputs, strict=False):
            if name and result in own and result not in names:
                names[result] = name
            elif name:
                nodes.append(Node(Identity(), (result,), (name,), node.name, (source,)))

        def renamed(values: Sequence[str]) -> tuple[str, ...]:
            return tuple(names.get(x, x) for x in values)

        return [replace(x, inputs=renamed(x.inputs), outputs=renamed(x.outputs)) for x in nodes]

    def _with_regions(self, node: OnnxNode) -> OnnxNode:
        """With the graphs in its attributes converted."""

        def region(branch: Branch) -> Region:
            nodes = self.converted(branch.nodes, constants := dict(branch.constants))
            return Region(constants, tuple(nodes), tuple(branch.outputs), tuple(branch.inputs))

        regions = {name: region(x) for name, x in node.attributes.items() if isinstance(x, Branch)}
        return replace(node, attributes={**node.attributes, **regions}) if regions else node


def _read_by(nodes: Sequence[OnnxNode]) -> Iterator[str]:
    for node in nodes:
        yield from node.inputs
        for branch in (x for x in node.attributes.values() if isinstance(x, Branch)):
            yield from (*branch.outputs, *_read_by(branch.nodes))
