"""What scans and updates ask of every schedule of their workload."""

from __future__ import annotations

import graphlib
from collections.abc import Iterator, Sequence

from registry.workload import Tensor, Workload
from registry.workload.scalar.expr import Expr, Load, Op, substitute, transform
from registry.workload.scalar.index import Index, Var
from registry.workload.scalar.ranges import lowest
from registry.workload.scalar.value import Value, arithmetic
from registry.workload.scans import Scan, scans_by_state
from registry.workload.tensor import make_stage
from registry.workload.updates import Update

_ON_INDICES = ("add", "sub", "mul", "min", "max", "floordiv", "mod")
_LARGEST = 1 << 20  # Arithmetic with larger numbers may be meant to wrap, which no index does.


class Sequential:
    """It is false for a workload that has neither.

    `steps` has each scan's loop, an inner one before those around it. To the step's stages that is
    as a dimension is: given, and the same for all their elements. `stored` has the tensors that no
    schedule may compute in parts or put off.
    """

    def __init__(self, workload: Workload) -> None:
        stages = workload.stages
        self.scans = scans_by_state(stages)
        self.results = {Scan.of(x): x for x in reversed(stages) if x.reducer == "scan"}
        self.steps = {x: Var(x.counter.name, x.length, "dim") for x in self.scans.values()}
        self.counters = {scan.counter: var for scan, var in self.steps.items()}
        bases = {Update.of(x.body).base for x in stages if x.reducer == "update"}
        # What reads the old elements must stay ahead of their update.
        readers = (x for x in stages if not bases.isdisjoint(x.producers))
        nexts = (x for scan in self.steps for x in scan.nexts)
        results = (x for x in stages if x.reducer == "scan")
        self.stored = frozenset((*self.scans, *nexts, *results, *bases, *readers))

    def __bool__(self) -> bool:
        return bool(self.stored)

    def counted(self, stage: Tensor) -> Tensor:
        """The stage with loops in place of counters, so that it reads rows without a check."""
        assert stage.body is not None
        if not stage.states:
            return stage
        body = transform(stage.body, self._with_steps)
        return make_stage(stage.name, stage.axes, body, stage.reducer, stage.reduce_axes)

    def _with_steps(self, node: Expr) -> Expr:
        match node:
            case Load(source) if source in self.counters:
                return self.counters[source].index
            case Op("state", (first,)):
                return first
            case Op("checked", (Index() as place, Index() as size)):
                return place if min(lowest(place), lowest(size - 1 - place)) >= 0 else node
            case Op(name, (Index() as a, Index() as b)) if name in _ON_INDICES:
                numbers = (n for x in (a, b) for n in (x.const, *x.terms.values()))
                divides = name in ("floordiv", "mod") and not (b.is_const and b.const > 0)
                if not divides and all(abs(n) <= _LARGEST or name == "sub" for n in numbers):
                    return arithmetic(name, Value(a), Value(b)).expr
        return node


def update_loops(stage: Tensor) -> Tensor:
    """An update as a stage over its own loops. One that alone gives an index of the place is
    spatial, since its turns change different elements."""
    places = [x for x in Update.of(stage.body).target.indices if isinstance(x, Index)]

    def is_apart(axis: Var) -> bool:
        moving = (x.partition(set(stage.reduce_axes))[1] for x in places)
        return any(x in (axis.index, -axis.index) for x in moving)

    apart = {axis: Var(axis.name, axis.extent) for axis in stage.reduce_axes if is_apart(axis)}
    assert stage.body is not None
    body = substitute(stage.body, {old: new.index for old, new in apart.items()})
    ordered = tuple(axis for axis in stage.reduce_axes if axis not in apart)
    return make_stage(stage.name, tuple(apart.values()), body, None, ordered)


def in_running_order(stages: Sequence[Tensor]) -> Iterator[Tensor]:
    """Updates come as late as they can, so that the old elements have no reader left."""
    positions = {stage: n for n, stage in enumerate(stages)}
    sorter = graphlib.TopologicalSorter({x: positions.keys() & x.producers for x in stages})
    sorter.prepare()
    ready: list[Tensor] = []
    waiting = set(stages)

    def urgency(stage: Tensor) -> tuple[int, int]:
        if stage.reducer != "update":
            return 0, positions[stage]
        base = Update.of(stage.body).base
        readers = (x for x in waiting if base in x.producers and x.reducer != "scan")
        return sum(1 for _ in readers), positions[stage]

    while sorter.is_active():
        ready += sorter.get_ready()
        ready.remove(first := min(ready, key=urgency))
        waiting.remove(first)
        sorter.done(first)
        yield first
