"""The pieces from which rewrites build their stages."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from registry.schedule.flow import Definition, Flow, Repair, Sweep
from registry.target.instructions import DOTS
from registry.workload import Tensor
from registry.workload.scalar.expr import Expr, Load, Op, all_of, const, load, loads, op
from registry.workload.scalar.index import Extent, Index, Var, as_index
from registry.workload.tensor import make_stage


class Replacement(NamedTuple):
    """`last` computes the old stage's elements. `axes` gives the old spatial axes in its own,
    wherever every guard is at least 0. It does the work of the stages `absorbed` too."""

    producers: Sequence[Tensor]
    last: Tensor
    axes: dict[Var, Index]
    guards: tuple[Index, ...] = ()
    zero_guards: tuple[Index, ...] = ()
    sweep: Sweep | None = None
    absorbed: Sequence[Definition] = ()
    skips: tuple[Index, ...] = ()
    repair: Repair | None = None


def new_stage(
    name: str,
    axes: Sequence[Var],
    body: Expr,
    reduce_axes: Sequence[Var] = (),
    reducer: str | None = None,
) -> Tensor:
    stage = make_stage(name, tuple(axes), body, reducer, tuple(reduce_axes))
    return stage if loads(body) else replace(stage, constant=True)


def read(tensor: Tensor, *indices: Var | Index | int) -> Load:
    return load(tensor, tuple(i.index if isinstance(i, Var) else as_index(i) for i in indices))


def zero_outside(value: Expr, *ranges: tuple[Index, Extent]) -> Expr:
    """`value` where each index is from 0 to below its limit, and zero elsewhere."""
    inside = [
        test
        for index, limit in ranges
        for test in (op("le", as_index(0), index), op("lt", index, as_index(limit)))
    ]
    return op("where", all_of(inside), value, const(0, value.dtype))


def fold(operation: str, values: Iterable[Expr]) -> Expr:
    return functools.reduce(lambda left, right: op(operation, left, right), values)


def like(axis: Var) -> Var:
    return Var(axis.name, axis.extent)


def size(var: Var) -> int:
    assert isinstance(var.extent, int)
    return var.extent


def length(var: Var) -> Extent:
    assert var.extent is not None
    return var.extent


def factor_pairs(
    stage: Definition, converted: bool = False, dynamic: bool = False
) -> Iterator[tuple[Load, Load]]:
    """Both orders of the two reads, if the stage is a sum of their products. If `converted`, each
    may be cast first.

    Only its first axis, the batch, may be empty, or unless `dynamic` have no fixed size.
    """
    body = stage.body
    static = all(_is_sized(axis, dynamic) for axis in stage.axes[1:])
    if stage.tensor.reducer != "sum" or stage.term_guards or not static:
        return
    if isinstance(body, Op) and body.op == "mul":
        a, b = (
            x.args[0] if converted and isinstance(x, Op) and x.op == "cast" else x
            for x in body.args
        )
        if isinstance(a, Load) and isinstance(b, Load) and len(loads(body)) == 2:
            yield from ((a, b), (b, a))


def windows(data: Load, dilated: bool = False, dynamic: bool = False) -> dict[int, tuple[Var, Var]]:
    """The dimensions that are read at `position + tap`, with those two axes. If `dilated`, the tap
    may have a step, and if `dynamic` the position needs no fixed size."""
    found = {}
    for dimension, index in enumerate(data.indices):
        if isinstance(index, Index) and index.const == 0 and len(index.terms) == 2:
            kinds = {term.kind: term for term in index.terms if isinstance(term, Var)}
            others = (i for d, i in enumerate(data.indices) if d != dimension)
            static = all(_is_sized(var, dynamic) for var in index.vars)
            alone = not any(i.vars & index.vars for i in others)
            if set(kinds) == {"spatial", "reduce"} and static and alone:
                position, tap = kinds["spatial"], kinds["reduce"]
                step = index.terms[tap]
                if index.terms[position] == 1 and (step == 1 or (dilated and step > 1)):
                    found[dimension] = position, tap
    return found


def _is_sized(axis: Var, dynamic: bool) -> bool:
    return axis.extent > 0 if isinstance(axis.extent, int) else dynamic and axis.kind == "spatial"


def unread_stages(flow: Flow, stage: Definition, *bodies: Expr) -> list[Definition]:
    """The stages that nothing reads once `stage` and its new producers compute `bodies`."""
    reads = (*loads(*map(flow.expand, bodies)), *flow.epilogue_reads(stage))
    needed = {read.source for read in reads}
    gone = [stage]
    for other in reversed(flow.live):
        is_needed = other is stage or other.writes in needed or flow.is_output(other)
        if not is_needed and all(reader in gone for reader in flow.consumers(other)):
            gone.append(other)
    return gone[1:]


def add_in_order(total: Expr, term: Expr) -> Expr:
    """`total + term`. Dot products are added one after another, as their instructions do it."""
    match term:
        case Op("add", (first, Op(name) as last)) if name in DOTS:
            return op("add", add_in_order(total, first), last)
    return op("add", total, term)


def select(axis: Var, cases: Sequence[Expr]) -> Expr:
    """One case for each place along a short axis. Once that is unrolled, the selection folds."""
    chosen = cases[-1]
    for position in reversed(range(len(cases) - 1)):
        chosen = op("where", op("eq", axis.index, as_index(position)), cases[position], chosen)
    return chosen
