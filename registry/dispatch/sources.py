"""The two sources of manual and exact answers: a schedule function, and a registry."""

from __future__ import annotations

import itertools
import os
import warnings
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

from registry.dispatch.resolution import Resolution
from registry.errors import ArgumentError, DispatchError, ScheduleError
from registry.rules import ScheduleFn, apply_manual, complete
from registry.rules.spread import spread
from registry.schedule import Schedule, Task, replay
from registry.target import Target

if TYPE_CHECKING:
    from registry.store import Record, Registry

SourceLike: TypeAlias = "Registry | str | os.PathLike[str] | ScheduleFn"

_MOST_ANSWERS = 1024
_answers: weakref.WeakKeyDictionary[Registry, tuple[object, dict[object, Resolution]]] = (
    weakref.WeakKeyDictionary()
)


@dataclass(frozen=True)
class FunctionSource:
    function: ScheduleFn
    strict: bool = False

    def __str__(self) -> str:
        return f"the function {getattr(self.function, '__name__', type(self.function).__name__)}"

    def answer(self, task: Task, notes: list[str]) -> Resolution | None:
        schedule = apply_manual(self.function, task)
        if schedule is None:
            notes.append(f"It was declined by {self}.")
            return None
        if self.strict:
            require_strict(schedule, str(self))
        return Resolution("manual", task, schedule, source=str(self))


@dataclass(frozen=True)
class StoredSource:
    """An answer is kept until the registry changes, so a new record answers the next request."""

    registry: Registry
    strict: bool = False

    def __str__(self) -> str:
        return f"the registry {self.registry.location}"

    def answer(self, task: Task, notes: list[str]) -> Resolution | None:
        version, known = self.registry.version(), _answers.get(self.registry)
        if known is None or known[0] != version or len(known[1]) >= _MOST_ANSWERS:
            known = _answers[self.registry] = version, {}
        # Equal workloads may differ in their names, and so in their schedules. An entry keeps its
        # workload alive, so no other can have that id.
        key = id(task.workload), task.target, self.strict
        if (found := known[1].get(key)) is None:
            count = len(notes)
            if (found := self._looked_up(task, notes)) is None or len(notes) > count:
                return found
            known[1][key] = found
        return found.again(task)

    def _looked_up(self, task: Task, notes: list[str]) -> Resolution | None:
        pin = self.registry.pinned(task.workload, task.target)
        if pin and not self._allows(pin):
            notes.append(f"The pinned record {pin.id[:8]} is passed over, since it is not strict.")
            pin = None
        ranked = (r for each in task.target.serving for r in self.ranked(task.workload.hash, each))
        others = (record for record in ranked if pin is None or record.id != pin.id)
        for record in itertools.chain([pin] if pin else [], others):
            try:
                # On the caller's workload, whose names may differ from the stored one's.
                replayed = replay(task.workload, task.target, record.trace, record.decisions)
                schedule = made = complete(replayed)
                if record.target.threads == 1 < task.target.threads:
                    schedule = spread(made)
            except ScheduleError as error:
                skip_damaged(record, error, notes)
                continue
            if schedule.steps.trace != made.steps.trace:
                notes.append("It was pinned for one thread, and is adapted to several.")
            if record.pinned:
                return Resolution("manual", task, schedule, record, str(self))
            beaten = tuple(itertools.islice(others, 2))
            return Resolution("exact", task, schedule, record, str(self), runners_up=beaten)
        notes.append(f"No usable record of this workload and target is in {self}.")
        return None

    def family_of(self, workload_hash: str) -> str | None:
        rows = self.registry.definitions(workload=workload_hash, dialect="tunebook")
        return next((row.family_hash for row in rows), None)

    def ranked(self, workload_hash: str, target: Target) -> Iterator[Record]:
        """The pin, then the records by score. More are fetched only if the first few won't do."""
        seen: set[str] = set()
        for limit in (3 * 8**power for power in itertools.count()):
            found = self.registry.records(workload_hash, target, limit=limit)
            yield from (r for r in found if r.id not in seen and self._allows(r))
            if len(found) < limit:
                return
            seen.update(record.id for record in found)

    def _allows(self, record: Record) -> bool:
        return not self.strict or record.is_strict


Source: TypeAlias = FunctionSource | StoredSource


def as_source(given: SourceLike) -> Source:
    if callable(given):
        return FunctionSource(given)
    from sqlalchemy import URL  # Only here: a program that uses no registry loads no SQL.

    from registry.store import Registry

    if isinstance(given, Registry):
        return StoredSource(given)
    if not isinstance(given, str | os.PathLike | URL):
        raise ArgumentError(
            "a source of dispatch is a Registry, its path or URL, or a schedule_fn(task, sch), "
            f"not a {type(given).__name__}; pass several as separate arguments"
        )
    source = StoredSource(Registry(given, readonly=True))
    # Not at the end of the block, which may be entered again.
    weakref.finalize(source, source.registry.close)
    return source


def require_strict(schedule: Schedule, maker: str) -> None:
    if not schedule.is_strict:
        raise DispatchError(
            f"{maker} gives {schedule.workload.name!r} a rewrite that mixes elements, such as "
            "Winograd's, in a block with strict=True: leave out the one or the other"
        )


def adopt(task: Task, schedule: object, what: str) -> Schedule:
    """A caller's schedule, rebuilt on the task's own workload and target, and completed."""
    if not isinstance(schedule, Schedule):
        raise ArgumentError(
            f"{what} must be a Schedule, not a {type(schedule).__name__}. A record's is "
            "record.schedule, and a schedule_fn goes to dispatch()"
        )
    if schedule.workload != task.workload:
        raise ScheduleError(
            f"{what} was made for {schedule.workload.name!r}, which is not the same workload as "
            f"{task.name!r}.\nSchedule this workload, or commit that schedule and let dispatch "
            "share it."
        )
    return complete(replay(task.workload, task.target, schedule.trace, schedule.decisions))


def skip_damaged(record: Record, error: Exception, notes: list[str]) -> None:
    from registry.store import DamagedRecordWarning

    cause = " ".join(str(error).split())
    notes.append(f"Skipped record {record.id[:8]}, which is damaged: {cause}")
    message = f"skipping damaged record {record.id} of {record.workload_name!r}: {cause}"
    warnings.warn(message, DamagedRecordWarning, stacklevel=2)
