"""What dispatch has chosen for a task: a few schedules, and which of them serves which sizes."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from registry.dispatch import Resolution, resolve
from registry.dispatch.resolution import Kind
from registry.errors import ScheduleError
from registry.schedule import Schedule, Task, replay
from tuner.backends.choice import backend_for
from tuner.kernel.roles import selector_for
from tuner.kernel.samples import LateMisses, Sample, at_sizes, resolve_samples, stored_samples
from tuner.kernel.sizes import bind, label
from tuner.kernel.variants import Choice, following, reconcile
from tuner.runtime.program import Sizes
from tuner.runtime.selector import Selector

_MOST_REMEMBERED = 4  # A search profiles a model at a few sizes in turn, again and again.


class Variant(NamedTuple):
    """It serves the sizes nearest to its sample's. `origin` lent it its steps."""

    sample: Sample
    origin: Sample
    choice: Choice

    @property
    def kind(self) -> Kind:
        """What its answer is at any size but the one that it was made for."""
        answer = self.origin.resolution
        if answer.record is not None and not answer.task.workload.dims:
            return "shared"
        return "default" if self.choice.how == "refitted" else answer.kind


class Selection:
    """A workload of fixed sizes has one variant."""

    def __init__(self, task: Task, variants: Sequence[Variant], misses: LateMisses | None) -> None:
        self.task, self.variants, self.misses = task, variants, misses
        self.dims = task.workload.dims
        samples = [variant.sample.sizes for variant in variants]
        self.selector = selector_for(task.workload, samples) if self.dims else Selector()
        self._reported: set[tuple[int, ...]] = set()
        self._resolutions: dict[tuple[int, ...], Resolution] = {}

    @cached_property
    def schedules(self) -> list[Schedule]:
        if not self.dims:
            return [self.variants[0].origin.resolution.schedule]
        return [replay(self.task.workload, self.task.target, v.choice.trace) for v in self.variants]

    def choose(self, sizes: Sizes, *, every_miss: bool = False) -> int:
        """The variant for these valid sizes. If it is a miss, that is reported: unless
        `every_miss`, once for each doubling of a size, since a report takes milliseconds."""
        position: int = self.selector.nearest(sizes)
        variant = self.variants[position]
        if not self.misses or variant.kind not in ("shared", "default"):
            return position
        is_own = variant.origin.resolution.kind in ("exact", "manual")
        if not (is_own and sizes.items() >= variant.origin.sizes.items()):
            self.misses.note_call(self.task, sizes)
        if variant.kind == "default" and not self.misses.whole:
            scale = (position, *(sizes[name].bit_length() for name in self.dims))
            if every_miss or scale not in self._reported:
                self.misses.report(lambda: self.resolution_for(sizes))
                self._reported.add(scale)
        return position

    def resolution_for(self, given: Sizes) -> Resolution:
        """The schedule that runs at these sizes, and where it came from."""
        sizes = {name: given[name] for name in self.dims}
        if (found := self._resolutions.get(key := tuple(sizes.values()))) is None:
            if len(self._resolutions) >= _MOST_REMEMBERED:
                self._resolutions.clear()
            found = self._resolutions[key] = self._resolution_at(sizes)
        return found

    def _resolution_at(self, sizes: Sizes) -> Resolution:
        workload = bind(self.task.workload, sizes)
        variant = self.variants[int(self.selector.nearest(sizes))]
        answer = variant.origin.resolution
        if variant.choice.how == "kept" and answer.task.workload == workload:
            return answer
        task, kind = at_sizes(self.task, workload, sizes), variant.kind
        try:
            schedule = replay(workload, task.target, variant.choice.trace)
        except ScheduleError:  # An axis of 0 or 1 can take away the pattern that a rewrite needs.
            schedule = replay(self.task.workload, task.target, variant.choice.trace)
        notes = (*_provenance(variant), *(answer.notes if answer.missed else ()))
        record, source = (None, None) if kind == "default" else (answer.record, answer.source)
        missed = kind == "default"
        return Resolution(
            kind, task, schedule, record, source, nearest=answer.nearest, missed=missed, notes=notes
        )

    def description(self) -> list[dict[str, Any]]:
        """The variants as JSON data."""
        return [
            {
                "sizes": dict(variant.sample.sizes),
                "kind": variant.kind if self.dims else variant.origin.resolution.kind,
                "trace": variant.choice.trace,
            }
            for variant in self.variants
        ]


def select(
    task: Task,
    constants: Collection[str],
    given: Resolution | None = None,
    leaders: Sequence[Schedule] = (),
) -> Selection:
    """Ask the open dispatch blocks, unless the answer is `given`. A default packs its constants as
    one of the `leaders` does, if that costs little."""
    if given is None:
        backend_for(task.target).toolchain(task.target)  # Fails before dispatch goes on to tune.
    if not task.workload.dims:
        sample = following(Sample({}, given or resolve(task)), leaders, constants)
        choice = Choice(sample.resolution.schedule.trace, 0, "kept")
        return Selection(task, [Variant(sample, sample, choice)], None)
    samples, misses = ([Sample({}, given)], None) if given else resolve_samples(task)
    return _reconciled(task, samples, constants, leaders, misses)


def select_beside(task: Task, constants: Collection[str], leaders: Sequence[Schedule]) -> Selection:
    """For a dynamic form of a task that has been asked for. It takes what the open blocks have,
    but is no request of theirs, and so never a miss."""
    return _reconciled(task, stored_samples(task), constants, leaders, None)


def _reconciled(
    task: Task,
    samples: Sequence[Sample],
    constants: Collection[str],
    leaders: Sequence[Schedule],
    misses: LateMisses | None,
) -> Selection:
    samples = [following(sample, leaders, constants) for sample in samples]
    pairs = zip(samples, reconcile(task, samples, constants), strict=True)
    return Selection(task, [Variant(own, samples[c.origin], c) for own, c in pairs], misses)


def restored(task: Task, description: Sequence[Mapping[str, Any]]) -> Selection | None:
    """The selection with this `description`. None if its steps do not hold on the task's target."""
    variants = []
    for position, each in enumerate(description):
        try:
            schedule = replay(task.workload, task.target, each["trace"])
        except ScheduleError:
            return None
        answer = Resolution(each["kind"], task, schedule, source="the saved model")
        sample = Sample(each["sizes"], answer)
        variants.append(Variant(sample, sample, Choice(each["trace"], position, "kept")))
    return Selection(task, variants, None)


def _provenance(variant: Variant) -> list[str]:
    if not variant.sample.sizes:
        return []
    notes = [f"The dynamic kernel's variant for {label(variant.sample.sizes)} runs at this size."]
    origin = f"the schedule for {label(variant.origin.sizes)}"
    if variant.choice.how == "borrowed":
        notes.append(f"It is {origin}, since the variants share one packed layout.")
    elif variant.choice.how == "refitted":
        notes.append(f"It is {origin}, refitted to hold at every size with one packed layout.")
    return notes
