"""The pool of processes that compile: a search's candidates, or a model's kernels."""

from __future__ import annotations

import contextlib
import math
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from multiprocessing.connection import wait
from typing import Any, NamedTuple, TypeVar

from registry.target import Target
from tuner.measure.workers.channel import Failure, Message
from tuner.measure.workers.process import Worker

_J = TypeVar("_J")

MAX_COMPILERS = 16  # More would only take memory.
KEPT_RESULTS = 512
_POLL_SECONDS = 0.01  # How soon a job that another thread adds is noticed


class Job(NamedTuple):
    """The arguments of `Compiler.compile`."""

    workload: str
    point: str
    trace: str


class WorkerPool:
    """`role` is the method of `Compiler` that its workers run, for at most `timeout` a job."""

    def __init__(
        self, module: str, role: str, target: Target, count: int, timeout: float = math.inf
    ) -> None:
        self.workers = [Worker(module, role, target) for _ in range(min(count, MAX_COMPILERS))]
        self._role, self._timeout = role, timeout
        self._kept: OrderedDict[Job, Message] = OrderedDict()

    def compile(
        self, jobs: Sequence[Job], *, start_by: float, finish_by: float
    ) -> dict[Job, Message | Failure]:
        """Run a batch of candidates. The latest results are remembered."""
        results: dict[Job, Message | Failure] = {x: self._kept[x] for x in jobs if x in self._kept}
        waiting = deque(job for job in dict.fromkeys(jobs) if job not in results)
        results.update(self.run(waiting, Job._asdict, start_by, finish_by))
        for job, result in results.items():
            if not isinstance(result, Failure):  # It may not happen again.
                self._kept[job] = result
                self._kept.move_to_end(job)
        while len(self._kept) > KEPT_RESULTS:
            self._kept.popitem(last=False)
        return results

    def run(
        self,
        waiting: deque[_J],
        arguments: Callable[[_J], Mapping[str, Any]],
        start_by: float = math.inf,
        finish_by: float = math.inf,
        expects_more: Callable[[], bool] = lambda: False,
    ) -> Iterator[tuple[_J, Message | Failure]]:
        """Take jobs in order, and yield each with its result. Each worker gets one however late it
        is for `start_by`. While `expects_more`, another thread may add jobs or take some."""
        idle = self.workers[: None if expects_more() else len(waiting)]
        for worker in idle:
            worker.start()
        busy: dict[Worker, tuple[_J, float]] = {}
        is_first = True
        try:
            while time.monotonic() < finish_by:
                while idle and waiting and (is_first or time.monotonic() < start_by):
                    idle[-1].wait_until_ready()
                    if (job := next_job(waiting)) is None:
                        break
                    try:
                        idle[-1].ask(self._role, **arguments(job))
                        busy[idle.pop()] = job, time.monotonic() + self._timeout
                    except Failure as failure:
                        yield job, failure
                is_first, is_open = False, expects_more()
                if not busy and not is_open:
                    return
                patience = _POLL_SECONDS if is_open and idle else 3600
                until = min(finish_by, time.monotonic() + patience)
                for worker, result in self._collect(busy, until):
                    idle.append(worker)
                    yield busy.pop(worker)[0], result
        finally:
            for worker in busy:  # Nothing may be running while kernels are timed.
                worker.stop()

    def _collect(
        self, busy: Mapping[Worker, tuple[object, float]], until: float
    ) -> Iterator[tuple[Worker, Message | Failure]]:
        """Wait until some worker has answered or is overdue."""
        dues: dict[Any, float] = {worker: due for worker, (_, due) in busy.items()}
        ready = wait(list(dues), min([until, *dues.values()]) - time.monotonic())
        for worker, due in dues.items():
            if worker in ready:
                try:
                    yield worker, worker.answer(None)
                except Failure as failure:
                    yield worker, Failure(failure.status, f"compiling: {failure.error}")
            elif time.monotonic() >= due:
                worker.stop()
                yield worker, Failure("timeout", f"compiling: stopped after {self._timeout:.3g} s")


def next_job(waiting: deque[_J]) -> _J | None:
    """Safe while another thread takes jobs too."""
    with contextlib.suppress(IndexError):
        return waiting.popleft()
    return None
