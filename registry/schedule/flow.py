"""What the stages of a schedule compute and read, once inlining and rewrites are applied.

Inlining only sets a flag. A stage's operands therefore keep their slots whatever is fused around
it, which lets a trace replay on another workload with the same anchor.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from registry.errors import ScheduleError
from registry.schedule.sequential import Sequential, in_running_order, update_loops
from registry.target import Target
from registry.workload import Tensor, Workload
from registry.workload.scalar.dtypes import ITEM_BYTES
from registry.workload.scalar.expr import (
    UPDATES,
    Expr,
    Load,
    Op,
    load,
    loads,
    substitute,
    swapped,
    transform,
)
from registry.workload.scalar.index import Extent, Index, Var, as_index, product
from registry.workload.scans import Scan
from registry.workload.updates import Update

_NONE: frozenset[str] = frozenset()


def is_regular(read: Expr) -> bool:
    """Whether it is a read whose positions do not come from data."""
    return isinstance(read, Load) and all(isinstance(index, Index) for index in read.indices)


@dataclass(frozen=True, eq=False)
class Sweep:
    """What one iteration of a stage does that computes attention in one pass: for `queries` values
    of `row` from `first` on, and every `column`, it sweeps over `key` in blocks of `keys`.

    `score` reads `product`, which is the sum over `inner` of the two `factors`: the query's, then
    the key's. The result is the sum of `exp(score - largest) * value`, times `scale`, which reads
    `total`: the sum of those powers, or `unseen` if every score is minus infinity.

    Vectors run along `row`. With `parts`, they run along `inner` and `column` instead, and the keys
    are dealt into so many parts for the threads.

    The workload may round the weights to a type of 16 bits: `rounded_to`. Here the powers may be
    rounded in their place, or nothing is. On a CPU and without `parts`, `product` may be `int32`.
    """

    row: Var
    column: Var
    key: Var
    inner: Var
    first: Index
    queries: int
    keys: int
    factors: tuple[Expr, Expr]
    product: Load
    score: Expr
    value: Expr
    total: Load
    unseen: float
    scale: Expr
    zero_for_nan: bool  # Whether a row whose weights are NaN gives zeros.
    parts: int
    rounded_to: str | None


@dataclass(frozen=True, eq=False)
class Repair:
    """Another way to a stage's values: `direct`, which has the same axes. It is taken wherever
    `needed` holds, which names only the first of them.

    No step can see or change what these two read, so every schedule of the stage has them.
    """

    needed: Expr
    direct: Tensor


@dataclass(frozen=True, eq=False)
class Definition:
    """One stage: `writes[store] = epilogue(reduce(body))` wherever every guard is at least 0.

    `key` is its handle in a trace, and `root` starts the handles of its axes and operands. An
    epilogue reads the reduced value as `self.value`. The reduction takes in only the terms for
    which every one of `term_guards` is at least 0. `zero_guards` do the same for terms that have a
    factor of zero: leaving those out matters only where the other factor is not finite.
    Where one of `skips` is negative the term has such a factor too, and may be left out or not.

    With a `sweep`, that says what is computed, and `body` only lists what is read. The store, the
    guards and the epilogue may then name its row and column.

    A `repair` runs after the stage, as one of its own that is computed `only_if` it is needed.

    In an update, `body` says all that happens. `tensor` has its loops: those along which no two
    changes meet are spatial, and the others keep their order. `store` has 0 for a place from data.
    """

    key: str
    root: str
    name: str
    tensor: Tensor
    body: Expr
    writes: Tensor
    store: tuple[Index, ...]
    guards: tuple[Index, ...] = ()
    term_guards: tuple[Index, ...] = ()
    zero_guards: tuple[Index, ...] = ()
    epilogue: Expr | None = None
    inlined: bool = False
    merged_into: str | None = None
    sweep: Sweep | None = None
    skips: tuple[Index, ...] = ()
    repair: Repair | None = None
    only_if: Expr | None = None

    @staticmethod
    def of(tensor: Tensor, key: str) -> Definition:
        assert tensor.body is not None
        store = tuple(axis.index for axis in tensor.axes)
        return Definition(key, key, tensor.name, tensor, tensor.body, tensor, store)

    @staticmethod
    def in_sequence(stage: Tensor, key: str, sequential: Sequential) -> Definition:
        """Of a stage of a workload that has scans or updates."""
        if stage.reducer == "scan" or stage in sequential.counters:
            return replace(Definition.of(stage, key), merged_into=key)
        tensor = sequential.counted(update_loops(stage) if stage.reducer == "update" else stage)
        own = replace(Definition.of(tensor, key), writes=stage)
        if not own.is_update:
            return own
        places = Update.of(own.body).target.indices
        return replace(own, store=tuple(x if isinstance(x, Index) else as_index(0) for x in places))

    @property
    def is_update(self) -> bool:
        return isinstance(self.body, Op) and self.body.op in UPDATES

    @property
    def live(self) -> bool:
        """Whether the stage has loops of its own."""
        return not self.inlined and self.merged_into is None

    @property
    def axes(self) -> tuple[Var, ...]:
        return (*self.tensor.axes, *self.tensor.reduce_axes)

    @property
    def value(self) -> Load:
        return load(self.tensor, ())

    def epilogue_for(self, value: Expr, axes: Mapping[Var, Index]) -> Expr:
        """What is written, given the reduced value and the axes in other variables."""
        if self.epilogue is None:
            return value
        return swapped(substitute(self.epilogue, axes), self.value, value)

    def read_at(self, read: Expr, value: Expr | None = None) -> Expr:
        """Its body, or else this `value` of its axes, at the positions of a regular read."""
        assert isinstance(read, Load)
        places = zip(self.tensor.axes, read.indices, strict=True)
        at = {axis: index for axis, index in places if isinstance(index, Index)}
        return substitute(self.body if value is None else value, at)

    @cached_property
    def operands(self) -> list[Load]:
        return loads(self.body)

    @cached_property
    def stores_in_place(self) -> bool:
        """Whether the axes are the written tensor's own, and the body says what that holds."""
        if self.is_update or self.writes.is_state:
            return False
        if self.sweep or self.repair or self.writes.shape != self.tensor.shape:
            return False
        return all(
            place == axis.index or axis.extent == 1
            for place, axis in zip(self.store, self.tensor.axes, strict=True)
        )


