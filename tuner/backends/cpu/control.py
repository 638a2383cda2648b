"""Loops, branches and calls as LLVM IR text, with accumulators already in SSA form.

Each long nest becomes a function that takes its buffers as parameters, and is named by a digest of
its text. So a nest that two programs share is written once, and can be compiled once.
"""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from registry.target import Target
from registry.workload.scalar.index import Var, as_index
from registry.workload.scalar.ranges import bounds
from tuner.backends.cpu.addressing import Addressing
from tuner.backends.cpu.basic_block import BasicBlock, Registers, register_of
from tuner.backends.cpu.pressure import Run, emit_fence, split_for_registers
from tuner.backends.cpu.text import FunctionText, Scope
from tuner.lower import ir
from tuner.lower.constants import touched
from tuner.lower.levels import Level
from tuner.lower.matrix_tiles import split_configuration

_LONG = 256  # Statements run.

# Lines without a branch. LLVM's time grows much faster than that length, unless it is told to spare
# the effort, and no tile that fits the registers comes near it.
_LONGEST_OPTIMISED = 3000


@dataclass
class ModuleText:
    target: Target
    definitions: dict[str, None] = field(default_factory=dict)
    declarations: dict[str, None] = field(default_factory=dict)

    @property
    def source(self) -> str:
        return "\n".join([*self.definitions, *self.declarations, ""])


class FunctionWriter:
    """One LLVM function. `base` gives a buffer's address; those in `slack` may be read past."""

    def __init__(
        self, module: ModuleText, base: Callable[[ir.Buffer], str], slack: frozenset[ir.Buffer]
    ) -> None:
        self.module = module
        self.text = FunctionText(module.target, module.declarations)
        self.addressing = Addressing(self.text, base, slack)
        self.registers: Registers = {}

    def finish(self, signature: str) -> None:
        body = "\n".join(self.text.scope.lines)
        longest = max(block.count("\n") for block in body.split(":\n"))
        plain = " noinline optnone" * (longest > _LONGEST_OPTIMISED)
        self.module.definitions[f"define {signature} nounwind{plain} {{\nentry:\n{body}\n}}\n"] = (
            None
        )

    def finish_internal(self, params: list[str]) -> str:
        self.text.line("ret void")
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
                self._basic_block(run)
                run = []
            match statement:
                case ir.For() if several and not self.registers and _is_worth_outlining(statement):
                    self.call_outlined(statement)
                case ir.For():
                    self._for(statement)
                case ir.If():
                    self._if(statement)
                case ir.Parallel():
                    self.parallel(statement)

    def _basic_block(self, run: Run) -> None:
        for position, piece in enumerate(split_for_registers(run, self.module.target.registers)):
            if position:
                emit_fence(self.text, self.registers.values())
            BasicBlock(self.addressing, self.registers).emit(piece)

    def parallel(self, region: ir.Parallel) -> None:
        raise AssertionError("only a kernel's own function opens parallel regions")

    def call_outlined(self, nest: ir.For | ir.Parallel) -> None:
        """Calls the nest as a function of its own. A region runs from `%begin` to `%end`."""
        given = {var: value for scope in self.text.scopes for var, value in scope.vars.items()}
        slack = self.addressing.slack.intersection(touched([[nest]]))
        symbol, buffers, own = _function(nest, tuple(given), slack, self.module.target)
        self.module.definitions |= own.definitions
        self.module.declarations |= own.declarations
        pointers = [self.addressing.pointer(buffer, as_index(0)) for buffer in buffers]
        arguments = ", ".join(_parameters(nest, given.values(), pointers))
        self.text.line(f"call void @{symbol}({arguments})")

    def nest(self, nest: ir.For | ir.Parallel) -> None:
        if isinstance(nest, ir.For):
            return self._for(nest)
        # Configuring AMX takes hundreds of cycles, so it is done once for all these iterations.
        before, inside, after = split_configuration(nest.body)

        def body(flat: str) -> None:
            for var in nest.vars[:0:-1]:
                extent = self.addressing.scalar(as_index(Level(var).extent))
                self.text.scope.vars[var] = self.text.value(f"urem i64 {flat}, {extent}")
                flat = self.text.value(f"udiv i64 {flat}, {extent}")
            self.text.scope.vars[nest.vars[0]] = flat
            self.block(inside)

        self.block(before)
        self._loop("%begin", "%end", False, [], body)
        self.block(after)

    def _for(self, loop: ir.For) -> None:
        def body(counter: str) -> None:
            self.text.scope.vars[loop.var] = counter
            self.block(loop.body)

        end = self.addressing.scalar(loop.extent)
        self._loop("0", end, bounds(loop.extent)[0] > 0, self._assigned(loop.body), body)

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
        condition = BasicBlock(self.addressing, before).value(branch.condition)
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


@functools.lru_cache(maxsize=128)
def _function(
    nest: ir.For | ir.Parallel, given: tuple[Var, ...], slack: frozenset[ir.Buffer], target: Target
) -> tuple[str, Sequence[ir.Buffer], ModuleText]:
    """Its symbol, the buffers that it takes, and its text."""
    buffers: dict[ir.Buffer, str] = {}
    module = ModuleText(target)
    writer = FunctionWriter(module, lambda b: buffers.setdefault(b, f"%b{len(buffers)}"), slack)
    numbers = writer.text.scope.vars = {var: f"%i{n}" for n, var in enumerate(given)}
    writer.nest(nest)
    symbol = writer.finish_internal(_parameters(nest, numbers.values(), buffers.values()))
    return symbol, list(buffers), module


def _parameters(nest: object, numbers: Iterable[str], pointers: Iterable[str]) -> list[str]:
    numbers = (*numbers, "%begin", "%end") if isinstance(nest, ir.Parallel) else numbers
    return [*(f"i64 {n}" for n in numbers), *(f"ptr {p}" for p in (*pointers, "%workspace"))]


def _is_worth_outlining(loop: ir.For) -> bool:
    """Whether it is long enough to outweigh a call, and opens no parallel region."""
    return _steps([loop]) >= _LONG and not ir.forks(loop)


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
