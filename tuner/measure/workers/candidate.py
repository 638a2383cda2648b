"""A candidate loaded into the timing worker, and the native loop that calls it."""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from tuner.measure.workers.channel import Failure
from tuner.measure.workers.problem import POISON, Problem
from tuner.runtime import jit, pool
from tuner.runtime.memory import ALIGNMENT, Array
from tuner.runtime.program import BAD_INDEX, Argument, Function

_STOPWATCH = """
declare i32 @clock_gettime(i32, ptr)

define i32 @stopwatch(ptr %function, ptr %args, ptr %workspace, ptr %parallel_for, i64 %calls,
                      ptr %start, ptr %stop) nounwind {
entry:
  call i32 @clock_gettime(i32 1, ptr %start) ; CLOCK_MONOTONIC
  br label %loop
loop:
  %made = phi i64 [0, %entry], [%next, %loop]
  %before = phi i32 [0, %entry], [%statuses, %loop]
  %status = call i32 %function(ptr %args, ptr %workspace, ptr %parallel_for)
  %statuses = or i32 %before, %status
  %next = add i64 %made, 1
  %more = icmp ult i64 %next, %calls
  br i1 %more, label %loop, label %done
done:
  call i32 @clock_gettime(i32 1, ptr %stop)
  ret i32 %statuses
}
"""
_Timespec = ctypes.c_int64 * 2


def function_from_json(fields: dict[str, Any]) -> Function:
    inputs, outputs, bound = (
        tuple(Argument(a["name"], tuple(a["shape"]), a["dtype"]) for a in fields[group])
        for group in ("inputs", "outputs", "bound")
    )
    return Function(fields["symbol"], inputs, outputs, bound, fields["workspace_bytes"])


def block_bytes(run: Function, prepare: Function | None) -> int:
    """The memory that a candidate needs for its packed constants and its workspace."""
    packed = sum(_rounded(_bytes(output)) for output in prepare.outputs) if prepare else 0
    return packed + _rounded(max(f.workspace_bytes for f in (run, prepare) if f)) + ALIGNMENT


class Candidate:
    """Packs the constants into `block`, and uses what follows them as its workspace."""

    def __init__(
        self,
        library: jit.Library,
        run: Function,
        prepare: Function | None,
        problem: Problem,
        block: Array,
    ) -> None:
        self.block, self._library, self._problem = block, library, problem
        self._parallel_for = pool.parallel_for()
        rest, packed = block[: block_bytes(run, prepare)], {}
        rest.fill(POISON)
        for output in prepare.outputs if prepare else ():
            packed[output.name], rest = rest, rest[_rounded(_bytes(output)) :]
        self._workspace = rest
        if prepare:
            inputs = [problem.inputs[argument.name] for argument in prepare.inputs]
            self._caller(prepare, [*inputs, *packed.values()])(1)
        constants = {**problem.inputs, **packed}
        inputs = [problem.inputs[argument.name] for argument in run.inputs]
        bound = [constants[argument.name] for argument in run.bound]
        self.run = self._caller(run, [*inputs, *problem.outputs, *bound])

    def check(self, tolerance: float) -> float:
        """Run once on poisoned memory and compare. Returns the seconds that the call took."""
        self._problem.poison()
        self._workspace.fill(POISON)
        seconds = self.run(1)
        if (self._workspace[-ALIGNMENT:] != POISON).any():
            raise Failure("wrong", "it wrote outside its workspace")
        if fault := self._problem.fault(tolerance):
            raise Failure("wrong", fault)
        return seconds

    def _caller(self, function: Function, arrays: Iterable[Array]) -> Callable[[int], float]:
        addresses = [array.ctypes.data for array in arrays]
        args = (ctypes.c_void_p * len(addresses))(*addresses)
        address = self._library.address(function.symbol)
        call = functools.partial(
            stopwatch(), address, args, self._workspace.ctypes.data, self._parallel_for
        )
        start, stop = _Timespec(), _Timespec()

        def timed(calls: int) -> float:
            if status := call(calls, start, stop):
                cause = "an index out of range" if status == BAD_INDEX else f"status {status}"
                raise Failure("wrong", f"it reported {cause} on valid data")
            return float(stop[0] - start[0] + (stop[1] - start[1]) * 1e-9)

        return timed


@functools.cache
def stopwatch() -> Callable[..., int]:
    pointer = ctypes.c_void_p
    kind = ctypes.CFUNCTYPE(ctypes.c_int, *[pointer] * 4, ctypes.c_int64, pointer, pointer)
    return kind(jit.load_forever(_STOPWATCH).address("stopwatch"))


def _bytes(argument: Argument) -> int:
    return math.prod(argument.shape) * np.dtype(argument.dtype).itemsize


def _rounded(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT
