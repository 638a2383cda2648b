"""The nest that fills a packed buffer, laid out to move memory at full speed."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from registry.schedule.plan import undecided
from registry.target.cpu import PARALLEL_COPY_BYTES
from registry.workload.scalar.decide import decide
from registry.workload.scalar.expr import Expr, Load, loads, substitute, walk
from registry.workload.scalar.index import Index, Var, as_index, ceil_div, product
from registry.workload.scalar.ranges import bounds
from tuner.lower.ir import Block, Store
from tuner.lower.levels import Guards, Level, holds, nest, vector_level

_TRANSPOSED_ROWS = 8


@dataclass
class _Copy:
    loops: list[Var]
    target: Expr
    value: Expr
    guards: Guards

    def replace(self, loops: list[Var], values: dict[Var, Index]) -> None:
        self.loops = loops
        self.target = substitute(self.target, values)
        self.value = decide(substitute(self.value, values))
        self.guards = undecided(guard.substitute(values) for guard in self.guards)

    def take_inner(self, var: Var, most: int) -> Var:
        """Split off up to `most` iterations, and take that loop out of the list."""
        extent = Level(var).extent
        inner = var
        if bounds(extent)[1] > most or not isinstance(extent, int):
            outer, inner = Var(var.name, ceil_div(extent, most)), Var(var.name, most)
            self.guards += (extent - 1 - var.index,)
            loops = [outer if x is var else x for x in self.loops]
            self.replace(loops, {var: outer.index * most + inner.index})
        else:
            self.loops.remove(var)
        return inner

    def reads_along(self, var: Var) -> bool:
        offsets = [read.indices[0] for read in loads(self.value) if var in read.vars]
        return all(isinstance(o, Index) and o.stride(var) == 1 for o in offsets)


def joinable(loops: Sequence[Var], *exprs: Expr) -> tuple[list[Var], dict[Var, Index]] | None:
    """If two neighbours walk every index as one loop: the loops with those joined, and the values
    of the old ones."""
    indices = [node for node in walk(*exprs) if isinstance(node, Index)]
    for at, (outer, inner) in enumerate(itertools.pairwise(loops)):
        steps, extent = ((x.stride(outer), x.stride(inner)) for x in indices), Level(inner).extent
        if all(step is not None and row == step * extent for row, step in steps):
            both = Var(inner.name, product((Level(outer).extent, extent)))
            return [*loops[:at], both, *loops[at + 2 :]], {outer: as_index(0), inner: both.index}
    return None


def copy_nest(
    loops: list[Var], target: Load, value: Expr, guards: Guards, lanes: int, may_fork: bool
) -> Block:
    """`target = value` over the loops, which are in the target's own order."""
    if target.source.size == 0:
        return ()
    copy = _Copy(list(loops), target, value, guards)
    while found := joinable(copy.loops, copy.target, copy.value, *copy.guards):
        copy.replace(*found)
    tile: list[Level] = []
    if copy.loops:
        last = copy.loops[-1]
        rows = [v for v in copy.loops if copy.reads_along(v) and bounds(Level(v).extent)[1] >= 4]
        if rows and not copy.reads_along(last):
            # Whole vectors are read along the source's rows, and transposed as they are stored.
            column = copy.take_inner(last, _TRANSPOSED_ROWS)
            tile = [Level(column, "unroll"), vector_level(copy.take_inner(rows[-1], lanes), lanes)]
        else:
            tile = [vector_level(copy.take_inner(last, lanes * (4 if rows else 1)), lanes)]

    levels = [Level(var) for var in copy.loops]
    if may_fork and bounds(target.source.bytes)[1] >= PARALLEL_COPY_BYTES:
        tasks = 1.0
        for position, level in enumerate(levels):
            if tasks < 16:
                levels[position] = level._replace(kind="parallel")
                tasks *= level.extent if isinstance(level.extent, int) else 1
    place = copy.target
    assert isinstance(place, Load)
    return nest([*levels, *tile], copy.guards, lambda left: [Store(place, copy.value, holds(left))])
