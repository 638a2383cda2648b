"""Compiles batches of candidates on all cores, and remembers the latest results."""

from __future__ import annotations

import time
from collections import OrderedDict, deque
from collections.abc import Sequence
from multiprocessing.connection import wait
from typing import Any, NamedTuple

from registry.target import Target
from tuner.measure.workers.channel import Failure, Message
from tuner.measure.workers.process import Worker

MAX_COMPILERS = 16  # Timing is serial, so more would only take memory.
KEPT_RESULTS = 512


class Job(NamedTuple):
    """The arguments of `Compiler.compile`."""

    workload: str
    point: str
    trace: str


class WorkerPool:
    def __init__(self, module: str, target: Target, timeout: float) -> None:
        count = min(Target.host().threads, MAX_COMPILERS)
        self.workers = [Worker(module, "compile", target) for _ in range(count)]
        self._timeout = timeout
        self._results: OrderedDict[Job, Message] = OrderedDict()

    def compile(
        self, jobs: Sequence[Job], *, start_by: float, finish_by: float
    ) -> dict[Job, Message | Failure]:
        """The results of the jobs that the two times allow, which are taken up in order."""
        results: dict[Job, Message | Failure]
        results = {job: self._results[job] for job in jobs if job in self._results}
        waiting = deque(job for job in dict.fromkeys(jobs) if job not in results)
        idle = self.workers[: len(waiting)]
        for worker in idle:
            worker.start()
        busy: dict[Worker, tuple[Job, float]] = {}
        first_round = True
        try:
            while (waiting or busy) and time.monotonic() < finish_by:
                while idle and waiting and (first_round or time.monotonic() < start_by):
                    worker, job = idle.pop(), waiting.popleft()
                    worker.wait_until_ready()
                    busy[worker] = job, time.monotonic() + self._timeout
                    try:
                        worker.ask("compile", **job._asdict())
                    except Failure as failure:
                        results[busy.pop(worker)[0]] = failure
                        idle.append(worker)
                first_round = False
                if not busy:
                    break
                for worker, result in self._collect(busy, finish_by):
                    results[busy.pop(worker)[0]] = result
                    idle.append(worker)
        finally:
            for worker in busy:  # Nothing may be running while kernels are timed.
                worker.stop()
        self._remember(results)
        return results

    def _collect(
        self, busy: dict[Worker, tuple[Job, float]], finish_by: float
    ) -> list[tuple[Worker, Message | Failure]]:
        """Wait until some worker has answered or is overdue."""
        until = min(finish_by, *(due for _, due in busy.values()))
        workers: list[Any] = list(busy)
        ready: list[Any] = wait(workers, min(until - time.monotonic(), 3600))
        done: list[tuple[Worker, Message | Failure]] = []
        for worker, (_, due) in busy.items():
            if worker in ready:
                try:
                    done.append((worker, worker.answer(self._timeout)))
                except Failure as failure:
                    done.append((worker, Failure(failure.status, f"compiling: {failure.error}")))
            elif time.monotonic() >= due:
                worker.stop()
                error = f"compiling: stopped after {self._timeout:.3g} s"
                done.append((worker, Failure("timeout", error)))
        return done

    def _remember(self, results: dict[Job, Message | Failure]) -> None:
        for job, result in results.items():
            if not isinstance(result, Failure):  # It may not happen again.
                self._results[job] = result
                self._results.move_to_end(job)
        while len(self._results) > KEPT_RESULTS:
            self._results.popitem(last=False)
