"""Notices when other processes or a hypervisor disturb a measurement, and takes it again."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

_T = TypeVar("_T")

_MOST_LOST = 0.15  # Of a measurement's time.
_TICK = 0.01  # Stolen time is only known to this many seconds.
_MOST_TAKES = 3


class NoiseGuard:
    """After two measurements in a row that stayed disturbed, it stops retaking until one is quiet:
    the machine is simply busy."""

    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self._clock, self._disturbed_in_a_row = clock, 0

    def take(
        self, measure: Callable[[], _T], is_unsteady: Callable[[_T], bool] = lambda _: False
    ) -> tuple[list[_T], bool]:
        """Measure until a take is quiet. Returns all takes, and whether the last was disturbed."""
        takes = []
        for _ in range(_MOST_TAKES if self._disturbed_in_a_row < 2 else 1):
            before, started = _lost(), self._clock()
            takes.append(measure())
            is_spoiled = _is_spoiled(before, self._clock() - started) or is_unsteady(takes[-1])
            if not is_spoiled or os.environ.get("TUNEBOOK_ASSUME_QUIET") == "1":
                self._disturbed_in_a_row = 0
                return takes, False
        self._disturbed_in_a_row += 1
        return takes, True


def _is_spoiled(before: tuple[Mapping[str, float], float], seconds: float) -> bool:
    """The thread that lost most counts: all wait for it, and short waits at once cost little."""
    waits, stolen = _lost()
    waited = max((wait - before[0].get(thread, 0) for thread, wait in waits.items()), default=0)
    return waited + max(stolen - before[1] - _TICK, 0) > _MOST_LOST * seconds + 2e-4


def _lost() -> tuple[dict[str, float], float]:
    """The seconds that each thread has waited in a run queue, and those stolen from a core."""
    waits, stolen = {}, 0.0
    with contextlib.suppress(OSError, IndexError):  # A sandbox may lack these files.
        with open("/proc/stat") as file:
            stolen = int(file.readline().split()[8]) * _TICK / (os.cpu_count() or 1)
        for thread in os.listdir("/proc/self/task"):
            counts = Path("/proc/self/task", thread, "schedstat").read_bytes().split()
            waits[thread] = int(counts[1]) * 1e-9
    return waits, stolen
