"""The process's one native thread pool, whose code is in pool.ll."""

from __future__ import annotations

import ctypes
import os
import threading
from pathlib import Path
from string import Template

from registry.target import MAX_THREADS, Target
from tuner.runtime import jit

# Long enough to stay awake from one Python call to the next, short enough to go unnoticed.
SPIN_NANOSECONDS = 200_000

_MASK_BYTES = 1024
_MACHINES = {
    "x86_64": {"futex": 202, "pause": "call void @llvm.x86.sse2.pause()"},
    "aarch64": {"futex": 98, "pause": "call void @llvm.aarch64.isb(i32 15)"},
}


def source(machine: str) -> str:
    return Template(Path(__file__).with_suffix(".ll").read_text()).substitute(
        _MACHINES[machine],
        max_threads=MAX_THREADS,
        spin_nanoseconds=SPIN_NANOSECONDS,
        mask_bytes=_MASK_BYTES,
    )


class _Pool:
    def __init__(self) -> None:
        library = jit.load_forever(source(Target.host().machine))
        self.parallel_for = library.address("parallel_for")
        self.reset = ctypes.PYFUNCTYPE(None)(library.address("reset"))
        self._limit = ctypes.c_int64.from_address(library.address("limit"))
        self._workers = ctypes.c_int64.from_address(library.address("workers"))
        self._handles = (ctypes.c_uint64 * MAX_THREADS).from_address(library.address("handles"))
        self.team = ctypes.c_void_p.from_address(library.address("team"))
        self.team_size = ctypes.c_void_p.from_address(library.address("team_size"))
        self.patience = ctypes.c_int64.from_address(library.address("patience"))
        self._cores: set[int] = set()

    def follow_affinity(self) -> None:
        """Keep the workers to the process's cores, and to no more threads than those."""
        cores = os.sched_getaffinity(os.getpid())
        if cores == self._cores:
            return
        self._cores = cores
        self._limit.value = min(len(cores), MAX_THREADS)
        mask = sum(1 << core for core in cores).to_bytes(_MASK_BYTES, "little")
        move = ctypes.CDLL(None).pthread_setaffinity_np
        for handle in self._handles[: self._workers.value]:
            move(ctypes.c_uint64(handle), ctypes.c_size_t(_MASK_BYTES), mask)


_pool: _Pool | None = None
_lock = threading.Lock()


def parallel_for() -> int:
    """The address of the function that `tuner.runtime.entry` describes, valid for ever."""
    global _pool
    with _lock:
        if _pool is None:
            _pool = _Pool()
        _pool.follow_affinity()
        return _pool.parallel_for


def share_threads_with(library: str) -> None:
    """From now on, run on the OpenMP team of this shared library, if it has one. Those threads
    spin for milliseconds after each of its operators, and would fight ours for the cores."""
    parallel_for()
    assert _pool is not None
    openmp = ctypes.CDLL(library)
    if team := getattr(openmp, "GOMP_parallel", None):
        _pool.team_size.value = ctypes.cast(openmp.omp_get_max_threads, ctypes.c_void_p).value
        _pool.team.value = ctypes.cast(team, ctypes.c_void_p).value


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
