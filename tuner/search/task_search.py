"""The search for one task, a round at a time."""

from __future__ import annotations

import dataclasses
import math
import random
import time

from registry.dispatch.relatives import RelativeCache
from registry.schedule import Task
from registry.target import Target
from tuner.search import budget
from tuner.search.evolution import Evolution
from tuner.search.leaderboard import Leaderboard
from tuner.search.learning import training
from tuner.search.learning.cost_model import Predictor
from tuner.search.learning.features import ESTIMATE
from tuner.search.resources import Resources
from tuner.search.result import Stop, TuneResult
from tuner.search.seeds import seeds_from
from tuner.search.space import Candidate, alternatives
from tuner.search.stored import needs_race, summary

DESCENT_FROM = 0.75  # Of the budget.
_HOPELESS = 16  # So many failures in a row, with nothing that works, end the search.
_TRIALS_A_SECOND = 12  # Only to guess how much preparation a budget in seconds is worth.
_MOST_STUDIED = 384
_PROMISING_RATIO, _LEAST_SECONDS_FOR_ALTERNATIVE = 0.8, 200e-6
_ROUND_SECONDS, _CALLS_A_TRIAL = 2, 12  # Under a time limit, slow kernels get short rounds.
_LEAST_HEADROOM, _USUAL_HEADROOM, _LEAST_TRIALS = 0.04, 0.5, 8


