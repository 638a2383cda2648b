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

from registry.analysis.roofline import Roofline
from registry.errors import ArgumentError
from registry.schedule import Schedule
from registry.target import Target
from registry.workload.sampled import SampledWorkload
from registry.workload.scalar.dtypes import is_float
from tuner.backends.choice import backend_for
from tuner.measure.timing import Timing
from tuner.measure.workers.channel import Failure
from tuner.measure.workers.pool import Job, WorkerPool
from tuner.measure.workers.process import Worker
from tuner.measure.workers.timing_client import (
    Candidate,
    Inputs,
    OutOfTime,
    SampleData,
    TimingClient,
)
from tuner.reference.compare import tolerance_for
from tuner.reference.samples import Probe

COMPILE_SECONDS = 20.0
GRACE_SECONDS = 0.5  # How long after a deadline the work in hand may go on.
BATCH_FOR_EACH_COMPILER = 16
_MOST_PROBED = 4096


@dataclass(frozen=True)
class Measurement:
    """`status` is "ok", "wrong", "timeout", "crash", "memory" or "error". Only "ok" has times,
    and those are not to be believed if it was `disturbed`."""

    schedule: Schedule
    status: str = "ok"
    error: str | None = None
    seconds: float | None = None
    ratio: float | None = None
    disturbed: bool = False

    @property
    def timing(self) -> Timing | None:
        return Timing(self.seconds, self.ratio, disturbed=self.disturbed) if self.seconds else None


