"""Makes the schedules of several sizes agree on one packed layout of the constants.

A layout follows the width of the register tile and not the cache blocks, so each size keeps its own
blocks. Where records disagree on the width, the layout that costs the others least wins, and those
are refitted to it. Their `explain()` then says so.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any, Literal, NamedTuple

from registry.analysis.estimate import estimate
from registry.dispatch.context import default_for
from registry.errors import ScheduleError
from registry.rules import (
    derive,
    for_every_size,
    rules_for,
    shapes_layout,
    strict_rules,
    traits,
)
from registry.schedule import Schedule, Task, replay
from tuner.backends.choice import backend_for
from tuner.kernel.code import identity
from tuner.kernel.samples import Sample
from tuner.kernel.sizes import evaluate
from tuner.lower import lower
from tuner.lower.layouts import layouts
from tuner.runtime import cache
from tuner.runtime.program import Argument

SPARE_BYTES = 256 << 10  # Layouts may differ where the copies cost no more than this in all.

_MOST_LEADERS = 4
_MOST_FOLLOWING_SLOWDOWN = 1.4  # Beyond it, a default has a layout of its own.
_COLD_BYTES_A_SECOND = 30e9  # Estimates are for warm caches, and a model's weights are cold.
# How much it matters to keep an answer as it is.
_WEIGHTS = {"manual": 10.0, "exact": 1.0, "shared": 0.3, "default": 0.3}
# An estimate cannot show a change to be better than what was measured or asked for.
_LEAST_SLOWDOWN = {"manual": 1.2, "exact": 1.05, "shared": 0.95, "default": 0.95}


class Choice(NamedTuple):
    """The steps for a sample. They come from the sample at position `origin`."""

    trace: list[Any]
    origin: int
    how: Literal["kept", "refitted", "borrowed"]


def reconcile(task: Task, samples: Sequence[Sample], constants: Collection[str]) -> list[Choice]:
    """A choice for each sample, all of which replay on the dynamic workload."""
    found = [_portable(task, sample, position) for position, sample in enumerate(samples)]
    own = [choice or _stand_in(task, found, position) for position, choice in enumerate(found)]
    size = sum(
        Argument("", x.shape, x.dtype).nbytes for x in task.workload.inputs if x.name in constants
    )
    alike = all(choice.trace == own[0].trace for choice in own)
    if alike or 8 * size <= SPARE_BYTES or not backend_for(task.target).packs_constants:
        return own

    def decide() -> bytes:
        return json.dumps(_LayoutSearch(task, samples, own, list(constants)).result()).encode()

    # Comparing layouts takes lowering, so the outcome is cached as code is.
    facts = [(s.sizes, s.resolution.kind, s.resolution.schedule.decisions) for s in samples]
    key = cache.key("variants", identity(task.workload, task.target), sorted(constants), own, facts)
    return [Choice(*choice) for choice in json.loads(cache.fetch(key, decide))]


def following(sample: Sample, leaders: Sequence[Schedule], constants: Collection[str]) -> Sample:
    """If its answer is a default, that with the layout of the first leader that suits its sizes."""
    own = sample.resolution.schedule
    if sample.resolution.kind != "default" or own.workload.dims:
        return sample
    for leader in leaders[:_MOST_LEADERS]:
        for offer in _like(leader, own):
            if own.is_strict and leader.is_strict and not offer.is_strict:
                continue
            if offer.trace == own.trace and layout_decisions(leader) == layout_decisions(own):
                return sample
            held = _holdings(leader, constants)
            reading = sum(held.values()) / _COLD_BYTES_A_SECOND
            is_fast = estimate(offer) <= max(_MOST_FOLLOWING_SLOWDOWN * estimate(own), reading)
            if is_fast and _holdings(offer, constants) == held:
                answer = dataclasses.replace(sample.resolution, schedule=offer)
                return sample._replace(resolution=answer)
    return sample


def _like(leader: Schedule, own: Schedule) -> Iterator[Schedule]:
    """Schedules of `own`'s workload that may have the leader's layout."""
    shape = layout_decisions(leader)
    # A loop goes by its position, which differs where other sizes have let loops be joined.
    sizes = {name: value for name, value in shape.items() if not isinstance(value, str)}
    more = len(own.workload.anchor.extents) - len(leader.workload.anchor.extents)
    moved = {name: str(int(x) + more) for name, x in shape.items() if name.endswith(".vector")}
    for decisions in (shape | moved, sizes):
        with contextlib.suppress(ScheduleError):
            yield derive(own.workload, own.target, decisions)


def _holdings(schedule: Schedule, constants: Collection[str]) -> dict[str, int]:
    """The bytes of each constant array that it needs, by its layout."""
    module = lower(schedule, constants, unrolled=False)
    packed = layouts(module.prepare) if module.prepare else {}
    return {
        " ".join(packed.get(buffer, [buffer.name])): evaluate(buffer.bytes, {})
        for buffer in module.run.bound
    }


def layout_decisions(schedule: Schedule) -> dict[str, Any]:
    return {name: value for name, value in schedule.decisions.items() if shapes_layout(name)}


def _portable(task: Task, sample: Sample, position: int) -> Choice | None:
    """Some steps need a fixed size."""
    made = sample.resolution.schedule
    with contextlib.suppress(ScheduleError):
        return Choice(for_every_size(task.workload, made).trace, position, "kept")
    every = strict_rules(task.target) if made.is_strict else rules_for(task.target)
    rules = [rule for rule in every if not traits(rule).needs_fixed_sizes]
    try:
        refitted = derive(made.workload, task.target, made.decisions, rules)
        trace = for_every_size(task.workload, refitted).trace
    except ScheduleError:
        return None
    return Choice(trace, position, "refitted")


def _stand_in(task: Task, found: Sequence[Choice | None], position: int) -> Choice:
    """The nearest sample's steps. Only on a GPU does the dynamic workload have a good default."""
    nearest = sorted(filter(None, found), key=lambda choice: abs(choice.origin - position))
    borrows = nearest and not task.target.is_gpu
    trace = nearest[0].trace if borrows else default_for(task).trace
    return Choice(trace, position, "refitted")


