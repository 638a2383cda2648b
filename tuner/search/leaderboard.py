"""A task's records and their scores: measures candidates, retimes leaders, and stores both.

Machines drift, so times taken apart are never compared. A candidate is timed beside the
*incumbent*, and its score is the incumbent's times their ratio.
"""

from __future__ import annotations

import functools
import math
import statistics
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from registry.schedule import Schedule
from registry.store import Check, Record, Trial
from registry.store.record import PASSING
from tuner.measure.measurer import Measurement
from tuner.measure.standards import check_of, is_current, is_to_blame
from tuner.measure.workers.timing_client import Inputs
from tuner.search.interrupts import uninterrupted
from tuner.search.learning.cost_model import Examples
from tuner.search.learning.features import Rows, features
from tuner.search.learning.training import spread
from tuner.search.resources import Resources
from tuner.search.space import Candidate, Space
from tuner.search.stored import is_unmeasured

FINALISTS = 4
_CLEAR_WIN = 0.95  # A smaller lead may be noise, and waits for the final.
_MARGIN = 1e-3  # Between scores whose order matters, and whose difference is not known.
_BEHIND = 0.05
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
        self._stalls = 0  # They use up this call's trials, but no later one's.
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
            if (first := record.original or record.id) not in self._read:
                self._read.add(first)
                if candidate := self._space.stored(record):
                    self._take_in(Entry(record, candidate.fingerprint, self._space))

    def undecided(self) -> list[Candidate]:
        """What an earlier run tried in a bad minute, or held to another standard."""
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
            inputs=self._inputs,
            tolerance=self._resources.settings.tolerance,
            deadline=deadline,
            footprint=self._task.footprint,
        )
        doubtful = False
        for candidate, result in zip(candidates, measurements, strict=False):
            with uninterrupted():
                score = _score(result, incumbent)
                facts = result.seconds, score, result.status, result.error or _doubt(result)
                trial = Trial(candidate.schedule, *facts, self._check)
                (record,) = self._db.commit_trials(run, [trial])
                self._read.add(record.id)
                self._enter(Entry(record, candidate.fingerprint, self._space))
                self.trials += 1
                self._stalls += record.status in PASSING
            self.entries[-1].features = candidate.features
            self.unsettled |= record.status == "ok" and len(self.entries) > 1
            doubtful |= record.status == "ok" and result.ratio is None
            made.append(record)
            self._resources.watch(result.disturbed)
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
    def has_incumbent(self) -> bool:
        return self._incumbent is not None

    @functools.cached_property
    def _inputs(self) -> Inputs | None:
        return self._resources.settings.inputs_for(self._task)

    @functools.cached_property
    def _check(self) -> Check:
        return check_of(self._resources.settings.tolerance, self._inputs)

    def _defaults(self) -> list[Entry]:
        """The default schedule's entry, if it works."""
        return [entry for entry in self.ranked() if entry.fingerprint == self._default][:1]

    def _take_in(self, entry: Entry) -> None:
        record = entry.record
        unfair = record.status == "wrong" and record.check not in (None, self._check)
        if record.status not in PASSING and not unfair:
            return self._enter(entry)
        earlier = self._undecided.setdefault(entry.fingerprint, [])
        earlier.append(entry)
        stalls = sum(each.record.status in PASSING for each in earlier)
        if stalls >= _MOST_STALLS and entry.fingerprint != self._default:
            self._enter(entry)

    def _enter(self, entry: Entry) -> None:
        self.entries.append(entry)
        if entry.trusted:
            self.tried.add(entry.fingerprint)

    def _challenge(self, incumbent: Entry, doubtful: bool, deadline: float | None) -> None:
        """Later scores rest on the incumbent's, so a new one must win twice."""
        best = self.ranked()[0]
        if doubtful or best.score < _CLEAR_WIN * incumbent.score:
            self._race(
                [incumbent, best], deadline, decisive=len(self.entries) == 2 and not doubtful
            )

    def _race(self, entries: Iterable[Entry], deadline: float | None, *, decisive: bool) -> None:
        """After a `decisive` race, its winner also ranks ahead of every record that sat out."""
        field = [e for e in dict.fromkeys(entries) if e.record.status == "ok" and not e.withdrawn]
        programs = {entry.fingerprint: entry.schedule for entry in field}
        measurements = self._resources.measurer.race(
            list(programs.values()),
            inputs=self._inputs,
            tolerance=self._resources.settings.tolerance,
            deadline=deadline,
            footprint=self._task.footprint,
        )
        if not measurements:
            return
        results = dict(zip(programs, measurements, strict=True))
        self._resources.watch(disturbed := any(m.disturbed for m in measurements))
        if disturbed:
            results |= self._as_they_stood(field, results)
        ratios = {e: ratio for e in field if (ratio := results[e.fingerprint].ratio)}
        absent = [entry for entry in self.entries if entry not in ratios]
        # A failure is the program's, whichever record or trace it goes by.
        failed = {key for key, result in results.items() if result.status != "ok"}
        twins = [e for e in absent if e.fingerprint in failed and e.record.status == "ok"]
        race = functools.partial(self._resources.measurer.race, deadline=deadline)
        standard = self._resources.settings.tolerance, self._inputs
        faulty = {
            entry
            for entry in {*field, *twins}
            if entry.fingerprint in failed
            and is_to_blame(entry.record, results[entry.fingerprint], race, *standard)
        }
        # One that only stalled keeps its place: nothing was learned of it.
        absent = [
            e for e in absent if e not in twins or results[e.fingerprint].status not in PASSING
        ]
        scale = self._scale(ratios, results) if ratios else 0.0
        if decisive and ratios:
            # These cannot be held back: their new versions would pass for this compiler's.
            fixed = (e for e in absent if not e.trusted and e not in faulty)
            floor = min((entry.score for entry in fixed), default=math.inf)
            scale = min(scale, (1 - _MARGIN) * floor / min(ratios.values()))
        self._incumbent = min(ratios, key=ratios.__getitem__, default=None)
        with uninterrupted():
            for entry in dict.fromkeys([*field, *twins]):
                self._revise(entry, results[entry.fingerprint], scale, entry in faulty)
            if decisive and self._incumbent:
                self._hold_back(absent, self._incumbent)
        self.unsettled &= not decisive

    def _as_they_stood(
        self, field: list[Entry], results: dict[bytes, Measurement]
    ) -> dict[bytes, Measurement]:
        """In place of a disturbed race's times. Whatever has not yet won a race stays behind."""
        timed = [e for e in field if results[e.fingerprint].ratio]
        proven = [e for e in timed if e.record.original and e.record.score and not e.record.error]
        fallback = (e for e in (self._incumbent, *self._defaults(), *timed) if e in timed)
        leader = min(proven, key=lambda e: e.score, default=None) or next(fallback, None)
        stood = {}
        for entry in timed:
            assert leader is not None
            ratio = entry.score / leader.score if entry.record.score and leader.record.score else 1
            ratio = ratio if entry is leader or entry in proven else max(ratio, 1 + _MARGIN)
            result = results[entry.fingerprint]
            stood[entry.fingerprint] = replace(
                result,
                seconds=entry.record.seconds or result.seconds,
                ratio=ratio,
                disturbed=not entry.record.seconds or bool(entry.record.error),
            )
        return stood

    def _scale(self, ratios: dict[Entry, float], results: dict[bytes, Measurement]) -> float:
        """The score for a ratio of 1.

        A leader was chosen for its low score, so a scale that rests on leaders sinks with each
        race. The default runs whatever its score, and holds the scale once a race has put it there.
        """
        default = [e for e in self._defaults() if e in ratios and e.record.original]
        anchors = default or [e for e in ratios if e is self._incumbent] or list(ratios)
        anchors = [e for e in anchors if e.trusted and e.record.score and not e.record.error]
        if scores := [e.score / ratios[e] for e in anchors]:
            return statistics.median(scores)
        first = next(iter(ratios))
        return (results[first.fingerprint].seconds or 0) / ratios[first]

    def _hold_back(self, absent: list[Entry], winner: Entry) -> None:
        """Put just behind the winner, in their order, the records whose luck would outrank it.

        To move the winner ahead of them instead would give it the luckiest trial's score.
        """
        lucky = sorted((e for e in absent if e.score <= winner.score), key=lambda e: e.score)
        if not lucky:
            return
        live = {record.id for record in self._db.records(self._task)}
        for place, entry in enumerate(lucky, 1):
            record, score = entry.record, winner.score * (1 + _MARGIN * place / len(lucky))
            if record.id in live and record.seconds:
                entry.record = self._db.retime(
                    record,
                    seconds=record.seconds,
                    score=score,
                    run=self._resources.run,
                    doubt=record.error,
                )
            else:  # Another process has revised it, and may have found it wrong.
                entry.withdrawn = True

    def _revise(self, entry: Entry, result: Measurement, scale: float, at_fault: bool) -> None:
        record, run = entry.record, self._resources.run
        if result.seconds and result.ratio:
            score, check = scale * result.ratio, record.check or self._check
            entry.record = self._db.retime(
                record,
                seconds=result.seconds,
                score=score,
                run=run,
                check=check,
                doubt=_doubt(result),
            )
        elif at_fault:
            entry.record = self._db.demote(
                record, status=result.status, error=result.error, run=run
            )
            if record.pinned:
                what = f"the pinned record {record.id[:8]} of {self._task.name!r}"
                warnings.warn(f"{what} is no longer served: {result.error}", stacklevel=1)
        else:
            entry.withdrawn = True
        self.tried.add(entry.fingerprint)


def _score(result: Measurement, incumbent: Entry | None) -> float | None:
    if incumbent is None or result.seconds is None:
        return result.seconds
    ratio = result.ratio or result.seconds / (incumbent.record.seconds or 1)
    # A disturbed time never ranks ahead. Its order is kept, for a later run to try the best again.
    return incumbent.score * (max(ratio, 1 + _BEHIND * ratio) if result.disturbed else ratio)


def _doubt(result: Measurement) -> str | None:
    return "it was timed on a busy machine" if result.disturbed else None
