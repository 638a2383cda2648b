"""Puts a barrier wherever threads could otherwise race on shared memory, and nowhere else."""

from __future__ import annotations

from typing import NamedTuple

from registry.workload.scalar.expr import loads
from registry.workload.scalar.ranges import bounds
from tuner.lower.gpu.instructions import BARRIER, Call
from tuner.lower.gpu.places import IN_BLOCK, RingBuffer
from tuner.lower.ir import Block, Buffer, For, Statement, expressions, leaves


class Accesses(NamedTuple):
    """Buffers in shared memory. Two writes of one never meet: they are to different elements."""

    reads: frozenset[Buffer] = frozenset()
    writes: frozenset[Buffer] = frozenset()

    def joined(self, other: Accesses) -> Accesses:
        return Accesses(self.reads | other.reads, self.writes | other.writes)

    def races_with(self, other: Accesses) -> bool:
        return bool(self.reads & other.writes or self.writes & other.reads)


def with_barriers(block: Block) -> Block:
    return _place(block, Accesses())[0]


def _place(block: Block, pending: Accesses) -> tuple[Block, Accesses]:
    """`pending` is what some thread may have done since the last barrier."""
    placed: list[Statement] = []
    for statement in block:
        uses = _uses(statement)
        if statement is BARRIER:
            pending = Accesses()
        elif isinstance(statement, For) and BARRIER in statement.body:
            skipped = pending if bounds(statement.extent)[0] < 1 else Accesses()
            statement, pending = _place_in_loop(statement, pending)
            pending = pending.joined(skipped)
        else:
            if pending.races_with(uses):
                placed.append(BARRIER)
                pending = Accesses()
            if uses.races_with(uses):
                assert isinstance(statement, For), "only uniform loops both fill and read a buffer"
                statement, pending = _place_in_loop(statement, pending)
            else:
                pending = pending.joined(uses)
        placed.append(statement)
    return placed, pending


def _place_in_loop(loop: For, entering: Accesses) -> tuple[For, Accesses]:
    """An iteration starts with what was pending before the loop, or after the last iteration."""
    # The next iteration writes another slot of these, and a barrier comes before the one after.
    alternating = {
        leaf.target.source
        for leaf in leaves(loop.body)
        if isinstance(leaf.target.source, RingBuffer) and leaf.target.source.turn is loop.var
    }
    while True:
        body, leaving = _place(loop.body, entering)
        carried = entering.joined(leaving._replace(reads=leaving.reads - alternating))
        if carried == entering:
            return loop._replace(body=body), leaving
        entering = carried


def _uses(statement: Statement) -> Accesses:
    reads: set[Buffer] = set()
    writes: set[Buffer] = set()
    for leaf in leaves([statement]):
        _, *rest = expressions(leaf)
        ring = leaf.target.source
        # A copy in the background goes to a slot that its loop's own barrier has freed.
        in_ring = isinstance(ring, RingBuffer) and ring.turn in leaf.target.vars
        if not (isinstance(leaf, Call) and in_ring):
            writes.add(ring)
        reads.update(read.source for read in loads(*rest))
    shared = (frozenset(b for b in side if b.scope == IN_BLOCK) for side in (reads, writes))
    return Accesses(*shared)
