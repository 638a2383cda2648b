"""Builds a model's kernels on every core. What a helper fails at is done in this process."""

from __future__ import annotations

import contextlib
import json
import queue
import threading
from collections import deque
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, Self

from registry.errors import TuningError
from registry.schedule import Schedule
from registry.target import Target, host
from tuner.kernel.code import compiled, key_for
from tuner.lower.ir import Within
from tuner.measure.workers.channel import Message
from tuner.measure.workers.pool import WorkerPool, next_job
from tuner.runtime import cache
from tuner.runtime.encoding import code_from_bytes, code_to_bytes, encoded
from tuner.runtime.program import Code

_TASKS_A_PROCESS = 2  # With fewer, the work is done before a helper has started.


class _Job(NamedTuple):
    key: str
    schedule: Schedule
    constants: list[str]
    within: Within

    def arguments(self) -> dict[str, Any]:
        """Those of `Compiler.build`."""
        return {
            "workload": self.schedule.workload.to_json(),
            "trace": json.dumps(self.schedule.trace),
            "constants": self.constants,
            "within": encoded(self.within),
        }


class Compilers:
    """Helper processes start at the first kernel that the cache lacks, of `tasks` in all."""

    def __init__(self, target: Target, tasks: int) -> None:
        self._target, self._tasks = target, tasks
        self._kernels: list[list[str]] = []
        self._jobs: dict[str, _Job] = {}
        self._built: dict[str, bytes] = {}
        self._waiting = deque[_Job]()
        self._answered = queue.SimpleQueue[bool]()  # True for each job; False if no more will come
        self._helpers: tuple[WorkerPool, threading.Thread] | None = None
        self._unanswered, self._is_open = 0, True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._is_open = False
        if self._helpers:
            pool, thread = self._helpers
            for worker in pool.workers:
                worker.interrupt()
            thread.join()
            for worker in pool.workers:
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
            self._waiting.append(self._jobs[key])
            self._unanswered += 1

    def results(self) -> list[list[Code]]:
        """The code of each kernel's variants, in the order in which they were submitted."""
        while job := next_job(self._waiting):
            self._build(job)
            self._unanswered -= 1
        while self._unanswered and self._answered.get():
            self._unanswered -= 1
        self._unanswered = 0
        for job in self._jobs.values():
            if job.key not in self._built:
                self._build(job)
        codes = {key: code_from_bytes(data) for key, data in self._built.items()}
        return [[codes[key] for key in keys] for keys in self._kernels]

    def _build(self, job: _Job) -> None:
        code = compiled(job.schedule, job.constants, job.within)
        self._built[job.key] = cache.store(job.key, code_to_bytes(code))

    def _start(self, most: int) -> None:
        if (count := min(most, host.threads() - 1)) > 0:
            pool = WorkerPool("tuner.measure.workers.main", "build", self._target, count)
            self._helpers = pool, threading.Thread(target=self._feed, args=(pool,), daemon=True)
            self._helpers[1].start()

    def _feed(self, pool: WorkerPool) -> None:
        answers = pool.run(self._waiting, _Job.arguments, expects_more=lambda: self._is_open)
        with contextlib.ExitStack() as stack, contextlib.suppress(TuningError):
            stack.callback(self._answered.put, False)
            for job, result in answers:
                if isinstance(result, Message):
                    self._built[job.key] = cache.store(job.key, bytes(result.blocks[0]))
                self._answered.put(True)
