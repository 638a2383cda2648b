"""Measures what this machine can do at all: multiply-adds a second, and bytes read a second."""

from __future__ import annotations

import ctypes
import functools
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from registry import Target
from tuner.runtime import jit
from tuner.runtime.memory import aligned_empty

_CHAINS = 12  # Enough independent sums to hide the latency of each.


def fma_peak(threads: int | None = None) -> float:
    """Float32 operations a second, by default on all cores."""
    threads = threads or Target.host().threads
    host, steps, block = Target.host(), 10_000_000, aligned_empty((1024,), "float32")
    block.fill(0.5)
    seconds = _on_cores(threads, lambda _: _loop("multiply")(block.ctypes.data, steps, 1))
    return threads * steps * _CHAINS * host.vector_bytes / 4 * 2 / seconds


def bandwidth(size: int, threads: int | None = None) -> float:
    """Bytes a second when the cores read `size` bytes over and over, from wherever those fit."""
    seconds = reading(size, threads)
    return size / min(seconds() for _ in range(5))


def reading(size: int, threads: int | None = None) -> Callable[[], float]:
    """A function that gives the seconds which one such pass takes just now."""
    host = Target.host()
    threads = threads or host.threads
    stride = _CHAINS * host.vector_bytes
    steps = max(size // threads // stride, 1)
    block = aligned_empty((threads, steps * stride // 4), "float32")
    block.fill(0)
    passes = max(2 * 10**9 // (steps * stride), 1)

    def work(core: int) -> None:
        _loop("read")(block[core].ctypes.data, steps, passes)

    return lambda: _on_cores(threads, work, 1) / passes * size / block.nbytes


def _on_cores(threads: int, work: Callable[[int], None], tries: int = 5) -> float:
    times = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(tries):
            start = time.perf_counter()
            list(pool.map(work, range(threads)))
            times.append(time.perf_counter() - start)
    return min(times)


@functools.cache
def _loop(kind: str) -> Callable[[int, int, int], None]:
    """`loop(data, steps, passes)`: in each step, every chain multiplies or reads one vector."""
    lanes = Target.host().vector_bytes // 4
    vector, chains = f"<{lanes} x float>", range(_CHAINS)
    fma = f"{vector} @llvm.fmuladd.v{lanes}f32"
    lines = [f"declare {fma}({vector}, {vector}, {vector})"]
    lines += ["define void @loop(ptr %data, i64 %steps, i64 %passes) {", "entry:"]
    lines += [f"%x{n} = load volatile {vector}, ptr %data" for n in chains]
    lines += ["br label %pass", "pass:", "%p = phi i64 [0, %entry], [%p1, %next]", "br label %step"]
    lines += ["step:", "%i = phi i64 [0, %pass], [%i1, %step]"]
    lines += [f"%a{n} = phi {vector} [%x{n}, %pass], [%b{n}, %step]" for n in chains]
    for n in chains:
        if kind == "multiply":
            lines.append(f"%b{n} = call {fma}({vector} %x0, {vector} %x0, {vector} %a{n})")
        else:
            lines.append(
                f"%at{n} = getelementptr [{_CHAINS} x {vector}], ptr %data, i64 %i, i64 {n}"
            )
            lines.append(f"%b{n} = load volatile {vector}, ptr %at{n}")
    lines += ["%i1 = add i64 %i, 1", "%more = icmp ult i64 %i1, %steps"]
    lines += ["br i1 %more, label %step, label %next", "next:", "%p1 = add i64 %p, 1"]
    lines += ["%again = icmp ult i64 %p1, %passes", "br i1 %again, label %pass, label %end", "end:"]
    lines += [f"store volatile {vector} %b{n}, ptr %data" for n in chains]
    library = jit.load_forever("\n".join([*lines, "ret void", "}"]))
    signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
    return signature(library.address("loop"))
