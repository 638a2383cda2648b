"""Which of a model's plans are worth having, and which of them an error budget allows."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from registry.store.record import Record
from registry.workload.model_key import ModelKey


class StoredModel(NamedTuple):
    """A model on one target. `plans` is its frontier."""

    key: ModelKey
    target: str
    plans: tuple[Record, ...]
    pinned: Record | None


def error_of(record: Record) -> float:
    """Where it was never measured, it may be anything, unless the plan is not lossy."""
    error, is_lossy, _ = record.outline
    return error if error is not None else math.inf if is_lossy else 0.0


def allows(max_error: float | None, record: Record) -> bool:
    """Without a budget, nothing lossy is allowed. With one, a pin need not have been measured."""
    if max_error is None:
        return not record.outline.is_lossy
    return error_of(record) <= max_error or (record.pinned and record.outline.error is None)


def frontier(plans: Iterable[Record]) -> list[Record]:
    """The sound plans that are the fastest within some budget, or without one, by rising error."""
    found: list[Record] = []
    least_error = math.inf
    for record in sorted((x for x in plans if x.score), key=lambda x: x.score or 0):
        if record.damage():
            continue
        # A lossy plan may have shown no error, and still cannot stand in for one that is not.
        is_first_exact = allows(None, record) and not any(allows(None, x) for x in found)
        if error_of(record) < least_error or is_first_exact:
            found.append(record)
            least_error = min(least_error, error_of(record))
    return sorted(found, key=lambda x: (error_of(x), x.outline.is_lossy))


def is_searched(record: Record) -> bool:
    """Whether a search on samples made it."""
    return record.origin != "manual" and record.outline.calibration is not None


def difference(
    before: Sequence[Record], after: Sequence[Record]
) -> tuple[Record | None, Record | None] | None:
    """What each side serves at the largest budget at which they differ, or None if they never do.

    Each is the pin, if there is one, and the frontier."""
    sides = [[x for x in side if not x.damage()] for side in (before, after)]
    budgets = sorted({error_of(x) for side in sides for x in side}, reverse=True)
    for budget in (*budgets, None):
        old, new = (_served(side, budget) for side in sides)
        if (old and old.trace_json) != (new and new.trace_json):
            return old, new
    return None


def _served(plans: Iterable[Record], max_error: float | None) -> Record | None:
    allowed = (x for x in plans if allows(max_error, x))
    return min(allowed, key=lambda x: (not x.pinned, x.score), default=None)


def by_model(plans: Iterable[Record]) -> list[StoredModel]:
    """A model whose own row is damaged is left out, and `check` reports it."""
    groups: dict[tuple[str, str], list[Record]] = {}
    for record in plans:
        if not record.damage():
            groups.setdefault((record.workload_hash, record.target_name), []).append(record)
    return [
        StoredModel(
            own[0].model, target, tuple(frontier(own)), next((x for x in own if x.pinned), None)
        )
        for (_, target), own in groups.items()
    ]
