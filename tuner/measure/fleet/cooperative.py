"""Threads that take turns: one runs at a time, and gives way only while it waits for a machine.

So the search needs no locks of its own, and yet many machines work at once.
"""

from __future__ import annotations

import contextlib
import contextvars
import threading
import time
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import Any


class _Stopped(BaseException):
    """Unwinds a thread. It is no `Exception`, which would be taken for the failure of its task."""


class CooperativeThreads:
    def __init__(self) -> None:
        self._turn = threading.Lock()
        self._stop: futures.Future[BaseException | None] = futures.Future()

    def run(self, jobs: Sequence[Callable[[], None]]) -> None:
        """Give each job a thread. An error in one, or a signal, stops all at their next `wait`."""
        threads = [
            threading.Thread(
                target=contextvars.copy_context().run, args=(self._job, job), daemon=True
            )
            for job in jobs
        ]
        try:
            for thread in threads:
                thread.start()
            _join(threads)
        finally:
            self._halt(None)
            _join(threads)
        if error := self._stop.result():
            raise error

    def wait(self, future: futures.Future[Any] | None, seconds: float | None) -> None:
        """Let other threads run until the future is done, or the seconds have passed."""
        if future is None or not future.done():
            self._turn.release()
            try:
                awaited = [self._stop] if future is None else [self._stop, future]
                futures.wait(awaited, seconds, futures.FIRST_COMPLETED)
            finally:
                self._turn.acquire()
        # An answer that has come is still handed over, so that its trial is stored.
        if future is None or not future.done():
            self.check()

    def check(self) -> None:
        if self._stop.done():
            raise _Stopped

    def _job(self, job: Callable[[], None]) -> None:
        with self._turn:
            try:
                self.check()
                job()
            except BaseException as error:
                self._halt(error)

    def _halt(self, error: BaseException | None) -> None:
        with contextlib.suppress(futures.InvalidStateError):  # The first cause stands.
            self._stop.set_result(error)


def _join(threads: Sequence[threading.Thread]) -> None:
    """`Thread.join` would not do: once a signal has interrupted it, it returns at once."""
    for thread in threads:
        while thread.is_alive():
            time.sleep(0.02)
