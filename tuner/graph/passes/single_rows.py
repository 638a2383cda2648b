"""Computes only one position along an axis, where no other is read.

    y[b, s] = f(x[b, s]); z[b] = y[b, 0]  ->  y[b, 0] = f(x[b, 0]); z[b] = y[b, 0]

So a model that pools its first or last token spares the others its last layer.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from registry.workload import Tensor, te
from registry.workload.scalar.expr import Expr, Load, load, loads, substitute, transform
from registry.workload.scalar.index import Extent, Index, Var, as_index
from registry.workload.scalar.value import Value, as_value
from registry.workload.tensor import make_stage
from tuner.graph.tensors import Alias, axis_keys, producers_first, storage, without_broadcasts

_Positions = dict[tuple[Extent, Extent], Index]  # By the key of each axis

_LEAST_EXTENT = 3


def single_rows(roots: Sequence[Tensor]) -> dict[Tensor, Tensor]:
    """The stages that change, each with what takes its place. Roots keep their shapes."""
    stages = [x for x in producers_first(roots) if x.body is not None and not x.constant]
    wanted: dict[Tensor, _Positions] = {storage(x): {} for x in roots}
    bodies = {}
    for stage in reversed(stages):
        assert stage.body is not None
        if stage.is_sequential or stage.states:
            wanted |= {storage(x): {} for x in (stage, *stage.producers)}
            bodies[stage] = stage.body
            continue
        asked = wanted.get(stage, {})
        keys = zip(axis_keys(stage.shape), stage.axes, strict=True)
        axes = {key: var for key, var in keys if key in asked and _only_picks(var, stage)}
        wanted[stage] = {key: asked[key] for key in axes}
        bodies[stage] = substitute(stage.body, {var: asked[key] for key, var in axes.items()})
        for read in loads(bodies[stage]):
            own, before = _positions(read), wanted.get(storage(read.source))
            shared = own if before is None else dict(own.items() & before.items())
            wanted[storage(read.source)] = shared
    rewriter = _Rewriter({stage: wanted[stage] for stage in stages if wanted[stage]})
    for stage in stages:
        rewriter.rewrite(stage, bodies[stage])
    return rewriter.changed


def _only_picks(axis: Var, stage: Tensor) -> bool:
    """It neither slides a window nor runs along a product's weights."""
    assert stage.body is not None
    reads = [x for x in loads(without_broadcasts(stage.body)) if axis in x.vars]
    indices = (i for x in reads for i in x.indices if isinstance(i, Index) and axis in i.vars)
    is_long = not isinstance(axis.extent, int) or axis.extent >= _LEAST_EXTENT
    by_weights = bool(stage.reducer) and any(x.source.constant for x in reads)
    return is_long and not by_weights and all(index.var is axis for index in indices)


def _positions(read: Load) -> _Positions:
    single = {var: 0 for var in read.vars if var.kind != "dim" and var.extent == 1}
    pairs = zip(axis_keys(read.source.shape), read.indices, strict=True)
    places = {key: i.substitute(single) for key, i in pairs if isinstance(i, Index) and key[1] != 1}
    return {key: i for key, i in places.items() if all(x.kind == "dim" for x in i.vars)}


class _Rewriter:
    def __init__(self, shrunk: Mapping[Tensor, _Positions]) -> None:
        self._shrunk = shrunk
        self.changed: dict[Tensor, Tensor] = {}
        self._seen: dict[Tensor, Tensor] = {}

    def rewrite(self, stage: Tensor, body: Expr) -> None:
        own = self._shrunk.get(stage, {})
        if not own and self.changed.keys().isdisjoint(map(storage, stage.producers)):
            return

        def read(node: Expr) -> Expr:
            return self._read(node, bool(own)) if isinstance(node, Load) else node

        keys = zip(axis_keys(stage.shape), stage.axes, strict=False)
        axes = tuple(Var(var.name, 1) if key in own else var for key, var in keys)
        body = transform(body, read)
        self.changed[stage] = make_stage(stage.name, axes, body, stage.reducer, stage.reduce_axes)

    def _read(self, node: Load, is_new: bool) -> Expr:
        """A position that `is_new` here has yet to be shown to be in range."""
        source: Tensor = node.source
        keys, gone = axis_keys(source.shape), self._shrunk.get(storage(source), {})
        if new := self.changed.get(storage(source)):
            shape = _without(source.shape, gone)
            seen = Alias("", shape, source.dtype, of=new) if isinstance(source, Alias) else new
            source = self._seen.setdefault(source, seen)
        inside = as_value(True)
        for key, place in _positions(node).items() if is_new else ():
            inside &= key in gone or (as_value(place) >= 0) & (as_value(place) < key[1])
        indices = (
            as_index(0) if k in gone else i for k, i in zip(keys, node.indices, strict=False)
        )
        return te.where(inside, Value(load(source, tuple(indices))), te.cast(0, node.dtype)).expr


def _without(shape: Sequence[Extent], positions: _Positions) -> tuple[Extent, ...]:
    return tuple(1 if key in positions else key[1] for key in axis_keys(shape))


def following(x: Tensor, changed: Mapping[Tensor, Tensor]) -> Tensor:
    """What stands for a root."""
    new = changed.get(storage(x), storage(x))
    return replace(x, of=new) if isinstance(x, Alias) else new
