"""Renders loop IR as LLVM IR text: functions, loops, branches and parallel regions.

The IR is final as written, with accumulators already in SSA form, so LLVM's optimisation
passes are not run: they would double the time to compile and gain nothing.
"""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from registry.errors import TargetError
from registry.schedule import Schedule
from registry.target import Target
from registry.workload.index import Var, as_index, product
from registry.workload.ranges import bounds
from tuner.cpu.addressing import Addressing
from tuner.cpu.program import Argument, Function, Program
from tuner.cpu.straight import Registers, Straight, register_of
from tuner.cpu.text import FunctionText, Scope
from tuner.cpu.workspace import Workspace
from tuner.lower import ir, lower
from tuner.lower.layouts import layouts
from tuner.lower.levels import Level

_LONG = 256  # Statements run.


def generate(schedule: Schedule, constants: Iterable[str] = ()) -> Program:
    """The program for a schedule, given the names of the inputs that are bound ahead of time."""
    if schedule.target.kind != "cpu":
        raise TargetError(
            f"cannot compile for '{schedule.target}': only CPU targets have a back end."
        )
    lowered = lower(schedule, constants)
    module = _Module(schedule.target)
    names = _Names(lowered.run.inputs + (lowered.prepare.inputs if lowered.prepare else ()))
    run = module.define("run", lowered.run, names)
    prepare = module.define("prepare", lowered.prepare, names) if lowered.prepare else None
    source = "\n".join([*module.definitions, *module.declarations, ""])
    # Variants of a dynamic kernel compare their layouts; no other program needs them.
    packed = layouts(lowered.prepare) if lowered.prepare and run.dims else {}
    return Program(source, run, prepare, {names.of(b): digest for b, digest in packed.items()})


class _Names:
    """Callers find arguments by name, so a buffer of ours must not take an input's."""

    def __init__(self, inputs: Iterable[ir.Buffer]) -> None:
        self.names = {buffer: buffer.name for buffer in inputs}

    def describe(self, buffers: Iterable[ir.Buffer]) -> tuple[Argument, ...]:
        return tuple(
            Argument(self.of(b), (b.size,) if b.skewed else b.shape, b.dtype) for b in buffers
        )

    def of(self, buffer: ir.Buffer) -> str:
        if buffer not in self.names:
            name = buffer.name
            while buffer.scope != "argument" and name in self.names.values():
                name += "'"
            self.names[buffer] = name
        return self.names[buffer]


@dataclass
class _Module:
    target: Target
    definitions: dict[str, None] = field(default_factory=dict)
    declarations: dict[str, None] = field(default_factory=dict)

    def define(self, symbol: str, function: ir.Function, names: _Names) -> Function:
        workspace = Workspace(function, self.target.threads)
        writer = _Writer(self, workspace, worker="0")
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


