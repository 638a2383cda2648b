"""The search for one task, a round at a time."""

from __future__ import annotations

import dataclasses
import random
import time

from registry.schedule import Task
from registry.store import Record
from registry.target import Target
from tuner.search import relatives
from tuner.search.evolution import Evolution
from tuner.search.kin import Kin
from tuner.search.model import Predictor
from tuner.search.result import Stop, TuneResult
from tuner.search.space import Candidate
from tuner.search.standings import Standings
from tuner.search.station import Station
from tuner.search.stored import needs_race, summary

DESCENT_FROM = 0.75  # Of the budget.
_HOPELESS = 16  # So many failures in a row, with nothing that works, end the search.
_TRIALS_A_SECOND = 12  # Only to guess how much preparation a budget in seconds is worth.
_MOST_STUDIED = 384


class Campaign:
    """`curve` has this call's trials, its seconds and the best score, after each round."""

    def __init__(
        self, task: Task, station: Station, seconds: float | None = None, kin: Kin | None = None
    ) -> None:
        """`seconds` is about how long the task can expect to get. Tasks should share a `kin`."""
        self._kin = kin or Kin(station.db)
        self._seeds: list[Candidate] | None = None
        self._seeded_at = 0
        self.task, self._station = task, station
        self._space = station.space(task)
        self._default = self._space.default()
        self._standings = standings = Standings(self._space, station, self._default.fingerprint)
        self._limit = station.settings.trials
        guesses = [(self._limit or 0) - standings.trials] if self._limit else []
        self._expected = min(guesses + ([int(seconds * _TRIALS_A_SECOND)] if seconds else []))
        rng = random.Random(f"{station.settings.seed} {task.workload.hash} {standings.trials}")
        self._evolution = Evolution(self._space, standings, rng)
        self._opened = False
        self._failures: list[Record] = []
        self.new_trials = 0
        self.curve: list[tuple[int, float, float]] = []
        self._seconds = 0.0

    def round(self, deadline: float | None, *, finishing: bool = False) -> Stop | None:
        """Propose and measure a batch. Returns why to stop, if there is a reason."""
        started = time.monotonic()
        stop = self._round(deadline, finishing)
        self._seconds += time.monotonic() - started
        if ranked := self._standings.ranked():
            self.curve.append((self.new_trials, self._seconds, ranked[0].score))
        return stop

    def finish(self, deadline: float | None) -> None:
        self._standings.close(deadline)
        self.share()

    def share(self) -> None:
        """Pass on what was learned, before other tasks have their turn."""
        if self.new_trials > 1:
            self._station.experience.add(self.task.workload.hash, self._standings.examples())
        if self._standings.ranked():
            self._kin.add(self.task)
        # Its relatives may have moved on by its next turn.
        if self._standings.trials >= 2 * self._seeded_at:
            self._seeds = None

    def shed(self) -> None:
        self._evolution.shed()
        self._seeds = None if self._seeds is None else []

    def result(self, stop: Stop | None = None, error: str | None = None) -> TuneResult:
        standings = self._standings
        ranked = standings.ranked()
        default = next(
            (e.record for e in ranked if e.fingerprint == self._default.fingerprint), None
        )
        result = summary(
            self.task,
            [entry.record for entry in standings.entries if not entry.withdrawn],
            default,
            standings.trials,
            stop,
        )
        return dataclasses.replace(result, new_trials=self.new_trials, error=error or result.error)

    def _round(self, deadline: float | None, finishing: bool) -> Stop | None:
        standings = self._standings
        standings.refresh()
        if self._default.fingerprint not in standings.tried and self._left():
            self._station.measurer.start()
            self._untried_seeds()  # Read the registry while the workers start.
            self._try([self._default], deadline)
            self._open(deadline)
            return None if self._left() else "trials"
        if needs_race([entry.record for entry in standings.entries], self._left()):
            self._open(deadline)
        if not self._left():
            return "trials"
        batch = self._propose(finishing)
        if not batch:
            return "exhausted"
        self._open(deadline)
        self._try(batch, deadline)
        if not standings.has_incumbent:
            standings.open(deadline)
        if len(self._failures) >= _HOPELESS and not standings.ranked():
            return "failed"
        return None if self._left() else "trials"

    def _open(self, deadline: float | None) -> None:
        if not self._opened:
            self._opened = True
            self._standings.open(deadline)

    def _left(self) -> int:
        return 2**62 if self._limit is None else max(self._limit - self._standings.trials, 0)

    def _propose(self, finishing: bool) -> list[Candidate]:
        standings = self._standings
        seeds = self._untried_seeds()
        shared = self._station.experience.trees()
        model = Predictor(shared, standings.examples(), self._default.features)
        # Small batches while each trial still teaches much, but enough to keep all cores compiling.
        size = max(8 if standings.trials < 64 else 16, min(2 * Target.host().threads, 32))
        late = self._limit is not None and standings.trials >= DESCENT_FROM * self._limit
        return self._evolution.propose(
            min(self._station.batch(size), self._left()), model, seeds, descend=finishing or late
        )

    def _untried_seeds(self) -> list[Candidate]:
        if self._seeds is None:
            self._seeds, self._seeded_at = self._find_seeds(), self._standings.trials
        self._seeds = [s for s in self._seeds if s.fingerprint not in self._standings.tried]
        return self._seeds

    def _find_seeds(self) -> list[Candidate]:
        """Schedules of relatives, of older compilers, and of trials that reached no verdict.

        Finding them also trains the model.
        """
        station, db = self._station, self._station.db
        near = self._kin.nearest(self.task)
        rows = min(2 * self._expected, _MOST_STUDIED)
        if rows >= 32:
            relatives.study_relatives(db, station.experience, self.task, near, rows)
            if not station.has_studied:
                station.has_studied = True
                relatives.study_recent(db, station.experience, self.task, rows)
        older = [entry for entry in self._standings.ranked(trusted=False) if not entry.trusted]
        again = [self._space.derive(entry.record.decisions) for entry in older[:8]]
        again += self._standings.undecided()[:8]
        return [*filter(None, again), *relatives.seeds(db, self._space, near)]

    def _try(self, batch: list[Candidate], deadline: float | None) -> None:
        before = self._standings.trials
        try:
            records = self._standings.try_out(batch, deadline)
        finally:
            self.new_trials += self._standings.trials - before
        self._failures += [record for record in records if record.status != "ok"]
