"""Shortlists a task's nearest relatives, and ranks what their records become with the default.

Only the first tier of targets that has any offers lends. Each of its nearest workloads offers its
best record, which `adapt` turns into candidates. The analytic estimate ranks them, and between
close ones a record that scored better than its own estimate is favoured. If the default wins, that
is a miss.

Resolving has to cost less than compiling, so each costly step is taken only where it can matter.
"""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from registry.analysis.estimate import estimate
from registry.dispatch.adapt import Lender, at_home, refitted, replayed
from registry.dispatch.relatives import OTHER_KIND, Neighbour, neighbours
from registry.dispatch.resolution import Adaptation, Candidate
from registry.dispatch.sources import StoredSource, skip_damaged
from registry.errors import ScheduleError
from registry.rules import complete, default_schedule
from registry.schedule import Schedule, Task

SHORTLIST = 3
# The default was never measured, so its estimate must be lower by this factor.
MARGIN = 1.12
# The further a schedule is from what was measured, the less the measurement vouches for it.
_DOUBT_BY_ADAPTATION = {"replayed": 1.0, "anchor": 1.0, "refitted": 1.02, "resized": 1.06}
_DOUBT_BY_DISTANCE = 0.015  # For each e-fold of size.
# A record's score corrects its estimate, but only to this power, since the size differs.
_TRUST = 0.5
# Scores choose among the offers whose estimates are within this factor of the lowest.
_USUAL_ERROR = 1.25
_MOST_ASKED = 8
_TIERS = (
    "this target",
    "this machine with another thread count",
    "other machines with the same vector width",
    "other machines of the same kind",
)
_GPU_TIERS = ("this target", "its architecture", "other GPUs of its architecture", "other GPUs")


class _Offer(NamedTuple):
    lender: Lender
    adaptation: Adaptation
    schedule: Schedule
    seconds: float

    @property
    def cost(self) -> float:
        doubt = 1 + _DOUBT_BY_DISTANCE * self.lender.neighbour.distance
        return self.seconds * doubt * _DOUBT_BY_ADAPTATION[self.adaptation]


class _Contest:
    """The offers for one task. Relatives often lend the same steps, which are estimated once."""

    def __init__(self, task: Task, notes: list[str]) -> None:
        self.task, self.notes = task, notes
        self.lenders: list[Lender] = []
        self.offers: list[_Offer] = []

    def ask(self, near: Neighbour) -> None:
        """Replay the relative's best record that is not damaged."""
        relative, workload = near.relative, self.task.workload
        if (relative.workload_hash, relative.target) == (workload.hash, self.task.target):
            return  # Its records were just found damaged, or there would be an exact answer.
        same_family = near.source.family_of(relative.workload_hash) == workload.family_hash
        for record in near.source.ranked(relative.workload_hash, relative.target):
            lender = Lender(near, record, same_family)
            try:
                adapted = replayed(self.task, lender)
            except ScheduleError as error:
                skip_damaged(record, error, self.notes)
                continue
            if adapted is None:
                self.notes.append(f"The steps of record {record.id[:8]} do not fit this workload.")
            else:
                self._offer(lender, *adapted)
            if adapted is not None or record.decisions:
                self.lenders.append(lender)
            return

    def refit(self) -> None:
        """Refit the record that replays best, and resize the nearest."""
        derived = [lender for lender in self.lenders if lender.record.decisions]
        if not derived:
            return
        ranking = (offer.lender for offer in sorted(self.offers, key=lambda offer: offer.cost))
        leader = next((lender for lender in ranking if lender in derived), derived[0])
        for lender, keep_sizes in ((leader, True), (derived[0], False)):
            schedule = refitted(self.task, lender, keep_sizes=keep_sizes)
            if schedule is not None and _with_steps(schedule, self.offers) is None:
                self._offer(lender, "refitted" if keep_sizes else "resized", schedule)

    def ranked(self) -> tuple[Candidate, ...]:
        errors = _calibration(self.offers)
        costs = [offer.cost * errors.get(offer.lender, 1.0) for offer in self.offers]
        order = sorted(zip(costs, self.offers, strict=True), key=lambda pair: pair[0])
        least, best = order[0]

        is_strict = best.lender.neighbour.source.strict
        default = default_schedule(self.task.workload, self.task.target, strict=is_strict)
        ratio = self._estimate(default) / best.seconds
        if ratio * MARGIN < 1:
            ratio *= _default_overrating(best.lender)
        wins = ratio * MARGIN < 1
        if ratio < MARGIN and not wins and _is_default_at_home(best.lender):
            # Its measurement vouches for the rules, and not for the sizes that they chose there.
            least, ratio = least * ratio, 1.0
            order.insert(0, (least, best._replace(adaptation="resized", schedule=default)))
        unit = least * ratio if wins else least
        shared = [
            Candidate(schedule, how, cost / unit, lender.record, str(lender.neighbour.source))
            for cost, (lender, how, schedule, _) in order
        ]
        plain = Candidate(default, "default", least * ratio / unit)
        if wins:
            return (plain, *shared)
        return (shared[0], *sorted([*shared[1:], plain], key=lambda candidate: candidate.cost))

    def _offer(self, lender: Lender, adaptation: Adaptation, schedule: Schedule) -> None:
        self.offers.append(_Offer(lender, adaptation, schedule, self._estimate(schedule)))

    def _estimate(self, schedule: Schedule) -> float:
        twin = _with_steps(schedule, self.offers)
        return estimate(schedule) if twin is None else twin.seconds