class _LayoutSearch:
    """Each layout is tried as the leader's; the one under which the other sizes lose least wins."""

    def __init__(
        self, task: Task, samples: Sequence[Sample], own: list[Choice], constants: list[str]
    ) -> None:
        self.task, self.samples, self.own, self.constants = task, samples, own, constants
        self._holdings: dict[str, dict[str, int]] = {}

    def result(self) -> list[Choice]:
        by_rank = sorted(range(len(self.own)), key=lambda n: (-self._weight(n), -n))
        distinct: dict[frozenset[str], int] = {}
        for position in by_rank:
            distinct.setdefault(frozenset(self._held(self.own[position])), position)
        least, best = math.inf, self.own
        for leader in list(distinct.values())[:_MOST_LEADERS]:
            held = dict(self._held(self.own[leader]))
            allowed = sum(held.values()) + SPARE_BYTES
            loss, chosen = 0.0, list(self.own)
            for position in by_rank:
                cost, chosen[position] = self._follow(position, leader, held, allowed)
                held |= self._held(chosen[position])
                loss += cost
                if loss >= least:
                    break
            else:
                least, best = loss, chosen
        return best

    def _follow(
        self, position: int, leader: int, held: dict[str, int], allowed: int
    ) -> tuple[float, Choice]:
        """The best steps for a sample that need little beyond what is `held`, and their loss."""

        def fits(choice: Choice) -> bool:
            return sum((held | self._held(choice)).values()) <= allowed

        if fits(self.own[position]):
            return 0.0, self.own[position]
        borrowed = [
            Choice(choice.trace, choice.origin, "borrowed") for choice in self.own if fits(choice)
        ]
        offers = [*borrowed, *self._refits(position, leader)]
        if not self._is_default(position):  # A size that has an answer must not become a miss.
            offers = [offer for offer in offers if not self._is_default(offer.origin)]
        before = self._seconds(position, self.own[position])
        timed = sorted(((self._seconds(position, c), c) for c in offers), key=lambda pair: pair[0])
        fitting = (pair for pair in timed if fits(pair[1]))
        seconds, choice = next(fitting, (math.inf, self.own[position]))
        least = _LEAST_SLOWDOWN[self.samples[position].resolution.kind]
        return self._weight(position) * math.log(max(seconds / before, least)), choice

    def _refits(self, position: int, leader: int) -> Iterator[Choice]:
        """The rules at the sample's size, with the leader's layout and various other decisions."""
        ours, theirs = (self.samples[n].resolution.schedule for n in (position, leader))
        shape = layout_decisions(theirs)
        rest = {k: v for k, v in ours.decisions.items() if not shapes_layout(k)}
        for decisions, origin in [(rest, position), ({}, leader), (theirs.decisions, leader)]:
            with contextlib.suppress(ScheduleError):
                made = derive(ours.workload, self.task.target, decisions | shape)
                if made.is_strict or not (ours.is_strict and theirs.is_strict):
                    yield Choice(for_every_size(self.task.workload, made).trace, origin, "refitted")

    def _held(self, choice: Choice) -> dict[str, int]:
        if (key := json.dumps(choice.trace)) not in self._holdings:
            self._holdings[key] = _holdings(self._dynamic(choice.trace), self.constants)
        return self._holdings[key]

    def _seconds(self, position: int, choice: Choice) -> float:
        workload = self.task.workload.bind(**self.samples[position].sizes)
        try:
            return estimate(replay(workload, self.task.target, choice.trace))
        except ScheduleError:  # It holds for every size, but cannot be told for this small one.
            return 1.0

    def _is_default(self, position: int) -> bool:
        return self.samples[position].resolution.kind == "default"

    def _weight(self, position: int) -> float:
        return _WEIGHTS[self.samples[position].resolution.kind]

    def _dynamic(self, trace: list[Any]) -> Schedule:
        return replay(self.task.workload, self.task.target, trace)
