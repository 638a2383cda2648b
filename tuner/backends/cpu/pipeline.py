"""Runs a list of kernels in one native call, from the tables that pipeline.ll describes."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from registry.target import MAX_THREADS
from tuner.runtime import entry, jit, pool, tape
from tuner.runtime.device import Step
from tuner.runtime.memory import Array

PARALLEL_FOR, RUN_TAPE = "the pool's function", "the tapes' function"
_THREADS = 3  # That word of a table


@functools.cache
def repeat() -> Callable[..., int]:
    """That of pipeline.ll. It takes only words, and runs without the GIL."""
    return ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 6)(_library().address("repeat"))


@functools.cache
def _steps() -> Callable[..., int]:
    released = ctypes.PYFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 4)(entry.address("released"))
    return functools.partial(released, _library().address("steps"))


def source() -> str:
    return Path(__file__).with_suffix(".ll").read_text()


@functools.cache
def _library() -> jit.Library:
    return jit.load_forever(source(), pool.symbols())


class Table:
    """What pipeline.ll runs, before anything has an address.

    The words at the positions `inner` hold positions of other words. Each in `outer` stands for a
    module's function, a constant, or a function of the run time by its name.
    """

    def __init__(self, steps: Sequence[Step]) -> None:
        head: list[Any] = [len(steps), PARALLEL_FOR, RUN_TAPE, MAX_THREADS, 0]
        for n, step in enumerate(steps):
            records = [_record(module, places, step) for module, places in step.variants]
            tapes = step.first, step.each
            head += [records, step.choice, step.repeats]
            head += [0 if x is None else x.view(np.int64).ravel().tolist() for x in tapes]
            head += step.jump or (0, n + 1)
        self.words: list[int] = []
        self.inner: list[int] = []
        self.outer: dict[int, Any] = {}
        self._add(head)

    def _add(self, items: Sequence[Any]) -> int:
        """Lays them out, and after them the lists among them. Returns where they start."""
        start = len(self.words)
        self.words += [x if isinstance(x, int) else 0 for x in items]
        for at, x in enumerate(items, start):
            if isinstance(x, list):
                self.inner.append(at)
                self.words[at] = self._add(x)
            elif not isinstance(x, int):
                self.outer[at] = x
        return start


def _record(module: Any, places: Sequence[int], step: Step) -> list[Any]:
    dims = [step.dims[name] for name in module.code.program.run.dims]
    return [module, len(places), len(module.bound), len(dims), *places, *module.bound, *dims]


class CpuPipeline:
    """One for another CPU can be saved, and says what this machine lacks if it is run."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self._steps = steps
        modules: list[Any] = [module for step in steps for module, _ in step.variants]
        self.native: tuple[int, int] | None = None
        if all(module.is_runnable for module in modules):
            self.native = _library().address("steps"), self._linked.ctypes.data

    @property
    def table(self) -> Table:
        return Table(self._steps)

    def limit_threads(self, count: int) -> None:
        self._linked[_THREADS] = count

    def run(self, frame: Array) -> int | None:
        failed = _steps()(self._linked.ctypes.data, frame.ctypes.data, None)
        return None if failed < 0 else failed

    def times(self, frame: Array) -> list[float]:
        """Within one whole run, so with the caches as a call leaves them."""
        nanoseconds = np.zeros(len(self._steps), np.int64)
        _steps()(self._linked.ctypes.data, frame.ctypes.data, nanoseconds.ctypes.data)
        return [int(each) * 1e-9 for each in nanoseconds]

    @functools.cached_property
    def _linked(self) -> Array:
        table, runtime = self.table, {PARALLEL_FOR: pool.parallel_for(), RUN_TAPE: tape.address()}

        def address(x: Any) -> int:
            if isinstance(x, np.ndarray):
                return x.ctypes.data
            if isinstance(x, str):
                return runtime[x]
            return int(x.library.address(x.code.program.run.symbol))

        words = np.array(table.words, np.int64)
        words[table.inner] = words.ctypes.data + words.itemsize * words[table.inner]
        words[list(table.outer)] = list(map(address, table.outer.values()))
        return words
