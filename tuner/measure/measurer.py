"""Checks and times schedules in worker processes, so that a bad one costs only its own trial."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import json
import math
import numbers
import time
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from registry.errors import ArgumentError
from registry.schedule import Schedule
from registry.target import Target
from registry.workload.scalar.dtypes import is_float
from tuner.backends.cuda import device, nvrtc
from tuner.measure.workers.channel import Failure
from tuner.measure.workers.pool import Job, WorkerPool
from tuner.measure.workers.process import Worker
from tuner.measure.workers.runner import Entrant, Inputs, OutOfTime, Runner, Subject
from tuner.measure.workers.timing import Timing
from tuner.reference.compare import tolerance_for
from tuner.reference.samples import Probe
from tuner.runtime import jit

COMPILE_SECONDS = 20.0
GRACE_SECONDS = 0.5  # How long after a deadline the work in hand may go on.
BATCH_FOR_EACH_COMPILER = 16
_MOST_PROBED = 4096


@dataclass(frozen=True)
class Measurement:
    """`status` is "ok", "wrong", "timeout", "crash", "memory" or "error". Only "ok" has times."""

    schedule: Schedule
    status: str = "ok"
    error: str | None = None
    seconds: float | None = None
    ratio: float | None = None


class Measurer:
    """Owns the workers, which start when first needed. It serves one thread at a time.

    `timeout` is the seconds that one call of a candidate may take; by default it follows from the
    incumbent's time. Each `deadline` is a value of `time.monotonic()`. `inputs` are sample arrays,
    in order or by name; those not given are made up.
    """

    worker_module = "tuner.measure.workers.main"

    def __init__(
        self,
        target: Target | str = "cpu",
        *,
        timeout: float | None = None,
        compile_timeout: float = COMPILE_SECONDS,
    ) -> None:
        self.target = Target.parse(target)
        require_measurable(self.target)
        self._timeout = checked_number(timeout, "timeout")
        checked_number(compile_timeout, "compile_timeout")
        self._compilers = WorkerPool(self.worker_module, compile_timeout)
        self._runner = Runner(self.worker_module, str(self.target))
        self._probed: set[tuple[str, str]] = set()  # The keys of subjects and of those that passed.
        self._workers = [self._runner.worker, *self._compilers.workers]
        weakref.finalize(self, _stop, self._workers)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def start(self) -> None:
        """Launch the workers now, so that they start up while the caller does something else."""
        self._runner.start()
        for worker in self._compilers.workers:
            worker.start()

    def close(self) -> None:
        _stop(self._workers)

    def measure(
        self,
        schedules: Iterable[Schedule],
        *,
        incumbent: Schedule | None = None,
        inputs: Inputs | None = None,
        tolerance: float | None = None,
        deadline: float | None = None,
    ) -> Iterator[Measurement]:
        """Yield a measurement for each schedule, in order, until the deadline.

        `ratio` is a schedule's time over the incumbent's, measured beside it. It is None without
        an incumbent, or if that fails. A clear loser is timed only briefly.
        """
        waiting = list(schedules)
        if not waiting:
            return
        subject = self._subject(waiting, incumbent, inputs)
        end = math.inf if deadline is None else deadline
        rivals = [] if incumbent is None else [incumbent]
        size = BATCH_FOR_EACH_COMPILER * len(self._compilers.workers)
        with contextlib.suppress(OutOfTime):
            while waiting and time.monotonic() < end:
                entrants = self._compile(subject, [*rivals, *waiting[:size]], tolerance, end)
                rival = entrants[0] if rivals and entrants else None
                for entrant in entrants[len(rivals) :]:
                    if time.monotonic() >= end:
                        return
                    self._runner.deadline = end + GRACE_SECONDS
                    if rival and self._enter(subject, rival, keep=[]):
                        rival, rivals = None, []
                    outcome = self._trial(subject, entrant, rival)
                    if _may_be_chance(outcome) and not isinstance(entrant.compiled, Failure):
                        if rival and self._enter(subject, rival, keep=[]):
                            rival, rivals = None, []
                        outcome = self._trial(subject, entrant, rival)
                    yield _measurement(waiting.pop(0), outcome)

    def race(
        self,
        schedules: Iterable[Schedule],
        *,
        inputs: Inputs | None = None,
        tolerance: float | None = None,
        deadline: float | None = None,
    ) -> list[Measurement]:
        """Time the schedules together, in alternating rounds: a measurement for each, in order.

        Ratios are to the first that works. If the deadline comes first, the list is empty.
        """
        field = list(schedules)
        if not field:
            return []
        subject = self._subject(field, None, inputs)
        end = math.inf if deadline is None else deadline
        entrants = self._compile(subject, field, tolerance, end, all_or_none=True)
        self._runner.deadline = end + GRACE_SECONDS
        try:
            outcomes = self._heat(subject, list({e.key: e for e in entrants}.values()))
        except OutOfTime:
            return []
        return [_measurement(s, outcomes[e.key]) for s, e in zip(field, entrants, strict=False)]

    def _subject(
        self, schedules: Sequence[Schedule], incumbent: Schedule | None, inputs: Inputs | None
    ) -> Subject:
        workload = schedules[0].workload
        for schedule in (*schedules, incumbent or schedules[0]):
            if schedule.workload.hash != workload.hash:
                raise ArgumentError(
                    f"schedules measured together must be of one workload, but these are of "
                    f"{workload.name!r} and {schedule.workload.name!r}: measure them apart"
                )
        for schedule in schedules:
            if schedule.target != self.target:
                raise ArgumentError(
                    f"a schedule for '{schedule.target}' cannot be measured as '{self.target}': "
                    "replay its trace on that target first"
                )
        return Subject.of(workload, inputs)

    def _compile(
        self,
        subject: Subject,
        schedules: Sequence[Schedule],
        tolerance: float | None,
        end: float,
        all_or_none: bool = False,
    ) -> list[Entrant]:
        """The first so many schedules: half of the time that is left is kept for timing them."""
        tolerance = checked_number(tolerance, "tolerance", zero=True)
        self._runner.start()
        jobs = [Job(subject.definition, str(self.target), json.dumps(s.trace)) for s in schedules]
        start_by = end if all_or_none else (time.monotonic() + end) / 2
        results = self._compilers.compile(jobs, start_by=start_by, finish_by=end)
        if again := [job for job, result in results.items() if _may_be_chance(result)]:
            results = {job: result for job, result in results.items() if job not in again}
            results |= self._compilers.compile(again, start_by=end, finish_by=end)
        usual = tolerance_for(subject.workload)
        entrants: list[Entrant] = []
        for schedule, job in zip(schedules, jobs, strict=True):
            if job not in results:
                return [] if all_or_none else entrants
            slack = (schedule.tolerance or 0) if tolerance is None else tolerance
            allowed = max(usual, slack) if tolerance is None else tolerance
            key = hashlib.sha256(f"{job.trace} {allowed} {slack}".encode()).hexdigest()
            entrants.append(Entrant(key, results[job], allowed, _probes(subject, schedule), slack))
        return entrants

    def _enter(
        self, subject: Subject, entrant: Entrant, keep: list[Entrant], rival: Entrant | None = None
    ) -> Failure | None:
        """Load and check an entrant. The time that it is allowed follows from the rival's."""
        self._runner.open(subject)
        known = self._runner.seconds(rival) if rival else None
        # Without a rival, allow for scalar code that misses the cache at every step.
        default = 10 + subject.workload.flops / 5e7 if known is None else 1 + 30 * known
        try:
            self._runner.load(entrant, self._timeout or default, keep)
        except Failure as failure:
            return failure
        return None

    def _trial(self, subject: Subject, entrant: Entrant, rival: Entrant | None) -> Timing | Failure:
        if failure := self._enter(subject, entrant, [rival] if rival else [], rival):
            return failure
        try:
            timing = self._runner.challenge(entrant, rival)
            if timing.ratio is None or timing.ratio < 1:
                self._runner.check(entrant)
                return self._probe(subject, entrant) or timing
        except Failure as failure:
            return failure
        return timing

    def _probe(self, subject: Subject, entrant: Entrant) -> Failure | None:
        """Check it on the data that shows a loss of precision. This unloads every entrant."""
        if (subject.key, entrant.key) in self._probed:
            return None
        for probe in entrant.probes:
            lenient = dataclasses.replace(entrant, tolerance=entrant.slack)
            if failure := self._enter(subject.probed_with(probe), lenient, keep=[]):
                return Failure(failure.status, f"on {probe} data, {failure.error}")
        if len(self._probed) >= _MOST_PROBED:
            self._probed.clear()
        self._probed.add((subject.key, entrant.key))
        return None

    def _heat(self, subject: Subject, entrants: list[Entrant]) -> dict[str, Timing | Failure]:
        """Race distinct entrants. Each pass ends the race, or finds or suspects one that fails."""
        failures: dict[str, Failure] = {}
        suspects: set[str] = set()
        while field := [entrant for entrant in entrants if entrant.key not in failures]:
            found = self._line_up(subject, field) or self._checked_race(subject, field)
            if isinstance(found, list):
                return {**failures, **{e.key: t for e, t in zip(field, found, strict=True)}}
            failures |= {k: f for k, f in found.items() if k in suspects or not _may_be_chance(f)}
            suspects |= found.keys()
        return dict(failures)

    def _checked_race(
        self, subject: Subject, field: list[Entrant]
    ) -> list[Timing] | dict[str, Failure]:
        """Everyone's time, or else who is to blame."""
        try:
            timings = self._runner.race(field)
        except Failure as failure:
            if len(field) == 1:
                return {field[0].key: failure}
            alone = (self._line_up(subject, [e]) or self._checked_race(subject, [e]) for e in field)
            culprits = {k: f for each in alone if isinstance(each, dict) for k, f in each.items()}
            nobody = Failure("timeout", f"the race broke off, though each runs alone: {failure}")
            return culprits or {entrant.key: nobody for entrant in field}
        for entrant in field:
            try:
                self._runner.check(entrant)
            except Failure as failure:
                return {entrant.key: failure}
        return {e.key: own for e in field if (own := self._probe(subject, e))} or timings

    def _line_up(self, subject: Subject, field: list[Entrant]) -> dict[str, Failure]:
        for entrant in field:
            if failure := self._enter(subject, entrant, field):
                return {entrant.key: failure}
        return {}


