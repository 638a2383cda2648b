"""Renders loop IR as LLVM IR text: a kernel's functions, and their parallel regions.

The IR is final as written, with accumulators already in SSA form, so LLVM's optimisation
passes are not run: they would double the time to compile and gain nothing.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import replace

from registry.schedule import Schedule
from registry.target import Target
from registry.workload import Workload
from registry.workload.scalar.index import Var, as_index, minimum, product
from tuner.backends.arguments import ArgumentNames
from tuner.backends.cpu.control import FunctionWriter, ModuleText
from tuner.backends.cpu.workspace import Workspace
from tuner.lower import ir, lower
from tuner.lower.layouts import layouts
from tuner.lower.levels import Level
from tuner.runtime import jit
from tuner.runtime.program import Function, Program


def generate(
    schedule: Schedule, constants: Iterable[str] = (), within: ir.Within | None = None
) -> Program:
    """The program for a schedule, given the names of the inputs that are bound ahead of time."""
    lowered = lower(schedule, constants, within)
    module = ModuleText(schedule.target)
    names = ArgumentNames(schedule.workload)
    run = _define(module, "run", lowered.run, names)
    run = replace(run, in_place=_in_place(schedule.workload, lowered.run))
    if not lowered.prepare:
        return Program(module.source, run, None)
    prepare, packer = _define(module, "prepare", lowered.prepare, names), ModuleText(Target.host())
    if not jit.can_run(schedule.target):  # Loops of any vector width can be written for any CPU.
        _define(packer, "prepare", lowered.prepare, names)
    packed = {names.of(buffer): layout for buffer, layout in layouts(lowered.prepare).items()}
    return Program(module.source, run, prepare, packed, packer.source)


def _in_place(workload: Workload, run: ir.Function) -> tuple[tuple[int, int], ...]:
    passed, pairs = [buffer.name for buffer in run.inputs], workload.in_place.items()
    return tuple((workload.outputs.index(output), passed.index(x.name)) for output, x in pairs)


def _define(
    module: ModuleText, symbol: str, function: ir.Function, names: ArgumentNames
) -> Function:
    workspace = Workspace(function, module.target.threads)
    writer = _KernelWriter(module, workspace, worker="0")
    writer.text.scope.vars = workspace.sizes(writer.text)
    writer.text.line("store i32 0, ptr %workspace")
    for nest in function.nests:
        writer.block(nest)
    writer.text.line(f"ret i32 {writer.text.value('load i32, ptr %workspace')}")
    writer.finish(f"i32 @{symbol}(ptr %args, ptr %workspace, ptr %parallel_for)")
    dims = tuple(var.name for var in function.dims)
    sides = (function.inputs, function.outputs, function.bound)
    inputs, outputs, bound = map(names.describe, sides)
    return Function(symbol, inputs, outputs, bound, workspace.bytes, dims)


class _KernelWriter(FunctionWriter):
    """A function that finds its buffers in the arguments and the workspace: a kernel, or a task."""

    def __init__(self, module: ModuleText, workspace: Workspace, worker: str) -> None:
        super().__init__(
            module, lambda buffer: workspace.base(buffer, self.addressing, worker), workspace.slack
        )
        self.workspace = workspace

    def parallel(self, region: ir.Parallel) -> None:
        text = self.text
        captured = {var: value for scope in text.scopes[1:] for var, value in scope.vars.items()}
        symbol = self._task(region, list(captured))
        slots = [("ptr", "%args"), ("ptr", "%workspace"), *(("i64", v) for v in captured.values())]
        closure = text.hoisted(symbol, 0, lambda: text.value(f"alloca i64, i64 {len(slots)}"))
        for slot, (kind, value) in enumerate(slots):
            place = text.value(f"getelementptr i64, ptr {closure}, i64 {slot}")
            text.line(f"store {kind} {value}, ptr {place}")
        turns = as_index(product(Level(var).extent for var in region.vars))
        most = as_index(self.module.target.threads)
        count = self.addressing.scalar(turns)
        threads = self.addressing.scalar(
            most if region.grain == 1 else minimum(turns // region.grain, most)
        )
        text.line(
            f"call void %parallel_for(ptr @{symbol}, ptr {closure}, i64 {count}, i64 {threads})"
        )

    def _task(self, region: ir.Parallel, captured: list[Var]) -> str:
        task = _KernelWriter(self.module, self.workspace, worker="%worker")
        text = task.text
        places = (
            text.value(f"getelementptr i64, ptr %closure, i64 {n}") for n in itertools.count()
        )
        text.line(f"%args = load ptr, ptr {next(places)}")
        text.line(f"%workspace = load ptr, ptr {next(places)}")
        text.scope.vars = self.workspace.sizes(text)
        text.scope.vars |= {var: text.value(f"load i64, ptr {next(places)}") for var in captured}
        task.call_outlined(region)
        return task.finish_internal(["ptr %closure", "i64 %begin", "i64 %end", "i64 %worker"])