class Measurer:
    """Owns the workers, which start when first needed. It serves one thread at a time.

    `timeout` is the seconds that one call of a candidate may take; by default it follows from the
    incumbent's time. Each `deadline` is a value of `time.monotonic()`. `inputs` are sample arrays,
    in order or by name; those not given are made up. `footprint` is as a task's.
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
        backend_for(self.target).require_measurable(self.target)
        self._timeout = checked_number(timeout, "timeout")
        checked_number(compile_timeout, "compile_timeout")
        cores = Target.host().threads
        self._compilers = WorkerPool(
            self.worker_module, "compile", self.target, cores, compile_timeout
        )
        self._timing = TimingClient(self.worker_module, self.target)
        self._probed: set[tuple[str, str]] = set()  # Keys of sample data, and of what passed.
        self._workers = [self._timing.worker, *self._compilers.workers]
        weakref.finalize(self, _stop, self._workers)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def start(self) -> None:
        """Launch the workers now, so that they start up while the caller does something else."""
        self._timing.start()
        for worker in self._compilers.workers:
            worker.start()

    def close(self) -> None:
        _stop(self._workers)

    def roofline(self) -> Roofline | None:
        return self._timing.roofline()

    def measure(
        self,
        schedules: Iterable[Schedule],
        *,
        incumbent: Schedule | None = None,
        inputs: Inputs | None = None,
        tolerance: float | None = None,
        deadline: float | None = None,
        footprint: int = 0,
    ) -> Iterator[Measurement]:
        """Yield a measurement for each schedule, in order, until the deadline.

        `ratio` is a schedule's time over the incumbent's, measured beside it. It is None without
        an incumbent, or if that fails. A clear loser is timed only briefly.
        """
        waiting = list(schedules)
        if not waiting:
            return
        data = self._sample_data(waiting, incumbent, inputs)
        end = math.inf if deadline is None else deadline
        rivals = [] if incumbent is None else [incumbent]
        size = BATCH_FOR_EACH_COMPILER * len(self._compilers.workers)
        with contextlib.suppress(OutOfTime):
            while waiting and time.monotonic() < end:
                batch = [*rivals, *waiting[:size]]
                candidates = self._compile(data, batch, tolerance, end, footprint)
                rival = candidates[0] if rivals and candidates else None
                for candidate in candidates[len(rivals) :]:
                    if time.monotonic() >= end:
                        return
                    self._timing.deadline = end + GRACE_SECONDS
                    for _ in range(2):
                        if rival and self._load(data, rival, keep=[]):
                            rival, rivals = None, []
                        outcome = self._trial(data, candidate, rival)
                        if not _may_be_chance(outcome) or isinstance(candidate.compiled, Failure):
                            break
                    yield _measurement(waiting.pop(0), outcome)

    def race(
        self,
        schedules: Iterable[Schedule],
        *,
        inputs: Inputs | None = None,
        tolerance: float | None = None,
        deadline: float | None = None,
        footprint: int = 0,
    ) -> list[Measurement]:
        """Time the schedules together, in alternating rounds: a measurement for each, in order.

        Ratios are to the first that works. If the deadline comes first, the list is empty.
        """
        field = list(schedules)
        if not field:
            return []
        data = self._sample_data(field, None, inputs)
        end = math.inf if deadline is None else deadline
        candidates = self._compile(data, field, tolerance, end, footprint, all_or_none=True)
        self._timing.deadline = end + GRACE_SECONDS
        try:
            outcomes = self._race_distinct(data, list({e.key: e for e in candidates}.values()))
        except OutOfTime:
            return []
        return [_measurement(s, outcomes[e.key]) for s, e in zip(field, candidates, strict=False)]

    def _sample_data(
        self, schedules: Sequence[Schedule], incumbent: Schedule | None, inputs: Inputs | None
    ) -> SampleData:
        workloads = [schedule.workload for schedule in schedules]
        workload = next((x for x in workloads if isinstance(x, SampledWorkload)), workloads[0])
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
        return SampleData.of(workload, inputs)

    def _compile(
        self,
        data: SampleData,
        schedules: Sequence[Schedule],
        tolerance: float | None,
        end: float,
        footprint: int,
        all_or_none: bool = False,
    ) -> list[Candidate]:
        """The first so many schedules: half of the time that is left is kept for timing them."""
        tolerance = checked_number(tolerance, "tolerance", zero=True)
        self._timing.start()
        jobs = [Job(data.definition, data.point, json.dumps(s.trace)) for s in schedules]
        start_by = end if all_or_none else (time.monotonic() + end) / 2
        results = self._compilers.compile(jobs, start_by=start_by, finish_by=end)
        if again := [job for job, result in results.items() if _may_be_chance(result)]:
            results = {job: result for job, result in results.items() if job not in again}
            results |= self._compilers.compile(again, start_by=end, finish_by=end)
        usual = tolerance_for(data.workload)
        candidates: list[Candidate] = []
        for schedule, job in zip(schedules, jobs, strict=True):
            if job not in results:
                return [] if all_or_none else candidates
            slack = (schedule.tolerance or 0) if tolerance is None else tolerance
            allowed = max(usual, slack) if tolerance is None else tolerance
            key = hashlib.sha256(f"{job.trace} {allowed} {slack} {footprint}".encode()).hexdigest()
            probes = _probes(data, schedule)
            candidates.append(Candidate(key, results[job], allowed, probes, slack, footprint))
        return candidates

    def _load(
        self,
        data: SampleData,
        candidate: Candidate,
        keep: list[Candidate],
        rival: Candidate | None = None,
    ) -> Failure | None:
        """Load and check a candidate. The time that it is allowed follows from the rival's."""
        self._timing.open(data)
        known = self._timing.seconds(rival) if rival else None
        # Without a rival, allow for scalar code that misses the cache at every step.
        default = 10 + data.workload.flops / 5e7 if known is None else 1 + 30 * known
        try:
            self._timing.load(candidate, self._timeout or default, keep)
        except Failure as failure:
            return failure
        return None

    def _trial(
        self, data: SampleData, candidate: Candidate, rival: Candidate | None
    ) -> Timing | Failure:
        if failure := self._load(data, candidate, [rival] if rival else [], rival):
            return failure
        try:
            timing = self._timing.challenge(candidate, rival)
            if timing.ratio is None or timing.ratio < 1:
                self._timing.check(candidate)
                return self._probe(data, candidate) or timing
        except Failure as failure:
            return failure
        return timing

    def _probe(self, data: SampleData, candidate: Candidate) -> Failure | None:
        """Check it on the data that shows a loss of precision. This unloads every candidate."""
        if (data.key, candidate.key) in self._probed:
            return None
        for probe in candidate.probes:
            lenient = dataclasses.replace(candidate, tolerance=candidate.slack)
            if failure := self._load(data.probed_with(probe), lenient, keep=[]):
                return Failure(failure.status, f"on {probe} data, {failure.error}")
        if len(self._probed) >= _MOST_PROBED:
            self._probed.clear()
        self._probed.add((data.key, candidate.key))
        return None

    def _race_distinct(
        self, data: SampleData, candidates: list[Candidate]
    ) -> dict[str, Timing | Failure]:
        """Races again without each one that fails. A crash or an error must happen twice."""
        failures: dict[str, Failure] = {}
        suspects: set[str] = set()
        while field := [candidate for candidate in candidates if candidate.key not in failures]:
            found = self._load_all(data, field) or self._checked_race(data, field)
            if isinstance(found, list):
                return {**failures, **{e.key: t for e, t in zip(field, found, strict=True)}}
            failures |= {k: f for k, f in found.items() if k in suspects or not _may_be_chance(f)}
            suspects |= found.keys()
        return dict(failures)

    def _checked_race(
        self, data: SampleData, field: list[Candidate]
    ) -> list[Timing] | dict[str, Failure]:
        """Everyone's time, or else who is to blame."""
        try:
            timings = self._timing.race(field)
        except Failure as failure:
            if len(field) == 1:
                return {field[0].key: failure}
            alone = (self._load_all(data, [e]) or self._checked_race(data, [e]) for e in field)
            culprits = {k: f for each in alone if isinstance(each, dict) for k, f in each.items()}
            nobody = Failure("timeout", f"the race broke off, though each runs alone: {failure}")
            return culprits or {candidate.key: nobody for candidate in field}
        for candidate in field:
            try:
                self._timing.check(candidate)
            except Failure as failure:
                return {candidate.key: failure}
        return {e.key: own for e in field if (own := self._probe(data, e))} or timings

    def _load_all(self, data: SampleData, field: list[Candidate]) -> dict[str, Failure]:
        for candidate in field:
            if failure := self._load(data, candidate, field):
                return {candidate.key: failure}
        return {}


def _may_be_chance(outcome: object) -> bool:
    """A worker can die for reasons of its own, so only what happens twice is held against code."""
    return isinstance(outcome, Failure) and outcome.status in ("crash", "error")


def _probes(data: SampleData, schedule: Schedule) -> tuple[Probe, ...]:
    """The user's inputs may meet conditions that ours would not. And a rewrite that mixes elements
    is known to spread an outlier's error."""
    if data.given or not any(is_float(tensor.dtype) for tensor in data.workload.inputs):
        return ()
    return ("realistic", "badly scaled") if schedule.is_strict else ("realistic",)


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
    return Measurement(schedule, "ok", None, outcome.seconds, outcome.ratio, outcome.disturbed)


def _stop(workers: Sequence[Worker]) -> None:
    for worker in workers:
        worker.stop()
