"""Measures what this machine can do at all: multiply-adds a second, and bytes read a second."""

from __future__ import annotations

import ctypes
import functools
import time
from collections.abc import Callable

import numpy as np

from registry.analysis.roofline import Roofline
from registry.target import Target
from tuner.runtime import jit, pool
from tuner.runtime.memory import Array, aligned_zeros

_CHAINS = 12  # Enough independent sums to hide the latency of each.
_BRIEFLY = 0.004  # Seconds for each figure of a roofline


def roofline(target: Target) -> Roofline:
    """With a bandwidth for the second cache, the third, and memory."""
    caches, threads = target.caches, target.threads
    sizes = caches.l2 * threads // 2, caches.l3 // 4, min(2 * caches.l3, 256 << 20)
    rates = {size: bandwidth(size, threads, _BRIEFLY) for size in sorted(sizes)}
    share = target.vector_bytes / Target.host().vector_bytes
    return Roofline(fma_peak(threads, _BRIEFLY) * share, tuple(rates.items()))


def fma_peak(threads: int | None = None, seconds: float = 0.1) -> float:
    """Float32 operations a second, by default on all cores."""
    threads = threads or Target.host().threads
    steps, block = int(seconds * 1e8), aligned_zeros((threads, 1024), "float32")
    block.fill(0.5)
    least = min(_on_cores("multiply", block, steps, 1) for _ in range(5))
    return threads * steps * _CHAINS * Target.host().vector_bytes / 4 * 2 / least


def bandwidth(size: int, threads: int | None = None, seconds: float = 0.2) -> float:
    """Bytes a second when the cores read `size` bytes over and over, from wherever those fit."""
    once = reading(size, threads, seconds / 5)
    return size / min(once() for _ in range(5))


def reading(size: int, threads: int | None = None, seconds: float = 0.04) -> Callable[[], float]:
    """A function that gives the seconds which one such pass takes just now."""
    host = Target.host()
    threads = threads or host.threads
    stride = _CHAINS * host.vector_bytes
    steps = max(size // threads // stride, 1)
    block = aligned_zeros((threads, steps * stride // 4), "float32")
    block.fill(0)
    passes = max(int(seconds * 5e10) // (steps * stride), 1)
    return lambda: _on_cores("read", block, steps, passes) / passes * size / block.nbytes


def _on_cores(kind: str, rows: Array, steps: int, passes: int) -> float:
    """The seconds in which the pool runs a loop over each row."""
    closure = np.array([rows.ctypes.data, rows.strides[0], steps, passes], np.int64)
    signature = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 2, *[ctypes.c_int64] * 2)
    run, task, start = signature(pool.parallel_for()), _task(kind), time.perf_counter()
    run(task, closure.ctypes.data, len(rows), len(rows))
    return time.perf_counter() - start


_TASK = """
define void @task(ptr %closure, i64 %begin, i64 %end, i64 %thread) {
entry:
  %facts = load {ptr, i64, i64, i64}, ptr %closure
  %data = extractvalue {ptr, i64, i64, i64} %facts, 0
  %stride = extractvalue {ptr, i64, i64, i64} %facts, 1
  %steps = extractvalue {ptr, i64, i64, i64} %facts, 2
  %passes = extractvalue {ptr, i64, i64, i64} %facts, 3
  br label %row
row:
  %n = phi i64 [%begin, %entry], [%next, %row]
  %offset = mul i64 %n, %stride
  %own = getelementptr i8, ptr %data, i64 %offset
  call void @loop(ptr %own, i64 %steps, i64 %passes)
  %next = add i64 %n, 1
  %more = icmp ult i64 %next, %end
  br i1 %more, label %row, label %done
done:
  ret void
}"""


@functools.cache
def _task(kind: str) -> int:
    """In each step of its loop, every chain multiplies or reads one vector."""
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
    return jit.load_forever("\n".join([*lines, "ret void", "}", _TASK])).address("task")