def _may_be_chance(outcome: object) -> bool:
    """A worker can die for reasons of its own, so only what happens twice is held against code."""
    return isinstance(outcome, Failure) and outcome.status in ("crash", "error")


def _probes(subject: Subject, schedule: Schedule) -> tuple[Probe, ...]:
    """The user's inputs may meet conditions that ours would not. And a rewrite that mixes elements
    is known to spread an outlier's error."""
    if subject.given or not any(is_float(tensor.dtype) for tensor in subject.workload.inputs):
        return ()
    return ("realistic", "badly scaled") if schedule.is_strict else ("realistic",)


def require_measurable(target: Target) -> None:
    """Raise a TargetError unless this machine can compile and time `target`'s kernels."""
    if target.kind == "cuda":
        device.require_measurable(target)
        nvrtc.library(target.arch)
    else:
        jit.require_runnable(target)


def checked_number(value: float | None, name: str, *, zero: bool = False) -> float | None:
    if value is None:
        return None
    real = isinstance(value, numbers.Real | float | int) and not isinstance(value, bool)
    if not real or not (0 < value < 1e9 or (zero and value == 0)):
        raise ArgumentError(f"{name} must be a finite, positive number, not {value!r}")
    return float(value)


def _measurement(schedule: Schedule, outcome: Timing | Failure) -> Measurement:
    if isinstance(outcome, Failure):
        return Measurement(schedule, outcome.status, outcome.error)
    return Measurement(schedule, seconds=outcome.seconds, ratio=outcome.ratio)


def _stop(workers: Sequence[Worker]) -> None:
    for worker in workers:
        worker.stop()
