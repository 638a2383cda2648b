"""The driver's handle on one worker process, which is started again whenever it is lost."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

from registry.errors import TuningError
from registry.target import Target
from tuner.measure.workers.channel import Block, Failure, Message, receive, send

START_SECONDS = 120.0

# Idle threads of these libraries spin, and would be timed along with the kernel.
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
_LOG_TAIL_BYTES = 1000


class Worker:
    """Runs `python -m module role target`, and asks it one thing at a time."""

    def __init__(self, module: str, role: str, target: Target) -> None:
        self._command = [sys.executable, "-P", "-m", module, role, str(target)]
        self._process: subprocess.Popen[bytes] | None = None
        self._ready = self._interrupted = False

    @property
    def running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def start(self) -> None:
        """Launch the process unless it is running, without waiting for it."""
        if self.running:
            return
        self.stop()
        if self._interrupted:
            raise TuningError("the worker has been dismissed")
        paths = os.pathsep.join(os.path.abspath(path) for path in sys.path)
        with contextlib.ExitStack() as resources:
            self._log = resources.enter_context(tempfile.TemporaryFile()).fileno()
            self._connection, theirs = multiprocessing.Pipe()
            resources.enter_context(self._connection)
            with theirs:
                try:
                    self._process = subprocess.Popen(
                        [*self._command, str(theirs.fileno())],
                        stdin=subprocess.DEVNULL,
                        stdout=self._log,
                        stderr=self._log,
                        pass_fds=[theirs.fileno()],
                        env={**os.environ, **_ONE_THREAD, "PYTHONPATH": paths},
                        start_new_session=True,  # Ctrl-C is for the driver to handle.
                    )
                except OSError as error:
                    raise TuningError(f"cannot start a measuring worker: {error}") from None
            self._resources = resources.pop_all()

    def stop(self) -> None:
        process, self._process, self._ready = self._process, None, False
        if process is not None:
            with self._resources:  # In a forked child these two calls find no process to end.
                process.kill()
                process.wait()

    def interrupt(self) -> None:
        """End it for good, while another thread may be waiting for its answer."""
        self._interrupted = True
        if process := self._process:
            process.kill()

    def fileno(self) -> int:
        """Readable once the answer, or the worker's death, has come."""
        return self._connection.fileno()

    def wait_until_ready(self) -> None:
        self.start()
        if not self._ready:
            try:
                self.answer(START_SECONDS)
            except Failure as failure:
                raise TuningError(f"a measuring worker did not start: {failure.error}") from None
            self._ready = True

    def ask(self, request: str, blocks: Sequence[Block] = (), /, **fields: Any) -> None:
        self.wait_until_ready()
        with self._exchange():
            send(self._connection, Message({"request": request, **fields}, blocks))

    def answer(self, timeout: float | None) -> Message:
        """The reply. Raises `Failure` if it tells of one, is late, or the worker has died."""
        with self._exchange():
            if not self._connection.poll(timeout):
                raise Failure("timeout", f"stopped after {timeout:.3g} s")
            reply = receive(self._connection)
        if "failure" in reply.fields:
            raise Failure(*reply.fields["failure"])
        return reply

    @contextlib.contextmanager
    def _exchange(self) -> Iterator[None]:
        """Whatever cuts an exchange short leaves the worker out of step, and so ends it."""
        try:
            try:
                yield
            except (EOFError, OSError):
                raise self._cause_of_death() from None
        except BaseException:
            self.stop()
            raise

    def _cause_of_death(self) -> Failure:
        assert self._process is not None
        try:
            code = self._process.wait(10)
        except subprocess.TimeoutExpired:
            return Failure("crash", "the worker closed its connection")
        start = max(0, os.fstat(self._log).st_size - _LOG_TAIL_BYTES)
        last_words = os.pread(self._log, _LOG_TAIL_BYTES, start).decode(errors="replace").strip()
        if code == -signal.SIGKILL:
            return Failure("memory", "the worker was killed, most likely for lack of memory")
        how = signal.strsignal(-code) if code < 0 else f"exit status {code}"
        exhausted = "bad_alloc" in last_words or "out of memory" in last_words
        error = f"the worker died ({how})" + (f": {last_words}" if last_words else "")
        return Failure("memory" if exhausted else "crash", error)