class _Writer:
    """One LLVM function: a kernel, the task of a parallel region, or one long nest."""

    def __init__(self, module: _Module, workspace: Workspace, worker: str | None) -> None:
        """Without the number of its `worker`, it takes each buffer's address as a parameter."""
        self.module, self.workspace, self.worker = module, workspace, worker
        self.text = FunctionText(module.target, module.declarations)
        self.addressing = Addressing(self.text, self._base, workspace.has_slack)
        self.registers: Registers = {}
        self.buffers: dict[ir.Buffer, str] = {}

    def _base(self, buffer: ir.Buffer) -> str:
        if self.worker is None:
            return self.buffers.setdefault(buffer, f"%b{len(self.buffers)}")
        return self.workspace.base(buffer, self.addressing, self.worker)

    def finish(self, signature: str) -> None:
        body = "\n".join(self.text.scope.lines)
        self.module.definitions[f"define {signature} nounwind {{\nentry:\n{body}\n}}\n"] = None

    def finish_internal(self, params: list[str]) -> str:
        """Its name is a digest of its text, so equal functions of two programs are equal whole."""
        text = "\n".join([*params, *self.text.scope.lines])
        symbol = f"nest_{hashlib.blake2b(text.encode(), digest_size=8).hexdigest()}"
        self.finish(f"hidden void @{symbol}({', '.join(params)})")
        return symbol

    def block(self, block: ir.Block) -> None:
        run: list[ir.Store | ir.Fold | ir.Hint] = []
        several = sum(isinstance(statement, ir.For | ir.If) for statement in block) > 1
        for statement in (*block, None):
            if isinstance(statement, ir.Store | ir.Fold | ir.Hint):
                run.append(statement)
                continue
            if run:
                Straight(self.addressing, self.registers).emit(run)
                run = []
            match statement:
                case ir.For() if several and not self.registers and _stands_alone(statement):
                    self._call_apart(statement)
                case ir.For():
                    self._for(statement)
                case ir.If():
                    self._if(statement)
                case ir.Parallel():
                    self._parallel(statement)

    def _for(self, loop: ir.For) -> None:
        def body(counter: str) -> None:
            self.text.scope.vars[loop.var] = counter
            self.block(loop.body)

        end = self.addressing.scalar(loop.extent)
        self._loop("0", end, bounds(loop.extent)[0] > 0, self._assigned(loop.body), body)

    def _call_apart(self, loop: ir.For) -> None:
        """A long nest beside others gets a function, whose text does not depend on theirs."""
        part = _Writer(self.module, self.workspace, worker=None)
        given = {var: value for scope in self.text.scopes for var, value in scope.vars.items()}
        part.text.scope.vars = {var: f"%i{n}" for n, var in enumerate(given)}
        part._for(loop)
        part.text.line("ret void")

        def listed(numbers: Iterable[str], pointers: Iterable[str]) -> list[str]:
            return [
                *(f"i64 {n}" for n in numbers),
                *(f"ptr {p}" for p in (*pointers, "%workspace")),
            ]

        symbol = part.finish_internal(listed(part.text.scope.vars.values(), part.buffers.values()))
        pointers = [self.addressing.pointer(buffer, as_index(0)) for buffer in part.buffers]
        self.text.line(f"call void @{symbol}({', '.join(listed(given.values(), pointers))})")

    def _loop(
        self,
        start: str,
        end: str,
        always_runs: bool,
        carried: list[tuple[ir.Buffer, int]],
        body: Callable[[str], None],
    ) -> None:
        text = self.text
        head, done, counter = text.name("loop"), text.name("done"), text.name()
        before = dict(self.registers)
        self.registers.update({key: (before[key][0], text.name()) for key in carried})
        entering = dict(self.registers)

        text.scopes.append(Scope(head))
        body(counter)
        following = text.value(f"add nuw nsw i64 {counter}, 1")
        again = text.value(f"icmp slt i64 {following}, {end}")
        text.line(f"br i1 {again}, label %{head}, label %{done}")
        inner, after = text.scopes.pop(), self.registers

        entry = text.scope.block
        if always_runs:
            text.line(f"br label %{head}")
        else:
            runs = text.value(f"icmp slt i64 {start}, {end}")
            text.line(f"br i1 {runs}, label %{head}, label %{done}")
        text.label(head)
        text.line(f"{counter} = phi i64 [{start}, %{entry}], [{following}, %{inner.block}]")
        choices = {}
        for key in carried:
            kind, first = before[key]
            choices[key] = f"phi {kind} [{first}, %{entry}], [{after[key][1]}, %{inner.block}]"
        for key, choice in choices.items():
            text.line(f"{entering[key][1]} = {choice}")
        text.scope.lines += inner.lines
        text.label(done)
        self.registers = before | {
            key: after[key] if always_runs else (before[key][0], text.value(choice))
            for key, choice in choices.items()
        }

    def _if(self, branch: ir.If) -> None:
        text, before = self.text, self.registers
        carried = self._assigned((*branch.then, *branch.otherwise))
        condition = Straight(self.addressing, before).value(branch.condition)
        labels, join = (text.name("then"), text.name("else")), text.name("join")
        sides: list[tuple[Scope, Registers]] = []
        for label, block in zip(labels, (branch.then, branch.otherwise), strict=True):
            self.registers = dict(before)
            text.scopes.append(Scope(label))
            self.block(block)
            text.line(f"br label %{join}")
            sides.append((text.scopes.pop(), self.registers))

        text.line(f"br i1 {condition}, label %{labels[0]}, label %{labels[1]}")
        for label, (scope, _) in zip(labels, sides, strict=True):
            text.label(label)
            text.scope.lines += scope.lines
        text.label(join)
        self.registers = dict(before)
        for key in carried:
            choices = ", ".join(f"[{held[key][1]}, %{scope.block}]" for scope, held in sides)
            self.registers[key] = before[key][0], text.value(f"phi {before[key][0]} {choices}")

    def _assigned(self, block: ir.Block) -> list[tuple[ir.Buffer, int]]:
        """The registers that are live now and that the block changes."""
        if not self.registers:
            return []
        targets = (
            leaf.target for leaf in ir.leaves(block) if leaf.target.source.scope == "register"
        )
        return [key for key in dict.fromkeys(map(register_of, targets)) if key in self.registers]

    def _parallel(self, region: ir.Parallel) -> None:
        text = self.text
        captured = {var: value for scope in text.scopes[1:] for var, value in scope.vars.items()}
        symbol = self._task(region, list(captured))
        slots = [("ptr", "%args"), ("ptr", "%workspace"), *(("i64", v) for v in captured.values())]
        closure = text.hoisted(symbol, 0, lambda: text.value(f"alloca i64, i64 {len(slots)}"))
        for slot, (kind, value) in enumerate(slots):
            place = text.value(f"getelementptr i64, ptr {closure}, i64 {slot}")
            text.line(f"store {kind} {value}, ptr {place}")
        count = self.addressing.scalar(as_index(product(Level(var).extent for var in region.vars)))
        threads = self.module.target.threads
        text.line(
            f"call void %parallel_for(ptr @{symbol}, ptr {closure}, i64 {count}, i64 {threads})"
        )

    def _task(self, region: ir.Parallel, captured: list[Var]) -> str:
        task = _Writer(self.module, self.workspace, worker="%worker")
        text = task.text
        places = (
            text.value(f"getelementptr i64, ptr %closure, i64 {n}") for n in itertools.count()
        )
        text.line(f"%args = load ptr, ptr {next(places)}")
        text.line(f"%workspace = load ptr, ptr {next(places)}")
        text.scope.vars = self.workspace.sizes(text)
        text.scopes.append(Scope("entry"))
        text.scope.vars = {var: text.value(f"load i64, ptr {next(places)}") for var in captured}

        def body(flat: str) -> None:
            for var in region.vars[:0:-1]:
                extent = task.addressing.scalar(as_index(Level(var).extent))
                text.scope.vars[var] = text.value(f"urem i64 {flat}, {extent}")
                flat = text.value(f"udiv i64 {flat}, {extent}")
            text.scope.vars[region.vars[0]] = flat
            task.block(region.body)

        task._loop("%begin", "%end", False, [], body)
        text.line("ret void")
        lines = text.scopes.pop().lines
        text.scope.lines += lines
        return task.finish_internal(["ptr %closure", "i64 %begin", "i64 %end", "i64 %worker"])


def _stands_alone(loop: ir.For) -> bool:
    """Whether a call would cost nothing beside it, and it needs nothing of the kernel's own."""
    return _steps([loop]) >= _LONG and not _forks([loop])


def _steps(block: ir.Block) -> float:
    total = 0.0
    for statement in block:
        match statement:
            case ir.For(_, extent, _, body):
                total += min(max(bounds(extent)[1], 0), _LONG) * _steps(body)
            case ir.If(_, then, otherwise):
                total += max(_steps(then), _steps(otherwise))
            case _:
                total += 1
    return total


def _forks(block: ir.Block) -> bool:
    return any(
        isinstance(statement, ir.Parallel)
        or (isinstance(statement, ir.For) and _forks(statement.body))
        or (isinstance(statement, ir.If) and _forks((*statement.then, *statement.otherwise)))
        for statement in block
    )
