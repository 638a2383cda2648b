"""What the timing worker does. Each public method answers one kind of request."""

from __future__ import annotations

import itertools
import math
import time
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, Generic, Protocol, TypeVar, cast

import numpy as np

from registry.target import Target, host
from registry.workload import Tensor, Workload
from registry.workload.scalar.dtypes import ITEM_BYTES
from tuner.measure.workers.candidate import Candidate, block_bytes, function_from_json, stopwatch
from tuner.measure.workers.channel import Block, Message
from tuner.measure.workers.problem import Problem
from tuner.measure.workers.timing import Contender, Timer
from tuner.reference.interpreter import evaluate
from tuner.reference.rounding import evaluate_with_bounds
from tuner.reference.samples import Probe, probe_inputs, sample_inputs
from tuner.runtime import jit, pool
from tuner.runtime.memory import Array, aligned_empty

KEPT_PROBLEMS = 24
KEPT_BYTES = 512 << 20
SEED = 0


class Checkable(Protocol):
    def check(self, tolerance: float) -> float: ...


_C = TypeVar("_C", bound=Checkable)


class Bench(Generic[_C]):
    """What is the same on any device. A subclass adds `load`."""

    problem_kind = Problem

    def __init__(self) -> None:
        self._problems: OrderedDict[str, Problem] = OrderedDict()
        self._candidates: dict[str, tuple[_C, Contender]] = {}
        self._timer = Timer(time.monotonic)

    def select(self, *, key: str) -> Message:
        """Turn to a problem that was opened before, if it is still here."""
        self._keep_only([])
        if key not in self._problems:
            return Message({"bytes": None})
        self._problems.move_to_end(key)
        return Message({"bytes": self._problem.nbytes})

    def open(
        self,
        *blocks: Block,
        key: str,
        workload: str,
        given: list[int],
        probe: Probe | None,
        answers: list[str] | None,
    ) -> Message:
        """Turn to a new problem. The blocks are the inputs at the positions `given`, then the
        right outputs if their dtypes are in `answers`. Otherwise those are computed and returned.
        """
        parsed = Workload.from_json(workload)
        self._make_room(parsed)
        if probe:
            inputs = probe_inputs(parsed, probe, SEED)
        else:
            inputs = _inputs(parsed, dict(zip(given, blocks, strict=False)))
        if answers is None:
            made = evaluate_with_bounds(parsed, inputs) if probe else [evaluate(parsed, inputs)]
            expected = [np.array(array, order="C", copy=None) for part in made for array in part]
        else:
            known = zip(blocks[len(given) :], answers, itertools.cycle(parsed.outputs))
            expected = [np.frombuffer(b, dtype).reshape(_shape(t)) for b, dtype, t in known]
        self._problems[key] = self.problem_kind(parsed, inputs, expected)
        fields: dict[str, Any] = {"bytes": self._problem.nbytes}
        if answers is not None or sum(output.nbytes for output in expected) > KEPT_BYTES // 2:
            return Message(fields)
        fields["answers"] = [output.dtype.name for output in expected]
        return Message(fields, [output.tobytes() for output in expected])

    def check(self, *, key: str, tolerance: float) -> Message:
        return Message({"seconds": self._candidates[key][0].check(tolerance)})

    def challenge(self, *, key: str, rival: str | None) -> Message:
        against = None if rival is None else self._candidates[rival][1]
        timing = self._timer.challenge(self._candidates[key][1], against)
        return Message({"timings": [[timing.seconds, timing.ratio]]})

    def race(self, *, keys: list[str]) -> Message:
        timings = self._timer.race([self._candidates[key][1] for key in keys])
        return Message({"timings": [[timing.seconds, timing.ratio] for timing in timings]})

    @property
    def _problem(self) -> Problem:
        return next(reversed(self._problems.values()))

    def _enter(
        self, key: str, candidate: _C, run: Callable[[int], float], tolerance: float
    ) -> Message:
        contender = Contender(run, math.inf)
        self._candidates[key] = candidate, contender
        contender.seconds = candidate.check(tolerance)
        return Message({"seconds": contender.seconds})

    def _keep_only(self, keys: list[str]) -> list[_C]:
        """Returns the others."""
        return [self._candidates.pop(key)[0] for key in list(self._candidates) if key not in keys]

    def _make_room(self, workload: Workload) -> None:
        tensors = (*workload.inputs, *workload.outputs)
        size = sum(math.prod(_shape(tensor)) * ITEM_BYTES[tensor.dtype] for tensor in tensors)
        while self._problems and (
            len(self._problems) >= KEPT_PROBLEMS
            or size + sum(problem.nbytes for problem in self._problems.values()) > KEPT_BYTES
        ):
            self._problems.popitem(last=False)
        _require_memory(2 * size)


class CpuBench(Bench[Candidate]):
    def __init__(self) -> None:
        super().__init__()
        self._spare: list[Array] = []  # Fresh memory costs more in page faults than a trial does.
        pool.parallel_for()
        stopwatch()

    def load(
        self,
        *code: Block,
        key: str,
        keep: list[str],
        target: str,
        run: dict[str, Any],
        prepare: dict[str, Any] | None,
        tolerance: float,
    ) -> Message:
        """Load a candidate in place of all but those in `keep`, and check its output."""
        self._keep_only(keep)
        functions = function_from_json(run), function_from_json(prepare) if prepare else None
        library = jit.load([bytes(each) for each in code], Target.parse(target))
        block = self._block(block_bytes(*functions))
        candidate = Candidate(library, *functions, self._problem, block)
        return self._enter(key, candidate, candidate.run, tolerance)

    def _keep_only(self, keys: list[str]) -> list[Candidate]:
        dropped = super()._keep_only(keys)
        self._spare = [*self._spare, *(candidate.block for candidate in dropped)][-2:]
        return dropped

    def _block(self, size: int) -> Array:
        for n, block in enumerate(self._spare):
            # A far larger block would lend huge pages that the real kernel will not have.
            if size <= block.size <= 2 * size:
                return self._spare.pop(n)
        self._spare = [block for block in self._spare if block.size < KEPT_BYTES // 8]
        _require_memory(size)
        return aligned_empty((size,), "uint8")

    def _make_room(self, workload: Workload) -> None:
        self._spare.clear()
        super()._make_room(workload)


def _inputs(workload: Workload, given: dict[int, Block]) -> list[Array]:
    # Some workloads are given inputs because none can be made up for them.
    made_up = sample_inputs(workload, SEED) if len(given) < len(workload.inputs) else []
    return [
        np.frombuffer(given[n], tensor.dtype).reshape(_shape(tensor)) if n in given else made_up[n]
        for n, tensor in enumerate(workload.inputs)
    ]


def _shape(tensor: Tensor) -> tuple[int, ...]:
    return cast("tuple[int, ...]", tensor.shape)


def _require_memory(size: int) -> None:
    """Linux promises memory that it does not have, and then kills or swaps."""
    if size > (free := host.free_memory()):
        raise MemoryError(f"it needs {size >> 20:,} MB, and {int(free) >> 20:,} MB are free")
