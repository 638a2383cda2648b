"""What the timing worker does. Each public method answers one kind of request."""

from __future__ import annotations

import itertools
import math
import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import astuple
from typing import Any, cast

import numpy as np

from registry.target import Target
from registry.workload import Tensor, Workload
from registry.workload.sampled import defined
from registry.workload.scalar.dtypes import ITEM_BYTES
from tuner.backends.choice import backend_for
from tuner.measure.timing import Contender, Timer, Timing
from tuner.measure.workers.channel import Block, Message
from tuner.measure.workers.problem import Problem
from tuner.reference.rounding import right_answers
from tuner.reference.samples import Probe, probe_inputs, sample_inputs
from tuner.runtime.constants import Constants
from tuner.runtime.device import Stopwatch
from tuner.runtime.encoding import code_from_bytes
from tuner.runtime.memory import Array, require_free

KEPT_PROBLEMS = 24
KEPT_BYTES = 512 << 20
SEED = 0


class TimingService:
    def __init__(self, target: Target) -> None:
        self._target, self._backend = target, backend_for(target)
        self._problems: OrderedDict[str, Problem] = OrderedDict()
        self._candidates: dict[str, tuple[Stopwatch, Contender]] = {}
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
        point: dict[str, int],
        given: list[int],
        probe: Probe | None,
        answers: list[str] | None,
    ) -> Message:
        """Turn to a new problem. The blocks are the inputs at the positions `given`, then the
        right outputs if their dtypes are in `answers`. Otherwise those are computed and returned.
        """
        parsed = defined(workload, point)
        self._make_room(parsed)
        if probe:
            inputs = probe_inputs(parsed, probe, SEED)
        else:
            inputs = _inputs(parsed, dict(zip(given, blocks, strict=False)))
        if answers is None:
            made = right_answers(parsed, inputs, probe=bool(probe))
            expected = [np.array(array, order="C", copy=None) for part in made for array in part]
        else:
            known = zip(blocks[len(given) :], answers, itertools.cycle(parsed.outputs))
            expected = [np.frombuffer(b, dtype).reshape(_shape(t)) for b, dtype, t in known]
        self._problems[key] = Problem(self._backend, parsed, point, inputs, expected)
        fields: dict[str, Any] = {"bytes": self._problem.nbytes}
        if answers is not None or sum(output.nbytes for output in expected) > KEPT_BYTES // 2:
            return Message(fields)
        fields["answers"] = [output.dtype.name for output in expected]
        return Message(fields, [output.tobytes() for output in expected])

    def load(
        self, data: Block, *, key: str, keep: list[str], tolerance: float, footprint: int
    ) -> Message:
        """Load a candidate in place of all but those in `keep`, and check its output."""
        self._keep_only(keep)
        code, problem = code_from_bytes(bytes(data)), self._problem
        run = code.program.run
        passed = {argument.name for argument in run.inputs}
        constants = {name: array for name, array in problem.inputs.items() if name not in passed}
        module = self._backend.load(code, self._target, Constants.of(constants), {})
        stopwatch = module.stopwatch(problem.sizes, problem.addresses(run))
        seconds = problem.check(stopwatch, tolerance)
        timed = self._backend.with_cold_cache(stopwatch, self._target, footprint)
        self._candidates[key] = stopwatch, Contender(timed, seconds)
        return Message({"seconds": seconds})

    def check(self, *, key: str, tolerance: float) -> Message:
        return Message({"seconds": self._problem.check(self._candidates[key][0], tolerance)})

    def challenge(self, *, key: str, rival: str | None) -> Message:
        against = None if rival is None else self._candidates[rival][1]
        candidate = self._candidates[key][1]
        return self._timed(lambda: [self._timer.challenge(candidate, against)])

    def race(self, *, keys: list[str]) -> Message:
        return self._timed(lambda: self._timer.race([self._candidates[key][1] for key in keys]))

    def roofline(self) -> Message:
        found = self._backend.roofline(self._target)
        return Message({"roofline": found and found.to_json()})

    def _timed(self, take: Callable[[], list[Timing]]) -> Message:
        return Message({"timings": list(map(astuple, self._timer.retake_if_disturbed(take)))})

    @property
    def _problem(self) -> Problem:
        return next(reversed(self._problems.values()))

    def _keep_only(self, keys: list[str]) -> None:
        self._candidates = {key: each for key, each in self._candidates.items() if key in keys}

    def _make_room(self, workload: Workload) -> None:
        tensors = (*workload.inputs, *workload.outputs)
        size = sum(math.prod(_shape(tensor)) * ITEM_BYTES[tensor.dtype] for tensor in tensors)
        while self._problems and (
            len(self._problems) >= KEPT_PROBLEMS
            or size + sum(problem.nbytes for problem in self._problems.values()) > KEPT_BYTES
        ):
            self._problems.popitem(last=False)
        require_free(2 * size)


def _inputs(workload: Workload, given: dict[int, Block]) -> list[Array]:
    # Some workloads are given inputs because none can be made up for them.
    made_up = sample_inputs(workload, SEED) if len(given) < len(workload.inputs) else []
    return [
        np.frombuffer(given[n], tensor.dtype).reshape(_shape(tensor)) if n in given else made_up[n]
        for n, tensor in enumerate(workload.inputs)
    ]


def _shape(tensor: Tensor) -> tuple[int, ...]:
    return cast("tuple[int, ...]", tensor.shape)
