"""Arranges a plan's stages in the loops of their scans, and decides which tensors share memory."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple, TypeAlias

from registry.schedule.flow import Definition
from registry.schedule.plan import Plan
from registry.workload import Tensor
from registry.workload.scalar.expr import TRUE
from registry.workload.scalar.index import Var
from registry.workload.scans import Scan
from registry.workload.updates import Update


class Copy(NamedTuple):
    source: Tensor
    target: Tensor


class Repeat(NamedTuple):
    step: Var
    body: list[Item]


Item: TypeAlias = Definition | Copy | Repeat


class Arrangement:
    """`items` run in turn. An update lies in the memory of what it changes, if it can, and a
    scan's result in that of its state. `homes` has, for the tensors of scans and updates, the one
    whose buffer they have: an output, if one is among those that share it."""

    def __init__(self, plan: Plan) -> None:
        self._plan, flow = plan, plan.flow
        self._owners: dict[Tensor, Tensor] = {}
        self._positions = {x.writes: flow.positions[x.key] for x in flow.stages.values()}
        bodies: dict[Scan | None, list[Item]] = defaultdict(list)
        starts: dict[Scan | None, list[Definition]] = defaultdict(list)
        for stage in flow.stages.values():
            tensor, around = stage.writes, flow.scan_around(stage.writes)
            if tensor.reducer == "scan":
                scan = Scan.of(tensor)
                if scan in starts:
                    loop = Repeat(flow.sequential.steps[scan], bodies[scan] + self._advance(scan))
                    bodies[around] += [
                        *(x for x in starts.pop(scan) if self._is_read(x.writes, scan)),
                        loop,
                    ]
                self._owners[tensor] = tensor.listed[0]
            elif stage.live and plan.loops[stage.key].attach is None:
                if stage.is_update:
                    bodies[around] += self._before_update(stage)
                (starts[around] if tensor.is_state else bodies[around]).append(stage)
        self.items = bodies[None]
        outputs = {self._owner(x): x for x in flow.workload.outputs}
        stored = (x for x in self._positions if x in flow.sequential.stored)
        self.homes = {x: outputs.get(self._owner(x), self._owner(x)) for x in stored}

    def _owner(self, tensor: Tensor) -> Tensor:
        return self._owners.get(tensor, tensor)

    def _is_read(self, state: Tensor, scan: Scan) -> bool:
        """Whether its first value matters. It does not if each step only sets a row of its own."""
        flow, new = self._plan.flow, scan.nexts[scan.states.index(state)]
        readers = flow.readers(state)
        if [x.writes for x in readers] != [new] or self._owner(new) is not state:
            return True
        update, axes = Update.of(readers[0].body), readers[0].tensor.axes
        step = flow.sequential.steps[scan].index
        rows = [(row, *(axis.index for axis in axes)) for row in (step, scan.length - 1 - step)]
        fills = update.target.indices in rows and state.shape == (
            scan.length,
            *readers[0].tensor.shape,
        )
        return not (fills and update.how == "set" and update.when is TRUE) or bool(
            flow.readers(new)
        )

    def _advance(self, scan: Scan) -> list[Item]:
        pairs = zip(scan.nexts, scan.states, strict=True)
        return [Copy(new, state) for new, state in pairs if self._owner(new) is not state]

    def _before_update(self, stage: Definition) -> list[Item]:
        update = Update.of(self._plan.flow.expand(stage.body))
        if update.reads_base or not self._is_spent(update.base, stage):
            return [Copy(update.base, stage.writes)]
        self._owners[stage.writes] = self._owner(update.base)
        return []

    def _is_spent(self, base: Tensor, update: Definition) -> bool:
        """Whether nothing needs the old elements once the update has begun."""
        flow = self._plan.flow
        scan, scans = flow.scan_around(update.writes), flow.sequential.steps
        if base.body is None or base in flow.workload.outputs or flow.scan_around(base) != scan:
            return False
        carried = [pair for each in scans for pair in zip(each.nexts, each.states, strict=True)]
        if any(new is base for new, _ in carried):
            return False
        # It would lie in a state that is overwritten before it is copied to its own.
        owner = self._owner(base)
        if scan and owner in scan.states:  # noqa: SIM102
            if any(new is update.writes and state is not owner for new, state in carried):
                return False
        others = (reader for reader in flow.readers(base) if reader is not update)
        return all(self._time(x, scan) < self._positions[update.writes] for x in others)

    def _time(self, stage: Definition, scan: Scan | None) -> int:
        """Its place in the step of `scan`, where a scan inside that runs at its first result."""
        flow = self._plan.flow
        tensor = flow.stages[self._plan.launch_of(stage.key)[0]].writes
        while (around := flow.scan_around(tensor)) not in (scan, None):
            assert around is not None
            tensor = flow.sequential.results[around]
        return self._positions[tensor]
