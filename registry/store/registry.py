"""The registry: everything that Python and the command line can ask of the store."""

from __future__ import annotations

import contextlib
import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self

import sqlalchemy as sa

from registry.errors import ArgumentError
from registry.schedule import Schedule, Task
from registry.store import (
    calibrations,
    commits,
    lookups,
    pinning,
    queries,
    schema,
    tags,
    upkeep,
    wants,
)
from registry.store.browsing import Browsing
from registry.store.configurations import Configurations
from registry.store.connection.database import RETRY_SECONDS, Database
from registry.store.connection.location import Address, Location
from registry.store.events import Event
from registry.store.plans import Plannable, Plans
from registry.store.queries import Filters, WorkloadLike, checked_count
from registry.store.record import (
    MODEL,
    NATIVE,
    STATUSES,
    Check,
    DamagedRecordWarning,
    PinChange,
    Record,
    Relative,
    Run,
    StoredWorkload,
    Trial,
)
from registry.target import Target
from registry.workload.model_key import ModelKey

TargetLike = Target | str


class Registry(Browsing):
    """Records in a SQLite file, a PostgreSQL database or `":memory:"`.

    A missing database is created, unless `readonly` is set or `create` is not. A busy or lost one
    is retried for `retry_seconds`, to which one attempt on a silent network can add 20 s, and a
    retried write is never stored twice. A reader sees each new commit, even while a writer holds
    the lock. One object may be used after `fork`, and by threads, which take turns.

    Wherever a workload is asked for, a spec or the start of a hash will do, and a `Task` brings its
    own target.
    """

    def __init__(
        self,
        location: Address,
        *,
        readonly: bool = False,
        create: bool = True,
        retry_seconds: float = RETRY_SECONDS,
    ) -> None:
        where = Location.parse(location)
        self._database = schema.open_database(
            where, readonly=readonly, create=create and not readonly, retry_seconds=retry_seconds
        )
        self.configurations = Configurations(self._database)
        self.plans = Plans(self._database)
        self.want = wants.Wants(partial(_second_connection, self._database))

    @property
    def location(self) -> str:
        """Where the registry is, without any password."""
        return str(self._database.location)

    @property
    def path(self) -> Path | None:
        """The SQLite file, if there is one."""
        return self._database.location.path

    @property
    def readonly(self) -> bool:
        return self._database.backend.readonly

    def close(self) -> None:
        self.want.flush()
        self._database.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Registry({self.location!r}{', readonly=True' if self.readonly else ''})"

    # Writing

    def commit(self, schedule: Schedule, *, seconds: float, note: str | None = None) -> Record:
        """Store a schedule with the caller's own measurement."""
        return self.commit_many([(schedule, seconds)], note=note)[0]

    def commit_many(
        self, measurements: Iterable[tuple[Schedule, float]], *, note: str | None = None
    ) -> list[Record]:
        """Store `(schedule, seconds)` pairs in one transaction: all of them or none."""
        return commits.commit(self._database, map(_as_trial, measurements), "user", note=note)

    def commit_manual(
        self,
        workloads: Iterable[WorkloadLike] | WorkloadLike,
        schedule_fn: Callable[[Task, Schedule], bool],
        target: TargetLike = "cpu",
        *,
        note: str | None = None,
    ) -> list[Record]:
        """Store and pin what `schedule_fn` makes of each workload. If it raises, store nothing."""
        from registry.rules import apply_manual

        several = isinstance(workloads, Iterable) and not isinstance(workloads, str)
        given: Any = workloads if several else [workloads]
        schedules = [apply_manual(schedule_fn, Task.of(item, target)) for item in given]
        latest = {(s.workload.hash, s.target): s for s in schedules if s is not None}
        return commits.commit(self._database, map(Trial, latest.values()), "manual", note=note)

    def commit_plan(
        self,
        model: Plannable,
        precisions: Mapping[str, str],
        *,
        samples: Any = None,
        target: TargetLike = "cpu",
        note: str | None = None,
    ) -> Record:
        """Store and pin a plan that gives layers these precisions, by their names or patterns.

        Its error is measured on `samples`, if there are any."""
        self._database.require_writable()
        if not hasattr(model, "manual_plans"):
            raise ArgumentError(f"commit_plan takes a model, not a {type(model).__name__}")
        machine = Target.parse(target)
        main, *_ = (
            self.plans.commit(key, machine, plan, seconds, manual=True, note=note)
            for key, plan, seconds in model.manual_plans(precisions, samples, machine)
        )
        return main

    def pin(self, record: Record | str, *, note: str | None = None) -> Record:
        """Serve this record, or the one with this id, ahead of any faster one."""
        chosen = self.record(record) if isinstance(record, str) else record
        if not isinstance(chosen, Record):
            raise ArgumentError(f"pin takes a Record or its id, not a {type(record).__name__}")
        # A damaged or foreign record is refused here, not at dispatch.
        chosen.require_sound()
        work = partial(pinning.pin, record=chosen, note=note)
        return self.record(self._database.write(work, exclusive=True))

    def unpin(
        self,
        what: Record | WorkloadLike,
        target: TargetLike | None = "cpu",
        *,
        note: str | None = None,
    ) -> list[Record]:
        """Remove a record's pin, or a workload's pins that apply on `target` (None: anywhere).

        Returns the records that were pinned.
        """
        if queries.is_hash(what) and not any(self.definitions(workload=str(what))):
            what = self.record(str(what))
        if isinstance(what, Record):
            task = Filters(workload=what.workload_hash, target=what.target_name)
            leaders = self.find(top=1, plans=True, **task)
            found = [r for r in leaders if r.pinned and r.first == what.first]
        elif target is None:
            found = [r for r in self.find(top=1, plans=True, workload=what) if r.pinned]
        else:
            found = self._pins(what, target) or [
                pin
                for row in self.definitions(workload=what, dialect=MODEL)
                for pin in self.plans.pins(ModelKey.from_json(row.definition), target)
            ]
        self._database.require_writable()
        if found:
            self._database.write(partial(pinning.unpin, released=found, note=note), exclusive=True)
        return [self.record(record.id) for record in found]

    # Writing, for tuners

    def start_run(
        self,
        target: TargetLike,
        *,
        compiler: str,
        seed: int | None = None,
        note: str | None = None,
        roofline: str | None = None,
    ) -> str:
        """Note a tuning run, and return its id."""
        machine = Target.parse(target)
        return commits.start_run(self._database, machine, compiler, seed, note, roofline)

    def commit_trials(self, run: str, trials: Iterable[Trial]) -> list[Record]:
        """Store a run's trials, failures included, in one transaction."""
        return commits.commit(self._database, trials, "tuned", run)

    def retime(
        self,
        record: Record,
        *,
        seconds: float,
        score: float | None = None,
        run: str | None = None,
        check: Check | None = None,
        doubt: str | None = None,
    ) -> Record:
        """Append a new measurement of `record` and retire it. Its pin follows."""
        result = commits.outcome("ok", seconds, score, doubt)
        return commits.revise(self._database, record, result, run, check)

    def demote(
        self,
        record: Record,
        *,
        status: str,
        error: str | None,
        run: str | None = None,
        check: Check | None = None,
    ) -> Record:
        """Append a failure of `record`, and stop serving its trace. Its pin is removed."""
        queries.checked_choice(status, "failure status", STATUSES[1:])
        result = commits.outcome(status, None, None, error)
        return commits.revise(self._database, record, result, run, check)

    def merge(
        self,
        workloads: Sequence[StoredWorkload] = (),
        runs: Sequence[Run] = (),
        records: Sequence[Record] = (),
        pin_changes: Sequence[PinChange] = (),
        events: Sequence[Event] = (),
    ) -> commits.Merged:
        """Add rows that already have ids. This is the layer under `registry.exchange`."""
        return commits.merge(self._database, workloads, runs, records, pin_changes, events)

    def merge_wants(self, tasks: Sequence[wants.Want], counts: Sequence[wants.Count]) -> None:
        """Add another registry's `want_counts`. What is counted here already is not added again."""
        self._database.write(partial(wants.merge, tasks=tasks, counts=counts), exclusive=True)

    # Looking up

    def best(self, workload: WorkloadLike, target: TargetLike = "cpu") -> Record | None:
        """The pin, else the best score, else None. A damaged record is skipped with a warning.

        Of equal scores the earlier record wins, and the same one in every registry.
        """
        task = self._task(workload, target)
        names = map(str, _target(workload, target).serving)
        ranked = (record for name in names for record in self._ranked(task | {"target": name}))
        tried: set[str] = set()
        for record in itertools.chain(self._pins(workload, target)[:1], ranked):
            if record.id not in tried and _replays(record):
                return record
            tried.add(record.id)
        return None

    def last_change(self) -> object:
        """Something that differs after any record is stored, or any pin is set or removed."""
        return self._database.read(lookups.last_change)

    def version(self) -> object:
        """As `last_change`, but it takes microseconds, and may differ when nothing has changed."""
        return self._database.version()

    def at(self, tag: str) -> Registry:
        """A read-only registry in memory that serves what this one did when the tag was made."""
        served = tags.records_of(self._database, tags.find(self._database, tag))
        hashes, runs = {x.workload_hash for x in served}, {x.run for x in served}
        rows = [row for digest in hashes for row in self.definitions(workload=digest)]
        then = Registry(":memory:")
        for digest in set(filter(None, map(calibrations.cited_by, served))):
            if (data := self.plans.calibration_data(digest)) is not None:
                then.plans.merge_calibration(digest, data)
        then.merge(rows, [run for run in self.runs() if run.id in runs], served)
        then._database.freeze(f"{self.location} at {tag}", "a tag never changes")
        return then

    def wanted(self) -> list[Task]:
        """What `want` has counted and nothing serves exactly yet, the heaviest first."""
        self.want.flush()
        counted = self._database.read(wants.stored)
        return [task for task in counted if self.best(task) is None]

    def pinned(self, workload: WorkloadLike, target: TargetLike = "cpu") -> Record | None:
        """The pin on this machine, at the nearest thread count. It is not replayed."""
        return next(iter(self._pins(workload, target)), None)

    def records(
        self,
        workload: WorkloadLike | None = None,
        target: TargetLike | None = None,
        *,
        limit: int | None = None,
    ) -> list[Record]:
        """Up to `limit` servable records, best first for each workload and target.

        They are not replayed: `record.schedule` raises `ScheduleError` if one is damaged.
        """
        limit = None if limit is None else checked_count(limit, "limit")
        if workload is not None and (target is not None or isinstance(workload, Task)):
            task = self._task(workload, target or "cpu")
            return self._database.read(partial(queries.best_first, task=task, limit=limit))
        exact = None if target is None else Target.parse(target)
        filters = Filters(workload=workload, target=exact, dialect=NATIVE)
        return list(itertools.islice(queries.top(self._database, limit, filters), limit))

    def history(self, workload: WorkloadLike, target: TargetLike = "cpu") -> list[Record]:
        """The live records, failures included, oldest first."""
        return self._fetch(lookups.HISTORY, self._task(workload, target))

    def trial_count(
        self, workload: WorkloadLike, target: TargetLike, compiler: str, check: Check | None = None
    ) -> int:
        """How many distinct candidates this compiler version has tried to a verdict. With `check`,
        one that was found wrong by another standard has none."""
        values = {**self._task(workload, target), "compiler": compiler}
        return self._database.read(lambda c: c.scalar(lookups.trial_count(check), values)) or 0

    def relatives(self, workload: WorkloadLike, by: str = "family") -> list[Relative]:
        """The stored workloads of the same `"family"` or `"anchor"` that have a record to serve."""
        queries.checked_choice(by, "relation", ("family", "anchor"))
        key = getattr(queries.as_workload(workload), f"{by}_hash")
        return self._database.read(partial(lookups.relatives, by=by, key=key))

    def recent(self, target: TargetLike, compiler: str, limit: int) -> list[Record]:
        """The newest live measured records of every workload, newest first."""
        values = {"dialect": NATIVE, "target": str(Target.parse(target)), "compiler": compiler}
        return self._fetch(lookups.RECENT, {**values, "limit": checked_count(limit, "limit")})

    def want_counts(self) -> tuple[list[wants.Want], list[wants.Count]]:
        """The rows behind `wanted`."""
        self.want.flush()
        return self._database.read(wants.rows)

    # Upkeep

    def prune(
        self,
        keep: int,
        *,
        dry_run: bool = False,
        workload: WorkloadLike | None = None,
        target: TargetLike | None = None,
        dialect: str | None = None,
    ) -> upkeep.Pruned:
        """Keep the best `keep` records of each workload and target, the pins, the demotions
        and what tags serve. Of a model, the whole frontier stays.

        No revert or undo brings back what is removed. Only its id stays, at 33 bytes, so that a
        later deletion covers its copies elsewhere. Calibrations that no plan cites go too, and so
        do the counts of wanted tasks that are served by now.
        """
        filters = Filters(workload=workload, target=target, dialect=dialect)
        return upkeep.prune(self._database, checked_count(keep, "keep", 1), dry_run, filters)

    def check(self) -> list[str]:
        """A sentence for each fault found. Replays every record that could be served."""
        return list(upkeep.check(self._database))

    def backup(self, path: Address) -> None:
        """Write a consistent copy to a new SQLite file, even while others write."""
        upkeep.backup(self._database, Location.parse(path))

    def _task(self, workload: WorkloadLike, target: TargetLike) -> dict[str, Any]:
        digest = queries.whole_hash(self._database, workload)
        return lookups.task_key(digest, _target(workload, target))

    def _fetch(self, query: sa.Select[Any], values: dict[str, Any]) -> list[Record]:
        return self._database.read(lambda connection: lookups.fetch(connection, query, values))

    def _pins(self, workload: WorkloadLike, target: TargetLike) -> list[Record]:
        return self._database.read(partial(lookups.pins_for, task=self._task(workload, target)))

    def _ranked(self, task: dict[str, Any]) -> Iterator[Record]:
        """The ranking, fetched in growing pages, since one record is nearly always enough."""
        for limit in (8**power for power in itertools.count()):
            found = self._fetch(lookups.RANKED, {**task, "limit": limit})
            yield from found
            if len(found) < limit:
                return


def _second_connection(database: Database) -> contextlib.AbstractContextManager[Database]:
    """Another connection, so that a wait for a lock holds up no lookup."""
    database.require_writable()
    if not (where := database.location).path and not where.url:
        return contextlib.nullcontext(database)
    patience = wants.PATIENCE_SECONDS
    return contextlib.closing(
        schema.open_database(where, readonly=False, create=False, retry_seconds=patience)
    )


def _target(workload: WorkloadLike, target: TargetLike) -> Target:
    """A task's own target stands unless another is asked for."""
    if isinstance(workload, Task) and target == "cpu":
        return workload.target
    return Target.parse(target)


def _as_trial(pair: tuple[Schedule, float]) -> Trial:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise ArgumentError(f"commit_many takes (schedule, seconds) pairs, not {pair!r}")
    return Trial(*pair)


def _replays(record: Record) -> bool:
    damage = record.damage()
    if damage is not None:
        message = f"skipping damaged record {record.id} of {record.workload_name!r}: {damage}"
        warnings.warn(message, DamagedRecordWarning, stacklevel=3)
    return damage is None
