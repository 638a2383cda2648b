"""Adapts the best records of a task's nearest relatives to it, and ranks them with the default."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import statistics
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from registry.dispatch.estimate import estimate
from registry.dispatch.nearest import OTHER_KIND, Neighbour, neighbours
from registry.dispatch.resolution import Adaptation, Candidate
from registry.dispatch.sources import StoredSource, skip_damaged
from registry.errors import ScheduleError
from registry.rules import complete, default_schedule, derive
from registry.schedule import Schedule, Task, replay, replay_anchor
from registry.target import Target
from registry.workload import Workload

if TYPE_CHECKING:
    from registry.store import Record

SHORTLIST = 3
# The default was never measured, so its estimate must be lower by this factor.
MARGIN = 1.15
# What a score says about the estimate's error holds only in part at another size.
_TRUST = 0.5
# The further a record has come, the less its tuning vouches for: cost for each e-fold of size.
_DOUBT = 0.02
_MOST_ASKED = 8
_TIERS = (
    "this target",
    "this machine with another thread count",
    "other machines with the same vector width",
    "other machines of the same kind",
)


class _Lender(NamedTuple):
    """A record, what it becomes on the task, and how its score compares with its own estimate."""

    neighbour: Neighbour
    record: Record
    adapted: list[tuple[Adaptation, Schedule]]
    error: float | None


def compete(task: Task, stores: Sequence[StoredSource], notes: list[str]) -> tuple[Candidate, ...]:
    """The winner, then the others by cost. Empty if there is nothing to share."""
    usable = [near for near in neighbours(task, stores) if near.tier != OTHER_KIND]
    for tier, members in itertools.groupby(usable, lambda near: near.tier):
        found = list(members)
        asked = (_lender(task, near, notes) for near in _shortlist(found))
        lenders = list(itertools.islice(filter(None, asked), SHORTLIST))
        if lenders:
            notes.append(
                f"Tried the nearest {len(lenders)} of {len(found):,} related workloads "
                f"stored for {_TIERS[tier]}."
            )
            return _ranked(task, lenders)
    return ()


def _shortlist(found: list[Neighbour]) -> list[Neighbour]:
    """Nearest first, but with a place for the family: only its traces cover every stage."""
    kin = next((near for near in found if near.same_family), None)
    first = found[:_MOST_ASKED]
    if kin is None or kin in first[:SHORTLIST]:
        return first
    others = [near for near in first if near is not kin]
    return [*others[: SHORTLIST - 1], kin, *others[SHORTLIST - 1 :]]


def _lender(task: Task, near: Neighbour, notes: list[str]) -> _Lender | None:
    relative = near.relative
    if (relative.workload_hash, relative.target) == (task.workload.hash, task.target):
        return None  # Its records were just found damaged, or there would be an exact answer.
    for record in near.source.ranked(relative.workload_hash, relative.target):
        try:
            own, seconds = _at_home(record, record.definition)
        except ScheduleError as error:
            skip_damaged(record, error, notes)
            continue
        adapted = list(_adaptations(task, own, near.same_family))
        if not adapted:
            notes.append(f"Record {record.id[:8]} of {record.workload_name} does not fit.")
            return None
        return _Lender(near, record, adapted, record.score and record.score / seconds)
    return None


# A record compares by its contents, but for its definition, so a changed row is never mistaken.
@functools.lru_cache(maxsize=256)
def _at_home(record: Record, definition: str | None) -> tuple[Schedule, float]:
    """A record's schedule on its own workload and target, and its estimate there."""
    own = replay(record.workload, record.target, record.trace, record.decisions)
    return own, estimate(complete(own))


def _adaptations(
    task: Task, own: Schedule, same_family: bool
) -> Iterator[tuple[Adaptation, Schedule]]:
    """Replaying keeps the tiles that were measured. Refitting fits them to the new sizes."""
    workload, target = task.workload, task.target
    kept = None
    if same_family:
        with contextlib.suppress(ScheduleError):
            kept = complete(replay(workload, target, own.trace))
            yield "replayed", kept
    if kept is None:
        with contextlib.suppress(ScheduleError):
            kept = complete(replay_anchor(workload, target, own))
            yield "anchor", kept
    if own.decisions:
        with contextlib.suppress(ScheduleError):
            refitted = derive(workload, target, own.decisions)
            if kept is None or refitted.trace != kept.trace:
                yield "refitted", refitted


def _ranked(task: Task, lenders: list[_Lender]) -> tuple[Candidate, ...]:
    shared = [
        Candidate(
            schedule,
            adaptation,
            estimate(schedule) * _calibration(lender, lenders),
            lender.record,
            str(lender.neighbour.source),
        )
        for lender in lenders
        for adaptation, schedule in lender.adapted
    ]
    shared.sort(key=lambda candidate: candidate.cost)
    best = shared[0]

    plain = default_schedule(task.workload, task.target)
    default = Candidate(plain, "default", estimate(plain))
    if default.cost * MARGIN < estimate(best.schedule):
        default = dataclasses.replace(default, cost=default.cost * _flattery(best.record))
    # Calibration chooses among the records; against the default, both estimates are raw.
    scale = best.cost / estimate(best.schedule)
    default = dataclasses.replace(default, cost=default.cost * scale)
    winner = default if default.cost * MARGIN < best.cost else best
    others = sorted((c for c in (*shared, default) if c is not winner), key=lambda c: c.cost)
    return tuple(dataclasses.replace(c, cost=c.cost / winner.cost) for c in (winner, *others))


def _calibration(lender: _Lender, lenders: list[_Lender]) -> float:
    """Above 1 for a record that is slower for its estimate than the others from its target."""
    doubt = 1 + _DOUBT * lender.neighbour.distance
    if lender.error is None:
        return doubt
    target = lender.neighbour.relative.target
    peers = [each.error for each in lenders if each.neighbour.relative.target == target]
    return doubt * float((lender.error / statistics.geometric_mean(filter(None, peers))) ** _TRUST)


def _flattery(record: Record | None) -> float:
    """A tuned record is no slower than the default at its own size, where both were measured. If
    the estimate says otherwise there, it flatters the default by at least that much."""
    if record is None or record.origin != "tuned" or record.pinned:
        return 1.0
    seconds = _at_home(record, record.definition)[1]
    return max(seconds / _default_estimate(record.workload, record.target), 1.0)


@functools.lru_cache(maxsize=256)
def _default_estimate(workload: Workload, target: Target) -> float:
    return estimate(default_schedule(workload, target))
