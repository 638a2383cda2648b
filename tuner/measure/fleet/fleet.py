"""Shares a cluster's machines among the driver's threads, as machines come and go.

Each thread of the driver has its own machines, so that a workload's reference result is computed
once. Nothing is queued here: a machine that two threads share answers them in the order asked.

A round's machines wait while its next is proposed, so a fleet is best used on many workloads. The
driver works on one core, and can feed as many machines as a machine's time for a trial is longer
than its own. For a CPU other than its own it assumes common cache sizes, so the default that a gain
is quoted against may differ from the one that the node would pick.
"""

from __future__ import annotations

import functools
import math
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from typing import Any

from registry.errors import TuningError
from registry.target import Target
from tuner.measure.fleet.cooperative import CooperativeThreads
from tuner.measure.fleet.machine import Link, Machine, MachineLost, admit, introduce

START_SECONDS = 60.0  # How long to wait for a target's first machine.
PATIENCE_SECONDS = 60.0  # How long to wait for another, once its last is lost.
STRAGGLER_SECONDS = 10.0  # How long to wait for the others, once one machine has answered.
LATE_SECONDS = 3.0  # How long after a deadline an answer is waited for.
_SECONDS_BETWEEN_LOOKS = 5.0


class Fleet:
    """`discover` gives links to the machines that have appeared since it was last called."""

    def __init__(
        self,
        discover: Callable[[], Iterable[Link]],
        wanted: Sequence[str],
        timeout: float | None = None,
    ) -> None:
        self.machines: list[Machine] = []
        self._threads, self.timeout = CooperativeThreads(), timeout
        self._discover, self._wanted = discover, list(wanted)
        self._starting: dict[Link, Future[tuple[dict[str, Any], float]]] = {}
        self._running: dict[int, Target] = {}
        self._own = threading.local()
        self._looked = -math.inf
        self._last_loss: dict[Target, float] = {}
        self._wait_for_machines()

    def targets(self, wanted: str) -> list[Target]:
        """Each kind of machine that fits the text."""
        return sorted({m.targets[wanted] for m in self.machines if wanted in m.targets}, key=str)

    def of_kind(self, target: Target) -> list[Machine]:
        return [machine for machine in self.machines if target in machine.targets.values()]

    def share(self, target: Target) -> int:
        """How many machines each of the target's threads may have."""
        threads = sum(its == target for its in self._running.values())
        return math.ceil(len(self.of_kind(target)) / threads)

    def run(self, jobs: Sequence[tuple[Target, Callable[[], None]]]) -> None:
        """Run each job in a thread, with an even share of its target's machines."""
        self._running = {thread: target for thread, (target, _) in enumerate(jobs)}
        for target in set(self._running.values()):
            threads = [thread for thread, its in self._running.items() if its == target]
            machines = sorted(self.of_kind(target), key=lambda machine: len(machine.users))
            for n in range(max(len(threads), len(machines)) if machines else 0):
                machines[n % len(machines)].users.add(threads[n % len(threads)])
        self._threads.run(
            [functools.partial(self._work, n, job) for n, (_, job) in enumerate(jobs)]
        )

    def machines_for_thread(self, target: Target, deadline: float | None = None) -> list[Machine]:
        """The calling thread's machines. There are none only if the deadline has passed."""
        self._threads.check()
        self._admit_new()
        while not (machines := self.of_kind(target)):
            if deadline is not None and time.monotonic() >= deadline:
                return []
            if time.monotonic() >= self._last_loss[target] + PATIENCE_SECONDS:
                raise TuningError(
                    f"every machine of kind '{target}' was lost: add one to the cluster, and the "
                    "same command resumes"
                )
            self._threads.wait(None, 0.1)
            self._admit_new()
        thread, fair = self._own.number, self.share(target)
        for spare in [machine for machine in machines if not machine.users]:
            for machine in machines:
                if len(machine.users) > 1:
                    machine.users.discard(thread)
            if sum(thread in machine.users for machine in machines) < fair:
                spare.users.add(thread)
        if not any(thread in machine.users for machine in machines):
            min(machines, key=lambda machine: len(machine.users)).users.add(thread)
        return [machine for machine in machines if thread in machine.users]

    def answer(self, machine: Machine, future: Future[Any], deadline: float | None) -> Any:
        """The result, or None if it is too late. Raises `MachineLost`."""
        late = None if deadline is None else max(deadline + LATE_SECONDS - time.monotonic(), 0)
        self._threads.wait(future, late)
        try:
            return future.result() if future.done() else None
        except MachineLost as loss:
            if machine in self.machines:
                self.machines.remove(machine)
                self._last_loss |= dict.fromkeys(machine.targets.values(), time.monotonic())
                _warn(f"lost {machine.link.name}: {loss}. Its trials in flight are made again.")
            raise

    def _work(self, thread: int, job: Callable[[], None]) -> None:
        self._own.number = thread
        job()
        del self._running[thread]
        for machine in self.machines:
            machine.users.discard(thread)

    def _wait_for_machines(self) -> None:
        """Wait until there is a machine for each wanted target, and a little for the rest."""
        started, found, seen = time.monotonic(), math.inf, set()
        while True:
            seen |= {machine.facts["host"] for machine in self._admit_new(strict=True)}
            missing = [text for text in self._wanted if not self.targets(text)]
            now = time.monotonic()
            found = math.inf if missing else min(found, now)
            if not self._starting or now >= min(started + START_SECONDS, found + STRAGGLER_SECONDS):
                break
            time.sleep(0.02)
        waiting = ", ".join(link.name for link in self._starting)
        if missing:
            raise TuningError(
                f"no free machine in the cluster fits the target {missing[0]!r}."
                + (f" It has: {'; '.join(sorted(seen))}." if seen else "")
                + (f" Other jobs seem to hold cores or GPUs of {waiting}." if waiting else "")
                + ("" if seen or waiting else " No node offers such a processor to Ray.")
            )
        if waiting:
            _warn(f"starting without {waiting}: a machine is used once it is wholly free")
        self._warn_of_shared_cores()

    def _admit_new(self, strict: bool = False) -> list[Machine]:
        """Take in machines that have started. Unless `strict`, an unfit one is only left out."""
        if time.monotonic() >= self._looked + _SECONDS_BETWEEN_LOOKS:
            self._looked = time.monotonic()
            self._starting |= {link: introduce(link, self._wanted) for link in self._discover()}
        found = []
        for link in [link for link, future in self._starting.items() if future.done()]:
            try:
                found.append(admit(link, self._starting.pop(link)))
            except MachineLost as loss:
                _warn(f"lost {link.name} as it started: {loss}")
            except TuningError as error:
                if strict:
                    raise
                _warn(str(error))
                link.end()
        for machine in found:
            if machine.targets:
                self.machines.append(machine)
            else:
                machine.link.end()  # Other jobs may have it.
        return found

    def _warn_of_shared_cores(self) -> None:
        for machine in self.machines:
            facts = machine.facts
            cores = set(facts["cores"])
            sharers = [
                other
                for other in self.machines
                if other.facts["kernel"] == facts["kernel"] and cores & set(other.facts["cores"])
            ]
            if sum(other.facts["threads"] for other in sharers) > len(cores) and sharers[1:]:
                names = " and ".join(other.link.name for other in sharers)
                _warn(f"{names} share cores, and disturb each other's times: see taskset(1)")
                return


def _warn(text: str) -> None:
    warnings.warn(text, stacklevel=2)
