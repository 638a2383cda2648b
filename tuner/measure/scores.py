"""The one rule for scores, by which records of kernels, models and users' kernels rank.

A machine's speed drifts, so times taken apart are never compared. A score is that of an *anchor*,
times the ratio that was measured beside it. A trial's anchor is the *incumbent*, which is the
winner of the latest race. A trial may be lucky, so only a race makes a new incumbent.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import TYPE_CHECKING

from tuner.measure.timing import Timing

if TYPE_CHECKING:
    from registry.store import Check, Record, Registry

FINALISTS = 4
CLEAR_WIN = 0.95  # A trial with a smaller lead may be noise, and waits for the final race.
_MARGIN = 1e-3  # Separates scores whose order matters, and whose true difference is unknown.
_DISTURBED_PENALTY = 0.05


def trial_score(timing: Timing, incumbent: Record | None) -> float:
    if incumbent is None or incumbent.score is None:
        return timing.seconds
    ratio = timing.ratio or timing.seconds / (incumbent.seconds or 1)
    if timing.disturbed:  # It stays behind, but in order, so that a later run retries the best.
        ratio = max(ratio, 1 + _DISTURBED_PENALTY * ratio)
    return incumbent.score * ratio


def race_scores(
    raced: Mapping[Record, Timing], anchors: Iterable[Record], below: float = math.inf
) -> dict[Record, float]:
    """An anchor keeps its score; several agree on their median. Without any, the first record's
    score is its time. All are lowered together if the winner's would not be `below` that."""
    ratios = {record: timing.ratio or 1 for record, timing in raced.items()}
    units = [x.score / ratios[x] for x in anchors if x.score]
    first = next(iter(raced))
    unit = statistics.median(units) if units else raced[first].seconds / ratios[first]
    unit = min(unit, (1 - _MARGIN) * below / min(ratios.values()))
    return {record: unit * ratio for record, ratio in ratios.items()}


def doubt(timing: Timing) -> str | None:
    """The `error` of a record whose time is not to be believed."""
    return "it was timed on a busy machine" if timing.disturbed else None


def store(
    db: Registry, run: str, record: Record, timing: Timing, score: float, check: Check | None = None
) -> Record:
    """The record's new version. `check` is for a record that was never checked before."""
    check = record.check or check
    return db.retime(
        record, seconds=timing.seconds, score=score, run=run, check=check, doubt=doubt(timing)
    )


def settle(
    db: Registry,
    run: str,
    raced: Mapping[Record, Timing],
    *,
    default: Record | None,
    incumbent: Record | None,
    check: Check | None,
    absent: Collection[Record] = (),
    is_current: Callable[[Record], bool] = lambda record: True,
) -> dict[Record, Record | None]:
    """Store a race of a search, so that its winner also ranks ahead of those that were `absent`.

    Returns each changed record's new version, or None if another process changed it first.
    """
    if any(timing.disturbed for timing in raced.values()):
        raced = _previous_order(raced, incumbent, default)
    # Leaders are picked for their low scores, so anchoring on them would lower the scale with
    # each race. The default runs whatever its score, and is the anchor from its second race on.
    preferred = default if default and default.original else None, incumbent
    anchors = [x for x in preferred if x and x in raced][:1] or list(raced)
    # An older compiler's record cannot be rescored: its new version would pass for this one's.
    older = min((x.score for x in absent if x.score and not is_current(x)), default=math.inf)
    scores = race_scores(raced, (x for x in anchors if is_current(x) and not x.error), older)
    retimed = {x: store(db, run, x, raced[x], score, check) for x, score in scores.items()}
    return {**retimed, **_move_behind(db, run, absent, min(scores.values()))}


def _previous_order(
    raced: Mapping[Record, Timing], incumbent: Record | None, default: Record | None
) -> dict[Record, Timing]:
    """Stands in for a disturbed race. What has never been in a quiet one stays behind."""
    proven = [x for x in raced if x.original and x.score and not x.error]
    fallback = next(x for x in (incumbent, default, *raced) if x and x in raced)
    leader = min(proven, key=lambda x: x.score or 0, default=fallback)
    timings = {}
    for record, timing in raced.items():
        ratio = record.score / leader.score if record.score and leader.score else 1
        ratio = ratio if record is leader or record in proven else max(ratio, 1 + _MARGIN)
        is_doubtful = not record.seconds or bool(record.error)
        timings[record] = Timing(record.seconds or timing.seconds, ratio, disturbed=is_doubtful)
    return timings


def _move_behind(
    db: Registry, run: str, absent: Iterable[Record], winner: float
) -> dict[Record, Record | None]:
    """Rescore, in their order, the records that luck would rank ahead of the winner's score.

    To move the winner ahead of them instead would give it the luckiest trial's score.
    """
    lucky = sorted((x for x in absent if x.score and x.score <= winner), key=lambda x: x.score or 0)
    live = {x.id for x in db.find(workload=lucky[0].workload_hash)} if lucky else set()
    moved: dict[Record, Record | None] = dict.fromkeys(lucky)
    for place, x in enumerate(lucky, 1):
        if x.id in live and x.seconds:  # Another process may have found it wrong since.
            score = winner * (1 + _MARGIN * place / len(lucky))
            moved[x] = db.retime(x, seconds=x.seconds, score=score, run=run, doubt=x.error)
    return moved
