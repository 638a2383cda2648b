"""Rewrites an expression over tensors and axes into one over buffers and loops."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

from registry.schedule.plan import undecided
from registry.workload import Tensor
from registry.workload.scalar.decide import decide_node
from registry.workload.scalar.expr import (
    Expr,
    Load,
    const,
    loads,
    op,
    substitute,
    transform,
)
from registry.workload.scalar.index import Extent, Index, Var
from tuner.lower.ir import Buffer
from tuner.lower.levels import Guards, holds


def flattened(
    expr: Expr, axes: Mapping[Var, Index], buffers: Mapping[Tensor, Buffer], clip: bool = False
) -> Expr:
    """`expr` in the loops' variables, reading buffers. With `clip`, 0 outside a buffer's box."""
    tensors = dict.fromkeys(x.source for x in loads(expr) if x.source in buffers)
    read = tuple((tensor, buffers[tensor]) for tensor in tensors)
    return _flattened(expr, tuple(axes.items()), read, clip)


@functools.lru_cache(maxsize=256)
def _flattened(
    expr: Expr,
    axes: tuple[tuple[Var, Index], ...],
    buffers: tuple[tuple[Tensor, Buffer], ...],
    clip: bool,
) -> Expr:
    buffer_by_tensor = dict(buffers)

    def visit(node: Expr) -> Expr:
        if not isinstance(node, Load) or node.source not in buffer_by_tensor:
            return decide_node(node)
        buffer = buffer_by_tensor[node.source]
        read = buffer.at(node.indices)
        if not clip or buffer.origin is None:
            return read
        inside = holds(edge_guards(buffer.local(node.indices), buffer.shape))
        return op("where", inside, read, const(0, read.dtype))

    return transform(substitute(expr, dict(axes)), visit)


def edge_guards(indices: Sequence[Expr], shape: Sequence[Extent]) -> Guards:
    regular = [(i, size) for i, size in zip(indices, shape, strict=True) if isinstance(i, Index)]
    return undecided(edge for index, size in regular for edge in (index, size - 1 - index))
