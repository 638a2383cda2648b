"""Finds the stored workloads that are nearest to a task, without reading their definitions."""

from __future__ import annotations

import functools
import heapq
import itertools
import json
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from registry.dispatch.differences import differences
from registry.dispatch.sources import StoredSource
from registry.errors import TargetError
from registry.schedule import Task

if TYPE_CHECKING:
    from registry.store import Record, Relative

OTHER_KIND = 4  # The tier after the last one that can share.
# A miss with no relatives at all looks through this many workloads for something to name.
_MOST_STRANGERS = 512
_STRANGERS_COMPARED = 3


class Neighbour(NamedTuple):
    """`tier` is `Target.tier`'s. `same_stages` is that it has as many extents, as a family does."""

    tier: int
    distance: float
    same_stages: bool
    relative: Relative
    source: StoredSource


def neighbours(task: Task, stores: Sequence[StoredSource]) -> list[Neighbour]:
    """Those with the task's anchor: by tier, then by distance in the anchor's log extents."""
    workload, target, found = task.workload, task.target, []
    for source in stores:
        for relative in source.registry.relatives(workload, by="anchor"):
            tier = target.tier(relative.target)
            apart = distance(workload.anchor_sizes, relative.anchor_sizes)
            alike = len(relative.sizes) == len(workload.sizes)
            if apart != math.inf:
                found.append(
                    Neighbour(OTHER_KIND if tier is None else tier, apart, alike, relative, source)
                )
    return sorted(
        found,
        key=lambda n: (
            n.tier,
            n.distance,
            n.relative.workload_hash != workload.hash,
            not n.same_stages,
            abs(n.relative.target.threads - target.threads),
        ),
    )


def distance(ours: tuple[int, ...], theirs: tuple[int, ...]) -> float:
    """Infinite unless the extents line up, which they do not in a damaged row."""
    try:
        return math.dist(_logs(ours), _logs(theirs))
    except (TypeError, ValueError):
        return math.inf


@functools.lru_cache(maxsize=16384)
def _logs(sizes: tuple[int, ...]) -> tuple[float, ...]:
    return tuple(math.log(max(size, 0.5)) for size in sizes)


def nearest_record(task: Task, stores: Sequence[StoredSource]) -> Record | None:
    """What a miss is compared with: the most alike workload, on whatever target."""
    related = neighbours(task, stores)
    for near in sorted(related, key=lambda n: (n.distance, not n.same_stages)):
        for record in near.source.ranked(near.relative.workload_hash, near.relative.target):
            return record
    strangers = [record for source in stores for record in _strangers(task, source)]
    return min(strangers, key=lambda record: _unlikeness(task, record), default=None)


def _strangers(task: Task, source: StoredSource) -> Iterator[Record]:
    """The best records of the few workloads whose extents are most like the task's."""
    rows = itertools.islice(source.registry.definitions(dialect="tunebook"), _MOST_STRANGERS)
    ours = task.workload.anchor_sizes
    queue = [(distance(ours, _sizes(row.anchor_sizes)), n, row.hash) for n, row in enumerate(rows)]
    heapq.heapify(queue)
    left = _STRANGERS_COMPARED
    while queue and left:
        leaders = list(source.registry.find(top=1, workload=heapq.heappop(queue)[-1]))
        left -= bool(leaders)
        yield from (record for record in leaders if math.isfinite(_unlikeness(task, record)))


def _sizes(text: str | None) -> tuple[int, ...]:
    try:
        return tuple(json.loads(text or ""))
    except (TypeError, ValueError):
        return ()


def _unlikeness(task: Task, record: Record) -> float:
    try:
        return len(differences(task, record))
    except TargetError:
        return math.inf
