"""Runs a list of kernels in one native call, from the tables that pipeline.ll describes."""

from __future__ import annotations

import ctypes
import functools
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tuner.backends.protocol import Step
from tuner.runtime import jit, pool
from tuner.runtime.memory import Array
from tuner.runtime.program import Sizes, sized_shape


@functools.cache
def native(symbol: str) -> Callable[..., int]:
    """A function of pipeline.ll. All take only words, and run without the GIL."""
    function = ctypes.CFUNCTYPE(ctypes.c_int64)(_library().address(symbol))
    function.argtypes = [ctypes.c_void_p] * {"repeat": 6, "steps": 7}[symbol]
    return function


@functools.cache
def _library() -> jit.Library:
    return jit.load_forever(Path(__file__).with_suffix(".ll").read_text())


class CpuPipeline:
    def __init__(self, steps: Sequence[Step]) -> None:
        calls: list[tuple[Any, Sequence[int]]] = [(m, s.places) for s in steps for m in s.variants]
        self._modules = [module for module, _ in calls]
        functions = [module.code.program.run for module in self._modules]
        self._dims = list(dict.fromkeys(name for run in functions for name in run.dims))
        records = [
            [
                module.library.address(run.symbol),
                *(len(places), len(module.bound), len(run.dims)),
                *places,
                *(array.ctypes.data for array in module.bound),
                *map(self._dims.index, run.dims),
            ]
            for (module, places), run in zip(calls, functions, strict=True)
        ]
        self._table = np.fromiter(itertools.chain(*records), np.int64)
        self._records = self._table.ctypes.data + 8 * _starts(records)
        self._first = _starts([step.variants for step in steps])
        needs: dict[object, int] = {}
        self._need = np.array([needs.setdefault(f.workspace_bytes, len(needs)) for f in functions])
        self._needs: list[Any] = list(needs)
        self.parallel_for = pool.parallel_for()

    def at(self, sizes: Sizes, choices: Array) -> CpuLauncher:
        chosen = self._first + choices
        needs = tuple(self._needs[n] for n in set(self._need[chosen].tolist()))
        vector = np.array([sizes[name] for name in self._dims], np.int64)
        workspace = max(sized_shape(needs, sizes), default=0)
        return CpuLauncher(self, self._records[chosen], vector, workspace)


class CpuLauncher:
    def __init__(self, owner: CpuPipeline, records: Array, sizes: Array, workspace: int) -> None:
        self.workspace_bytes, self._count = workspace, len(records)
        self._kept = owner, records, sizes
        tables = records.ctypes.data, len(records), sizes.ctypes.data, owner.parallel_for
        self._steps = functools.partial(native("steps"), *tables)

    def run(self, addresses: Array, workspace: int) -> int | None:
        done = self._steps(addresses.ctypes.data, workspace, None)
        return None if done == self._count else done

    def times(self, addresses: Array, workspace: int) -> list[float]:
        """Within one whole run, so with the caches as a call leaves them."""
        nanoseconds = np.zeros(self._count, np.int64)
        self._steps(addresses.ctypes.data, workspace, nanoseconds.ctypes.data)
        return [int(each) * 1e-9 for each in nanoseconds]


def _starts(parts: Sequence[Sequence[object]]) -> Array:
    return np.cumsum([0, *map(len, parts)], dtype=np.int64)[:-1]
