"""Orders the statements of a fully unrolled stencil so that its window slides down the tile.

In loop order, every tap passes over all the tile's rows. Each input vector, which several rows
share, then stays live from the first tap to the last, and most are spilled. Here all uses of a
vector follow each other, and a row is stored as soon as it is complete.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator, Sequence

from registry.workload.scalar.expr import Load, loads
from registry.workload.scalar.index import Index
from tuner.lower.ir import Block, For, If, Parallel, Statement, Store


def slide(block: Block) -> Block:
    """Each accumulator still takes its terms in the same order, so no result changes."""
    result: list[Statement] = []
    for is_store, group in itertools.groupby(block, lambda s: isinstance(s, Store)):
        run = list(group)
        stores = [s for s in run if isinstance(s, Store)]
        result += _reordered(stores) if is_store else map(_inside, run)
    return tuple(result)


def _inside(statement: Statement) -> Statement:
    match statement:
        case For() | Parallel():
            return statement._replace(body=slide(statement.body))
        case If(condition, then, otherwise):
            return If(condition, slide(then), slide(otherwise))
    return statement


def _reordered(run: list[Store]) -> Sequence[Store]:
    chains = _chains(run)
    if chains is None or not (window := _window(chains)):
        return run
    return [store for _, store in sorted(_timed(chains, window), key=lambda pair: pair[0])]


def _chains(run: list[Store]) -> list[list[Store]] | None:
    """For each accumulator its start, its terms and its write-back, if the run is nothing else."""
    if run[0].target.source.scope != "register" or run[-1].target.source.scope == "register":
        return None
    written = {s.target.source for s in run if s.target.source.scope != "register"}
    chains: dict[Load, list[Store]] = {}
    for store in run:
        reads = loads(store.value, store.mask)
        held = {x for x in (store.target, *reads) if x.source.scope == "register"}
        if len(held) != 1 or any(read.source in written for read in reads):
            return None
        chains.setdefault(held.pop(), []).append(store)
    complete = all(c[0].target is x and c[-1].target is not x for x, c in chains.items())
    return list(chains.values()) if complete else None


def _window(chains: list[list[Store]]) -> set[Load]:
    """The vectors of an operand that different accumulators read at different steps."""
    steps: dict[Load, set[int]] = collections.defaultdict(set)
    for chain in chains:
        for step, store in enumerate(chain[:-1]):
            for read in loads(store.value):
                if store.lanes and store.lanes.var in read.vars and read is not store.target:
                    steps[read].add(step)
    sliding = {read.source for read, at in steps.items() if len(at) > 1}
    return {read for read in steps if read.source in sliding} if len(sliding) == 1 else set()


def _timed(chains: list[list[Store]], window: set[Load]) -> Iterator[tuple[float, Store]]:
    """A statement is due when the furthest vector that its chain has read so far is reached."""
    for chain in chains:
        due = float("-inf")
        for store in chain:
            offsets = [read.indices[0] for read in loads(store.value) if read in window]
            due = max([due, *(offset.const for offset in offsets if isinstance(offset, Index))])
            yield due, store
