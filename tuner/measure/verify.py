"""Compiles, checks and times a registry's best records again, and demotes the bad ones."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from registry.errors import ScheduleError, TunebookError, TuningError
from registry.store.record import TRANSIENT, Check
from registry.target import Target
from tuner.backends.choice import backend_for
from tuner.measure import scores
from tuner.measure.measurer import Measurement, Measurer, checked_number
from tuner.measure.standards import is_to_blame

if TYPE_CHECKING:
    from registry.schedule import Task
    from registry.store import Record, Registry
    from registry.workload import Workload
    from tuner.measure.timing import Timing

_DRIFT = 3.0  # A slow minute does not explain a time that is off by more than this factor.
_LARGEST_RACE = 16


@dataclass(frozen=True)
class Verdict:
    """What became of `record`. `status` is "ok", "skipped", or the failure that was found.

    `replacement` is the retimed or demoted record, if the registry was changed.
    """

    record: Record
    status: str
    error: str | None = None
    seconds: float | None = None
    replacement: Record | None = None


def verify(
    db: Registry,
    workload: Workload | Task | str | None = None,
    target: Target | str | None = None,
    *,
    top: int = 1,
    dry_run: bool = False,
    timeout: float | None = None,
    tolerance: float | None = None,
    progress: Callable[[Verdict], object] | None = None,
) -> list[Verdict]:
    """Verify the best `top` records of each workload and target, and those that take the place
    of demoted ones. Records of other machines are skipped, unless `target` names one whose code
    runs here. Each is checked as it was when it was tuned, unless there is a `tolerance`."""
    checked_number(tolerance, "tolerance", zero=True)
    leaders = list(db.find(top=top, workload=workload, target=target, dialect="tunebook"))
    leaders.sort(key=lambda record: (record.target_name, record.workload_hash))
    verdicts = []
    for _, group in itertools.groupby(leaders, lambda record: record.target_name):
        records = list(group)
        if reason := _why_unmeasurable(records[0], asked=target is not None):
            found: Iterator[Verdict] = (Verdict(r, "skipped", reason) for r in records)
        else:
            verifier = _Verifier(db, records[0].target, top, dry_run, timeout, tolerance)
            found = verifier.verify(records)
        for verdict in found:
            verdicts.append(verdict)
            if progress:
                progress(verdict)
    return verdicts


def _why_unmeasurable(record: Record, asked: bool) -> str | None:
    try:
        target = record.target
        backend_for(target).require_measurable(target)
    except TunebookError as error:
        return str(error)
    if target.threads > Target.host().threads:
        return f"this machine has fewer than {target.threads} threads"
    if not (target.is_local or asked):
        return (
            f"'{target}' is another machine: name it as the target to measure it here all the same"
        )
    return None


@dataclass
class _Verifier:
    """Verifies the records of one target."""

    db: Registry
    target: Target
    top: int
    dry_run: bool
    timeout: float | None
    tolerance: float | None

    def verify(self, leaders: list[Record]) -> Iterator[Verdict]:
        with Measurer(self.target, timeout=self.timeout) as measurer:
            compiler = backend_for(self.target).compiler
            run = None if self.dry_run else self.db.start_run(self.target, compiler=compiler)
            for _, records in itertools.groupby(leaders, lambda record: record.workload_hash):
                yield from self._workload(measurer, run, list(records))

    def _workload(self, measurer: Measurer, run: str | None, best: list[Record]) -> list[Verdict]:
        first = best[0]
        try:
            if first.workload.dims:
                return [Verdict(r, "skipped", "the workload has no fixed size") for r in best]
        except ScheduleError as error:  # Without its definition no new record can be written.
            return [Verdict(record, "error", str(error)) for record in best]
        verdicts: list[Verdict] = []
        passed: list[Record] = []
        while best:
            found = list(self._round(measurer, run, passed[:1], best))
            verdicts += found
            passed += [v.replacement or v.record for v in found if v.status == "ok"]
            passed.sort(key=lambda record: record.score or 0)
            best = self._successors(first, verdicts)
        return verdicts

    def _successors(self, first: Record, verdicts: list[Verdict]) -> list[Record]:
        """The records that now lead in place of those that were demoted or found to be slower."""
        gone = {v.record.id for v in verdicts if self.dry_run and v.status not in ("ok", "skipped")}
        done = {r.id for v in verdicts for r in (v.record, v.replacement) if r}
        limit = self.top + len(verdicts) + _LARGEST_RACE
        ranked = self.db.records(first.workload_hash, self.target, limit=limit)
        ranked = [record for record in ranked if record.id not in gone]
        if done.issuperset(record.id for record in ranked[: self.top]):
            return []
        # Where many times were false, ever larger races get through them sooner.
        more = min(sum(v.status == "ok" for v in verdicts), _LARGEST_RACE)
        return [record for record in ranked[: self.top + more] if record.id not in done]

    def _round(
        self, measurer: Measurer, run: str | None, anchor: list[Record], records: list[Record]
    ) -> Iterator[Verdict]:
        """Race the records, beside an `anchor` whose score was just confirmed."""
        for record in records:
            if (damage := record.damage()) and record.is_from_a_newer_tunebook:
                yield Verdict(record, "skipped", "it needs a newer tunebook")
            elif damage:
                yield self._demote(run, Verdict(record, "error", damage))
        sound = [record for record in records if not record.damage()]
        results: list[tuple[Record, Measurement]] = []
        try:
            # One race has one standard, so all get the loosest, and then any stricter one alone.
            own = {record: self._tolerance(record) for record in (*anchor, *sound)}
            loosest = max(own.values(), key=lambda t: -1 if t is None else t, default=None)
            raced = measurer.race([r.schedule for r in own], tolerance=loosest) if sound else []
            for record, result in zip(own, raced, strict=False):
                if own[record] != loosest and record in sound:
                    (alone,) = measurer.race([record.schedule], tolerance=own[record])
                    result = result if alone.status == "ok" else alone
                results.append((record, result))
            bad = [self._judge(measurer, r, m) for r, m in results if m.error and r in sound]
        except TuningError as error:
            yield from (Verdict(record, "skipped", str(error)) for record in sound)
            return
        for verdict, at_fault in bad:
            yield self._demote(run, verdict) if at_fault else verdict
        good = {r: m.timing for r, m in results if m.timing}
        if any(timing.disturbed for timing in good.values()):
            why = "it is right, but the machine is too busy to time it"
            yield from (Verdict(r, "skipped", why) for r in good if r in sound)
        elif good:
            yield from self._retime(run, good, anchor)

    def _tolerance(self, record: Record) -> float | None:
        own = record.check.tolerance if record.check else None
        return own if self.tolerance is None else self.tolerance

    def _judge(
        self, measurer: Measurer, record: Record, result: Measurement
    ) -> tuple[Verdict, bool]:
        """The verdict on a failure, and whether it is the record's own fault."""
        if is_to_blame(record, result, measurer.race, self._tolerance(record), None):
            return Verdict(record, result.status, result.error), True
        if result.status in TRANSIENT:
            return Verdict(record, "skipped", f"{result.error}; try again later"), False
        if record.check and record.check.user_inputs:
            why = "it was checked on its user's inputs, and made-up ones do not suit it"
        elif self.tolerance is None:
            why = "made-up inputs do not suit even the default schedule"
        else:
            error = f"{result.error}; it was not held to that, so it stays"
            return Verdict(record, "wrong", error), False
        return Verdict(record, "skipped", f"{why} ({result.error})"), False

    def _demote(self, run: str | None, verdict: Verdict) -> Verdict:
        if run is None:
            return verdict
        new = self.db.demote(verdict.record, status=verdict.status, error=verdict.error, run=run)
        return replace(verdict, replacement=new)

    def _retime(
        self, run: str | None, raced: dict[Record, Timing], confirmed: list[Record]
    ) -> Iterator[Verdict]:
        # The first record with a credible score keeps it, so that a slow minute cannot sink it
        # below those that sat out.
        credible = [r for r, t in raced.items() if 1 / _DRIFT < (r.score or 0) / t.seconds < _DRIFT]
        for record, score in scores.race_scores(raced, credible[:1]).items():
            if record not in confirmed:
                timing, check = raced[record], Check(self.tolerance)
                new = scores.store(self.db, run, record, timing, score, check) if run else None
                yield Verdict(record, "ok", None, timing.seconds, new)
