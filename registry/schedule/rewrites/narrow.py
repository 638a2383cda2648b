"""Rewrites for narrow operands: each decides where a value is widened, and changes no result."""

from __future__ import annotations

import functools

from registry.schedule.flow import Definition, Flow, is_regular
from registry.schedule.rewrites.stages import (
    Replacement,
    add_in_order,
    new_stage,
    read,
    size,
    unread_stages,
)
from registry.target.instructions import DOTS
from registry.workload import Tensor
from registry.workload.scalar.decide import decide
from registry.workload.scalar.dtypes import is_half
from registry.workload.scalar.expr import (
    TRANSCENDENTAL,
    Expr,
    Load,
    Op,
    const,
    load,
    op,
    substitute,
    swapped,
    transform,
    walk,
)
from registry.workload.scalar.index import Var

_MOST_STEPS = 64  # The most terms in a block's sum, which is unrolled.
_LEAST_SAVING = 0.2


def absorb_constants(flow: Flow, stage: Definition) -> Replacement | None:
    """W = (Q - 8) * S; C += X * W  ->  C += X * ((Q - 8) * S)

    What a stage makes of narrow constants is then never stored, and they are packed as they are.
    """

    @functools.cache
    def least_bytes(tensor: Tensor) -> int:
        source = flow.producers.get(tensor)
        if not _is_plain(source) or source is None or source.tensor.reducer:
            return tensor.static_bytes
        if any(isinstance(x, Op) and x.op in TRANSCENDENTAL for x in walk(source.body)):
            return tensor.static_bytes
        return min(tensor.static_bytes, sum(map(least_bytes, {x.source for x in source.operands})))

    def opened(node: Expr) -> Expr:
        if not (isinstance(node, Load) and node.source.constant and is_regular(node)):
            return node
        if least_bytes(node.source) >= (1 - _LEAST_SAVING) * node.source.static_bytes:
            return node
        source = flow.producers[node.source]
        return transform(source.read_at(node, source.epilogue_for(source.body, {})), opened)

    return None if stage.writes.constant else _with_body(flow, stage, transform(stage.body, opened))


def absorb_blocks(flow: Flow, stage: Definition) -> Replacement | None:
    """for b, k: D[b] += dot(k); for b: C += D[b] * S[b]  ->  for b: C += (dot(0) + ..) * S[b]

    The sum of a block then goes from the dot products to its scale without leaving the registers.
    """

    def opened(node: Expr) -> Expr:
        source = flow.producers.get(node.source) if isinstance(node, Load) else None
        if source is None or not _is_plain(source) or not is_regular(node):
            return node
        if not any(isinstance(x, Op) and x.op in DOTS for x in walk(source.body)):
            return node
        axis, *others = source.tensor.reduce_axes
        if others or not isinstance(axis.extent, int) or not 0 < axis.extent <= _MOST_STEPS:
            return node
        if flow.consumers(source) != [stage] or node.vars.isdisjoint(stage.tensor.reduce_axes):
            return node
        finish = source.epilogue_for(source.value, {})
        start: Expr = const(0, source.body.dtype)
        if isinstance(finish, Op) and finish.op == "add" and finish.args[0] is source.value:
            finish, start = finish.args  # A correction costs nothing as the first term.
        for step in range(size(axis)):
            start = add_in_order(start, substitute(source.body, {axis: step}))
        return source.read_at(node, swapped(finish, source.value, start))

    return _with_body(flow, stage, transform(stage.body, opened))


def widen(flow: Flow, stage: Definition) -> Replacement | None:
    """C += float32(X) * float32(W)  ->  Y = float32(X); C += Y * float32(W)

    For 16-bit operands that are not constant, where each element is used many times.
    """
    copies: dict[Tensor, Tensor] = {}

    def opened(node: Expr) -> Expr:
        match node:
            case Op("cast", (Load(source, indices),)) if (
                is_half(source.dtype) and not source.constant
            ):
                if source not in copies:
                    axes = [Var(f"i{d}", extent) for d, extent in enumerate(source.shape)]
                    body = op("cast", read(source, *axes), dtype=node.dtype)
                    copies[source] = new_stage(flow.fresh_name(f"{source.name}_wide"), axes, body)
                return load(copies[source], indices)
        return node

    if (body := transform(stage.body, opened)) is stage.body or stage.term_guards:
        return None
    return Replacement(list(copies.values()), _like(stage, body), {}, (), stage.zero_guards)


def _with_body(flow: Flow, stage: Definition, body: Expr) -> Replacement | None:
    if body is stage.body or stage.term_guards:
        return None
    body = decide(body)
    gone = unread_stages(flow, stage, body)
    return Replacement([], _like(stage, body), {}, (), stage.zero_guards, absorbed=gone)


def _like(stage: Definition, body: Expr) -> Tensor:
    old = stage.tensor
    return new_stage(old.name, old.axes, body, old.reduce_axes, old.reducer)


def _is_plain(stage: Definition | None) -> bool:
    if stage is None or not stage.live or not stage.stores_in_place:
        return False
    return not (stage.guards or stage.term_guards or stage.zero_guards)
