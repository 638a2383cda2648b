"""Runs a list of kernels in one native call, from the tables that pipeline.ll describes."""

from __future__ import annotations

import ctypes
import functools
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tuner.runtime import entry, jit, pool, tape
from tuner.runtime.device import Step
from tuner.runtime.memory import Array


@functools.cache
def repeat() -> Callable[..., int]:
    """That of pipeline.ll. It takes only words, and runs without the GIL."""
    return ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 6)(_library().address("repeat"))


@functools.cache
def _steps() -> Callable[..., int]:
    released = ctypes.PYFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 4)(entry.address("released"))
    return functools.partial(released, _library().address("steps"))


@functools.cache
def _library() -> jit.Library:
    return jit.load_forever(Path(__file__).with_suffix(".ll").read_text())


class CpuPipeline:
    def __init__(self, steps: Sequence[Step]) -> None:
        self._steps = steps
        calls: list[tuple[Any, Sequence[int], Step]] = [(*x, s) for s in steps for x in s.variants]
        records = [
            [
                module.library.address(run.symbol),
                *(len(places), len(module.bound), len(run.dims)),
                *places,
                *(array.ctypes.data for array in module.bound),
                *map(step.dims.__getitem__, run.dims),
            ]
            for module, places, step in calls
            for run in [module.code.program.run]
        ]
        self._words = np.fromiter(itertools.chain(*records), np.int64)
        self._records = self._words.ctypes.data + 8 * _starts(records)
        firsts = self._records.ctypes.data + 8 * _starts([step.variants for step in steps])
        table = [len(steps), pool.parallel_for(), tape.address()]
        for n, (step, first) in enumerate(zip(steps, firsts.tolist(), strict=True)):
            tapes = (0 if x is None else x.ctypes.data for x in (step.first, step.each))
            table += [first, step.choice, step.repeats, *tapes, *(step.jump or (0, n + 1))]
        self._table = np.array(table, np.int64)
        self.native: tuple[int, int] | None = _library().address("steps"), self._table.ctypes.data

    def run(self, frame: Array) -> int | None:
        failed = _steps()(self._table.ctypes.data, frame.ctypes.data, None)
        return None if failed < 0 else failed

    def times(self, frame: Array) -> list[float]:
        """Within one whole run, so with the caches as a call leaves them."""
        nanoseconds = np.zeros(self._table[0], np.int64)
        _steps()(self._table.ctypes.data, frame.ctypes.data, nanoseconds.ctypes.data)
        return [int(each) * 1e-9 for each in nanoseconds]


def _starts(parts: Sequence[Sequence[object]]) -> Array:
    return np.cumsum([0, *map(len, parts)], dtype=np.int64)[:-1]
