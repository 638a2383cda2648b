"""The order in which the reference takes a workload's stages, with a scan's over and over."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from registry.workload import Tensor, Workload
from registry.workload.scalar.index import as_index
from registry.workload.scans import Scan, scans_by_state
from registry.workload.updates import Update

Table: TypeAlias = dict[Tensor, NDArray[Any]]


def in_order(workload: Workload, values: Table, *others: Table) -> Iterator[Tensor]:
    """The stages to compute. In between, the tables are carried from each step to the next, and
    lose what no later stage reads.

    An update keeps its entry from the step before only if it may change that array in place.
    """
    stages, tables, scans = workload.stages, (values, *others), scans_by_state(workload.stages)
    members: dict[Scan | None, list[Tensor]] = defaultdict(list)
    for stage in (stage for stage in stages if not stage.is_state):
        members[next((scans[x] for x in scans if x in stage.states), None)].append(stage)
    last_reader = {tensor: stage for stage in stages for tensor in stage.producers}
    kept = {*workload.outputs, *(x for stage in stages if stage.states for x in stage.producers)}
    copying = {x for x in stages if x.reducer == "update" and not _is_in_place(x, workload, scans)}

    def run(around: Scan | None) -> Iterator[Tensor]:
        done: set[Scan] = set()
        for stage in members[around]:
            if stage.reducer != "scan":
                for table in tables if stage in copying else ():
                    table.pop(stage, None)
                yield stage
            else:
                if (scan := Scan.of(stage)) not in done:
                    done.add(scan)
                    yield from repeat(scan)
                carry([stage], stage.listed[:1])
            for tensor in stage.producers if not (around or stage.reducer == "scan") else ():
                for table in tables if last_reader[tensor] is stage and tensor not in kept else ():
                    table.pop(tensor, None)

    def repeat(scan: Scan) -> Iterator[Tensor]:
        yield from scan.states
        for step in range(as_index(scan.length).const):
            values[scan.counter] = np.array(step, np.int64)
            yield from run(scan)
            carry(list(scan.states), list(scan.nexts))

    def carry(targets: list[Tensor], sources: list[Tensor]) -> None:
        for table in tables:
            for target, source in zip(targets, sources, strict=True):
                table.pop(target, None)
                table.update({target: table[source]} if source in table else {})

    return run(None)


def _is_in_place(stage: Tensor, workload: Workload, scans: dict[Tensor, Scan]) -> bool:
    """Whether it is the next value of the state that it changes, and that state's only reader."""
    update = Update.of(stage.body)
    if (scan := scans.get(update.base)) is None or update.reads_base:
        return False
    readers = [x for x in workload.stages if update.base in x.producers and x.reducer != "scan"]
    own = [state for state, new in zip(scan.states, scan.nexts, strict=True) if new is stage]
    return readers == [stage] and own == [update.base]
