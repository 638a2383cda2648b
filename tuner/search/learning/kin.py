"""Finds the stored tasks most like a new one, at a cost that does not grow with the registry."""

from __future__ import annotations

import numpy as np

from registry.schedule import Task
from registry.store import Registry
from registry.store.record import Relative
from registry.target import Target

_NEAREST = {"family": 3, "anchor": 2}
_ROWS_A_LOOKUP = 32  # On average: a group of n is read again after n / 32 lookups.


class Kin:
    """Keeps what it read of each family, so other processes' tasks may show a little late."""

    def __init__(self, db: Registry) -> None:
        self._db = db
        self._groups: dict[tuple[str, str, Target], _Group] = {}

    def nearest(self, task: Task) -> list[Relative]:
        """The few tasks of its family, and then of its anchor's, that are most like `task`."""
        found: list[Relative] = []
        for relation, count in _NEAREST.items():
            group = self._groups.get(key := _key(task, relation))
            if group is None or group.lookups * _ROWS_A_LOOKUP >= len(group.members):
                stored = self._db.relatives(task.workload, by=relation)
                group = self._groups[key] = _Group(task, stored)
            known = {(task.workload.hash, task.target), *map(_identity, found)}
            near = group.nearest(task.workload.anchor_sizes, count + len(known))
            found += [relative for relative in near if _identity(relative) not in known][:count]
        return found

    def add(self, task: Task) -> None:
        """Note that `task` now has a record to serve."""
        workload = task.workload
        new = Relative(workload.hash, task.name, task.target, workload.sizes, workload.anchor_sizes)
        for relation in _NEAREST:
            if group := self._groups.get(_key(task, relation)):
                group.extend([new])


class _Group:
    """The relatives that can lend to one target."""

    def __init__(self, task: Task, stored: list[Relative]) -> None:
        self._target = task.target
        self.lookups = 0
        self.members: list[Relative] = []
        self._known: set[tuple[str, Target]] = set()
        self._tiers = np.empty(0)
        self._logs = np.empty((0, len(task.workload.anchor_sizes)))
        self.extend(sorted(stored, key=lambda r: (r.workload_hash, str(r.target))))

    def extend(self, relatives: list[Relative]) -> None:
        tiers = {target: self._target.tier(target) for target in {r.target for r in relatives}}
        new = [
            relative
            for relative in relatives
            if tiers[relative.target] is not None
            and len(relative.anchor_sizes) == self._logs.shape[1]
            and _identity(relative) not in self._known
        ]
        if new:
            self.members += new
            self._known.update(map(_identity, new))
            self._tiers = np.append(self._tiers, [tiers[r.target] or 0 for r in new])
            sizes = np.array([relative.anchor_sizes for relative in new], np.float64)
            self._logs = np.concatenate([self._logs, np.log1p(sizes)])

    def nearest(self, sizes: tuple[int, ...], count: int) -> list[Relative]:
        self.lookups += 1
        apart = np.abs(self._logs - np.log1p(np.array(sizes, np.float64))).sum(axis=1)
        return [self.members[n] for n in np.lexsort((apart, self._tiers))[:count]]


def _key(task: Task, relation: str) -> tuple[str, str, Target]:
    return relation, getattr(task.workload, f"{relation}_hash"), task.target


def _identity(relative: Relative) -> tuple[str, Target]:
    return relative.workload_hash, relative.target