class TaskSearch:
    """`curve` has this call's trials, its seconds and the best score, after each round."""

    def __init__(
        self, task: Task, resources: Resources, seconds: float | None, relatives: RelativeCache
    ) -> None:
        """`seconds` is about how long the task can expect. Tasks should share `relatives`."""
        self._relatives = relatives
        self._seeds: list[Candidate] | None = None
        self._seeded_at = 0
        self.task, self._resources = task, resources
        self._space = resources.space(task)
        self._default = self._space.default()
        leaderboard = Leaderboard(self._space, resources, self._default.fingerprint)
        self._leaderboard = leaderboard
        self._limit = resources.settings.trials
        guesses = [(self._limit or 0) - leaderboard.trials] if self._limit else []
        self._expected = min(guesses + ([int(seconds * _TRIALS_A_SECOND)] if seconds else []))
        rng = random.Random(f"{resources.settings.seed} {task.workload.hash} {leaderboard.trials}")
        self._evolution = Evolution(self._space, leaderboard, rng)
        self._opened = False
        self._failures = self.new_trials = 0
        self.curve: list[tuple[int, float, float]] = []
        self._seconds = 0.0
        self._headroom: tuple[object, float] = None, _USUAL_HEADROOM

    def round(self, deadline: float | None, *, finishing: bool = False) -> Stop | None:
        """Propose and measure a batch. Returns why to stop, if there is a reason."""
        started = time.monotonic()
        stop = self._round(deadline, finishing)
        self._seconds += time.monotonic() - started
        if ranked := self._leaderboard.ranked():
            self.curve.append((self.new_trials, self._seconds, ranked[0].score))
        return stop

    def headroom(self) -> float:
        """The share of the leader's time that lies above the roofline."""
        ranked, roofline = self._leaderboard.ranked(), self._resources.roofline
        if not ranked or roofline is None or ranked[0].record.error:
            return _USUAL_HEADROOM
        if self._headroom[0] != (key := (ranked[0].record.id, roofline)):
            schedules = ranked[0].schedule, self._default.schedule
            least = min(roofline.seconds(each, self.task.footprint) for each in schedules)
            self._headroom = key, 1 - least / (ranked[0].record.seconds or math.inf)
        return self._headroom[1]

    def is_at_roofline(self) -> bool:
        """Not before other kinds of schedule were tried, since one may do less arithmetic."""
        if self._leaderboard.trials < _LEAST_TRIALS or self.headroom() > _LEAST_HEADROOM:
            return False
        self._resources.measure_roofline_again()
        return self.headroom() <= _LEAST_HEADROOM

    def final_seconds(self) -> float:
        return budget.final_seconds(self.curve) if self._leaderboard.unsettled else 0.0

    def finish(self, deadline: float | None) -> None:
        self._leaderboard.close(deadline)
        self.share()

    def share(self) -> None:
        """Give its trials to the cost model and its relatives, before other tasks have a turn."""
        if self.new_trials > 1:
            self._resources.experience.add(self.task.workload.hash, self._leaderboard.examples())
        if self._leaderboard.ranked():
            self._relatives.add(self.task)
        # Its relatives may have moved on by its next turn.
        if self._leaderboard.trials >= 2 * self._seeded_at:
            self._seeds = None

    def free_memory(self) -> None:
        self._evolution.free_memory()
        self._seeds = None if self._seeds is None else []

    def result(self, stop: Stop | None = None, error: str | None = None) -> TuneResult:
        leaderboard = self._leaderboard
        records = [entry.record for entry in leaderboard.entries if not entry.withdrawn]
        result = summary(self.task, records, leaderboard.default_record, leaderboard.trials, stop)
        return dataclasses.replace(result, new_trials=self.new_trials, error=error or result.error)

    def _round(self, deadline: float | None, finishing: bool) -> Stop | None:
        leaderboard = self._leaderboard
        leaderboard.refresh()
        if self._default.fingerprint not in leaderboard.tried and self._left():
            self._resources.measurer.start()
            self._untried_seeds()  # Read the registry while the workers start.
            self._try([self._default], deadline)
            self._open(deadline)
            is_hurried = deadline is not None and self._left()
            if is_hurried and (promising := self._promising_alternative()):
                leaderboard.tried.add(promising.fingerprint)
                self._try([promising], deadline)
            return None if self._left() else "trials"
        if needs_race([entry.record for entry in leaderboard.entries], self._left()):
            self._open(deadline)
        if not self._left():
            return "trials"
        batch = self._propose(finishing, deadline)
        if not batch:
            return "exhausted"
        self._open(deadline)
        self._try(batch, deadline)
        if not leaderboard.has_incumbent:
            leaderboard.open(deadline)
        if self._failures >= _HOPELESS and not leaderboard.ranked():
            return "failed"
        return None if self._left() else "trials"

    def _open(self, deadline: float | None) -> None:
        if not self._opened:
            self._opened = True
            self._leaderboard.open(deadline)

    def _left(self) -> int:
        return 2**62 if self._limit is None else max(self._limit - self._leaderboard.trials, 0)

    def _promising_alternative(self) -> Candidate | None:
        """Another kind of schedule, or a relative's, that is estimated far ahead of the default.

        Under a time limit the first round may be the only one, and its record ends all sharing.
        """
        ranked = self._leaderboard.ranked()
        if not ranked or ranked[0].score < _LEAST_SECONDS_FOR_ALTERNATIVE:
            return None
        kinds = filter(None, map(self._space.derive, alternatives(self._default.schedule)))
        bar = self._default.features[ESTIMATE] + math.log2(_PROMISING_RATIO)
        for offered in (self._untried_seeds(), kinds):
            untried = (x for x in offered if x.fingerprint not in self._leaderboard.tried)
            best = min(untried, key=lambda x: x.features[ESTIMATE], default=None)
            if best and best.features[ESTIMATE] < bar:
                return best
        return None

    def _propose(self, finishing: bool, deadline: float | None) -> list[Candidate]:
        leaderboard = self._leaderboard
        seeds = self._untried_seeds()
        shared = self._resources.experience.trees()
        model = Predictor(shared, leaderboard.examples(), self._default.features)
        # Small batches while each trial still teaches much, but enough to keep all cores compiling.
        size = max(8 if leaderboard.trials < 64 else 16, min(2 * Target.host().threads, 32))
        if deadline is not None and (ranked := leaderboard.ranked()):
            size = min(size, max(int(_ROUND_SECONDS / (_CALLS_A_TRIAL * ranked[0].score)), 2))
        late = self._limit is not None and leaderboard.trials >= DESCENT_FROM * self._limit
        return self._evolution.propose(
            min(self._resources.batch(size), self._left()), model, seeds, descend=finishing or late
        )

    def _untried_seeds(self) -> list[Candidate]:
        if self._seeds is None:
            self._seeds, self._seeded_at = self._find_seeds(), self._leaderboard.trials
        self._seeds = [s for s in self._seeds if s.fingerprint not in self._leaderboard.tried]
        return self._seeds

    def _find_seeds(self) -> list[Candidate]:
        """Schedules of relatives, of older compilers, and of trials that reached no verdict.

        Finding them also trains the model.
        """
        resources, db = self._resources, self._resources.db
        near = self._relatives.nearest(self.task)
        rows = min(2 * self._expected, _MOST_STUDIED)
        if rows >= 32:
            training.study_relatives(db, resources.experience, self.task, near, rows)
            if not resources.has_studied:
                resources.has_studied = True
                training.study_recent(db, resources.experience, self.task, rows)
        older = [entry for entry in self._leaderboard.ranked(trusted=False) if not entry.trusted]
        again = [self._space.derive(entry.record.decisions) for entry in older[:8]]
        again += self._leaderboard.undecided()[:8]
        return [*filter(None, again), *seeds_from(db, self._space, near)]

    def _try(self, batch: list[Candidate], deadline: float | None) -> None:
        before = self._leaderboard.trials
        try:
            records = self._leaderboard.try_out(batch, deadline)
        finally:
            self.new_trials += self._leaderboard.trials - before
        self._failures += sum(record.status != "ok" for record in records)
