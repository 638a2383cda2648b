"""One task's space of schedules, and the moves from a point of it to others."""

from __future__ import annotations

import functools
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from registry.errors import ScheduleError, TuningError
from registry.rules import Rule, derive, for_every_size, rules_for, sample, strict_rules, traits
from registry.schedule import Schedule, Task, replay
from registry.store import Record
from registry.workload.sampled import SampledWorkload
from tuner.search.fingerprint import fingerprint
from tuner.search.learning.features import Rows, features

Decisions: TypeAlias = Mapping[str, Any]


@dataclass(frozen=True, eq=False)
class Candidate:
    schedule: Schedule

    @functools.cached_property
    def fingerprint(self) -> bytes:
        return fingerprint(self.schedule)

    @functools.cached_property
    def features(self) -> Rows:
        return features(self.schedule)


@dataclass(frozen=True)
class Space:
    """A task's candidates. Methods give None for decisions that the rules refuse, and for a
    schedule of a dynamic workload that would hold at only one size."""

    task: Task
    rules: Sequence[Rule] | None = None
    strict: bool = False

    def default(self) -> Candidate:
        schedule = self._default
        if self.strict and not schedule.is_strict:
            raise TuningError("its rules prefer a rewrite that strict=True forbids")
        return Candidate(schedule)

    def derive(self, decisions: Decisions) -> Candidate | None:
        return self._portable(self._made(derive, decisions, self._rules))

    def sample(self, rng: random.Random) -> Candidate | None:
        return self._portable(self._made(sample, rng, self._rules))

    def replay(self, trace: Any, decisions: Any = None) -> Candidate | None:
        return self._made(replay, trace, decisions)

    def allowed(self, schedule: Schedule) -> Candidate | None:
        return None if self.strict and not schedule.is_strict else Candidate(schedule)

    @functools.cached_property
    def _rules(self) -> Sequence[Rule]:
        return (strict_rules if self.strict else rules_for)(self.task.target, self.rules)

    @functools.cached_property
    def _default(self) -> Schedule:
        workload, target = self.task.workload, self.task.target
        if _ports(usual := derive(workload, target, {}, self._rules)):
            return usual
        rules = [rule for rule in self._rules if not traits(rule).needs_fixed_sizes]
        return plain if _ports(plain := derive(workload, target, {}, rules)) else usual

    @functools.cached_property
    def _default_ports(self) -> bool:
        return _ports(self._default)

    def _portable(self, candidate: Candidate | None) -> Candidate | None:
        is_size_bound = candidate and not _ports(candidate.schedule) and self._default_ports
        return None if is_size_bound else candidate

    def _made(self, make: Callable[..., Schedule], *arguments: Any) -> Candidate | None:
        try:
            return self.allowed(make(self.task.workload, self.task.target, *arguments))
        except ScheduleError:
            return None

    def stored(self, record: Record) -> Candidate | None:
        """The record's schedule under this task's names, unless it is damaged or not allowed."""
        try:
            return self.replay(record.trace, record.decisions)
        except ScheduleError:
            return None

    def resized(self, schedule: Schedule, rng: random.Random) -> Candidate | None:
        """With one split factor changed: the only move for a schedule that no rule made."""
        trace = schedule.trace
        splits = [step["factors"] for step in trace if step["op"] == "split" and step["factors"]]
        if not splits:
            return None
        factors = rng.choice(splits)
        position = rng.randrange(len(factors))
        size = factors[position]
        step = 1 if size < 16 else schedule.target.vector_bytes // 4
        factors[position] = max(rng.choice([size * 2, size // 2, size + step, size - step]), 1)
        return self.replay(trace)


def _ports(schedule: Schedule) -> bool:
    try:
        if isinstance(schedule.workload, SampledWorkload):
            for_every_size(schedule.workload.general, schedule)
    except ScheduleError:
        return False
    return True


def mutated(schedule: Schedule, rng: random.Random) -> Decisions:
    """The schedule's decisions with one to three changed, a size more often to one nearby."""
    decisions = dict(schedule.decisions)
    names = [name for name, options in schedule.choices.items() if len(options) > 1]
    for name in rng.sample(names, min(rng.choice((1, 1, 1, 2, 2, 3)), len(names))):
        options, current = schedule.choices[name], decisions[name]
        near = _nearby(options, current)
        decisions[name] = rng.choice(near if near and rng.random() < 0.7 else options)
        if rng.random() < (0.15 if type(current) is int else 0.5):
            return _up_to(name, decisions)
    return decisions


def crossed(mother: Decisions, father: Decisions, rng: random.Random) -> Decisions:
    return {**father, **{name: value for name, value in mother.items() if rng.random() < 0.6}}


def neighbours(schedule: Schedule) -> Iterator[Decisions]:
    """One step along each coordinate."""
    for name, options in schedule.choices.items():
        for option in _nearby(options, schedule.decisions[name]):
            yield {**schedule.decisions, name: option}


def alternatives(schedule: Schedule) -> Iterator[Decisions]:
    """Each other kind of schedule that one decision leads to, with the sizes that it prefers."""
    for name, options in schedule.choices.items():
        for option in options:
            if type(option) is not int and option != schedule.decisions[name]:
                yield _up_to(name, {**schedule.decisions, name: option})


def _up_to(name: str, decisions: Decisions) -> Decisions:
    """Drops the later decisions, since they were made to suit this one's old value."""
    return dict(list(decisions.items())[: list(decisions).index(name) + 1])


def _nearby(options: Sequence[Any], current: Any) -> list[Any]:
    """The two sizes on either side of a size, and every option that is not one."""
    others = [option for option in options if option != current]
    if type(current) is not int:
        return others
    sizes = sorted(option for option in others if type(option) is int)
    below, above = [n for n in sizes if n < current], [n for n in sizes if n > current]
    return [*below[-2:], *above[:2], *(option for option in others if type(option) is not int)]
