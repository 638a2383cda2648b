"""The graph's two kinds of source beside its inputs: weights, and buffers under another shape."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import cast

import numpy as np

from registry.errors import ModelError
from registry.workload import Tensor, Workload
from registry.workload.canonical import rebuilt
from registry.workload.scalar.dtypes import ITEM_BYTES
from registry.workload.scalar.expr import Expr, transform
from registry.workload.scalar.index import Atom, Extent, Index, as_index, product
from registry.workload.tensor import define
from registry.workload.validate import valid_dtype, valid_shape
from tuner.graph.sizes import fixed
from tuner.runtime.memory import Array

# For one constant that is computed while loading, unless the weights behind it are as large.
MOST_FOLDED_BYTES = 1 << 30
_MOST_STEPS = 1 << 32


@dataclass(frozen=True, eq=False, repr=False)
class Weight(Tensor):
    """A constant that is read or computed at each request, so that no model holds a copy."""

    make: Callable[..., Array] = field(kw_only=True)  # From the values of `needs`.
    needs: tuple[Weight, ...] = field(default=(), kw_only=True)
    stored: bool = field(default=False, kw_only=True)  # Whether it was given, not computed.

    def read(self) -> Array:
        """Each weight behind it is made once, and kept only while it is needed."""
        order = ordered([self], _needs)
        last_use = {need: user for user in order for need in _needs(user)}
        values: dict[Tensor, Array] = {}
        for each in cast("list[Weight]", order):
            values[each] = each.make(*(values[need] for need in each.needs))
            for need in each.needs:
                if last_use[need] is each:
                    values.pop(need, None)
        return values[self]


@dataclass(frozen=True, eq=False, repr=False)
class Alias(Tensor):
    """The memory of `of` in another shape. That is free between kernels, so none spans it."""

    of: Tensor = field(kw_only=True)


@dataclass(frozen=True, eq=False, repr=False)
class Captured(Tensor):
    """Inside a region, it stands for the `outer` tensor, which is computed before that runs."""

    outer: Tensor = field(kw_only=True)


def weight(shape: Sequence[Extent], dtype: object, read: Callable[[], Array]) -> Weight:
    return Weight("", valid_shape(shape), valid_dtype(dtype), True, make=read, stored=True)


def weight_of(array: Array) -> Weight:
    return weight(array.shape, array.dtype.name, lambda: array)


def derived(
    shape: Sequence[Extent], dtype: object, needs: Sequence[Tensor], make: Callable[..., Array]
) -> Weight:
    """The weight that `make` gives, from the values of constant tensors."""
    sources = tuple(map(as_weight, needs))
    made = Weight("", valid_shape(shape), valid_dtype(dtype), True, make=make, needs=sources)
    require_proportion(byte_size(made), sources)
    return made


def as_weight(tensor: Tensor) -> Weight:
    """A tensor that depends on weights alone, to be computed when it is read."""
    if isinstance(tensor, Weight):
        return tensor
    stages = [t for t in producers_first([tensor]) if t.body is not None]
    sources = _sources(stages)
    for stage in stages:
        require_proportion(byte_size(stage), sources)
        steps = math.prod(fixed(stage.extents))
        if steps > _MOST_STEPS and steps > _MOST_STEPS * (_stored_bytes(sources) >> 18):
            raise ModelError("it would take too long to compute a constant that the file describes")

    def make(*values: Array) -> Array:
        from tuner.reference.interpreter import evaluate

        with np.errstate(over="ignore"):
            return np.asarray(evaluate(extract(stages)[0], values)[0]).astype(tensor.dtype)

    return derived(tensor.shape, tensor.dtype, sources, make)


def require_proportion(size: int, sources: Sequence[Tensor], times: int = 1) -> None:
    """A few bytes of a file can describe a constant that no machine holds."""
    if size > times * MOST_FOLDED_BYTES and size > times * 4 * _stored_bytes(sources):
        raise ModelError(
            f"constants that it computes take {size / 2**30:,.1f} GiB, and the limit is "
            f"{times * MOST_FOLDED_BYTES >> 30} GiB: compute them from an input instead"
        )


def byte_size(tensor: Tensor) -> int:
    return math.prod(fixed(tensor.shape)) * ITEM_BYTES[tensor.dtype]


def alias(tensor: Tensor, shape: Sequence[Extent]) -> Tensor:
    if tensor.constant:
        return derived(shape, tensor.dtype, [tensor], lambda array: array.reshape(fixed(shape)))
    return Alias("", valid_shape(shape), tensor.dtype, of=storage(tensor))


def copy_of(x: Tensor) -> Tensor:
    return define(x.shape, lambda *at: x[at], "copy")


def storage(tensor: Tensor) -> Tensor:
    return tensor.of if isinstance(tensor, Alias) else tensor


def producers_first(roots: Iterable[Tensor]) -> list[Tensor]:
    """Everything that `roots` need, through aliases too, each after what it reads."""
    return ordered(roots, lambda x: (x.of,) if isinstance(x, Alias) else x.producers)


def ordered(roots: Iterable[Tensor], needs: Callable[[Tensor], Sequence[Tensor]]) -> list[Tensor]:
    order: list[Tensor] = []
    seen: set[Tensor] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        tensor, is_ready = stack.pop()
        if is_ready:
            order.append(tensor)
        elif tensor not in seen:
            seen.add(tensor)
            stack.append((tensor, True))
            stack.extend((need, False) for need in reversed(needs(tensor)))
    return order


def _needs(tensor: Tensor) -> Sequence[Tensor]:
    return tensor.needs if isinstance(tensor, Weight) else ()


def _stored_bytes(weights: Sequence[Tensor]) -> int:
    return sum(byte_size(x) for x in ordered(weights, _needs) if isinstance(x, Weight) and x.stored)


def _sources(stages: Sequence[Tensor]) -> list[Tensor]:
    inside = set(stages)
    return list(dict.fromkeys(p for s in stages for p in s.producers if p not in inside))


def extract(stages: Sequence[Tensor]) -> tuple[Workload, list[Tensor]]:
    """The workload of these stages, whose last is its output, and the tensors that it reads."""
    sources = _sources(stages)
    copies = {
        source: Tensor(f"x{n}", source.shape, source.dtype, isinstance(source, Weight))
        for n, source in enumerate(sources)
    }
    for stage in stages:
        assert stage.body is not None
        copies[stage] = rebuilt(stage, stage.name, stage.body, copies, {})
    return Workload([copies[source] for source in sources], [copies[stages[-1]]]), sources


def axis_keys(shape: Sequence[Extent]) -> list[tuple[Extent, Extent]]:
    """An axis has the same key under every shape of one buffer that leaves it whole."""
    return [(product(shape[:n]), size) for n, size in enumerate(shape)]


def without_broadcasts(expr: Expr) -> Expr:
    """With 0 for each index into an extent of 1 that is stretched along a dynamic axis."""

    def plain(node: Expr) -> Expr:
        term = node.term if isinstance(node, Index) else None
        return as_index(0) if isinstance(term, Atom) and term.op == "broadcast" else node

    return transform(expr, plain)
