"""The shape that a stage's innermost loops must have to run on AMX's tile registers."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

from registry.schedule.flow import Definition
from registry.schedule.plan import Plan
from registry.target import Target
from registry.target.instructions import AMX, TILE_REGISTERS, TILE_SIDE, tile_product
from registry.workload.scalar.decide import decide
from registry.workload.scalar.expr import Op, substitute
from registry.workload.scalar.index import Var


class MatrixTile(NamedTuple):
    """for unroll .., unroll rows[-1], depth, vectorize columns[-1]

    An `instruction` runs the last three loops, 16 columns at a time. The other `rows` and `columns`
    are unrolled around them, and pick among tiles. The factor at `rows_from` moves with the rows.
    """

    instruction: str
    rows_from: int
    rows: tuple[Var, ...]
    depth: Var
    columns: tuple[Var, ...]


def matrix_tile(plan: Plan, stage: Definition, target: Target) -> MatrixTile | str | None:
    """The tile of a stage that has a loop marked for AMX, or why it has none."""
    loops, body = plan.loops[stage.key], stage.body
    if AMX not in loops.marks.values():
        return None
    if "amx-tile" not in target.extensions:
        return f"'{target}' has no AMX, or the system does not let this process use it."
    if not (isinstance(body, Op) and tile_product(body.op, target)):
        return "AMX takes a sum of vpdpbusd or vdpbf16ps.\nUse tensorize without a name first."
    nest, last = plan.nest(stage.key), loops.order[-3:]
    found = [(loops.marks.get(loop), loops.reduces(loop)) for loop in last]
    if found != [("unroll", False), (AMX, True), ("vectorize", False)]:
        return "it must be a reduction loop between unrolled rows and the vector loop."
    around = itertools.takewhile(
        lambda loop: loops.marks.get(loop) == "unroll" and not loops.reduces(loop),
        reversed(loops.order[:-3]),
    )
    inside = [*reversed(list(around)), *last]
    hosts = (x in loops.packs.values() or plan.attached(stage.key, x) for x in inside)
    if any(hosts) or loops.tile_depth > len(loops.order) - len(inside):
        return "its unrolled loops must hold no buffer, and lie inside another reduction loop."

    *picking, row, depth, column = (nest.loops[loop] for loop in inside)
    factors = [decide(substitute(factor, nest.axes)).vars for factor in body.args]
    rows_from = int(column in factors[0] or row in factors[1])
    columns = (*(var for var in picking if var in factors[1 - rows_from]), column)
    rows = (*(var for var in picking if var not in columns), row)
    # Each factor and each guard must keep to one side, and the sum must be alike for all.
    if (
        not factors[rows_from].isdisjoint(columns)
        or row in factors[1 - rows_from]
        or any(guard.vars & set(rows) and guard.vars & set(columns) for guard in nest.guards)
        or any(guard.vars & {*rows, *columns} for guard in nest.term_guards)
    ):
        return "one factor must move with the tile's rows alone, and the other with its columns."

    tall = math.prod(map(_size, rows[:-1]))
    wide = math.prod(map(_size, columns[:-1])) * -(-_size(column) // TILE_SIDE)
    if not (max(_size(row), _size(depth)) <= TILE_SIDE and registers_for(tall, wide)):
        return (
            f"a tile has at most {TILE_SIDE} rows, steps and columns, and the {TILE_REGISTERS} "
            "registers hold a block of 2 × 2, 1 × 3 or 3 × 1 tiles."
        )
    instruction = tile_product(body.op, target, rows_from)
    return MatrixTile(str(instruction), rows_from, rows, depth, columns)


def registers_for(tall: float, wide: float) -> bool:
    """Whether there are enough for a block of so many tiles, and for those of both factors."""
    return tall * wide + tall + wide <= TILE_REGISTERS


def _size(var: Var) -> float:
    """No tile takes a loop that is empty or dynamic."""
    return var.extent if isinstance(var.extent, int) and var.extent else math.inf
