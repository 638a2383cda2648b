"""CPU code in this process, with its constants packed."""

from __future__ import annotations

import ctypes
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tuner.backends.cpu.pipeline import repeat
from tuner.backends.protocol import Misbehaved
from tuner.runtime import jit, outputs, pool
from tuner.runtime.constants import Constants
from tuner.runtime.entry import as_callable
from tuner.runtime.memory import ALIGNMENT, HUGE_PAGE, POISON, Array, aligned_zeros
from tuner.runtime.program import BAD_INDEX, Argument, Code, Sizes

_LEAST_COLD = 16 << 10  # Bytes. Fewer arrive within a microsecond from anywhere.


class CpuModule:
    """Packs the constants, and copies those that the kernel reads as they are, into arrays from
    `empty`. `held` has what other modules already keep, and gains what this one adds.

    `load` gives its library, or raises if that is for another CPU. `packer` then gives one to pack.
    """

    def __init__(
        self,
        code: Code,
        load: Callable[[], jit.Library],
        packer: Callable[[], jit.Library],
        is_runnable: bool,
        constants: Constants,
        held: dict[str, Array],
        empty: Callable[[tuple[int, ...], str], Array],
    ) -> None:
        self.code, self._load, self.is_runnable = code, load, is_runnable
        program, prepare = code.program, code.program.prepare
        library = self.library if self.is_runnable else None  # Now, so that no call waits for it
        keys = constants.keys_for(program)
        if prepare:
            made = prepare.outputs
            if any(keys[argument.name] not in held for argument in made):
                packed = tuple(empty(out.shape, out.dtype) for out in made)
                inputs = [constants[argument.name] for argument in prepare.inputs]
                as_callable(library or packer(), prepare, ())(*inputs, out=packed)
                for argument, array in zip(made, packed, strict=True):
                    held.setdefault(keys[argument.name], array)
        for argument in program.run.bound:
            if (key := keys[argument.name]) not in held:
                held[key] = empty(argument.shape, argument.dtype)
                held[key][...] = constants[argument.name]
        self.bound = [held[keys[argument.name]] for argument in program.run.bound]

    @functools.cached_property
    def library(self) -> jit.Library:
        return self._load()

    def entry(self, sizes: Sizes) -> Callable[..., Any]:
        return as_callable(self.library, self.code.program.run.at(sizes), self._bound_at(sizes))

    def stopwatch(self, sizes: Sizes, addresses: Sequence[int]) -> CpuStopwatch:
        run = self.code.program.run.at(sizes)
        return CpuStopwatch(
            self.library, run.symbol, addresses, self._bound_at(sizes), run.workspace_bytes
        )

    def _bound_at(self, sizes: Sizes) -> list[Array]:
        dims = self.code.program.run.dims
        return [*self.bound, np.array([sizes[d] for d in dims], np.int64)] if dims else self.bound


class CpuStopwatch:
    """Repeats a call in a native loop."""

    def __init__(
        self,
        library: jit.Library,
        symbol: str,
        addresses: Sequence[int],
        bound: Sequence[Array],
        workspace_bytes: int,
    ) -> None:
        self._library, self._bound, self._function = library, bound, library.address(symbol)
        self._workspace = poisoned((workspace_bytes + ALIGNMENT,), "uint8")
        self._args = np.array([*addresses, *(array.ctypes.data for array in bound)], np.int64)
        self._call = self._workspace.ctypes.data, pool.parallel_for()

    def run(self, calls: int) -> float:
        return self._repeat(self._args.ctypes.data, calls)

    def in_turns(self, total: int) -> Callable[[int], float]:
        """As `run`, but each call takes the next copy of the constants, of `total` bytes in all."""
        sizes = [array.nbytes + -array.nbytes % ALIGNMENT for array in self._bound]
        if sum(sizes) < _LEAST_COLD or (count := total // sum(sizes)) < 2:
            return self.run

        @functools.cache  # Not before it is needed: many a candidate loses at its first call.
        def copies() -> tuple[Iterator[int], Array, Array]:
            block = outputs.lend(count * sum(sizes)).reshape(count, -1)
            table, first = np.tile(self._args, (count, 1)), len(self._args) - len(sizes)
            for n, (array, start) in enumerate(
                zip(self._bound, np.cumsum([0, *sizes]), strict=False)
            ):
                block[:, start : start + array.nbytes] = array.reshape(-1).view("uint8")
                table[:, first + n] = _rows(block) + start
            return itertools.cycle(_rows(table).tolist()), block, table

        return lambda calls: sum(self._repeat(next(copies()[0]), 1) for _ in range(calls))

    def _repeat(self, args: int, calls: int) -> float:
        nanoseconds = ctypes.c_int64()
        taken = ctypes.byref(nanoseconds)
        if status := repeat()(self._function, args, *self._call, calls, taken):
            cause = "an index out of range" if status == BAD_INDEX else f"status {status}"
            raise Misbehaved(f"it reported {cause} on valid data")
        return nanoseconds.value * 1e-9

    def check(self) -> float:
        self._workspace.fill(POISON)
        seconds = self.run(1)
        if (self._workspace[-ALIGNMENT:] != POISON).any():
            raise Misbehaved("it wrote outside its workspace")
        return seconds


def _rows(matrix: Array) -> Array:
    """Their addresses."""
    return np.asarray(matrix.ctypes.data + np.arange(len(matrix)) * matrix.strides[0])


def poisoned(shape: tuple[int, ...], dtype: str) -> Array:
    """Memory for a trial. It is recycled, since fresh pages cost more than many a trial does."""
    size = Argument("", shape, dtype).nbytes
    block = aligned_zeros((size,), "uint8") if size < HUGE_PAGE // 2 else outputs.lend(size)
    block.fill(POISON)
    return block.view(dtype).reshape(shape)
