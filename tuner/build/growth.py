"""Finds the outputs that are an input with more joined to its end, as a decoder's caches are."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from registry.errors import WorkloadError
from registry.workload import Tensor, Workload
from registry.workload.scalar.decide import decide
from registry.workload.scalar.expr import Load, substitute
from registry.workload.scalar.index import Extent, Index, Var, as_extent, dim, product
from registry.workload.scalar.ranges import simplify
from registry.workload.tensor import make_stage
from tuner.graph.model import Layer, Model
from tuner.graph.sizes import Shape, quotient
from tuner.graph.tensors import Weight, producers_first, storage


class Joining(NamedTuple):
    """The layer at `position` makes the output `present` of the input `past` and more along `axis`.

    `append` is a layer that computes only what is new. It `is_rewritten` if a later one updates it.
    """

    past: str
    present: str
    axis: int
    position: int
    append: Layer
    is_rewritten: bool


class GrowingArrays:
    """Lets the layers read and write what grows at the start of a longer array."""

    def __init__(self, model: Model) -> None:
        self.joinings: list[Joining] = []
        self._grown: dict[Tensor, tuple[Shape, int]] = {}
        wiring, found = model.wiring, list(_joinings(model))
        layers = (*model.layers, *(each.append for each in found))
        for each in found:
            past, present = wiring.inputs[each.past], storage(wiring.outputs[each.present])
            shapes = {
                past: model.inputs[each.past].shape,
                present: model.outputs[each.present].shape,
            }
            uses = (
                (x.shape, source)
                for layer in layers
                for x, source in _read(layer)
                if source in shapes
            )
            if past not in self._grown and all(
                _around(seen, shapes[x], each.axis) for seen, x in uses
            ):
                self.joinings.append(each)
                self._grown |= {x: (shape, each.axis) for x, shape in shapes.items()}

    @property
    def extents(self) -> dict[str, Extent]:
        """Each room's name, and its size where an array is no longer than its contents."""
        return {_room(shape[axis]).name: shape[axis] for shape, axis in self._grown.values()}

    def within(self, layer: Layer) -> dict[str, Shape]:
        """The arrays around those of a layer's arguments that grow."""
        found = {}
        for x, source in _read(layer):
            if source in self._grown and (around := _around(x.shape, *self._grown[source])):
                found[x.name] = around
        if layer.result in self._grown:
            shape, axis = self._grown[layer.result]
            found[layer.workload.outputs[0].name] = _with(shape, axis, _room(shape[axis]).index)
        return found


def _joinings(model: Model) -> Iterator[Joining]:
    inputs = {x: name for name, x in model.wiring.inputs.items()}
    outputs = {storage(x): name for name, x in model.wiring.outputs.items()}
    for position, layer in enumerate(model.layers):
        (result,), present = layer.workload.outputs, outputs.get(layer.result)
        if (
            present is None
            or position in model.late
            or model.outputs[present].shape != result.shape
        ):
            continue
        sources = dict(zip(layer.workload.inputs, layer.sources, strict=True))
        for x, source in _read(layer):
            if source not in inputs or model.inputs[inputs[source]].shape != x.shape:
                continue
            if found := _appending(result, x, layer.workload.name):
                axis, workload, taken = found
                append = Layer(layer.name, workload, tuple(sources[t] for t in taken), layer.result)
                later = any(x.result is layer.result for x in model.layers[position + 1 :])
                yield Joining(inputs[source], present, axis, position, append, later)


@functools.lru_cache(maxsize=16)  # Every layer of a decoder has the same two.
def _appending(
    joined: Tensor, past: Tensor, name: str
) -> tuple[int, Workload, list[Tensor]] | None:
    """If `joined` starts with `past`: the axis, the workload of the rest, and its inputs."""
    if joined.reducer or joined.body is None or len(past.shape) != len(joined.shape):
        return None
    differing = [n for n, size in enumerate(past.shape) if size != joined.shape[n]]
    if len(differing) != 1 or not isinstance(length := past.shape[axis := differing[0]], Index):
        return None
    along = joined.axes[axis]
    old = Var(along.name, length, along.kind)
    new = Var(along.name, as_extent(joined.shape[axis] - length), along.kind)
    start = decide(substitute(joined.body, {along: old.index}))
    same = tuple(
        simplify(var.index) for var in (*joined.axes[:axis], old, *joined.axes[axis + 1 :])
    )
    if not (isinstance(start, Load) and start.source is past and start.indices == same):
        return None
    body = decide(substitute(joined.body, {along: new.index + length}))
    rest = make_stage(joined.name, (*joined.axes[:axis], new, *joined.axes[axis + 1 :]), body)
    taken = [x for x in producers_first([rest]) if x.body is None]
    try:
        return axis, Workload(taken, [rest], name), taken
    except WorkloadError:
        return None


def _read(layer: Layer) -> Iterator[tuple[Tensor, Tensor]]:
    """Each argument as the workload sees it, and the tensor whose memory it is."""
    for x, source in zip(layer.workload.inputs, layer.sources, strict=True):
        if not isinstance(source, Weight):
            yield x, storage(source)


def _around(seen: Shape, shape: Shape, axis: int) -> Shape | None:
    """`shape` with room along `axis`, reshaped as `seen` is. None if that takes its rows apart."""
    row = product(shape[axis:])
    for n, size in enumerate(seen):
        if product(seen[n:]) == row and (times := quotient(size, shape[axis])):
            return _with(seen, n, _room(shape[axis]).index * times)
    return None


def _room(extent: Extent) -> Var:
    return dim(f"room for {extent}")  # No user's dimension has a space in its name.


def _with(shape: Sequence[Extent], axis: int, size: Extent) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])
