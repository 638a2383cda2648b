"""The search for one call of a user's kernel. Trials run in this process, one at a time.

They are scored and raced as schedules are. Times from `measure=` are believed without a race, and
count only for that function: a call gets the winner of whichever way of timing came last.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import random
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from registry.dispatch.custom import relatives
from registry.dispatch.resolution import Config, CustomTask
from registry.errors import TuningError
from registry.store import Check, Record, Registry
from registry.store.commits import outcome
from registry.store.record import is_time
from tuner.backends.protocol import Misbehaved
from tuner.custom.dependencies import Dependencies
from tuner.custom.harness import Harness, exit_as_error
from tuner.custom.proposals import Proposer
from tuner.custom.space import Point, Space
from tuner.measure import scores
from tuner.search.resources import BusyWatch
from tuner.search.result import Stop
from tuner.search.settings import Settings
from tuner.search.stored import is_unconfirmed

_MOST_RELATIVES = 6
_DIED = "the process ended while this configuration ran"


@dataclass(frozen=True)
class CustomResult:
    """As a `TuneResult`. `config` is that of `best`, and both are None if nothing worked."""

    config: Config | None
    best: Record | None
    speedup: float | None
    trials: int
    new_trials: int
    failures: int
    stop: Stop


class Search:
    """Either `measure` gives each configuration's seconds, or a harness is made to find them."""

    def __init__(
        self,
        db: Registry,
        task: CustomTask,
        space: Space,
        measure: Callable[[Config], float] | None,
        harness: Callable[[Record | None], Harness],
        settings: Settings,
        has_reference: bool,
    ) -> None:
        """`harness` is given the default's record."""
        self._db, self._task, self._space, self._measure = db, task, space, measure
        self._settings, self._has_reference = settings, has_reference
        check = Check(settings.tolerance, user_inputs=True)
        self._check, self._make_harness = None if measure else check, harness
        # It is stored as the run's compiler, since times from different judges do not compare.
        version = task.workload.version
        self._judge = f"measure {Dependencies([measure]).digest}" if measure else version
        self._relatives = relatives(db, task)
        self._history = db.configurations.history(task.workload, task.target)
        own = (x for x in self._history if x.check or x.compiler == self._judge)
        fair = (x for x in (*self._crashes(), *own) if (x.check is None) == bool(measure))
        self._records = self._by_point(fair)
        self._busy = BusyWatch()

    def run(self) -> CustomResult:
        trials, end = self._settings.trials, time.monotonic() + (self._settings.seconds or math.inf)
        self._recheck_leader()
        before = len(self._records)
        stop: Stop = "trials"
        if trials is None or before < trials:
            proposer = self._proposer()
            while trials is None or len(self._records) < trials:
                point = proposer.next({x: record.score for x, record in self._records.items()})
                if point is None or (len(self._records) > before and time.monotonic() > end):
                    stop = "exhausted" if point is None else "seconds"
                    break
                self._try(point)
        new, ranked = len(self._records) - before, self._ranked()
        # An earlier run may have ended before its final race.
        if ranked and not self._measure and (new or is_unconfirmed(self._records[ranked[0]])):
            defaults = [x for x in ranked if x == self._space.first]
            self._race([*defaults, *self._incumbent(), *ranked[: scores.FINALISTS]], final=True)
        best = next(iter(self._ranked()), None)
        record, default = self._records.get(best or ()), self._records.get(self._space.first)
        ours, usual = (x.score if x else None for x in (record, default))
        speedup = usual / ours if usual and ours else None
        failures = sum(x.status != "ok" for x in self._records.values())
        config = None if best is None else self._space.config(best)
        return CustomResult(config, record, speedup, len(self._records), new, failures, stop)

    def _crashes(self) -> Iterator[Record]:
        """The same code would crash again, whatever reference and tolerance it is held to."""
        task, histories = self._task, [self._history]
        code = task.workload.version.rpartition("-")[0]
        for _, _, workload, target in self._relatives:
            facts = workload.version.rpartition("-")[0], workload.key, target
            if facts == (code, task.workload.key, task.target):
                histories.append(self._db.configurations.history(workload, target))
        return (x for history in histories for x in history if x.status == "crash")

    def _recheck_leader(self) -> None:
        """No digest sees a file, a native library or the data, so the leader is checked again.
        If nothing works, whatever was at fault may have been mended, and failures are retried."""
        while (ranked := self._ranked()) and not self._measure:
            harness = self._harness
            try:
                harness.check(self._space.config(ranked[0]))
                break
            except Exception as error:
                is_wrong, record = type(error) is Misbehaved, self._records[ranked[0]]
                status, cause = ("wrong", str(error)) if is_wrong else ("error", repr(error))
                demoted = self._db.demote(record, status=status, error=cause, run=self._run)
                self._records[ranked[0]] = demoted
        if not ranked:
            self._records = {point: x for point, x in self._records.items() if x.status == "crash"}
        elif (leader := self._records[ranked[0]]).compiler != self._latest_judge():
            # Dispatch follows whoever judged last.
            self._records[ranked[0]] = self._db.retime(
                leader, seconds=leader.seconds or 0, score=leader.score, run=self._run
            )

    def _latest_judge(self) -> str | None:
        return [x.compiler for x in self._history if x.score or x.status != "ok"][-1]

    def _proposer(self) -> Proposer:
        others = []
        for near in self._relatives[:_MOST_RELATIVES]:
            history = self._db.configurations.history(near.workload, near.target)
            # A pin without a time is still that task's best.
            pins = (dataclasses.replace(x, score=1.0) for x in history if x.pinned)
            found = self._by_point(history) or self._by_point(pins)
            others.append({point: record.score for point, record in found.items()})
        rng = random.Random(f"{self._settings.seed} {len(self._records)}")
        return Proposer(self._space, others, rng)

    def _by_point(self, records: Iterable[Record]) -> dict[Point, Record]:
        tried = (x for x in records if (x.score or x.status != "ok") and not x.damage())
        return {point: x for x in tried if (point := self._space.point(x.config)) is not None}

    def _ranked(self) -> list[Point]:
        good = {point: x.score for point, x in self._records.items() if x.score}
        return sorted(good, key=good.__getitem__)

    def _incumbent(self) -> list[Point]:
        """The best that has been in a race, or else the first that worked, if any has."""
        raced = [x for x in self._ranked() if self._records[x].original]
        return (raced or [point for point, x in self._records.items() if x.score])[:1]

    def _try(self, point: Point) -> None:
        config, incumbent = self._space.config(point), self._incumbent()
        if self._has_reference and not self._measure:
            _ = self._harness  # If the reference ends the process, no configuration is to blame.
        with self._blamed_for_a_crash(config) as provisional:
            result = self._measured(config) if self._measure else self._timed(config, *incumbent)
        self._records[point] = record = self._commit(config, result, [provisional.id])
        if incumbent and record.score and not self._measure:
            bar = scores.CLEAR_WIN * (self._records[incumbent[0]].score or 0)
            if record.score < bar:
                self._race([*incumbent, point], final=False)

    @contextlib.contextmanager
    def _blamed_for_a_crash(self, config: Config) -> Iterator[Record]:
        """It is stored as a crash first, which stays if the process does not get any further."""
        record = self._commit(config, outcome("crash", None, None, _DIED), [])
        try:
            yield record
        except _BrokenProcessError as error:
            raise TuningError(str(error)) from None
        except BaseException:
            self._db.configurations.discard(record)
            raise

    def _measured(self, config: Config) -> dict[str, Any]:
        assert self._measure is not None
        try:
            with exit_as_error():
                seconds = self._measure(dict(config))
        except Exception as error:
            return outcome("error", None, None, repr(error))
        if not is_time(seconds):
            return outcome("error", None, None, f"measure= gave {seconds!r}, which is no time")
        return outcome("ok", seconds, None, None)

    def _timed(self, config: Config, incumbent: Point | None = None) -> dict[str, Any]:
        harness, rival = self._harness, None if incumbent is None else self._space.config(incumbent)
        try:
            harness.check(config)
            timing = harness.challenge(config, rival)
            if timing.ratio is None or timing.ratio < 1:
                harness.check(config)  # A race between threads need not show on the first call.
        except Misbehaved as error:
            return outcome("wrong", None, None, str(error))
        except Exception as error:
            self._require_working_process(rival, config, error)
            return outcome("error", None, None, repr(error))
        self._busy.count(timing.disturbed)
        score = scores.trial_score(timing, None if incumbent is None else self._records[incumbent])
        return outcome("ok", timing.seconds, score, scores.doubt(timing))

    def _require_working_process(
        self, known: Config | None, config: Config, error: Exception
    ) -> None:
        """An illegal address spoils a process's GPU, and every later trial would be blamed."""
        try:
            if known is not None:
                self._harness.check(known)
        except Exception:
            raise _BrokenProcessError(
                f"after {config} failed with {error!r}, nothing works in this process. That is "
                "stored: tune again in a new one, and it resumes without this configuration"
            ) from None

    def _race(self, points: list[Point], *, final: bool) -> None:
        """The winner of the `final` also ranks ahead of every record that sat out."""
        field, records = list(dict.fromkeys(points)), self._records
        if len(field) < 2:
            return
        timings = self._harness.race([self._space.config(point) for point in field])
        changed = scores.settle(
            self._db,
            self._run,
            {records[point]: timing for point, timing in zip(field, timings, strict=True)},
            default=records.get(self._space.first),
            incumbent=records[self._incumbent()[0]],
            check=self._check,
            absent=[x for point, x in records.items() if final and point not in field],
        )
        self._records = {point: new for point, x in records.items() if (new := changed.get(x, x))}

    def _commit(self, config: Config, result: dict[str, Any], replacing: list[str]) -> Record:
        task, commit = (self._task.workload, self._task.target), self._db.configurations.commit
        return commit(*task, config, result, run=self._run, check=self._check, replacing=replacing)

    @functools.cached_property
    def _harness(self) -> Harness:
        return self._make_harness(self._records.get(self._space.first))

    @functools.cached_property
    def _run(self) -> str:
        return self._db.configurations.start_run(
            self._task.target, self._judge, self._settings.seed, self._settings.note
        )


class _BrokenProcessError(Exception):
    """A trial has left the process unable to run any other."""
