"""An answer of dispatch, and its explanation."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from registry.dispatch.differences import differences, signature
from registry.durations import duration
from registry.errors import ScheduleError
from registry.schedule import Schedule, Task
from registry.workload.custom import CustomWorkload, canonical

if TYPE_CHECKING:
    from registry.store import Record

Config: TypeAlias = dict[str, Any]
Kind: TypeAlias = Literal["manual", "exact", "shared", "default"]
Adaptation: TypeAlias = Literal["replayed", "anchor", "refitted", "resized", "default"]

_ADAPTATIONS = {
    "replayed": "its steps replayed",
    "anchor": "its anchor's steps replayed",
    "refitted": "its decisions refitted",
    "resized": "its structure with new sizes",
}


@dataclass(frozen=True)
class Candidate:
    """A schedule that competed in sharing. The default has no record.

    `cost` is an estimate, never a measurement, and is relative: the winner's is 1.
    """

    schedule: Schedule = field(repr=False)
    adaptation: Adaptation
    cost: float
    record: Record | None = None
    source: str | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Resolution:
    """`record` is None for a schedule that is not stored. `candidates` are in order of rank.

    `missed` says that no source answered, even if `on_miss` then did; `nearest` is then the stored
    record that is most like the task, if there is any.
    """

    kind: Kind
    task: Task
    schedule: Schedule
    record: Record | None = None
    source: str | None = None
    candidates: tuple[Candidate, ...] = ()
    nearest: Record | None = None
    runners_up: tuple[Record, ...] = ()
    missed: bool = False
    notes: tuple[str, ...] = ()

    def again(self, task: Task) -> Resolution:
        """For another request of the same workload, with a schedule that its caller may change."""
        twin = object.__new__(Resolution)
        vars(twin).update(vars(self), task=task, schedule=self.schedule.copy())
        return twin

    def explain(self) -> str:
        """Which schedule won, where it came from, and what else was considered."""
        head = f"{self.task.name} on {self.task.target}"
        return "\n  ".join((head, *self._verdict(), *self._considered(), *self.notes))

    def explain_miss(self) -> str:
        head = f"no schedule for {self.task.name!r} on {self.task.target}."
        return "\n  ".join((head, *self._nearest(), *self.notes))

    def __repr__(self) -> str:
        record = f", record {self.record.id[:8]}" if self.record else ""
        return f"<Resolution {self.kind} for {self.task.name!r} on {self.task.target}{record}>"

    def _verdict(self) -> Iterator[str]:
        if self.kind == "default":
            yield "default: a miss, so the rules' preferred schedule is used"
        elif self.record is None:
            yield f"{self.kind}: scheduled by {self.source}"
        else:
            how = f", {_ADAPTATIONS[self.candidates[0].adaptation]}" if self.candidates else ""
            yield f"{self.kind}: {label(self.record)} from {self.source}{how}"
            yield from self._origin(self.record)
        yield from self._nearest()

    def _nearest(self) -> Iterator[str]:
        if self.nearest is not None:
            yield f"nearest: {label(self.nearest)}"
            yield from self._origin(self.nearest)

    def _origin(self, record: Record) -> Iterator[str]:
        yield f"  made for {_subject(record)}"
        yield f"  on {record.target_name}"
        for difference in differences(self.task, record):
            yield f"  differs: {difference}"

    def _considered(self) -> Iterator[str]:
        if self.runners_up:
            yield f"ahead of: {', '.join(map(label, self.runners_up))}"
            own = self.record.seconds if self.record else None
            if own and any(0 < (x.seconds or 0) < own for x in self.runners_up):
                yield "Times were taken at different moments. Records rank by their races' scores."
        if self.candidates:
            yield "considered, with estimated time against the winner's:"
        for each in self.candidates:
            what = "the default schedule"
            if record := each.record:
                how = _ADAPTATIONS[each.adaptation]
                what = f"record {record.id[:8]} of {record.workload_name}, {how}"
            yield f"  {each.cost:6.2f}×  {what}"
        if any(each.cost < 1 for each in self.candidates):
            yield "The default's estimate is lower, but not by enough to beat a stored schedule."


@dataclass(frozen=True)
class CustomTask:
    """A call of a user's own kernel. In `on_miss`, `tune(db, trials=…, seconds=…)` tunes it.

    The version of `workload` covers all that a verdict depends on. That of `unqualified` covers
    the source alone, as do the records of older registries.
    """

    workload: CustomWorkload
    target: str
    tune: Callable[..., Any] | None = field(default=None, compare=False, repr=False)
    unqualified: CustomWorkload | None = field(default=None, compare=False, repr=False)
    weight = 1

    @property
    def name(self) -> str:
        return self.workload.name

    @property
    def title(self) -> str:
        return f"{self.name}{self.workload.key} on {self.target}"


@dataclass(frozen=True)
class CustomResolution:
    """As a `Resolution`, with a `config` for its schedule."""

    kind: Kind
    task: CustomTask
    config: Config
    record: Record | None = None
    source: str | None = None
    missed: bool = False
    notes: tuple[str, ...] = ()

    def explain(self) -> str:
        origin = f"{label(self.record)} from {self.source}" if self.record else self.source
        verdict = f"{self.kind}: {origin or 'a miss, so the first configuration is used'}"
        return "\n  ".join((self.task.title, verdict, canonical(self.config), *self.notes))

    def explain_miss(self) -> str:
        return "\n  ".join((f"no configuration for {self.task.title}.", *self.notes))


def label(record: Record) -> str:
    time = "never measured" if record.seconds is None else duration(record.seconds)
    return f"record {record.id[:8]} ({record.origin}, {'pinned, ' * record.pinned}{time})"


def _subject(record: Record) -> str:
    try:
        workload = record.workload
    except ScheduleError:
        return record.workload_name
    shape = workload.spec or signature(workload)
    return shape if shape == workload.name else f"{workload.name}: {shape}"
