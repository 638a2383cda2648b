"""What the timing worker does on a GPU."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from registry.workload import Workload
from tuner.backends.cuda.arrays import byte_size
from tuner.backends.cuda.code import Code
from tuner.backends.cuda.device import device
from tuner.backends.cuda.module import Module
from tuner.backends.cuda.stopwatch import Stopwatch
from tuner.measure.workers.channel import Block, Failure, Message
from tuner.measure.workers.problem import POISON, Problem
from tuner.measure.workers.timer import Bench
from tuner.runtime.memory import Array


class DeviceProblem(Problem):
    """Mirrors the inputs, and the outputs with their margins, on the GPU."""

    def __init__(self, workload: Workload, inputs: Sequence[Array], answers: list[Array]) -> None:
        super().__init__(workload, inputs, answers)
        self.gpu = device()
        hosts = [*self.inputs.values(), *self.blocks]
        with self.gpu.active():
            memory = [self.gpu.allocate(array.nbytes) for array in hosts]
            self.gpu.keep(self, memory)
            self.input_pointers = dict(zip(self.inputs, map(int, memory), strict=False))
            self._mirrors = list(zip(self.blocks, map(int, memory[len(inputs) :]), strict=True))
            self.restore_inputs()
        self.output_pointers = [
            pointer + (block.nbytes - output.nbytes) // 2
            for (block, pointer), output in zip(self._mirrors, self.outputs, strict=True)
        ]

    def restore_inputs(self) -> None:
        for name, pointer in self.input_pointers.items():
            self.gpu.upload(pointer, self.inputs[name])

    def poison(self) -> None:
        super().poison()
        for block, pointer in self._mirrors:
            self.gpu.upload(pointer, block)

    def fault(self, tolerance: float) -> str | None:
        for block, pointer in self._mirrors:
            self.gpu.download(block, pointer)
        return super().fault(tolerance)


class DeviceCandidate:
    def __init__(self, code: Code, problem: DeviceProblem) -> None:
        self._problem, self._gpu = problem, problem.gpu
        with self._gpu.active():
            self._module = Module(self._gpu, code, problem.inputs)
        pointers = [problem.input_pointers[argument.name] for argument in code.program.run.inputs]
        pointers += problem.output_pointers
        self.stopwatch = Stopwatch(self._gpu, functools.partial(self._module.launch, pointers))

    def check(self, tolerance: float) -> float:
        """Run once on poisoned memory and compare. Returns the seconds that the call took."""
        module = self._module
        with self._gpu.active():
            self._problem.poison()
            for argument, pointer in zip(module.routine.scratch, module.scratch, strict=True):
                self._gpu.fill(pointer, POISON, byte_size(argument))
            module.clear_status()
            seconds = self.stopwatch.once()
            fault = self._problem.fault(tolerance)
            if module.met_bad_index():
                fault = "it reported an index out of range on valid data"
            if fault:
                self._problem.restore_inputs()  # Device memory cannot be made read-only.
                raise Failure("wrong", fault)
        return seconds


class DeviceBench(Bench[DeviceCandidate]):
    problem_kind = DeviceProblem

    def load(
        self, code: Block, *, key: str, keep: list[str], target: str, tolerance: float
    ) -> Message:
        """Load a candidate in place of all but those in `keep`, and check its output."""
        self._keep_only(keep)
        assert isinstance(self._problem, DeviceProblem)
        candidate = DeviceCandidate(Code.from_bytes(bytes(code)), self._problem)
        return self._enter(key, candidate, candidate.stopwatch.run, tolerance)
