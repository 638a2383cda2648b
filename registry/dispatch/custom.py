"""Dispatch for users' own kernels: which configuration a call gets, and why."""

from __future__ import annotations

import json
import math
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias

from registry.dispatch import context
from registry.dispatch.resolution import Kind, label
from registry.dispatch.sources import StoredSource
from registry.errors import ArgumentError, DispatchError, TargetError
from registry.target import Target
from registry.target.target import KINDS
from registry.workload.custom import CustomWorkload, canonical

if TYPE_CHECKING:
    from registry.store import Record, Registry

Config: TypeAlias = dict[str, Any]

_MOST_RANKED, _MOST_LENDERS = 64, 16
_UNKNOWN_TIER = 3


class Configs(Protocol):
    default: Config

    def find(self, stored: Mapping[str, Any]) -> Config | None:
        """The configuration of the space that was stored so, if there still is one."""


@dataclass(frozen=True)
class CustomTask:
    """While `on_miss` has it, `tune(db, trials=…, seconds=…)` tunes the call that missed."""

    workload: CustomWorkload
    target: str
    tune: Callable[..., Any] | None = field(default=None, compare=False, repr=False)
    weight = 1

    @property
    def name(self) -> str:
        return self.workload.name


@dataclass(frozen=True)
class Answer:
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
        head = f"{self.task.name}{self.task.workload.key} on {self.task.target}"
        return "\n  ".join((head, verdict, canonical(self.config), *self.notes))


class Relative(NamedTuple):
    tier: int
    distance: float
    workload: CustomWorkload
    target: str


def target_name(target: Target | str) -> str:
    """Text that starts as our targets do must be one. Any other names some machine."""
    if isinstance(target, Target) or (
        isinstance(target, str) and target.partition(" ")[0] in KINDS
    ):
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
    return sorted(
        found,
        key=lambda x: (
            x.distance == math.inf,
            x.tier,
            x.distance,
            x.workload.version != own.version,
        ),
    )


def resolve(task: CustomTask, space: Configs) -> Answer:
    """Under the open blocks. Their schedule functions are not asked."""
    plain = replace(task, tune=None)  # A block must not keep a call's arrays alive.
    if (scope := context.open_scope()) is None:
        note = "No dispatch block is open, so no source was asked."
        return Answer("default", plain, space.default, missed=True, notes=(note,))
    stores = [source for source in scope.sources if isinstance(source, StoredSource)]
    answer = _ask(plain, space, stores, scope.share)
    try:
        if answer.missed:
            answer = _after_miss(answer, task, space, scope.on_miss, stores)
        return answer
    finally:
        logged: Any = answer
        scope.log([logged])


def _ask(task: CustomTask, space: Configs, stores: Sequence[StoredSource], share: bool) -> Answer:
    notes = list[str]()
    for store in stores:
        for name in _serving(task.target):
            for record, config in _usable(store.registry, task.workload, name, space, notes):
                kind: Kind = "manual" if record.pinned else "exact"
                return Answer(kind, task, config, record, str(store), notes=tuple(notes))
        notes.append(f"No usable record of this key and version is in {store}.")
    lenders = [(near, x) for x in stores if share for near in relatives(x.registry, task)]
    lenders = sorted((x for x in lenders if x[0].distance < math.inf), key=lambda x: x[0][:2])
    tried = (x.registry.configurations.history(task.workload, task.target) for x in stores)
    failed = {
        record.trace_json for each in tried if lenders for record in each if record.status != "ok"
    }
    for near, store in lenders[:_MOST_LENDERS]:
        for record, config in _usable(store.registry, near.workload, near.target, space, []):
            if not any(_same(text, config) for text in failed):
                notes.append(f"It was made for {_difference(task, near)}.")
                return Answer("shared", task, config, record, str(store), notes=tuple(notes))
    notes += ["Sharing is turned off."] * (not share)
    return Answer("default", task, space.default, missed=True, notes=tuple(notes))


def _usable(
    db: Registry, workload: CustomWorkload, target: str, space: Configs, notes: list[str]
) -> Iterator[tuple[Record, Config]]:
    passed = 0
    for record in db.configurations.ranked(workload, target, _MOST_RANKED):
        if config := None if record.damage() else space.find(record.config):
            yield record, config
        elif (passed := passed + 1) == 1:
            notes.append(f"Record {record.id[:8]} is passed over: it is not in the space.")


def _after_miss(
    miss: Answer, task: CustomTask, space: Configs, on_miss: Any, stores: Sequence[StoredSource]
) -> Answer:
    text = f"no configuration for {task.name}{task.workload.key} on {task.target}."
    text = "\n  ".join((text, *miss.notes))
    if on_miss == "error":
        raise DispatchError(f"{text}\nTune it, or pass on_miss='default' to use the default.")
    if on_miss == "warn":
        warnings.warn(f"{text}\nThe default is used.", context.MissWarning, stacklevel=5)
    if not callable(on_miss):
        return miss
    with context.handling_a_miss():
        given = on_miss(task)
    if given is None:
        return miss
    if not isinstance(given, Mapping) or (config := space.find(given)) is None:
        raise DispatchError(f"on_miss gave {task.name} {given!r}, which is not in its space")
    stored = _ask(miss.task, space, stores, share=False)
    if stored.record and stored.config == config:
        return replace(stored, missed=True)
    return replace(miss, kind="manual", config=config, source="on_miss")


def _same(stored: str, config: Config) -> bool:
    try:
        return canonical(json.loads(stored)) == canonical(config)
    except ValueError:
        return False


def _difference(task: CustomTask, near: Relative) -> str:
    parts = [f"the key {near.workload.key}"] * (near.workload.key != task.workload.key)
    parts += ["another version"] * (near.workload.version != task.workload.version)
    return " and ".join(parts + [near.target] * (near.target != task.target))


def _ours(name: str) -> Target | None:
    try:
        return Target.parse(name) if " -" in name else None
    except TargetError:
        return None


def _serving(name: str) -> list[str]:
    return [str(each) for each in target.serving] if (target := _ours(name)) else [name]


def _tier(ours: str, theirs: str) -> int | None:
    """As `Target.tier`. Another tuner's name for this very GPU is next to it."""
    a, b = _ours(ours), _ours(theirs)
    if a and b:
        return a.tier(b)
    if ours == theirs:
        return 0
    return 1 if _model(ours, a) == _model(theirs, b) else _UNKNOWN_TIER


def _model(name: str, target: Target | None) -> list[str]:
    own = target.model.rpartition("-")[0] if target else name
    return [word for word in re.findall(r"[a-z0-9]+", own.lower()) if word != "nvidia"]
