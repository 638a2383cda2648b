"""The main program of a worker process, which either compiles candidates or runs them."""

from __future__ import annotations

import contextlib
import gc
import os
import resource
import signal
import socket
import sys
import threading
import time
from pathlib import Path

from registry.errors import TunebookError
from tuner.measure.workers.channel import Failure, Message, receive, send


def main() -> None:
    role, descriptor = sys.argv[1:]
    threading.Thread(target=_end_with, args=(os.getppid(),), daemon=True).start()
    # Job schedulers send it to every process. Dying of it would be blamed on the kernel in hand.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(OSError):  # When memory runs out, lose a trial and not the driver.
        Path("/proc/self/oom_score_adj").write_text("1000")
    service = _service(role)
    gc.freeze()
    gc.set_threshold(50_000)  # Lowering makes many objects, and few cycles.
    with socket.socket(fileno=int(descriptor)) as connection:
        connection.setblocking(True)
        with contextlib.suppress(EOFError, ConnectionError):
            send(connection, Message({}))
            while True:
                send(connection, _reply(service, receive(connection)))


def _service(role: str) -> object:
    """Each role imports only what it needs, to start sooner."""
    if role == "compile":
        from tuner.measure.workers.compiler import Compiler

        return Compiler()
    if role == "time-cuda":
        from tuner.measure.workers.cuda import DeviceBench

        return DeviceBench()
    from tuner.measure.workers.timer import CpuBench

    return CpuBench()


def _reply(service: object, message: Message) -> Message:
    handler = getattr(service, message.fields.pop("request"))
    try:
        reply: Message = handler(*message.blocks, **message.fields)
        return reply
    except Failure as failure:
        status, text = failure.status, failure.error
    except (MemoryError, OSError) as error:  # The second is a lack of files, pages or room.
        status, text = "memory", str(error) or "out of memory"
    except TunebookError as error:
        if getattr(error, "sticky", False):  # Only a new process can use the GPU again.
            print(error.__cause__, file=sys.stderr, flush=True)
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
