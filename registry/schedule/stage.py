"""The handles through which a schedule is written: stages, loops and operands."""

from __future__ import annotations

import operator
from dataclasses import dataclass, field
from typing import Any

from registry.errors import ScheduleError
from registry.schedule.flow import Definition
from registry.schedule.primitives import PRIMITIVES
from registry.schedule.steps import Steps
from registry.target import Target
from registry.workload import Tensor
from registry.workload.scalar.index import Extent


@dataclass(frozen=True)
class Loop:
    stage: Stage
    handle: str
    name: str = field(compare=False)
    kind: str = field(compare=False)

    @property
    def extent(self) -> Extent:
        return self.stage.steps.plan.extents(self.stage.handle)[self.handle]

    @property
    def mark(self) -> str | None:
        """`parallel`, `vectorize`, `unroll`, the GPU axis that it is bound to, or None."""
        return self.stage.steps.plan.loops[self.stage.handle].marks.get(self.handle)

    def __repr__(self) -> str:
        return f"<loop {self.name} of {self.stage.name}>"


@dataclass(frozen=True)
class Operand:
    """One read in a stage's definition."""

    stage: Stage
    handle: str
    tensor: Tensor = field(compare=False)

    @property
    def name(self) -> str:
        return self.tensor.name

    def __repr__(self) -> str:
        return f"<operand {self.name} of {self.stage.name}>"


@dataclass(frozen=True)
class Stage:
    """A stage of one schedule. An illegal step raises ScheduleError and changes nothing."""

    steps: Steps
    handle: str

    @property
    def definition(self) -> Definition:
        return self.steps.plan.flow.stages[self.handle]

    @property
    def name(self) -> str:
        return self.definition.name

    @property
    def target(self) -> Target:
        return self.steps.target

    @property
    def inlined(self) -> bool:
        return not self.definition.live

    @property
    def loops(self) -> list[Loop]:
        """In their current order, outermost first."""
        return [self._loop(handle) for handle in self.steps.plan.loops[self.handle].order]

    @property
    def operands(self) -> list[Operand]:
        """In canonical order, which is the same however an equal workload was written."""
        stage = self.definition
        return [Operand(self, f"{stage.root}.o{n}", r.source) for n, r in enumerate(stage.operands)]

    @property
    def consumers(self) -> list[Stage]:
        consumers = self.steps.plan.flow.consumers(self.definition)
        return [Stage(self.steps, consumer.key) for consumer in consumers]

    def split(self, loop: Loop, *inner_factors: int) -> list[Loop]:
        """Split a loop into one more loop than there are factors, returned outermost first."""
        made = self._step("split", loop, [_plain(factor) for factor in inner_factors])
        return [self._loop(handle) for handle in made]

    def fuse(self, *loops: Loop) -> Loop:
        """Join adjacent loops into one."""
        return self._loop(self._step("fuse", loops)[0])

    def reorder(self, *loops: Loop) -> None:
        """Put these loops in this order, in the places that they hold now."""
        self._step("reorder", loops)

    def parallel(self, loop: Loop) -> None:
        """Share a spatial loop among the threads. Inside another parallel loop it runs in turn."""
        self._step("parallel", loop)

    def grain(self, turns: int) -> None:
        """Use only as many threads as can each have so many turns of the parallel loops."""
        self._step("grain", turns)

    def bind(self, loop: Loop, axis: str) -> None:
        """Run a loop on a GPU's blocks or threads: `blockIdx.x`, `threadIdx.y` and so on."""
        self._step("bind", loop, axis)

    def vectorize(self, loop: Loop) -> None:
        """Run the innermost loop, spatial or reduction, in vector lanes."""
        self._step("vectorize", loop)

    def unroll(self, loop: Loop) -> None:
        """Repeat the body. Unrolled spatial loops inside a reduction accumulate in registers."""
        self._step("unroll", loop)

    def compute_at(self, loop: Loop) -> None:
        """Compute, inside a consumer's loop, just the box that each iteration reads."""
        self._step("compute_at", loop)

    def inline(self, into: Stage | None = None) -> None:
        """Compute this stage inside its consumers; or in the write-back of the producer `into`.

        An output has no consumers, so it goes to its producer.
        """
        self._step("inline", into)

    def cache_write(self, at: Loop) -> None:
        """Accumulate in a tile shaped by the spatial loops inside `at`."""
        self._step("cache_write", at)

    def cache_read(self, operand: Operand, at: Loop | None = None) -> Stage:
        """Read an operand's tensor through a copy, made inside `at`. Returns the copying stage."""
        return Stage(self.steps, self._step("cache_read", operand, at)[0])

    def pack(self, operand: Operand, at: Loop | None = None) -> None:
        """Copy an operand into the order of the loops that index it, inside `at` if given."""
        self._step("pack", operand, at)

    def prefetch(self, operand: Operand, loop: Loop, distance: int = 8) -> None:
        """Fetch an operand into the cache `distance` iterations of `loop` ahead."""
        self._step("prefetch", operand, loop, _plain(distance))

    def rfactor(self, loop: Loop) -> Stage:
        """Reduce each iteration of `loop` apart, in a new stage, and combine the parts here."""
        return Stage(self.steps, self._step("rfactor", loop)[0])

    def rewrite(self, name: str, **params: int) -> list[Stage]:
        """Replace this stage with equivalent ones. Returns the new producers; it stays the last."""
        made = self._step("rewrite", name, {key: _plain(value) for key, value in params.items()})
        return [Stage(self.steps, key) for key in made]

    def tensorize(self, loop: Loop, instruction: str | None = None) -> list[Stage]:
        """Sum narrow products along a reduction loop with a dot-product instruction or tensor
        cores: the one that is named, or the target's. Returns the stages that prepare operands.

        A second step, with "amx", runs the three innermost loops of such a sum on AMX's tiles."""
        return [Stage(self.steps, key) for key in self._step("tensorize", loop, instruction)]

    def __repr__(self) -> str:
        return f"<stage {self.name}>"

    def _loop(self, handle: str) -> Loop:
        return Loop(self, handle, *self.steps.plan.loops[self.handle].labels[handle])

    def _step(self, op: str, *args: Any) -> tuple[str, ...]:
        step: dict[str, Any] = {"op": op, "stage": self.handle}
        for (param, kind), arg in zip(PRIMITIVES[op].params.items(), args, strict=True):
            if kind.endswith("*"):
                step[param] = [self._encode(op, kind[:-1], item) for item in arg]
            else:
                step[param] = self._encode(op, kind, arg)
        return self.steps.apply(step)

    def _encode(self, op: str, kind: str, arg: Any) -> Any:
        if kind.startswith("value") or (arg is None and kind.endswith("?")):
            return arg
        wanted = Loop if "loop" in kind else Operand if kind == "operand" else Stage
        if not isinstance(arg, wanted):
            source = {Loop: "stage.loops", Operand: "stage.operands", Stage: "sch.stages"}[wanted]
            raise ScheduleError(f"{op} on stage {self.name!r} takes one of {source}, not {arg!r}.")
        owner = arg if isinstance(arg, Stage) else arg.stage
        if owner.steps is not self.steps:
            raise ScheduleError(f"{op} on stage {self.name!r}: {arg!r} is from another schedule.")
        return arg.handle


def _plain(value: Any) -> Any:
    """NumPy's integers as Python's, so that the trace stays JSON."""
    whole = hasattr(value, "__index__") and not isinstance(value, bool)
    return operator.index(value) if whole else value
