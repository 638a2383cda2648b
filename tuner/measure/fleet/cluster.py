"""Joins a Ray cluster, and places an actor on each whole node or whole GPU. It never starts one."""

from __future__ import annotations

import contextlib
import logging
import os
import signal
import socket
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any
from urllib.parse import urlsplit

from registry.errors import ArgumentError, TuningError
from tuner.measure.fleet.machine import Link, MachineLost
from tuner.measure.fleet.node import Node

CONNECT_SECONDS = 5.0
_MOST_ACTORS = 4  # For one place: an actor that dies on a live node is replaced, but not for ever.


def checked_address(address: object) -> str:
    """HOST:PORT or "auto". Given anything else, `ray.init` would start a cluster of its own."""
    named = "the address of a Ray cluster"
    if address == "auto":
        named, address = "$RAY_ADDRESS", os.environ.get("RAY_ADDRESS") or "auto"
    if address != "auto" and not _is_host_and_port(address):
        raise ArgumentError(
            f"{named} must be HOST:PORT, as `ray start --head` prints it, or 'auto'; it is "
            f"{address!r}. tunebook joins a cluster from one of its nodes, and never starts one."
        )
    return str(address)


def _is_host_and_port(address: object) -> bool:
    try:
        url = urlsplit(f"//{address}")
        return bool(url.netloc == address and url.hostname and url.port and url.username is None)
    except ValueError:
        return False


@contextlib.contextmanager
def joined(address: str, *, gpus: bool) -> Iterator[Callable[[], list[Link]]]:
    """A `discover` function for a `Fleet`. The actors end with the block, or with this process."""
    address = checked_address(address)
    try:
        import ray
    except ImportError:
        raise TuningError("a fleet needs Ray: pip install 'tunebook[ray]'") from None

    with contextlib.ExitStack() as cleanup:
        if not ray.is_initialized():
            cleanup.callback(ray.shutdown)
            _connect(_resolved(address))
        elif address != "auto":
            ours = ray.get_runtime_context().gcs_address
            if _resolved(address) != _resolved(ours):
                raise TuningError(
                    f"this process has already joined the Ray cluster at {ours}, not {address}: "
                    "pass ray='auto' to use that one, or call ray.shutdown() first"
                )
        places = _Places(gpus)
        cleanup.callback(places.close)
        yield places.fill


def _resolved(address: str) -> str:
    """The HOST:PORT that `ray.init` would use. Its own reading of "auto" can start a cluster."""
    from ray._private.services import canonicalize_bootstrap_address

    try:
        found = canonicalize_bootstrap_address(address)
    except (OSError, ValueError):
        found = None
    if not found or not _is_host_and_port(found):
        raise TuningError(f"no Ray cluster was found at {address!r}: start one with `ray start`")
    return found


def _connect(address: str) -> None:
    import ray

    url = urlsplit(f"//{address}")
    handler = signal.getsignal(signal.SIGTERM)
    try:
        # Ray itself would keep trying for minutes.
        socket.create_connection((url.hostname, url.port or 0), CONNECT_SECONDS).close()
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except Exception as error:
        raise TuningError(
            f"cannot join the Ray cluster at {address}: {str(error).strip().rstrip('.')}. Check "
            "that it is running, and that this machine is one of its nodes."
        ) from None
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)  # Ray puts its own there.


class _Places:
    """A place is all the cores of a node, or one of its GPUs with an even share of the cores.

    Ray then places nothing else on those cores, but it only counts them and does not fence them.
    """

    def __init__(self, gpus: bool) -> None:
        self._gpus = gpus
        self._actors: dict[tuple[str, int], _Actor] = {}
        self._made: Counter[tuple[str, int]] = Counter()

    def fill(self) -> list[Link]:
        """New actors for the empty places. Ray starts each once its resources are free."""
        import ray

        new: list[Link] = []
        for node in ray.nodes():  # type: ignore[no-untyped-call,unused-ignore]
            resources = node["Resources"] if node["Alive"] else {}
            cores = int(resources.get("CPU", 0))
            count = int(resources.get("GPU", 0)) if self._gpus else min(cores, 1)
            for number in range(count):
                place = node["NodeID"], number
                empty = place not in self._actors or self._actors[place].lost
                if empty and self._made[place] < _MOST_ACTORS:
                    if place in self._actors:  # It may only be out of reach, and hold its cores.
                        self._actors[place].end()
                    self._made[place] += 1
                    self._actors[place] = _Actor(node, cores // count, self._gpus)
                    new.append(self._actors[place])
        return new

    def close(self) -> None:
        for actor in self._actors.values():
            actor.end()


class _Actor:
    def __init__(self, node: dict[str, Any], cores: int, gpu: bool) -> None:
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        self.name = f"node {node['NodeManagerHostname']} ({node['NodeID'][:8]})"
        self.cores, self.lost = max(cores, 1), False
        remote: Any = ray.remote(Node)
        self._handle = remote.options(
            num_cpus=cores,
            num_gpus=int(gpu),
            scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False),
        ).remote()

    def call(self, method: str, /, *arguments: Any) -> Future[Any]:
        from ray import exceptions

        answer: Future[Any] = Future()

        def translate(done: Future[Any]) -> None:
            error = done.exception()
            if error is None:
                answer.set_result(done.result())
            elif isinstance(error, exceptions.RayTaskError):
                answer.set_exception(error.cause if isinstance(error.cause, Exception) else error)
            elif getattr(error, "actor_init_failed", False):
                answer.set_exception(error)
            else:
                self.lost = True
                answer.set_exception(MachineLost(_summary(error)))

        getattr(self._handle, method).remote(*arguments).future().add_done_callback(translate)
        return answer

    def end(self) -> None:
        """Kill the actor. Its worker processes then end by themselves."""
        import ray

        ray.kill(self._handle)


def _summary(error: BaseException) -> str:
    """Ray's own message is mostly ids and general advice."""
    causes = {
        "ActorUnavailableError": "it cannot be reached",
        "OutOfMemoryError": "Ray ended its actor for lack of memory",
    }
    return causes.get(type(error).__name__, f"the node or its actor died, {type(error).__name__}")
