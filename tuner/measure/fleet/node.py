"""What runs on each machine of a fleet: a `Measurer` behind calls that take and give plain data."""

from __future__ import annotations

import dataclasses
import functools
import json
import os
import socket
import time
from collections.abc import Iterator, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any, TypeAlias

import llvmlite

from registry.errors import TargetError
from registry.schedule import Schedule, replay
from registry.target import Target
from registry.workload import Workload
from registry.workload.sampled import defined, definition
from tuner.backends.choice import backend_for
from tuner.measure.measurer import Measurement, Measurer
from tuner.runtime import cache

# The fields of a `Measurement` after its schedule, which the driver already has.
Outcome: TypeAlias = tuple[str, str | None, float | None, float | None, bool]


def versions() -> dict[str, str]:
    """What must be the same on the driver and on a node, for their times to mean the same."""
    try:
        release = metadata.version("tunebook")
    except metadata.PackageNotFoundError:
        release = "unknown"
    return {
        "tunebook": release,
        "compiler": backend_for(Target.host()).compiler,
        "llvmlite": llvmlite.__version__,
        "source digest": cache.key()[:12],  # A checkout keeps its version while it is edited.
    }


def kernel_id() -> str:
    """The same for all processes, even in containers, whose cores are numbered alike."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return socket.gethostname()


class Node:
    """Calls come one at a time, in the order sent. A `deadline` is on this machine's clock."""

    def __init__(self) -> None:
        self._measurers: dict[str, Measurer] = {}
        self._batch: Iterator[Measurement] = iter(())

    def describe(self, wanted: Sequence[str], cores: int) -> dict[str, Any]:
        """Every release must keep these arguments and `versions`, to be told from the others."""
        threads = min(cores, Target.host().threads)
        own = {text: self.target_for(text, threads) for text in wanted}
        return {
            "versions": versions(),
            "targets": {text: str(target) for text, target in own.items() if target},
            "host": str(dataclasses.replace(Target.host(), threads=threads)),
            "kernel": kernel_id(),
            "cores": sorted(os.sched_getaffinity(0)),
            "threads": threads,
            "clock": time.monotonic(),
        }

    def target_for(self, text: str, threads: int) -> Target | None:
        """What `text` means here, unless it names another machine."""
        try:
            target = Target.parse(text)
            local = target.is_local
        except TargetError:
            return None
        if target.threads and "threads=" not in text:
            target = dataclasses.replace(target, threads=threads)
        return target if local and target.threads <= threads else None

    def measurer(self, target: str, timeout: float | None) -> Measurer:
        if target not in self._measurers:
            self._measurers[target] = Measurer(target, timeout=timeout)
        return self._measurers[target]

    def begin(self, request: dict[str, Any]) -> Outcome | None:
        """Start a batch and make its first trial. Each `proceed` makes the next."""
        self._batch = iter(())
        incumbent, *schedules = _schedules(request)
        self._batch = self.measurer(request["target"], request["timeout"]).measure(
            schedules, incumbent=incumbent, **request["options"]
        )
        return self.proceed()

    def proceed(self) -> Outcome | None:
        """None once the deadline has passed."""
        measurement = next(self._batch, None)
        return None if measurement is None else _outcome(measurement)

    def race(self, request: dict[str, Any]) -> list[Outcome]:
        measurer = self.measurer(request["target"], request["timeout"])
        return [_outcome(m) for m in measurer.race(_schedules(request), **request["options"])]


def request_for(
    schedules: Sequence[Schedule | None], timeout: float | None, **options: Any
) -> dict[str, Any]:
    """The argument of `race`, or of `begin` if the incumbent or None comes first."""
    last = schedules[-1]
    assert last is not None
    return {
        "workload": json.dumps(definition(last.workload)),
        "target": str(last.target),
        "traces": json.dumps([None if s is None else s.trace for s in schedules]),
        "timeout": timeout,
        "options": options,
    }


@functools.lru_cache(maxsize=8)
def _parse(text: str) -> Workload:
    return defined(*json.loads(text))


def _schedules(request: dict[str, Any]) -> list[Any]:
    workload, traces = _parse(request["workload"]), json.loads(request["traces"])
    return [None if t is None else replay(workload, request["target"], t) for t in traces]


def _outcome(result: Measurement) -> Outcome:
    return result.status, result.error, result.seconds, result.ratio, result.disturbed
