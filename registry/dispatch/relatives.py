"""Finds a task's relatives, for sharing, dynamic sizes, seeds and training, by sizes alone.

A relative is a stored task of the same family or with the same anchor. The nearest is on the most
alike target, and then has the least distance between the logarithms of the anchors' extents.
"""

from __future__ import annotations

import functools
import heapq
import itertools
import json
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from registry.dispatch.differences import differences
from registry.dispatch.sources import StoredSource
from registry.errors import TargetError
from registry.schedule import Task
from registry.target import Target

if TYPE_CHECKING:
    from registry.store import Record, Registry, Relative

OTHER_KIND = 4  # The tier after the last one that can share.
# A miss with no relatives at all looks through this many workloads for something to name.
_MOST_UNRELATED = 512
_UNRELATED_COMPARED = 3
_NEAREST = {"family": 3, "anchor": 2}
_ROWS_A_LOOKUP = 32  # On average: a group of n is read again after n / 32 lookups.


class Neighbour(NamedTuple):
    """`tier` ranks its target, as `Target.tier`. With `same_stages` it may be of one family."""

    tier: int
    distance: float
    same_stages: bool
    relative: Relative
    source: StoredSource


def neighbours(task: Task, stores: Sequence[StoredSource]) -> list[Neighbour]:
    """The stored tasks with this task's anchor, nearest first."""
    workload, target = task.workload, task.target
    ours, count = _logs(workload.anchor_sizes), len(workload.sizes)
    found = [
        Neighbour(tier, math.dist(ours, logs), len(relative.sizes) == count, relative, source)
        for source in stores
        for tier, logs, relative in _placed(task, source.registry.relatives(workload, by="anchor"))
    ]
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


class _Placed(NamedTuple):
    tier: int
    logs: tuple[float, ...]
    relative: Relative


def _placed(task: Task, relatives: Iterable[Relative]) -> Iterator[_Placed]:
    """Each relative's tier and log sizes. Damaged rows, whose extents do not fit, are left out."""
    ours = task.workload.anchor_sizes
    for relative in relatives:
        if _distance(ours, relative.anchor_sizes) != math.inf:
            tier, logs = task.target.tier(relative.target), _logs(relative.anchor_sizes)
            yield _Placed(OTHER_KIND if tier is None else tier, logs, relative)


class RelativeCache:
    """Finds the relatives of many tasks in a row. Other processes' tasks may show up late."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._groups: dict[tuple[str, str, Target], dict[tuple[str, Target], _Placed]] = {}
        self._lookups = Counter[tuple[str, str, Target]]()

    def nearest(self, task: Task) -> list[Relative]:
        """The nearest few of its family, and then a few others with its anchor."""
        ours = _logs(task.workload.anchor_sizes)
        found: dict[tuple[str, Target], Relative] = {}
        for relation, count in _NEAREST.items():
            key = _group_of(task, relation)
            if self._lookups[key] * _ROWS_A_LOOKUP >= len(self._groups.get(key, ())):
                stored = self._registry.relatives(task.workload, by=relation)
                stored = sorted(stored, key=lambda r: (r.workload_hash, str(r.target)))
                self._groups[key], self._lookups[key] = _usable(task, stored), 0
            self._lookups[key] += 1
            known = {(task.workload.hash, task.target), *found}
            near = heapq.nsmallest(
                count + len(known),
                self._groups[key].items(),
                key=lambda item: (item[1].tier, math.dist(ours, item[1].logs)),
            )
            found.update([(k, placed.relative) for k, placed in near if k not in known][:count])
        return list(found.values())

    def add(self, task: Task) -> None:
        """Note that `task` now has a record to serve."""
        from registry.store import Relative  # Only here: dispatch alone loads no SQL.

        workload = task.workload
        new = Relative(workload.hash, task.name, task.target, workload.sizes, workload.anchor_sizes)
        for relation in _NEAREST:
            self._groups.get(_group_of(task, relation), {}).update(_usable(task, [new]))


def _group_of(task: Task, relation: str) -> tuple[str, str, Target]:
    return relation, getattr(task.workload, f"{relation}_hash"), task.target


def _usable(task: Task, relatives: list[Relative]) -> dict[tuple[str, Target], _Placed]:
    usable = (placed for placed in _placed(task, relatives) if placed.tier != OTHER_KIND)
    return {(x.relative.workload_hash, x.relative.target): x for x in usable}


def _distance(ours: tuple[int, ...], theirs: tuple[int, ...]) -> float:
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
    unrelated = [record for source in stores for record in _unrelated_records(task, source)]
    return min(unrelated, key=lambda record: _unlikeness(task, record), default=None)


def _unrelated_records(task: Task, source: StoredSource) -> Iterator[Record]:
    """The best records of the few workloads whose extents are most like the task's."""
    rows = itertools.islice(source.registry.definitions(dialect="tunebook"), _MOST_UNRELATED)
    ours = task.workload.anchor_sizes
    queue = [(_distance(ours, _sizes(row.anchor_sizes)), n, row.hash) for n, row in enumerate(rows)]
    heapq.heapify(queue)
    left = _UNRELATED_COMPARED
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