def compete(task: Task, stores: Sequence[StoredSource], notes: list[str]) -> tuple[Candidate, ...]:
    """The winner, then the others by cost. Empty if there is nothing to share."""
    usable = [near for near in neighbours(task, stores) if near.tier != OTHER_KIND]
    for tier, members in itertools.groupby(usable, lambda near: near.tier):
        found, contest = list(members), _Contest(task, notes)
        for near in _shortlist(found):
            if len(contest.lenders) < SHORTLIST:
                contest.ask(near)
        contest.refit()
        if contest.offers:
            notes.append(
                f"Tried the nearest {len(contest.lenders)} of {len(found):,} related workloads "
                f"stored for {(_GPU_TIERS if task.target.is_gpu else _TIERS)[tier]}."
            )
            return contest.ranked()
    return ()


def _shortlist(found: list[Neighbour]) -> list[Neighbour]:
    """Nearest first, but with a place for one whose trace may cover every stage."""
    alike = next((near for near in found if near.same_stages), None)
    first = found[:_MOST_ASKED]
    if alike is None or alike in first[:SHORTLIST]:
        return first
    others = [near for near in first if near is not alike]
    return [*others[: SHORTLIST - 1], alike, *others[SHORTLIST - 1 :]]


def _calibration(offers: list[_Offer]) -> dict[Lender, float]:
    """Above 1 for a record that scored worse, for its estimate, than its rivals on its target."""
    ceiling = min(offer.cost for offer in offers) * _USUAL_ERROR
    close = [o for o in offers if o.cost <= ceiling and o.lender.record.score is not None]
    rivals = list(dict.fromkeys(offer.lender for offer in close))
    if len(rivals) < 2 or all(_with_steps(offer.schedule, close[:1]) for offer in close):
        return {}
    errors = {}
    for lender in rivals:
        if (seconds := _home_estimate(lender)) and lender.record.score:
            errors[lender] = lender.record.score / seconds
    factors = {}
    for lender, error in errors.items():
        target = lender.record.target_name
        peers = [theirs for other, theirs in errors.items() if other.record.target_name == target]
        factors[lender] = (error / statistics.geometric_mean(peers)) ** _TRUST
    return factors


def _default_overrating(lender: Lender) -> float:
    """How much the estimate overrates the default, judging by the record's own size.

    A tuned record was measured beside the default there, and is no slower. Any other was only
    preferred to it by someone, which counts for no more than the estimate's usual error.
    """
    record, seconds = lender.record, _home_estimate(lender)
    if seconds is None:
        return 1.0
    gap = max(seconds / estimate(default_schedule(record.workload, record.target)), 1.0)
    return gap if _won_search(lender) else min(gap, _USUAL_ERROR)


def _is_default_at_home(lender: Lender) -> bool:
    record = lender.record
    if not _won_search(lender):
        return False
    return default_schedule(record.workload, record.target).trace == record.trace


def _won_search(lender: Lender) -> bool:
    return lender.record.origin == "tuned" and not lender.record.pinned


def _home_estimate(lender: Lender) -> float | None:
    try:
        return estimate(complete(at_home(lender.record)))
    except ScheduleError:
        return None  # Its stored workload is damaged, but its steps replayed, so they are sound.


def _with_steps(schedule: Schedule, offers: list[_Offer]) -> _Offer | None:
    return next((o for o in offers if o.schedule.steps.trace == schedule.steps.trace), None)
