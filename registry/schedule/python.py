"""Prints a trace as a Python program."""

from __future__ import annotations

import keyword
import re
from typing import Any

from registry.errors import WorkloadError
from registry.schedule.flow import Flow
from registry.schedule.plan import Plan
from registry.schedule.primitives import PRIMITIVES
from registry.schedule.steps import Steps, TraceStep
from registry.target import Target
from registry.workload import Workload

_PROGRAM = """\
from registry import Schedule, Task, Workload


def schedule_fn(task, sch):
{body}
    return True


workload = {workload}
sch = Schedule(workload, {target!r})
schedule_fn(Task(workload, sch.target), sch)
"""


def to_python(workload: Workload, target: Target, trace: list[TraceStep]) -> str:
    writer = _Writer(workload, target)
    for step in trace:
        writer.write(step)
    body = "\n".join(f"    {line}" for line in writer.lines)
    return _PROGRAM.format(body=body, workload=_definition(workload), target=str(target))


def _definition(workload: Workload) -> str:
    try:
        if workload.spec and str(Workload.parse(workload.spec)) == str(workload):
            return f"Workload.parse({workload.spec!r})"
    except WorkloadError:
        pass  # A stored spec is only a label; the JSON is the definition.
    return f"Workload.from_json({workload.to_json()!r})"


class _Writer:
    """Names reach the program only as identifiers made here, so none can become code."""

    def __init__(self, workload: Workload, target: Target) -> None:
        self.steps = Steps(Plan.of(Flow.of(workload)), [], target)
        self.names: dict[str, str] = {}
        self.lines = [f"{self._bind(list(self.steps.plan.loops))} = sch.stages"]

    def write(self, step: TraceStep) -> None:
        op = step["op"]
        args: list[str] = []
        for param, kind in PRIMITIVES[op].params.items():
            value = step[param]
            if isinstance(value, dict):
                args += [f"{key}={item!r}" for key, item in value.items()]
            elif value is not None:
                items = value if kind.endswith("*") else [value]
                args += [self._argument(step["stage"], kind, item) for item in items]
        self._name_loops(step["stage"], needed=op in ("split", "fuse", "reorder"))
        call = f"{self.names[step['stage']]}.{op}({', '.join(args)})"
        made = list(self.steps.apply(step))
        if made:
            call = f"{self._bind(made, unpack=op in ('split', 'rewrite', 'tensorize'))} = {call}"
        self.lines.append(call)

    def _argument(self, stage: str, kind: str, value: Any) -> str:
        if kind.startswith("value"):
            return repr(value)
        if kind == "operand":
            return f"{self.names[stage]}.operands[{int(value.rpartition('.o')[2])}]"
        for key, loops in self.steps.plan.loops.items():
            self._name_loops(key, needed=value in loops.order)
        return self.names[value]

    def _name_loops(self, stage: str, needed: bool) -> None:
        order = self.steps.plan.loops[stage].order
        if needed and any(loop not in self.names for loop in order):
            self.lines.append(f"{self._bind(list(order))} = {self.names[stage]}.loops")

    def _bind(self, handles: list[str], unpack: bool = True) -> str:
        plan = self.steps.plan
        labels = {key: stage.name for key, stage in plan.flow.stages.items()}
        labels |= {x: loops.name(x) for loops in plan.loops.values() for x in loops.order}
        for handle in handles:
            base = re.sub(r"\W|^(?=\d)|^$", "_", labels[handle][:40], flags=re.ASCII)
            base = re.sub("^__+", "_", base)
            name, number = base, 1
            while keyword.iskeyword(name) or name in ("sch", "task", *self.names.values()):
                number += 1
                name = f"{base}_{number}"
            self.names[handle] = name
        targets = ", ".join(self.names[handle] for handle in handles)
        return f"({targets},)" if unpack and len(handles) == 1 else targets
