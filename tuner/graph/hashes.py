"""What tells one graph from another, and one set of weights from another."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from registry.workload.scalar.dtypes import is_float
from tuner.graph.data import Data, dtype_of
from tuner.graph.graph import Graph, Node
from tuner.graph.tensors import as_weight
from tuner.graph.view import View


def structural_hash(graph: Graph) -> str:
    """Equal for graphs that differ only in the names of nodes and in the values of weights."""
    return hashlib.sha256("\n".join(_Walk(graph).lines).encode()).hexdigest()


def weights_digest(graph: Graph) -> str:
    """Of every byte of the weights, as they are now."""
    digest = hashlib.sha256()
    for x in _Walk(graph).weights:
        array = as_weight(x.base).read() if isinstance(x, View) else x
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


class _Walk:
    """Values are numbered as they are first met. Whole numbers and scalars count as structure."""

    def __init__(self, graph: Graph) -> None:
        self.weights: list[Data] = []
        self._numbers, self._shown = itertools.count(), {"": "_"} | {x: x for x in graph.inputs}
        self.lines = [
            *(f"{name}: {x.dtype}{list(x.shape)}" for name, x in graph.inputs.items()),
            f"{graph.precision} {graph.skip_padding} {sorted(graph.fixed.items())}",
            *self._nodes(graph.nodes, graph.constants),
            *(f"{name} = {self._value(x, graph.constants)}" for name, x in graph.outputs.items()),
        ]

    def _nodes(self, nodes: Sequence[Node], constants: Mapping[str, Data]) -> Iterator[str]:
        for node in nodes:
            reads = [self._value(x, constants) for x in node.inputs]
            yield f"{node.operator!r} {reads}"
            for region in node.regions.values():
                self._shown = {a: b for a, b in self._shown.items() if a not in region.constants}
                self._shown |= {name: f"%{next(self._numbers)}" for name in region.inputs}
                yield from self._nodes(region.nodes, own := {**constants, **region.constants})
                yield str([self._value(x, own) for x in region.outputs])
            self._shown |= {name: f"%{next(self._numbers)}" for name in node.outputs if name}

    def _value(self, name: str, constants: Mapping[str, Data]) -> str:
        if name not in self._shown and (x := constants.get(name)) is not None:
            self._shown[name] = f"%{next(self._numbers)} {dtype_of(x)}{list(x.shape)}"
            if not isinstance(x, View) and (x.size == 1 or not is_float(dtype_of(x))):
                return f"{self._shown[name]} {x.tolist()}"
            if not isinstance(x, View) or x.base.constant:
                self.weights.append(x)
        return self._shown.get(name, "?")
