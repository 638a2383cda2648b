"""Builds a model's kernels on every core. What a helper fails at is done in this process."""

from __future__ import annotations

import contextlib
import json
import queue
import threading
from collections.abc import Collection, Sequence
from typing import NamedTuple, Self

from registry.errors import TuningError
from registry.schedule import Schedule
from registry.target import Target, host
from tuner.kernel.code import compiled, key_for
from tuner.lower.ir import Within
from tuner.measure.workers.channel import Failure
from tuner.measure.workers.process import Worker
from tuner.runtime import cache
from tuner.runtime.encoding import code_from_bytes, code_to_bytes, encoded
from tuner.runtime.program import Code

_TASKS_A_PROCESS = 2  # With fewer, the work is done before a helper has started.
_MOST_HELPERS = 15


class _Job(NamedTuple):
    key: str
    schedule: Schedule
    constants: list[str]
    within: Within


class Compilers:
    """Helper processes start at the first kernel that the cache lacks, of `tasks` in all."""

    def __init__(self, target: Target, tasks: int) -> None:
        self._target, self._tasks = target, tasks
        self._kernels: list[list[str]] = []
        self._jobs: dict[str, _Job] = {}
        self._built: dict[str, bytes] = {}
        self._waiting: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._helpers: list[tuple[Worker, threading.Thread, threading.Lock]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for worker, _, _ in self._helpers:
            self._waiting.put(None)
            worker.interrupt()
        for worker, thread, _ in self._helpers:
            thread.join()
            worker.stop()

    def submit(
        self, variants: Sequence[Schedule], constants: Collection[str], within: Within
    ) -> None:
        keys = [key_for(schedule, constants, within) for schedule in variants]
        self._kernels.append(keys)
        for key, schedule in zip(keys, variants, strict=True):
            if key in self._built or key in self._jobs:
                continue
            if found := cache.find(key):
                self._built[key] = found
                continue
            if not self._jobs:
                self._start((self._tasks - len(self._kernels) + 1) // _TASKS_A_PROCESS - 1)
            self._jobs[key] = _Job(key, schedule, sorted(constants), within)
            self._waiting.put(self._jobs[key])

    def results(self) -> list[list[Code]]:
        """The code of each kernel's variants, in the order in which they were submitted."""
        with contextlib.suppress(queue.Empty):
            while job := self._waiting.get_nowait():
                self._build(job)
        for _, _, busy in self._helpers:
            with busy:
                pass
        for job in self._jobs.values():
            if job.key not in self._built:
                self._build(job)
        codes = {key: code_from_bytes(data) for key, data in self._built.items()}
        return [[codes[key] for key in keys] for keys in self._kernels]

    def _build(self, job: _Job) -> None:
        code = compiled(job.schedule, job.constants, job.within)
        self._built[job.key] = cache.store(job.key, code_to_bytes(code))

    def _start(self, most: int) -> None:
        for _ in range(min(most, host.threads() - 1, _MOST_HELPERS)):
            worker, busy = (
                Worker("tuner.measure.workers.main", "build", self._target),
                threading.Lock(),
            )
            with contextlib.suppress(TuningError):
                worker.start()
                thread = threading.Thread(target=self._feed, args=(worker, busy), daemon=True)
                self._helpers.append((worker, thread, busy))
                thread.start()

    def _feed(self, worker: Worker, busy: threading.Lock) -> None:
        with contextlib.suppress(Failure, TuningError):
            worker.wait_until_ready()
            while job := self._waiting.get():
                with busy:
                    worker.ask(
                        "build",
                        workload=job.schedule.workload.to_json(),
                        trace=json.dumps(job.schedule.trace),
                        constants=job.constants,
                        within=encoded(job.within),
                    )
                    (data,) = worker.answer(None).blocks
                    self._built[job.key] = cache.store(job.key, bytes(data))
