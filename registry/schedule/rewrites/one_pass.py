"""Attention in one pass over blocks of keys, so that no row of scores is ever stored.

    S = f(Q Kᵀ); P = softmax(S); O = P V
    ->  for each block of queries, for each block of keys:
            m' = max(m, S); l = l e^(m - m') + Σ e^(S - m'); O = O e^(m - m') + e^(S - m') V
        O / l

The stages may be written in any way that computes this: only their expressions are matched.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from registry.schedule.flow import Definition, Flow, Sweep, is_regular
from registry.schedule.rewrites.stages import Replacement, like, new_stage, unread_stages
from registry.workload import Tensor
from registry.workload.scalar.decide import decide
from registry.workload.scalar.dtypes import is_float, is_half
from registry.workload.scalar.expr import (
    Const,
    Expr,
    Load,
    Op,
    const,
    divisors,
    load,
    loads,
    op,
    substitute,
    swapped,
    transform,
)
from registry.workload.scalar.index import Index, Var, ceil_div
from registry.workload.scalar.ranges import lowest

QUERIES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
KEYS = (16, 32, 64, 128, 256, 512)
PARTS = (0, 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
MOST_NARROW = 8  # Queries


class _Weights(NamedTuple):
    """`exp(score - largest) * scale`, where `scale` reads the sum of those powers as `total`."""

    score: Expr
    product: Load
    scale: Expr
    total: Load
    unseen: float


def build(
    flow: Flow,
    stage: Definition,
    queries: int = 16,
    keys: int = 64,
    heads: int = 0,
    parts: int = 0,
    dense: int = 0,
) -> Replacement | None:
    """A block is of queries; with `heads`, of the heads that share their keys.

    Vectors run along that block. With `parts`, which suits a few queries, they run along a head's
    width, and the threads share the keys in so many parts. With `dense`, each head's keys and
    values are first copied side by side.
    """
    queries = min(queries, MOST_NARROW) if parts else queries
    if not _is_sum_of_products(stage) or not is_float(stage.body.dtype):
        return None
    assert isinstance(stage.body, Op)
    (key,) = stage.tensor.reduce_axes
    for weight, value in (stage.body.args, stage.body.args[::-1]):
        matcher = _Matcher(flow, key)
        guarded, half = _unrounded(matcher.opened(weight))
        bare = _without_nan_guard(guarded)
        if not (weights := matcher.weights(bare)):
            continue
        if parts and not is_float(weights.product.dtype):
            continue
        inner, factors = matcher.factors(weights.product)
        # The last axis that only the values have. Others of the kind have an extent of 1.
        columns = [a for a in stage.tensor.axes if a in value.vars and a not in weight.vars]
        for query, keyed in (factors, factors[::-1]):
            if key in query.vars or not columns or not _is_static(inner, columns[-1]):
                continue
            keyed, query = _with_scale_moved(flow, keyed, query)
            axes, values, rows = _rows(stage, keyed, value)
            if len(rows) <= heads:
                continue
            row = rows[-1 - heads]
            size = min(queries, max(row.extent, 1)) if isinstance(row.extent, int) else queries
            block = Var(f"{row.name}o", ceil_div(row.extent or 0, size))
            outer = (*(a for a in axes if a not in (row, columns[-1])), block)

            product, total = (
                _marker("product", weights.product.dtype),
                _marker("total", value.dtype),
            )
            score = swapped(weights.score, weights.product, product)
            scale = swapped(weights.scale, weights.total, total)
            query, keyed, score, read = (
                decide(substitute(x, values)) for x in (query, keyed, score, value)
            )
            copies: list[Tensor] = []
            if dense:
                names = (flow.fresh_name(f"{stage.name}_{x}") for x in ("keys", "values"))
                keyed = _copied(keyed, [*outer, key, inner], next(names), copies)
                read = _copied(read, [*outer, key, columns[-1]], next(names), copies)
            sweep = Sweep(
                *(row, columns[-1], key, inner, block.index * size, size, keys, (query, keyed)),
                *(product, score, read, total, weights.unseen, scale, bare is not guarded, parts),
                half,
            )
            body = op("mul", swapped(score, product, op("mul", query, keyed)), read)
            shape = tuple(axis.extent or 0 for axis in outer)
            last = Tensor(stage.name, shape, value.dtype, axes=outer, body=body)
            absorbed = unread_stages(flow, stage, body, *(x.body for x in copies if x.body))
            return Replacement(copies, last, values, sweep=sweep, absorbed=absorbed)
    return None


def _copied(operand: Expr, order: list[Var], name: str, copies: list[Tensor]) -> Expr:
    """A read of a copy whose axes have this order, which joins `copies`. What is converted as it
    is read stays, since the sweep copies each block of that."""
    if not is_regular(operand):
        return operand
    own = {axis: like(axis) for axis in order if axis in operand.vars}
    body = substitute(operand, {axis: var.index for axis, var in own.items()})
    copies.append(new_stage(name, list(own.values()), body))
    return load(copies[-1], tuple(axis.index for axis in own))


class _Matcher:
    def __init__(self, flow: Flow, key: Var) -> None:
        self.flow, self.key = flow, key
        self._opens: dict[Tensor, bool] = {}

    def opened(self, expr: Expr) -> Expr:
        """With stages inlined until it reads only reductions, and tensors that none feeds."""

        def visit(node: Expr) -> Expr:
            stage = _plain(self.flow, node)
            if stage and not stage.tensor.reducer and self._is_opened(stage):
                return self.opened(stage.read_at(node))
            return node

        return decide(transform(expr, visit))

    def _is_opened(self, stage: Definition) -> bool:
        """Whether a reduction feeds it, or it reads nothing, as a causal mask does."""
        if stage.writes not in self._opens:
            sources = [self.flow.producers.get(read.source) for read in stage.operands]
            self._opens[stage.writes] = not sources or any(
                s and (s.tensor.reducer or self._is_opened(s)) for s in sources
            )
        return self._opens[stage.writes]

    def weights(self, expr: Expr) -> _Weights | None:
        for power, scale in _scaled(expr):
            match power:
                case Op("exp", (Op("sub", (score, shift)),)) if self.key not in scale.vars:
                    largest, unseen = _largest(shift)
                case _:
                    continue
            totals = loads(scale)
            products = [x for x in loads(score) if self._is_product(x) and self.key in x.vars]
            if (
                len(totals) == len(products) == 1
                and self._reduces(largest, "max", score)
                and self._reduces(totals[0], "sum", power)
                and products[0].dtype in (expr.dtype, "int32")
                and _is_inside(products[0])
            ):
                return _Weights(score, products[0], scale, totals[0], unseen)
        return None

    def factors(self, product: Load) -> tuple[Var, tuple[Expr, ...]]:
        stage = self.flow.producers[product.source]
        term = stage.read_at(product)
        assert isinstance(term, Op)
        return stage.tensor.reduce_axes[0], term.args

    def _is_product(self, read: Load) -> bool:
        stage = _plain(self.flow, read)
        return stage is not None and _is_sum_of_products(stage)

    def _reduces(self, read: Expr, reducer: str, term: Expr) -> bool:
        """Whether `read` is the reduction of `term` over all keys."""
        stage = _plain(self.flow, read)
        if not stage or stage.tensor.reducer != reducer or self.key in read.vars:
            return False
        axis, *others = stage.tensor.reduce_axes
        if others or axis.extent != self.key.extent:
            return False
        return self.opened(substitute(stage.read_at(read), {axis: self.key.index})) == term


def _plain(flow: Flow, read: Expr) -> Definition | None:
    """The stage behind a read at regular positions, if it still is as the workload defines it."""
    if not isinstance(read, Load) or not is_regular(read):
        return None
    stage = flow.producers.get(read.source)
    whole = stage and stage.tensor is stage.writes and not (stage.term_guards or stage.zero_guards)
    return stage if whole else None


def _is_sum_of_products(stage: Definition) -> bool:
    if stage.tensor.reducer != "sum" or stage.term_guards or stage.zero_guards:
        return False
    multiplies = isinstance(stage.body, Op) and stage.body.op == "mul"
    return multiplies and len(stage.tensor.reduce_axes) == 1


def _is_static(*axes: Var) -> bool:
    return all(isinstance(axis.extent, int) and axis.extent > 0 for axis in axes)


def _is_inside(read: Load) -> bool:
    """Whether it needs no condition around it, as it would if the scores were padded."""
    places = zip(read.indices, read.source.shape, strict=True)
    return all(isinstance(i, Index) and min(lowest(i), lowest(n - 1 - i)) >= 0 for i, n in places)


def _unrounded(weight: Expr) -> tuple[Expr, str | None]:
    """float32(bfloat16(P))  ->  P, and that type"""
    match weight:
        case Op("cast", (Op("cast", (exact,), half),)) if is_half(half):
            if exact.dtype == weight.dtype:
                return exact, half
    return weight, None


def _without_nan_guard(weight: Expr) -> Expr:
    """where(isnan(P), 0, P)  ->  P"""
    match weight:
        case Op("where", (Op("ne", (a, b)), Const(0), c)) if a is b is c:
            return c
    return weight


def _scaled(weight: Expr) -> Iterator[tuple[Expr, Expr]]:
    match weight:
        case Op("mul", (a, b)):
            yield from ((a, b), (b, a))
        case Op("div", (a, b)):
            yield a, op("div", const(1, b.dtype), b)


def _largest(shift: Expr) -> tuple[Expr, float]:
    """The maximum that is subtracted, and the sum of the powers where it is minus infinity."""
    match shift:
        case Op("where", (Op("eq", sides), Const(0), top)):
            if set(sides) == {top, const(-math.inf, top.dtype)}:
                return top, 0.0
    return shift, math.nan


def _with_scale_moved(flow: Flow, keyed: Expr, query: Expr) -> tuple[Expr, Expr]:
    """(k c) q  ->  k (q c), which spares a scaled copy of all the keys."""
    if not is_float(keyed.dtype):
        return keyed, query
    stage = _plain(flow, keyed)
    match stage.read_at(keyed) if stage and not stage.tensor.reducer else keyed:
        case Op("mul", (Const() as factor, rest) | (rest, Const() as factor)):
            if 2**-10 < abs(factor.value) < 2**10:
                return rest, op("mul", query, factor)
    return keyed, query


def _rows(stage: Definition, *shared: Expr) -> tuple[list[Var], dict[Var, Index], list[Var]]:
    """The axes, with one that is read as `h // g` split in two; the old ones in terms of those;
    and the ones along which nothing in `shared` changes."""
    groups = divisors(*shared)
    axes, values, rows = list[Var](), dict[Var, Index](), list[Var]()
    for axis in stage.tensor.axes:
        size = groups.get(axis, 0)
        if size > 1 and isinstance(axis.extent, int) and not axis.extent % size:
            group, member = Var(f"{axis.name}g", axis.extent // size), Var(f"{axis.name}m", size)
            values[axis] = group.index * size + member.index
            axes += [group, member]
            rows += [member] * all(member not in decide(substitute(x, values)).vars for x in shared)
        else:
            axes.append(axis)
            rows += [axis] * all(axis not in x.vars for x in shared)
    return axes, values, rows


def _marker(name: str, dtype: str) -> Load:
    return load(Tensor(name, (), dtype), ())
