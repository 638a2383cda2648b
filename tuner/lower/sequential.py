"""Lowers a plan that has scans or updates: a scan is one nest, with its step's inside a loop."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from registry.schedule.arrangement import Arrangement, Copy, Item, Repeat
from registry.schedule.plan import Plan
from registry.target import Target
from registry.workload import Tensor
from registry.workload.scalar.dtypes import ITEM_BYTES
from registry.workload.scalar.expr import load, op
from registry.workload.scalar.index import Var, as_index
from tuner.lower.copies import copy_nest
from tuner.lower.ir import Block, Buffer, For, If, Statement
from tuner.lower.stages import buffer_of, lower_root


def sequential_nests(plan: Plan, target: Target, buffers: dict[Tensor, Buffer]) -> list[Block]:
    """`buffers` has the arguments, and gains the rest."""
    arrangement = Arrangement(plan)
    for tensor, home in arrangement.homes.items():
        buffers[tensor] = buffers.setdefault(home, buffer_of(home, home.shape, "shared"))
    nests: list[Block] = []

    def lowered(item: Item) -> list[Block]:
        match item:
            case Repeat(step, body):
                inside = [nest for each in body for nest in lowered(each) if step.extent != 0]
                return [[For(step, as_index(step.extent or 0), "serial", _in_turn(inside))]]
            case Copy(source, result):
                return [_copy(source, result, buffers, target)]
        ahead, own = lower_root(plan, item, target, buffers)
        nests.extend(ahead)
        return own

    for item in arrangement.items:
        nests += filter(None, lowered(item))
    return nests


def _copy(source: Tensor, result: Tensor, buffers: dict[Tensor, Buffer], target: Target) -> Block:
    loops = [Var("i", size) for size in result.shape]
    old, new = (buffers[x].at([var.index for var in loops]) for x in (source, result))
    lanes = target.vector_bytes // ITEM_BYTES[result.dtype]
    block = copy_nest(loops, new, old, (), lanes, target.threads > 1)
    if not block or source.body is not None or new.source.scope != "argument":
        return block
    # The caller may have given one array for both.
    starts = (load(x.source, (as_index(0),)) for x in (old, new))
    return [If(op("apart", *starts, dtype="bool"), block)]


def _in_turn(nests: Sequence[Block]) -> Block:
    """The back end may reorder the vector stores of a straight run of statements. So a nest that
    has any goes into a loop of one turn, which ends the run."""
    block: list[Statement] = []
    for nest in nests:
        alone = For(Var("once", 1), as_index(1), "serial", nest)
        block += [alone] if _has_bare_vectors(nest) else nest
    return block


def _has_bare_vectors(block: Iterable[Statement]) -> bool:
    for statement in block:
        match statement:
            case For(kind="vectorize"):
                return True
            case For(kind="unroll", body=body) if _has_bare_vectors(body):
                return True
            case If(_, then, otherwise) if _has_bare_vectors((*then, *otherwise)):
                return True
    return False
