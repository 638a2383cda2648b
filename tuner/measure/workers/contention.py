"""How long this process has been kept from the cores, by other processes or by a hypervisor."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

_MOST_LOST = 0.15  # Of a measurement's time.
_TICK = 0.01


class Contention:
    """It counts from when it is made."""

    def __init__(self) -> None:
        self._start = _lost()

    def spoils(self, seconds: float) -> bool:
        """Whether too much of so many seconds was lost. Stolen time is only known to a tick."""
        waited, stolen = (now - then for now, then in zip(_lost(), self._start, strict=True))
        return is_watched() and waited + max(stolen - _TICK, 0) > _MOST_LOST * seconds + 2e-4


def is_watched() -> bool:
    return os.environ.get("TUNEBOOK_ASSUME_QUIET") != "1"


def _lost() -> tuple[float, float]:
    """The seconds that our threads have waited in a run queue, and those stolen from a core."""
    waited = stolen = 0.0
    with contextlib.suppress(OSError, IndexError):  # A sandbox may lack these files.
        with open("/proc/stat") as file:
            stolen = int(file.readline().split()[8]) * _TICK / (os.cpu_count() or 1)
        for thread in os.listdir("/proc/self/task"):
            waited += int(Path("/proc/self/task", thread, "schedstat").read_bytes().split()[1])
    return waited * 1e-9, stolen
