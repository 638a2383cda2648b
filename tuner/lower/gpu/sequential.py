"""Scans, updates and their copies on a GPU, where they take no schedule.

Each element, or each row of changes that may meet, goes to one thread. A scan is one launch of one
block, since only a block's threads can wait for each other between the stages of a step.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from registry.schedule.arrangement import Copy, Item, Repeat
from registry.schedule.flow import Definition, Flow
from registry.schedule.loops import unravel
from registry.workload import Tensor
from registry.workload.scalar.decide import decide
from registry.workload.scalar.expr import Expr, Load, load, swapped
from registry.workload.scalar.index import Extent, Index, Var, as_index, ceil_div, product
from registry.workload.updates import Update
from tuner.lower.accumulate import accumulate, identity
from tuner.lower.flatten import flattened
from tuner.lower.gpu.instructions import BARRIER
from tuner.lower.gpu.nests import Loop, uniform, when
from tuner.lower.gpu.threads import Threads
from tuner.lower.ir import Block, Buffer, For, Statement, Store
from tuner.lower.levels import only_if
from tuner.lower.update import guarded_change

THREADS = Threads.of((256, 1, 1))


class Dealt(NamedTuple):
    """What each thread of the blocks in `block` runs."""

    name: str
    block: Var
    body: Block


class _Work(NamedTuple):
    """`element` gives the statements for one point of the `axes`."""

    name: str
    axes: Sequence[Var]
    element: Callable[[Mapping[Var, Index]], Block]

    @property
    def size(self) -> Extent:
        return product(axis.extent or 0 for axis in self.axes)

    def in_turns(self) -> tuple[Var, Block]:
        """In each turn, every thread takes one point."""
        turn = Var("turn", ceil_div(self.size, THREADS.size))
        flat = turn.index * THREADS.size + THREADS.rank.index
        places = unravel(flat, [axis.extent or 0 for axis in self.axes])
        body = self.element(dict(zip(self.axes, places, strict=True)))
        return turn, when([self.size - 1 - flat], body)


def dealt(flow: Flow, item: Item, buffers: Mapping[Tensor, Buffer]) -> Dealt | None:
    """None if there is nothing to do."""

    def statements(item: Item) -> Iterator[Statement]:
        if isinstance(item, Repeat):
            body = [each for part in item.body for each in statements(part)]
            yield from [For(item.step, as_index(item.step.extent or 0), "serial", body)] * bool(
                body
            )
        elif (work := _work(flow, item, buffers)).size != 0:
            turn, block = work.in_turns()
            yield from (*Loop(turn).around(block), BARRIER)

    if isinstance(item, Repeat):
        body = list(statements(item)) if item.step.extent != 0 else []
        return Dealt("scan", Var("block", 1), body) if body else None
    work = _work(flow, item, buffers)
    return Dealt(work.name, *work.in_turns()) if work.size != 0 else None


def _work(flow: Flow, item: Definition | Copy, buffers: Mapping[Tensor, Buffer]) -> _Work:
    def flat(expr: Expr, at: Mapping[Var, Index]) -> Expr:
        return flattened(decide(flow.expand(expr)), at, buffers)

    if isinstance(item, Copy):
        axes, old, new = [Var("i", n) for n in item.target.shape], *map(buffers.__getitem__, item)
        return _Work(
            "copy", axes, lambda at: [Store(new.at([*at.values()]), old.at([*at.values()]))]
        )
    terms = [Loop(axis) for axis in item.tensor.reduce_axes]

    def change(at: Mapping[Var, Index]) -> Block:
        update = Update.of(item.body)
        target, value, checks = guarded_change(update, item.writes)
        place = flat(target, at)
        assert isinstance(place, Load)
        offset = _register("offset", "int64")
        body: Block = [
            Store(offset, place.indices[0]),
            Store(load(place.source, (offset,)), flat(value, at)),
        ]
        for test in reversed([update.when, *checks]):
            body = only_if(flat(test, at), body)
        return uniform(terms, body)

    def element(at: Mapping[Var, Index]) -> Block:
        total, reducer = _register("total", item.body.dtype), item.tensor.reducer
        target, term = flat(load(item.writes, item.store), at), flat(item.body, at)
        assert isinstance(target, Load)
        body: Block = [Store(total, identity(reducer, total.dtype) if reducer else term)]
        if reducer:
            body = [*body, *uniform(terms, [Store(total, accumulate(reducer, total, term))])]
        result = flat(swapped(item.epilogue or item.value, item.value, total), at)
        return when((x.substitute(at) for x in item.guards), [*body, Store(target, result)])

    return _Work(item.name, item.tensor.axes, change if item.is_update else element)


def _register(name: str, dtype: str) -> Load:
    return Buffer(name, (1,), dtype, "register").at([as_index(0)])
