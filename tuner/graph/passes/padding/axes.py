"""Groups the axes of a model's tensors that count the same thing."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from typing import Literal, NamedTuple, TypeAlias

from registry.workload import Tensor
from registry.workload.scalar.expr import loads
from registry.workload.scalar.index import Extent, Index, Var
from tuner.graph.model import Layer
from tuner.graph.patterns import Pattern, pattern_of
from tuner.graph.tensors import axis_keys, storage

Role: TypeAlias = Literal["batch", "position"] | None


class Tokens(NamedTuple):
    """The groups that are the batch, if there is one, and the positions in a sequence."""

    batch: Hashable | None
    position: Hashable
    batch_size: Extent
    length: Extent


class Axes:
    """An axis is in one group with each loop that reads or writes all of it, in order."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        self._layers, self._parents = layers, dict[Hashable, Hashable]()
        for n, layer in enumerate(layers):
            if any(stage.is_sequential for stage in layer.workload.stages):
                continue
            for stage in (x for x in layer.workload.stages if not x.constant):
                assert stage.body is not None
                whole = [(stage, [axis.index for axis in stage.axes])]
                for x, indices in (*whole, *((x.source, x.indices) for x in loads(stage.body))):
                    for key, size, i in zip(self._keys(n, x), x.shape, indices, strict=True):
                        var = i.var if isinstance(i, Index) and not x.constant else None
                        if var and var.extent == size != 1:
                            self._parents[self._find(key)] = self._find((n, var))

    def of_loop(self, layer: int, var: Var) -> Hashable:
        return self._find((layer, var))

    def of_tensor(self, layer: int, x: Tensor) -> list[Hashable]:
        """`x` is one of that layer's workload."""
        return list(map(self._find, self._keys(layer, x)))

    def candidates(self) -> Iterator[Tokens]:
        """Each way to read the rows of a product with a matrix as the tokens of a batch."""
        found: dict[Tokens, None] = {}
        for n, layer in enumerate(self._layers):
            for stage in layer.workload.stages:
                if not stage.constant and pattern_of(stage) is Pattern.MATRIX_PRODUCT:
                    pairs = zip(stage.axes[:-1], stage.shape[:-1], strict=True)
                    rows = [(self.of_loop(n, var), size) for var, size in pairs if size != 1]
                    if 1 <= len(rows) == len(dict(rows)) <= 2:
                        sides = [(None, 1), *rows][-2:]
                        for (a, count), (b, length) in (sides, sides[::-1]):
                            found[Tokens(a, b, count, length)] = None
        return (tokens for tokens in found if tokens.position is not None)

    def _keys(self, layer: int, x: Tensor) -> list[Hashable]:
        own = self._layers[layer]
        outer = dict(zip(own.workload.inputs, map(storage, own.sources), strict=True))
        owner = own.result if x is own.workload.outputs[0] else outer.get(x, (layer, x))
        return [(owner, *key) for key in axis_keys(x.shape)]

    def _find(self, key: Hashable) -> Hashable:
        while (parent := self._parents.get(key, key)) != key:
            self._parents[key], key = self._parents.get(parent, parent), parent
        return key


class Roles(NamedTuple):
    """Of one layer's loops and axes."""

    axes: Axes
    tokens: Tokens
    layer: int

    def of_loop(self, var: Var) -> Role:
        return self._role(self.axes.of_loop(self.layer, var))

    def of_tensor(self, x: Tensor) -> list[Role]:
        return list(map(self._role, self.axes.of_tensor(self.layer, x)))

    def _role(self, group: Hashable) -> Role:
        if group == self.tokens.position:
            return "position"
        return "batch" if group == self.tokens.batch else None
