"""Says in words how a stored record's workload and target differ from a task's."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING

from registry.errors import ScheduleError
from registry.schedule import Task
from registry.target import Target
from registry.workload import Tensor, Workload
from registry.workload.scalar.expr import Op, walk

if TYPE_CHECKING:
    from registry.store import Record


def differences(task: Task, record: Record) -> list[str]:
    """One phrase for each way in which the record differs. None if it is an exact match."""
    found = list(_of_targets(task.target, record.target))
    if record.workload_hash == task.workload.hash:
        return found
    try:
        return [*_of_workloads(task.workload, record.workload), *found]
    except ScheduleError:
        return ["its stored workload cannot be read", *found]


def signature(workload: Workload) -> str:
    sides = workload.inputs, workload.outputs
    inputs, outputs = (", ".join(tensor.type_text for tensor in side) for side in sides)
    return f"({inputs}) -> {outputs}"


def _of_targets(asked: Target, stored: Target) -> Iterator[str]:
    if asked.kind != stored.kind:
        yield f"its target is {stored.kind}, not {asked.kind}"
        return
    theirs, ours = (f"{t.name} ({t.isa or t.model})".removesuffix(" ()") for t in (stored, asked))
    if theirs != ours:
        yield f"its machine is {theirs}, not {ours}"
    if asked.threads != stored.threads:
        yield f"its thread count is {stored.threads}, not {asked.threads}"


def _of_workloads(asked: Workload, stored: Workload) -> list[str]:
    found = []
    ours, theirs = _operations(asked), _operations(stored)
    if theirs - ours:
        found.append(f"it also computes {', '.join(theirs - ours)}")
    if ours - theirs:
        found.append(f"it does not compute {', '.join(ours - theirs)}")
    if len(asked.inputs) != len(stored.inputs):
        found.append(f"its input count is {len(stored.inputs)}, not {len(asked.inputs)}")
    found += _of_tensors("input", asked.inputs, stored.inputs)
    if not found:
        found += _of_tensors("output", asked.outputs, stored.outputs)
    if found:
        return found
    if asked.family_hash == stored.family_hash:
        return ["it has the same form, with other literals, strides, offsets or inner extents"]
    return ["it has the same operations, with other indices or in other stages"]


def _of_tensors(what: str, asked: tuple[Tensor, ...], stored: tuple[Tensor, ...]) -> list[str]:
    return [
        f"its {what} {ours.name} is {theirs.type_text}, not {ours.type_text}"
        for ours, theirs in zip(asked, stored, strict=False)
        if ours.type_text != theirs.type_text
    ]


def _operations(workload: Workload) -> Counter[str]:
    found: Counter[str] = Counter()
    for stage in workload.stages:
        assert stage.body is not None
        # Conditions come and go with a padding's size, and would only be noise.
        nodes = (node for node in walk(stage.body) if isinstance(node, Op))
        found.update(node.op for node in nodes if node.dtype != "bool" and node.op != "where")
        if stage.reducer and not stage.is_sequential:
            found[f"a {stage.reducer} reduction"] += 1
    return found
