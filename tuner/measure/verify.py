"""Compiles, checks and times a registry's best records again, and demotes the bad ones."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from registry.errors import ScheduleError, TunebookError, TuningError
from registry.target import Target
from tuner.cpu import jit
from tuner.cpu.program import COMPILER
from tuner.measure.measurer import Measurement, Measurer, require_measurable

if TYPE_CHECKING:
    from registry.schedule import Task
    from registry.store import Record, Registry
    from registry.workload import Workload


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
    runs here."""
    leaders = list(db.find(top=top, workload=workload, target=target, dialect="tunebook"))
    leaders.sort(key=lambda record: (record.target_name, record.workload_hash))
    verdicts = []
    for _, group in itertools.groupby(leaders, lambda record: record.target_name):
        records = list(group)
        if reason := _obstacle(records[0], asked=target is not None):
            found: Iterator[Verdict] = (Verdict(r, "skipped", reason) for r in records)
        else:
            found = _Audit(db, records[0].target, top, dry_run, timeout, tolerance).all(records)
        for verdict in found:
            verdicts.append(verdict)
            if progress:
                progress(verdict)
    return verdicts


def _obstacle(record: Record, asked: bool) -> str | None:
    try:
        target = record.target
        if target.kind == "cuda":
            require_measurable(target)
            return None
    except TunebookError as error:
        return str(error)
    if not jit.can_run(target):
        return f"kernels for '{target}' cannot run on this machine"
    if target.threads > Target.host().threads:
        return f"this machine has fewer than {target.threads} threads"
    if not (target.is_host or asked):
        return f"'{target}' is another CPU: name it as the target to measure it here all the same"
    return None


@dataclass
class _Audit:
    """The records of one target."""

    db: Registry
    target: Target
    top: int
    dry_run: bool
    timeout: float | None
    tolerance: float | None

    def all(self, leaders: list[Record]) -> Iterator[Verdict]:
        with Measurer(self.target, timeout=self.timeout) as measurer:
            run = None if self.dry_run else self.db.start_run(self.target, compiler=COMPILER)
            for _, records in itertools.groupby(leaders, lambda record: record.workload_hash):
                yield from self._workload(measurer, run, list(records))

    def _workload(self, measurer: Measurer, run: str | None, best: list[Record]) -> list[Verdict]:
        first = best[0]
        try:
            if first.workload.dims:
                return [Verdict(r, "skipped", "the workload has no fixed size") for r in best]
        except ScheduleError as error:  # Without its definition no new record can be written.
            return [Verdict(record, "error", str(error)) for record in best]
        failed: list[Verdict] = []
        while best:
            bad = [Verdict(record, "error", cause) for record in best if (cause := record.damage())]
            if not bad:
                try:
                    raced = measurer.race([r.schedule for r in best], tolerance=self.tolerance)
                except TuningError as error:
                    return [*failed, *(Verdict(record, "skipped", str(error)) for record in best)]
                results = list(zip(best, raced, strict=True))
                bad = [Verdict(r, m.status, m.error) for r, m in results if m.status != "ok"]
                if not bad:
                    return [*failed, *self._retime(run, results)]
            failed += [self._demote(run, verdict) for verdict in bad]
            done = {verdict.record.id for verdict in failed}
            ranked = self.db.records(first.workload_hash, self.target, limit=self.top + len(done))
            best = [record for record in ranked if record.id not in done][: self.top]
        return failed

    def _demote(self, run: str | None, verdict: Verdict) -> Verdict:
        if verdict.status == "memory":  # That is this machine's state, not the record's fault.
            return replace(verdict, status="skipped")
        if run is None:
            return verdict
        demoted = self.db.demote(
            verdict.record, status=verdict.status, error=verdict.error, run=run
        )
        return replace(verdict, replacement=demoted)

    def _retime(
        self, run: str | None, results: list[tuple[Record, Measurement]]
    ) -> Iterator[Verdict]:
        # The leader keeps its score, so that a slow minute cannot sink it below untimed records.
        units = (r.score / m.ratio for r, m in results if r.score and m.ratio)
        unit = next(units, results[0][1].seconds)
        for record, result in results:
            assert unit and result.seconds and result.ratio
            retimed = None
            if run is not None:
                score = unit * result.ratio
                retimed = self.db.retime(record, seconds=result.seconds, score=score, run=run)
            yield Verdict(record, "ok", None, result.seconds, retimed)
