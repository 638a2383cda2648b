"""Where dispatch looks for the configuration of a user's own kernel."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from registry.dispatch.resolution import Config, CustomResolution, CustomTask, Kind
from registry.dispatch.sources import Source, StoredSource
from registry.errors import ArgumentError, DispatchError, TargetError
from registry.target import KINDS, Target, gpu
from registry.workload.custom import CustomWorkload, canonical

if TYPE_CHECKING:
    from registry.store import Record, Registry

_MOST_RANKED, _MOST_LENDERS, _MOST_CHECKED = 64, 16, 4
_UNKNOWN_TIER = 3


class Configs(Protocol):
    default: Config

    def find(self, stored: Mapping[str, Any]) -> Config | None:
        """The configuration of the space that was stored so, if there still is one."""


class Checker(NamedTuple):
    """`fault` runs a configuration on copies of the call's arguments, and says what is wrong.
    A call `is_unusual` if it gives a parameter itself or passes an array twice, as no trial did."""

    fault: Callable[[Config], str | None]
    has_reference: bool
    is_unusual: bool


class Relative(NamedTuple):
    tier: int
    distance: float
    workload: CustomWorkload
    target: str


def target_name(target: Target | str) -> str:
    """Text that starts as our targets do must be one. Any other names some machine."""
    is_ours = isinstance(target, str) and target.partition(" ")[0] in KINDS
    if is_ours or isinstance(target, Target):
        return str(Target.parse(target))
    if not isinstance(target, str) or not 0 < len(name := " ".join(target.split())) <= 200:
        raise ArgumentError(
            f"a target is a Target or a name of up to 200 characters, not {target!r}"
        )
    return name


def relatives(db: Registry, task: CustomTask) -> list[Relative]:
    """The kernel's other tasks, nearest first. Those of another family are infinitely far."""
    own = task.workload
    found = [
        Relative(tier, own.distance(workload), workload, target)
        for workload, target in db.configurations.namesakes(own)
        if (workload, target) != (own, task.target)
        and (tier := _tier(task.target, target)) is not None
    ]
    found.sort(key=lambda x: (x.tier, x.distance, x.workload.version != own.version))
    return sorted(found, key=lambda x: x.distance == math.inf)


class ConfigLookup:
    """A `Lookup` for one call. A configuration without a verdict for this very call is served only
    if it passes a check. There is no `checker` for a call that cannot be made here."""

    stacklevel = 5

    def __init__(self, task: CustomTask, space: Configs, checker: Checker | None) -> None:
        self.task, self._space, self._checker = task, space, checker
        self._task = replace(task, tune=None)  # A block's log must not keep a call's arrays alive.
        self._failed: set[str] = set()
        self._checks_left = _MOST_CHECKED

    def own(self, source: Source, notes: list[str]) -> CustomResolution | None:
        if not isinstance(source, StoredSource):
            return None
        target = _ours(self._task.target)
        for name in map(str, target.serving) if target else [self._task.target]:
            for record, is_trusted in self._records(source.registry, name):
                if config := self._admitted(record, is_trusted, notes):
                    kind: Kind = "manual" if record.pinned else "exact"
                    return CustomResolution(kind, self._task, config, record, str(source))
        notes.append(f"No usable record of this key and version is in {source}.")
        return None

    def shared_or_default(
        self, stores: Sequence[StoredSource], share: bool, notes: list[str]
    ) -> CustomResolution:
        task = self._task
        lenders = [(near, x) for x in stores if share for near in relatives(x.registry, task)]
        lenders = sorted((x for x in lenders if x[0].distance < math.inf), key=lambda x: x[0][:2])
        for near, store in lenders[:_MOST_LENDERS]:
            ranked = store.registry.configurations.ranked(near.workload, near.target, _MOST_RANKED)
            for record in ranked:
                if config := self._admitted(record, False, notes):
                    notes.append(f"It was made for {_difference(task, near)}.")
                    return CustomResolution("shared", task, config, record, str(store))
        return CustomResolution("default", task, self._space.default, missed=True)

    def adopt(
        self, miss: CustomResolution, given: object, stores: Sequence[StoredSource]
    ) -> CustomResolution:
        if not isinstance(given, Mapping) or (config := self._space.find(given)) is None:
            name = self._task.name
            raise DispatchError(f"on_miss gave {name} {given!r}, which is not in its space")
        unchecked, checker = ConfigLookup(self._task, self._space, None), self._checker
        for store in stores:
            if (stored := unchecked.own(store, [])) and stored.config == config:
                must_check = stored.kind == "exact" and checker and checker.is_unusual
                return miss if must_check and checker and checker.fault(config) else stored
        return replace(miss, kind="manual", config=config, source="on_miss")

    def _records(self, db: Registry, target: str) -> Iterator[tuple[Record, bool]]:
        """The records of this key, best first, and whether each needs no check."""
        task, checker, store = self._task, self._checker, db.configurations
        older = store.ranked(task.unqualified, target, _MOST_RANKED) if task.unqualified else []
        leaders = (*store.ranked(task.workload, target, 0), *older)
        yield from ((x, True) for x in leaders if x.pinned)
        tried = [x for x in store.history(task.workload, target) if x.score or x.status != "ok"]
        failures = (x for x in {x.trace_json: x for x in tried}.values() if x.status != "ok")
        self._failed |= {canonical(x.config) for x in failures if not x.damage()}
        # Times from different `measure=` functions, or from one and the tuner, do not compare.
        latest = [x for x in tried if x.score and x.compiler == tried[-1].compiler]
        can_check = bool(checker and checker.has_reference) or any(x.check for x in tried)
        is_usual = not (checker and checker.is_unusual)
        for record in sorted(latest, key=lambda x: x.score or 0):
            yield record, is_usual and (record.check is not None or not can_check)
        yield from ((x, False) for x in older)

    def _admitted(self, record: Record, is_trusted: bool, notes: list[str]) -> Config | None:
        if (config := None if record.damage() else self._space.find(record.config)) is None:
            if not any(note.endswith("in the space.") for note in notes):
                notes.append(f"Record {record.id[:8]} is passed over: it is not in the space.")
            return None
        if is_trusted:
            return config
        if (text := canonical(config)) in self._failed:
            return None
        if self._checker is None:
            return config
        if config == self._space.default and not self._checker.has_reference:
            # It is its own reference. But once another has been checked and failed, this is a miss.
            return config if self._checks_left == _MOST_CHECKED else None
        if not self._checks_left:
            return None
        self._checks_left -= 1
        if fault := self._checker.fault(config):
            self._failed.add(text)
            notes.append(f"Record {record.id[:8]} is passed over: here, {fault}.")
        return None if fault else config


def _difference(task: CustomTask, near: Relative) -> str:
    parts = [f"the key {near.workload.key}"] * (near.workload.key != task.workload.key)
    parts += ["another version"] * (near.workload.version != task.workload.version)
    return " and ".join(parts + [near.target] * (near.target != task.target))


def _ours(name: str) -> Target | None:
    try:
        return Target.parse(name) if " -" in name else None
    except TargetError:
        return None


def _tier(ours: str, theirs: str) -> int | None:
    """As `Target.tier`. Another tuner's name for this very GPU is next to it."""
    a, b = _ours(ours), _ours(theirs)
    if a and b:
        return a.tier(b)
    if ours == theirs:
        return 0
    return 1 if _model(ours, a) == _model(theirs, b) else _UNKNOWN_TIER


def _model(name: str, target: Target | None) -> list[str]:
    return gpu.words_of(target.model.rpartition("-")[0] if target else name)
