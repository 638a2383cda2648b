"""Finds, at each call, the span of each sequence outside which no token matters.

The first mask suggests it: from the first token that can see itself to the last. Every mask is then
held against it, and a sequence for which one fails is kept whole.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import TypeAlias

from registry.workload import Tensor, te
from registry.workload.scalar.expr import Expr, substitute
from registry.workload.scalar.index import Index, Var
from registry.workload.scalar.value import Operand, Value, as_value
from registry.workload.tensor import define
from tuner.graph.passes.padding.axes import Roles, Tokens
from tuner.graph.passes.padding.masks import Mask

Reducer: TypeAlias = Callable[[Value, Value], Value]


class Spans:
    """It collects masks, over loops that they all share."""

    def __init__(self, tokens: Tokens) -> None:
        self._tokens = tokens
        self._sequence = Var("b", tokens.batch_size)
        self._key, self._query = (Var(name, tokens.length) for name in "ji")
        self._others: dict[object, Var] = {}
        self.masks: dict[Expr, Expr | None] = {}

    def add(self, mask: Mask, key: Var, roles: Roles) -> None:
        """`key` is the position that is reduced. At most one other may be in the mask."""
        shared = {key: self._key}
        loops = sorted((x for x in mask.hidden.vars if x.kind != "dim"), key=lambda x: x.serial)
        for n, var in enumerate(x for x in loops if not roles.of_loop(x)):
            shared[var] = self._others.setdefault((n, var.extent), Var("k", var.extent))
        for var in (x for x in loops if x not in shared):
            shared[var] = self._sequence if roles.of_loop(var) == "batch" else self._query
        values = {old: new.index for old, new in shared.items()}
        hidden = substitute(mask.hidden, values)
        visible = mask.visible and substitute(mask.visible, values)
        self.masks[hidden] = self.masks.get(hidden) or visible

    def table(self, keeps_first: bool, keeps_last: bool) -> Tensor:
        """For each sequence, how many kept tokens come before its own, and where its span starts.
        A further row has the number of all."""
        count, length = self._tokens.batch_size, self._tokens.length
        diagonal = substitute(next(iter(self.masks)), {self._query: self._key.index})
        seen = self._count(~Value(diagonal), [self._sequence, self._key])
        j = te.reduce_axis(length + 1)

        def edge(is_kept: bool, end: Value, otherwise: Operand, extreme: Reducer) -> Value:
            def element(b: Value) -> Value:
                is_seen = te.where(j < length, seen[b, j] > 0, False)
                return extreme(te.where(is_seen, end, otherwise), j)

            whole = as_value(length) - otherwise
            return whole if is_kept else define([count], element, "edge")[self._sequence.index]

        first, end = edge(keeps_first, j, length, te.min), edge(keeps_last, j + 1, 0, te.max)
        faults = functools.reduce(operator.add, self._faults(first, end))
        holds = (faults == 0) & (end > first)
        starts = self._count(te.where(holds, first, 0), [self._sequence])
        lengths = self._count(te.where(holds, end - first, length), [self._sequence])
        earlier = te.reduce_axis(count)

        def before(b: Value) -> Value:
            return te.sum(te.where(earlier < b, lengths[earlier], 0), earlier)

        sums = define([count + 1], before, "before")

        def entry(b: Value, column: Value) -> Value:
            start = te.where(b < count, starts[b], 0)
            return te.cast(te.where(column == 0, sums[b], start), "int64")

        return define([count + 1, 2], entry, "spans")

    def _faults(self, first: Value, end: Value) -> list[Value]:
        """How often a kept token sees one that is not, or sees none although it must."""

        def is_kept(var: Var) -> Value:
            return (as_value(var.index) >= first) & (as_value(var.index) < end)

        faults = []
        for hidden, visible in self.masks.items():
            asks = is_kept(self._query) if self._query in hidden.vars else as_value(True)
            faults.append(asks & ~is_kept(self._key) & ~Value(hidden))
            if visible is not None:
                shown = is_kept(self._key) & Value(visible)
                rows = _loops(shown.expr, but=[self._key])
                faults.append(asks & (self._count(shown, rows)[_indices(rows)] == 0))
        return [self._count(each, [self._sequence])[self._sequence.index] for each in faults]

    def _count(self, term: Value, kept: Sequence[Var]) -> Tensor:
        """The sum over all its loops but those that are `kept`."""
        summed = {var: te.reduce_axis(var.extent or 0) for var in _loops(term.expr, but=kept)}

        def element(*at: Value) -> Value:
            pairs = (*zip(kept, at, strict=True), *summed.items())
            own = substitute(term.expr, {a: b.expr for a, b in pairs if isinstance(b.expr, Index)})
            return te.sum(te.cast(Value(own), "int32"), list(summed.values()))

        return define([var.extent or 0 for var in kept], element, "count")


def _loops(expr: Expr, but: Sequence[Var]) -> list[Var]:
    """The batch comes first, and the keys last."""
    found = (var for var in expr.vars if var.kind != "dim" and var not in but)
    return sorted(found, key=lambda var: ("bkij".index(var.name), var.serial))


def _indices(loops: Sequence[Var]) -> tuple[Index, ...]:
    return tuple(var.index for var in loops)
