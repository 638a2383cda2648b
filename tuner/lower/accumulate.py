"""How an accumulator takes in terms, and how a long sum keeps its accuracy.

A float sum's error grows with the number of additions that follow each other. So a long one is
cut into runs, and after each run the accumulators are emptied into wider ones.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from registry.schedule.rewrites.stages import add_in_order
from registry.target.instructions import DOTS
from registry.workload.scalar.dtypes import is_float
from registry.workload.scalar.expr import Expr, Op, const, op
from registry.workload.scalar.index import Extent, Var, as_index, product
from registry.workload.scalar.ranges import bounds
from registry.workload.scalar.reducers import REDUCERS
from tuner.lower.ir import LoopKind

WIDE = "float64"
RUN = 256  # Additions. In float32 that many lose at most 1.5e-5 of their terms' magnitudes.


class Loop(Protocol):
    @property
    def var(self) -> Var: ...

    @property
    def kind(self) -> LoopKind: ...


class Runs(NamedTuple):
    """A run is `turns` of the loop at `position`. The sum is long where `needed` holds."""

    position: int
    turns: int
    needed: Expr


def identity(reducer: str, dtype: str) -> Expr:
    return const(REDUCERS[reducer].identity(dtype), dtype)


def accumulate(reducer: str, total: Expr, term: Expr) -> Expr:
    """This is the only place where a product of the workload's is left unrounded. Elsewhere the
    same value might be rounded in one use and not in another, and `x - max(x)` would not be 0."""
    if reducer == "sum" and is_float(total.dtype) and isinstance(term, Op) and term.op == "mul":
        return op("fma", *term.args, total)
    return add_in_order(total, term) if reducer == "sum" else op(REDUCERS[reducer].op, total, term)


def is_product(term: Expr) -> bool:
    return isinstance(term, Op) and (term.op == "mul" or term.op in DOTS)


def added(wide: Expr, part: Expr) -> Expr:
    return op("add", wide, op("cast", part, dtype=wide.dtype))


def additions(loops: Sequence[Loop]) -> Extent:
    """How many terms one accumulator takes in. Each lane, and each thread, has its own."""
    return product(x.var.extent or 0 for x in loops if _adds(x))


def find_runs(reducer: str, dtype: str, loops: Sequence[Loop], most: int, run: int) -> Runs | None:
    """Where to end runs of about `run` additions, if the loops may make more than `most`."""
    total = additions(loops)
    if reducer != "sum" or not is_float(dtype) or bounds(total)[1] <= most:
        return None
    cut = None
    for position, loop in reversed(list(enumerate(loops))):
        if _adds(loop) and loop.kind == "serial" and loop.var.extent != 1:
            inside = bounds(additions(loops[position + 1 :]))[1]
            if cut and inside > run:
                break
            turns = max(int(run // inside), 1)
            cut = Runs(position, turns, op("lt", as_index(most), as_index(total)))
    return cut


def _adds(loop: Loop) -> bool:
    return loop.var.kind == "reduce" and loop.kind in ("serial", "unroll")
