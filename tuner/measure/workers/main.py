"""The main program of a worker process, which either compiles candidates or runs them."""

from __future__ import annotations

import contextlib
import gc
import os
import resource
import signal
import sys
import threading
import time
from multiprocessing.connection import Connection
from pathlib import Path

from registry.errors import TunebookError
from registry.target import Target
from tuner.backends.choice import backend_for
from tuner.backends.protocol import Misbehaved
from tuner.measure.workers.channel import Failure, Message, receive, send


def main() -> None:
    role, target, descriptor = sys.argv[1:]
    threading.Thread(target=_end_with, args=(os.getppid(),), daemon=True).start()
    # Job schedulers send it to every process. Dying of it would be blamed on the kernel in hand.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(OSError):  # When memory runs out, lose a trial and not the driver.
        Path("/proc/self/oom_score_adj").write_text("1000")
    service = _service(role, Target.parse(target))
    gc.freeze()
    gc.set_threshold(50_000)  # Lowering makes many objects, and few cycles.
    with Connection(int(descriptor)) as connection, contextlib.suppress(EOFError, OSError):
        send(connection, Message({}))
        while True:
            send(connection, _reply(service, receive(connection)))


def _service(role: str, target: Target) -> object:
    """Each role imports only what it needs, to start sooner."""
    if role != "build":  # Its kernels are cached and served, so they are built as usual.
        backend_for(target).become_worker()
    if role in ("build", "compile"):
        from tuner.measure.workers.compiler import Compiler

        return Compiler(target)
    from tuner.measure.workers.timing_service import TimingService

    return TimingService(target)


def _reply(service: object, message: Message) -> Message:
    handler = getattr(service, message.fields.pop("request"))
    try:
        reply: Message = handler(*message.blocks, **message.fields)
        return reply
    except Failure as failure:
        status, text = failure.status, failure.error
    except Misbehaved as error:
        status, text = "wrong", str(error)
    except (MemoryError, OSError) as error:  # OSError: out of files, pages or disk
        status, text = "memory", str(error) or "out of memory"
    except TunebookError as error:
        if getattr(error, "sticky", False):  # Only a new process can use the GPU again.
            print(str(error).partition(". ")[0], file=sys.stderr, flush=True)
            os._exit(1)
        status, text = "error", str(error)
    except Exception as error:
        status, text = "error", f"{type(error).__name__}: {error}"
    return Message({"failure": [status, text]})


def _end_with(parent: int) -> None:
    """Kernels and LLVM run without the GIL, so this works while either hangs.

    The system's parent-death signal would not do: it comes when the starting thread ends.
    """
    while os.getppid() == parent:
        time.sleep(0.25)
    os._exit(1)


if __name__ == "__main__":
    main()
