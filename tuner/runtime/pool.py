"""The process's one native thread pool, whose code is in pool.ll.

Threads start when a kernel first needs them, and the affinity is read again whenever one is
compiled. A thread begins on the same share of a loop in every call, so that its part of the weights
stays in its cache.
"""

from __future__ import annotations

import ctypes
import functools
import os
import threading
from pathlib import Path
from string import Template

from registry.target import MAX_THREADS, Target, host
from tuner.runtime import jit

# Long enough to stay awake from one Python call to the next, short enough to go unnoticed.
SPIN_NANOSECONDS = 200_000

_MASK_BYTES = 1024
_LANES = 256  # Calls in flight beyond so many run on their own thread alone.
_MACHINES = {
    "x86_64": {"futex": 202, "pause": "call void @llvm.x86.sse2.pause()"},
    "aarch64": {"futex": 98, "pause": "call void @llvm.aarch64.isb(i32 15)"},
}


def source(machine: str) -> str:
    return Template(Path(__file__).with_suffix(".ll").read_text()).substitute(
        _MACHINES[machine],
        max_threads=MAX_THREADS,
        lanes=_LANES,
        spin_nanoseconds=SPIN_NANOSECONDS,
        mask_bytes=_MASK_BYTES,
    )


class _Pool:
    def __init__(self) -> None:
        self.address = address = jit.load_forever(source(Target.host().machine)).address
        self.reset, self._settle = (
            ctypes.PYFUNCTYPE(None)(address(x)) for x in ("reset", "settle")
        )
        self._limit = ctypes.c_int64.from_address(address("limit"))
        self._homes = (ctypes.c_char_p * MAX_THREADS).from_address(address("homes"))
        self._homes_from = ctypes.c_int64.from_address(address("homes_from"))
        self.team = ctypes.c_void_p.from_address(address("team"))
        self.patience = ctypes.c_int64.from_address(address("patience"))
        self.parallel_for = address("parallel_for")
        self._cpus: set[int] = set()

    def follow_affinity(self) -> None:
        """Keep the workers to the process's CPUs, and to no more threads than it may keep busy."""
        cpus = os.sched_getaffinity(os.getpid())
        if cpus == self._cpus:
            return
        self._cpus = cpus
        self._limit.value = min(host.within_quota(len(cpus)), MAX_THREADS)
        # A pool with a thread for each core keeps neighbouring shares on one NUMA node, and so
        # each part of the weights. A smaller one is better left where the system finds room.
        nodes = [_mask(node) for node in host.nodes_of_cores(cpus)]
        self._homes[:] = [nodes[(n + 1) % len(nodes)] for n in range(MAX_THREADS)]
        self._homes_from.value = len(nodes) if len(set(nodes)) > 1 else MAX_THREADS + 1
        self._settle()


@functools.cache  # Which also keeps it for as long as native code may read it
def _mask(cpus: frozenset[int]) -> bytes:
    return sum(1 << cpu for cpu in cpus).to_bytes(_MASK_BYTES, "little")


_pool: _Pool | None = None
_lock = threading.Lock()


def parallel_for() -> int:
    """The address of the function that `tuner.runtime.entry` describes, valid for ever."""
    return _started().parallel_for


def symbols() -> dict[str, int]:
    """What other native code may call, by the names that it declares."""
    names = "parallel_for", "arrive", "queue", "leave"
    return {f"pool.{name}": _started().address(name) for name in names}


def _started() -> _Pool:
    global _pool
    with _lock:
        if _pool is None:
            _pool = _Pool()
        _pool.follow_affinity()
        return _pool


def share_threads_with(library: str) -> None:
    """From now on, run on the OpenMP team of this shared library, if it has one. Those threads
    spin for milliseconds after each of its operators, and would fight ours for the cores."""
    pool, openmp = _started(), ctypes.CDLL(library)
    if team := getattr(openmp, "GOMP_parallel", None):
        size, rank = openmp.omp_get_max_threads, openmp.omp_get_thread_num
        for name, function in (("team_size", size), ("team_rank", rank), ("team", team)):
            place = ctypes.c_void_p.from_address(pool.address(name))
            place.value = ctypes.cast(function, ctypes.c_void_p).value


def rest() -> None:
    """Send idle workers to sleep at once, since another pool is about to need their cores."""
    if _pool is not None:
        _pool.patience.value = 0


def _start_afresh() -> None:
    global _lock
    _lock = threading.Lock()
    if _pool is not None:
        _pool.reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)
