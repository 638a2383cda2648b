"""Tells whether any byte of a stretch of memory has changed, at the speed of reading it."""

from __future__ import annotations

import contextvars
import ctypes
import functools
from collections.abc import Callable

import numpy as np

from registry.workload import Workload, te
from tuner.kernel.compile import compile
from tuner.runtime.memory import Array

_WORDS = 1024  # Of 32 bits, in a row
_LEAST_SUMMED = 32 << 10  # Fewer bytes are copied sooner than a kernel is called.


def fingerprinter(address: int, size: int) -> Callable[[], bytes]:
    """A function whose result changes with these bytes. It does not keep them alive."""
    rows = size // (4 * _WORDS) if size >= _LEAST_SUMMED else 0
    summed = 4 * _WORDS * rows
    rest = functools.partial(ctypes.string_at, address + summed, size - summed)
    if not rows:
        return rest
    words = np.ctypeslib.as_array((ctypes.c_int32 * (rows * _WORDS)).from_address(address))
    sums, words = _row_sums(), words.reshape(rows, _WORDS)
    return lambda: sums(words).tobytes() + rest()


@functools.cache
def _row_sums() -> Callable[[Array], Array]:
    """Each word times a random factor, summed modulo 2**64. Whatever is done to a row, the chance
    that its sum stays the same is at most 2**-33. Every process has the same factors."""
    x = te.placeholder((te.dim("rows"), _WORDS), "int32", name="x")
    factors = te.placeholder((_WORDS,), "int64", name="factors", constant=True)
    k = te.reduce_axis(_WORDS)
    sums = te.compute(x.shape[:1], lambda i: te.sum(te.cast(x[i, k], "int64") * factors[k], k))
    drawn = {"factors": np.frombuffer(np.random.default_rng(0).bytes(8 * _WORDS), np.int64)}
    # An empty context has no dispatch blocks, which would list this among the user's tasks.
    return contextvars.Context().run(compile, Workload([x, factors], [sums]), constants=drawn)
