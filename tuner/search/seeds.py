"""The schedules that a search starts from: the best of its task's relatives."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from registry.dispatch.adapt import decisions_for
from registry.errors import ScheduleError
from registry.rules import complete, derive
from registry.schedule import replay_anchor
from registry.store import Record, Registry, Relative
from tuner.search.space import Candidate, Decisions, Space


def seeds_from(db: Registry, space: Space, relatives: Sequence[Relative]) -> list[Candidate]:
    """The relatives' best schedules, carried over to this task."""
    records = [r for x in relatives for r in db.records(x.workload_hash, x.target, limit=2)]
    return [seed for record in records for seed in _carried(record, space) if seed is not None]


def _carried(record: Record, space: Space) -> Iterator[Candidate | None]:
    workload, target = space.task.workload, space.task.target
    try:
        same_family = record.workload.family_hash == workload.family_hash
        if record.decisions and record.origin != "manual":
            decisions = decisions_for(space.task, record, same_family)
            yield space.derive(decisions)
            yield space.derive(_learned(record, decisions, same_family))
        if same_family:
            yield space.replay(record.trace)
        else:
            yield space.allowed(complete(replay_anchor(workload, target, record.schedule)))
    except ScheduleError:
        return  # It is damaged, or does not fit: one seed fewer.


def _learned(record: Record, decisions: Decisions, same_family: bool) -> Decisions:
    """The decisions in which its search overruled the rules. The rest suit only its sizes."""
    kinds = {name: value for name, value in record.decisions.items() if type(value) is not int}
    usual = derive(record.workload, record.target, kinds).decisions

    def key(name: str) -> str:
        return name if same_family else name.partition(".")[2]

    sizes = {name: value for name, value in record.decisions.items() if name not in kinds}
    alike = {key(name) for name, value in sizes.items() if usual.get(name) == value}
    return {name: value for name, value in decisions.items() if key(name) not in alike}
