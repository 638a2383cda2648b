"""A task's records in order of score: measures candidates, races leaders, and stores both."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from registry.schedule import Schedule
from registry.store import Check, Record, Trial
from registry.store.record import TRANSIENT
from tuner.measure import scores
from tuner.measure.measurer import Measurement
from tuner.measure.scores import CLEAR_WIN, FINALISTS
from tuner.measure.standards import check_of, is_current, is_to_blame
from tuner.measure.timing import Timing
from tuner.measure.workers.timing_client import Inputs
from tuner.search.interrupts import uninterrupted
from tuner.search.learning.cost_model import Examples
from tuner.search.learning.features import Rows, features
from tuner.search.learning.training import spread
from tuner.search.resources import Resources
from tuner.search.space import Candidate, Space
from tuner.search.stored import is_unmeasured

_MOST_EXAMPLES = 512
_MOST_STALLS = 3  # After so many runs, it is most likely the program that is slow or greedy.


@dataclass(eq=False)
class Entry:
    """A record that replays. It keeps no schedule, since a long run has many entries."""

    record: Record
    fingerprint: bytes
    space: Space
    withdrawn: bool = False  # It failed in this run, though not in a way that demotes it.

    @property
    def schedule(self) -> Schedule:
        candidate = self.space.replay(self.record.trace, self.record.decisions)
        assert candidate is not None
        return candidate.schedule

    @functools.cached_property
    def features(self) -> Rows:
        return features(self.schedule)

    @property
    def trusted(self) -> bool:
        return is_current(self.record)

    @property
    def score(self) -> float:
        return self.record.score or math.inf


class Leaderboard:
    def __init__(self, space: Space, resources: Resources, default: bytes) -> None:
        """`default` is the fingerprint of the default schedule."""
        self._space, self._resources, self._db = space, resources, resources.db
        self._task, self._default = space.task, default
        self._read: set[str] = set()
        self._incumbent: Entry | None = None
        self.unsettled = False
        self._undecided: dict[bytes, list[Entry]] = {}
        self._stalls = 0  # Timeouts and lacks of memory, which count as trials in this call only
        self.entries: list[Entry] = []
        self.tried: set[bytes] = set()
        self.trials = -1
        self.refresh()

    def refresh(self) -> None:
        """Take in the stored records, and later those that other processes add."""
        count = self._resources.trial_count(self._task) + self._stalls
        if count == self.trials:
            return
        self.trials = count
        for record in self._db.history(self._task.workload, self._task.target):
            if record.first not in self._read:
                self._read.add(record.first)
                if candidate := self._space.stored(record):
                    self._take_in(Entry(record, candidate.fingerprint, self._space))

    def undecided(self) -> list[Candidate]:
        """What stalled in an earlier run, or failed another check than this run's."""
        waiting = (entries[0] for key, entries in self._undecided.items() if key not in self.tried)
        return [Candidate(entry.schedule) for entry in waiting]

    def ranked(self, *, trusted: bool = True) -> list[Entry]:
        """The working records, best first."""
        usable = (e for e in self.entries if e.record.score and not e.withdrawn)
        return sorted((e for e in usable if e.trusted or not trusted), key=lambda e: e.score)

    def examples(self) -> Examples:
        known = [e for e in self.entries if e.trusted and not e.withdrawn]
        known = [e for e in known if e.record.status != "ok" or not e.record.error]
        known = spread(sorted(known, key=lambda entry: entry.score), _MOST_EXAMPLES)
        return Examples.of([e.features for e in known], [e.record.score for e in known])

    def try_out(self, candidates: Sequence[Candidate], deadline: float | None) -> list[Record]:
        """Measure and store each candidate in turn, until the deadline."""
        incumbent, made, run = self._incumbent, [], self._resources.run
        measurements = self._resources.measurer.measure(
            [candidate.schedule for candidate in candidates],
            incumbent=incumbent.schedule if incumbent else None,
            **self._options(deadline),
        )
        doubtful = False
        for candidate, result in zip(candidates, measurements, strict=False):
            with uninterrupted():
                score, error = None, result.error
                if timing := result.timing:
                    score = scores.trial_score(timing, incumbent.record if incumbent else None)
                    error = scores.doubt(timing)
                facts = result.seconds, score, result.status, error
                trial = Trial(candidate.schedule, *facts, self._check)
                (record,) = self._db.commit_trials(run, [trial])
                self._read.add(record.id)
                self._enter(Entry(record, candidate.fingerprint, self._space))
                self.trials += 1
                self._stalls += record.status in TRANSIENT
            self.entries[-1].features = candidate.features
            self.unsettled |= record.status == "ok" and len(self.entries) > 1
            doubtful |= record.status == "ok" and result.ratio is None
            made.append(record)
            self._resources.busy.count(result.disturbed)
        if incumbent is not None:
            self._challenge(incumbent, doubtful, deadline)
        return made

    def open(self, deadline: float | None) -> None:
        """Retime the stored leaders together, and make the winner the incumbent."""
        waiting = [e for e in self.entries if e.record.pinned or is_unmeasured(e.record)]
        field = [
            *self._defaults(),
            *self.ranked()[:2],
            *self.ranked(trusted=False)[:FINALISTS],
            *waiting[-8:],
            *[e for e in self.ranked() if e.record.error][:FINALISTS],
        ]
        if len(set(field)) == 1 and field[0].record.run == self._resources.run:
            self._incumbent = field[0]
        elif field:
            self._race(field, deadline, decisive=True)

    def close(self, deadline: float | None) -> None:
        """Retime the finalists together, so that no lucky measurement keeps first place."""
        if self.unsettled:
            incumbent = [self._incumbent] if self._incumbent else []
            field = [*self._defaults(), *incumbent, *self.ranked()[:FINALISTS]]
            self._race(field, deadline, decisive=True)

    @property
    def default_record(self) -> Record | None:
        return next((entry.record for entry in self._defaults()), None)

    @property
    def has_incumbent(self) -> bool:
        return self._incumbent is not None

    @functools.cached_property
    def _inputs(self) -> Inputs | None:
        return self._resources.settings.inputs_for(self._task)

    @functools.cached_property
    def _check(self) -> Check:
        return check_of(self._resources.settings.tolerance, self._inputs)

    def _options(self, deadline: float | None) -> dict[str, Any]:
        """What trials and races alike are measured under."""
        standard = {"inputs": self._inputs, "tolerance": self._resources.settings.tolerance}
        return {**standard, "deadline": deadline, "footprint": self._task.footprint}

    def _defaults(self) -> list[Entry]:
        """The default schedule's entry, if it works."""
        return [entry for entry in self.ranked() if entry.fingerprint == self._default][:1]

    def _take_in(self, entry: Entry) -> None:
        record = entry.record
        unfair = record.status == "wrong" and record.check not in (None, self._check)
        if record.status not in TRANSIENT and not unfair:
            return self._enter(entry)
        earlier = self._undecided.setdefault(entry.fingerprint, [])
        earlier.append(entry)
        stalls = sum(each.record.status in TRANSIENT for each in earlier)
        if stalls >= _MOST_STALLS and entry.fingerprint != self._default:
            self._enter(entry)

    def _enter(self, entry: Entry) -> None:
        self.entries.append(entry)
        if entry.trusted:
            self.tried.add(entry.fingerprint)

    def _challenge(self, incumbent: Entry, doubtful: bool, deadline: float | None) -> None:
        """Later scores rest on the incumbent's, so a new one must win twice."""
        best = self.ranked()[0]
        if doubtful or best.score < CLEAR_WIN * incumbent.score:
            is_first_duel = len(self.entries) == 2 and not doubtful
            self._race([incumbent, best], deadline, decisive=is_first_duel)

    def _race(self, entries: Iterable[Entry], deadline: float | None, *, decisive: bool) -> None:
        """After a `decisive` race, its winner also ranks ahead of every record that sat out."""
        field = [e for e in dict.fromkeys(entries) if e.record.status == "ok" and not e.withdrawn]
        programs = {entry.fingerprint: entry.schedule for entry in field}
        measurer = self._resources.measurer
        measurements = measurer.race(list(programs.values()), **self._options(deadline))
        if not measurements:
            return
        results = dict(zip(programs, measurements, strict=True))
        self._resources.busy.count(any(m.disturbed for m in measurements))
        raced = {e: timing for e in field if (timing := results[e.fingerprint].timing)}
        # A failure is the program's, whichever record or trace it goes by.
        failures = {key: result for key, result in results.items() if result.status != "ok"}
        failed = [e for e in self.entries if e.fingerprint in failures and e.record.status == "ok"]
        race = functools.partial(measurer.race, deadline=deadline)
        standard = self._resources.settings.tolerance, self._inputs
        faulty = [
            e for e in failed if is_to_blame(e.record, failures[e.fingerprint], race, *standard)
        ]
        # One that only stalled keeps its place: nothing was learned of it.
        stalled = {e for e in failed if failures[e.fingerprint].status in TRANSIENT}
        with uninterrupted():
            for entry in failed:
                if entry in faulty:
                    self._demote(entry, failures[entry.fingerprint])
                else:
                    entry.withdrawn = True
            if raced:
                absent = [e for e in self.entries if e not in raced and e not in stalled]
                self._settle(raced, absent if decisive else [])
        self.tried.update(programs)
        self._incumbent = min(raced, key=lambda entry: entry.score, default=None)
        self.unsettled &= not decisive

    def _settle(self, raced: dict[Entry, Timing], absent: list[Entry]) -> None:
        changed = scores.settle(
            self._db,
            self._resources.run,
            {entry.record: timing for entry, timing in raced.items()},
            default=self.default_record,
            incumbent=self._incumbent.record if self._incumbent else None,
            check=self._check,
            absent=[entry.record for entry in absent],
            is_current=is_current,
        )
        for entry in (*raced, *absent):
            if new := changed.get(entry.record, entry.record):
                entry.record = new
            else:
                entry.withdrawn = True

    def _demote(self, entry: Entry, failure: Measurement) -> None:
        record, run = entry.record, self._resources.run
        entry.record = self._db.demote(record, status=failure.status, error=failure.error, run=run)
        if record.pinned:
            what = f"the pinned record {record.id[:8]} of {self._task.name!r}"
            warnings.warn(f"{what} is no longer served: {failure.error}", stacklevel=1)
