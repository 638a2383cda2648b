"""The search for one call of a user's kernel. Trials run in this process, one at a time."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import random
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from registry.dispatch.custom import Config, CustomTask, relatives
from registry.errors import TuningError
from registry.store import Check, Record, Registry
from registry.store.commits import outcome
from registry.store.record import is_time
from tuner.backends.protocol import Misbehaved
from tuner.custom.harness import Harness
from tuner.custom.proposals import Proposer
from tuner.custom.space import Point, Space
from tuner.search.resources import BusyWarning
from tuner.search.result import Stop

_MOST_RELATIVES, _FINALISTS = 6, 4
_DIED = "the process ended while this configuration ran"
_BUSY = "it was timed on a busy machine"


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
        facts: tuple[int, str | None, Check],
    ) -> None:
        """`harness` is given the default's record. `facts` are the seed, the note and the check."""
        self._db, self._task, self._space, self._measure = db, task, space, measure
        self._seed, self._note, check = facts
        self._check, self._make_harness = None if measure else check, harness
        history = db.configurations.history(task.workload, task.target)
        fair = (
            x for x in history if x.status != "wrong" or x.check in (None, self._check) or measure
        )
        self._records = self._by_point(fair)
        self._disturbed = 0

    def run(self, trials: int | None, seconds: float | None) -> CustomResult:
        end, before = time.monotonic() + (seconds or math.inf), len(self._records)
        stop: Stop = "trials"
        if trials is None or before < trials:
            proposer = self._proposer()
            while trials is None or len(self._records) < trials:
                point = proposer.next({x: record.score for x, record in self._records.items()})
                if point is None or (len(self._records) > before and time.monotonic() > end):
                    stop = "exhausted" if point is None else "seconds"
                    break
                self._try(point)
        if (new := len(self._records) - before) and not self._measure:
            self._race()
        if self._disturbed > max(new / 2, 1):
            message = (
                "the machine is busy, so times are disturbed: tune again when nothing else runs"
            )
            warnings.warn(message, BusyWarning, stacklevel=3)
        best = next(iter(self._ranked()), None)
        record, default = self._records.get(best or ()), self._records.get(self._space.first)
        speedup = (
            default.score / record.score
            if record and record.score and default and default.score
            else None
        )
        failures = sum(x.status != "ok" for x in self._records.values())
        config = None if best is None else self._space.config(best)
        return CustomResult(config, record, speedup, len(self._records), new, failures, stop)

    def _proposer(self) -> Proposer:
        others = []
        for near in relatives(self._db, self._task)[:_MOST_RELATIVES]:
            history = self._db.configurations.history(near.workload, near.target)
            # A pin without a time is still that task's best.
            pins = (dataclasses.replace(x, score=1.0) for x in history if x.pinned)
            found = self._by_point(history) or self._by_point(pins)
            others.append({point: record.score for point, record in found.items()})
        return Proposer(self._space, others, random.Random(f"{self._seed} {len(self._records)}"))

    def _by_point(self, records: Iterable[Record]) -> dict[Point, Record]:
        tried = (x for x in records if (x.score or x.status != "ok") and not x.damage())
        return {point: x for x in tried if (point := self._space.point(x.config)) is not None}

    def _ranked(self) -> list[Point]:
        good = {point: x.score for point, x in self._records.items() if x.score}
        return sorted(good, key=good.__getitem__)

    def _try(self, point: Point) -> None:
        config = self._space.config(point)
        with self._blamed_for_a_crash(config) as provisional:
            result = self._measured(config) if self._measure else self._timed(config)
        self._records[point] = self._commit(config, result, [provisional.id])

    @contextlib.contextmanager
    def _blamed_for_a_crash(self, config: Config) -> Iterator[Record]:
        """It is stored as a crash first, which stays if the process does not get any further."""
        record = self._commit(config, outcome("crash", None, None, _DIED), [])
        try:
            yield record
        except _SpoiledError as error:
            raise TuningError(str(error)) from None
        except BaseException:
            self._db.configurations.discard(record)
            raise

    def _measured(self, config: Config) -> dict[str, Any]:
        assert self._measure is not None
        try:
            seconds = self._measure(dict(config))
        except Exception as error:
            return outcome("error", None, None, repr(error))
        if not is_time(seconds):
            return outcome("error", None, None, f"measure= gave {seconds!r}, which is no time")
        return outcome("ok", seconds, None, None)

    def _timed(self, config: Config) -> dict[str, Any]:
        harness, leader = self._harness, next(iter(self._ranked()), None)
        rival = None if leader is None else self._space.config(leader)
        try:
            harness.check(config)
            timing = harness.challenge(config, rival)
            if timing.ratio is None or timing.ratio < 1:
                harness.check(config)  # A race between threads need not show on the first call.
        except Misbehaved as error:
            return outcome("wrong", None, None, str(error))
        except Exception as error:
            self._require_sound(rival, config, error)
            return outcome("error", None, None, repr(error))
        self._disturbed += timing.disturbed
        score, doubt = None, _BUSY if timing.disturbed else None
        if leader is not None and timing.ratio:
            ratio = max(timing.ratio, 1.01) if timing.disturbed else timing.ratio
            score = (self._records[leader].score or 0) * ratio
        return outcome("ok", timing.seconds, score, doubt)

    def _require_sound(self, known: Config | None, config: Config, error: Exception) -> None:
        """An illegal address spoils a process's GPU, and every later trial would be blamed."""
        try:
            if known is not None:
                self._harness.check(known)
        except Exception:
            raise _SpoiledError(
                f"after {config} failed with {error!r}, nothing works in this process. That is "
                "stored: tune again in a new one, and it resumes without this configuration"
            ) from None

    def _race(self) -> None:
        """The finalists are timed together, and take the leader's place in the order found."""
        ranked = self._ranked()
        default = [x for x in ranked if x == self._space.first]
        field = list(dict.fromkeys([*ranked[:_FINALISTS], *default]))
        if len(field) < 2:
            return
        timings = self._harness.race([self._space.config(point) for point in field])
        if any(timing.disturbed for timing in timings):
            return
        scale = (self._records[field[0]].score or 0) / min(x.ratio or 1 for x in timings)
        for point, x in zip(field, timings, strict=True):
            self._records[point] = self._db.retime(
                self._records[point],
                seconds=x.seconds,
                score=scale * (x.ratio or 1),
                run=self._run,
                check=self._check,
            )

    def _commit(self, config: Config, result: dict[str, Any], replacing: list[str]) -> Record:
        task, store = self._task, self._db.configurations
        return store.commit(
            task.workload,
            task.target,
            config,
            result,
            run=self._run,
            check=self._check,
            replacing=replacing,
        )

    @functools.cached_property
    def _harness(self) -> Harness:
        return self._make_harness(self._records.get(self._space.first))

    @functools.cached_property
    def _run(self) -> str:
        task = self._task
        return self._db.configurations.start_run(
            task.target, task.workload.version, self._seed, self._note
        )


class _SpoiledError(Exception):
    """A trial has left the process unable to run any other."""