class Flow:
    """The stages in running order. Immutable, so that what is derived from it can be kept."""

    def __init__(
        self, workload: Workload, stages: dict[str, Definition], sequential: Sequential
    ) -> None:
        self.workload, self.stages, self.sequential = workload, stages, sequential
        self.producers: dict[Tensor, Definition] = {}
        self._expanded: dict[Expr, Expr] = {}
        self._reads: dict[str, list[Load]] = {}
        self._readers: dict[Tensor, frozenset[str]] = {}

    @staticmethod
    def of(workload: Workload, stages: Sequence[Definition] = ()) -> Flow:
        """Of these stages, or else of the workload's own."""
        sequential, keys = Sequential(workload), {t: f"s{n}" for n, t in enumerate(workload.stages)}
        if sequential and not stages:
            order = in_running_order(workload.stages)
            stages = [Definition.in_sequence(t, keys[t], sequential) for t in order]
        stages = stages or [Definition.of(t, key) for t, key in keys.items()]
        flow = Flow(workload, {stage.key: stage for stage in stages}, sequential)
        flow._exchange([], stages)
        return flow

    def replaced(self, changes: Mapping[str, Sequence[Definition]]) -> Flow:
        """A flow in which each named stage gives its place to those listed for it.

        Only those stages and their readers are looked at again, however many others there are.
        """
        keys, stages = list(self.stages), list(self.stages.values())
        for key in sorted(changes, key=self.positions.__getitem__, reverse=True):
            place = slice(self.positions[key], self.positions[key] + 1)
            keys[place], stages[place] = [stage.key for stage in changes[key]], changes[key]
        flow = Flow(self.workload, dict(zip(keys, stages, strict=True)), self.sequential)
        flow.producers, flow._expanded = self.producers.copy(), self._expanded.copy()
        flow._reads, flow._readers = self._reads.copy(), self._readers.copy()
        new = [stage for group in changes.values() for stage in group]
        opened = [c for s in new if s.inlined for c in self.consumers(s) if c.key not in changes]
        flow._exchange([*map(self.stages.__getitem__, changes), *opened], [*new, *opened])
        return flow

    def _exchange(self, old: Sequence[Definition], new: Sequence[Definition]) -> None:
        for stage in old:
            del self.producers[stage.writes]
            for read in self._reads.pop(stage.key):
                self._readers[read.source] -= {stage.key}
        self.producers |= {stage.writes: stage for stage in new if stage.merged_into is None}
        for stage in (stage for stage in new if stage.live):
            for read in self.reads(stage):
                self._readers[read.source] = self._readers.get(read.source, _NONE) | {stage.key}

    @cached_property
    def positions(self) -> dict[str, int]:
        """Where each stage comes in running order."""
        return dict(zip(self.stages, itertools.count()))

    @cached_property
    def live(self) -> list[Definition]:
        return [stage for stage in self.stages.values() if stage.live]

    def is_output(self, stage: Definition) -> bool:
        """Whether it must be stored whole and in turn: for the caller, a scan or an update."""
        return stage.writes in self.workload.outputs or stage.writes in self.sequential.stored

    @cached_property
    def _changing(self) -> dict[Tensor, frozenset[Scan]]:
        """The scans from one of whose steps to the next each tensor changes."""
        found: dict[Tensor, frozenset[Scan]] = {}
        for stage in self.stages.values() if self.sequential.steps else ():
            if stage.writes.reducer == "scan":
                found[stage.writes] = self._scans_of(stage.body, found) - {Scan.of(stage.writes)}
            elif stage.live:
                parts = (self.expand(x) for x in (stage.body, stage.epilogue) if x is not None)
                own = filter(None, [self.sequential.scans.get(stage.writes)])
                found[stage.writes] = frozenset(own).union(
                    *(self._scans_of(x, found) for x in parts)
                )
        return found

    def _scans_of(self, expr: Expr, known: Mapping[Tensor, frozenset[Scan]]) -> frozenset[Scan]:
        counted = frozenset(x for x, var in self.sequential.steps.items() if var in expr.vars)
        return counted.union(*(known.get(read.source, ()) for read in loads(expr)))

    def scan_around(self, what: Tensor | Expr) -> Scan | None:
        """The innermost scan in whose step a stored tensor, or an expression, changes."""
        if not self.sequential.steps:
            return None
        if isinstance(what, Tensor):
            found = self._changing.get(what, frozenset())
        else:
            found = self._scans_of(self.expand(what), self._changing)
        return next((scan for scan in self.sequential.steps if scan in found), None)

    def scans_around(self, tensor: Tensor) -> list[Scan]:
        """Innermost first."""
        scan = self.scan_around(tensor)
        return [scan, *self.scans_around(self.sequential.results[scan])] if scan else []

    def runs(self, stage: Definition) -> Extent:
        """How often the scans around it make it run."""
        return product(x.length for x in self.scans_around(stage.writes)[stage.writes.is_state :])

    def fresh_name(self, name: str) -> str:
        numbered = (f"{name}_{n}" for n in itertools.count(2))
        return next(x for x in itertools.chain([name], numbered) if x not in self._names)

    @cached_property
    def _names(self) -> set[str]:
        return {s.name for s in self.stages.values()} | {t.name for t in self.workload.inputs}

    def expand(self, expr: Expr) -> Expr:
        """`expr` with each read of an inlined stage replaced by what that stage computes."""
        # What an earlier flow worked out holds, unless it reads a stage that was inlined since.
        if any(map(self._inlined, loads(self._expanded.get(expr, expr)))):
            self._expanded[expr] = transform(expr, self._open)
        return self._expanded.get(expr, expr)

    def _inlined(self, node: Expr) -> Definition | None:
        stage = self.producers.get(node.source) if isinstance(node, Load) else None
        return stage if stage is not None and stage.inlined else None

    def _open(self, node: Expr) -> Expr:
        stage = self._inlined(node)
        if stage is None:
            return node
        if not is_regular(node):
            raise ScheduleError(
                f"cannot inline stage {stage.name!r}: it is read at positions that come from data."
            )
        return stage.read_at(node, self.expand(stage.body))

    def epilogue_reads(self, stage: Definition) -> list[Load]:
        if stage.epilogue is None:
            return []
        return [read for read in loads(self.expand(stage.epilogue)) if read is not stage.value]

    def reads(self, stage: Definition) -> list[Load]:
        """Every read that the stage makes of a tensor in memory."""
        if stage.key not in self._reads:
            self._reads[stage.key] = loads(self.expand(stage.body)) + self.epilogue_reads(stage)
        return self._reads[stage.key]

    def lanes(self, stage: Definition, target: Target) -> int:
        """How many of the stage's widest values a vector holds."""
        values = [self.expand(e) for e in (stage.body, stage.epilogue) if e is not None]
        return target.vector_bytes // max(map(_widest, values))

    def consumers(self, stage: Definition) -> list[Definition]:
        """The live stages that read this one, directly or through inlined stages."""
        return self.readers(stage.writes)

    def readers(self, tensor: Tensor) -> list[Definition]:
        keys = self._readers.get(tensor, _NONE)
        return [self.stages[key] for key in sorted(keys, key=self.positions.__getitem__)]


@lru_cache(maxsize=1024)
def _widest(expr: Expr) -> int:
    """What only makes an address does not count, since it is mostly the same in every lane."""
    values = (x for x in expr.args if not isinstance(x, Index)) if isinstance(expr, Op) else ()
    return max((ITEM_BYTES[expr.dtype], *map(_widest, values)))
