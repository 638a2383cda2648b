"""Dispatch for a dynamic workload: the sizes that are worth asking about, and their answers."""

from __future__ import annotations

import contextlib
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from operator import call
from typing import NamedTuple

from registry.dispatch import Resolution, context
from registry.dispatch.relatives import OTHER_KIND, neighbours
from registry.dispatch.sources import Source, StoredSource
from registry.errors import DispatchError, ScheduleError, WorkloadError
from registry.schedule import Task, replay
from registry.workload import Workload
from registry.workload.scalar.index import Extent
from tuner.kernel.expected import variant_sizes
from tuner.kernel.roles import selector_for, typical_sizes
from tuner.kernel.sizes import evaluate, label, solve
from tuner.runtime.program import Sizes

MOST_STORED, MOST_BORROWED = 8, 4
_MOST_BOUND = 64  # Only binding tells our own records from those of a workload of the same extents.


class Sample(NamedTuple):
    """An answer for these sizes. Without any, it is for the dynamic workload as a whole."""

    sizes: Sizes
    resolution: Resolution


class _Match(NamedTuple):
    """A stored workload whose extents, or at least whose anchor's, are ours at `sizes`."""

    tier: int
    anchor_only: bool
    sizes: Sizes
    workload_hash: str


class LateMisses:
    """Tells the blocks that a kernel was compiled in of each size at which it runs a default.

    If they have had the `whole` task as a miss, its sizes are no further misses.
    """

    def __init__(self, scope: context.Scope, whole: bool) -> None:
        self._policy = "default" if callable(scope.on_miss) else scope.on_miss
        self._blocks, self.whole = weakref.WeakSet(scope.listeners), whole
        self.counters = scope.counters

    @staticmethod
    def heeded(each: Sequence[LateMisses]) -> Callable[[], bool]:
        """Tells whether one of their blocks is open, or acts on misses even when it is not."""
        acts = any(x.counters or x._policy != "default" for x in each)
        blocks = [weakref.ref(block) for block in {block for x in each for block in x._blocks}]
        return lambda: acts or any(block and block.is_open for block in map(call, blocks))

    def note_call(self, task: Task, sizes: Sizes) -> None:
        own = {name: sizes[name] for name in task.workload.dims}
        for block in self._blocks:
            block.note_call(task, own)
        for counter in self.counters:
            counter.tally(task, own)

    def report(self, miss: Callable[[], Resolution]) -> None:
        if self._blocks or self._policy != "default":
            answer = miss()
            for block in self._blocks:
                block.note(answer)
            context.after_miss(answer, self._policy, ())


def resolve_samples(task: Task) -> tuple[list[Sample], LateMisses | None]:
    """The answers of the open blocks. If there is none, they see one miss: `task` itself.

    If only some sizes have none, that matters once a call comes near one of them.
    """
    if (scope := context.open_scope()) is None:
        return _ask(task, [], share=False), None
    samples = _ask(task, scope.sources, scope.share)
    if _answers(samples):
        if callable(scope.on_miss):  # No call compiles, so this is its last chance.
            samples = [_handled(sample, scope) for sample in samples]
        scope.log(_answers(samples))
        return samples, LateMisses(scope, whole=False)
    answer = _miss(task, samples)
    try:
        answer = context.after_miss(answer, scope.on_miss, scope.sources)
    finally:
        scope.log([answer])
    if answer.kind != "default":
        return [Sample({}, answer)], None
    # A handler may have tuned some sizes.
    samples = _ask(task, scope.sources, scope.share) if callable(scope.on_miss) else samples
    return samples, LateMisses(scope, whole=True)


def stored_samples(task: Task) -> list[Sample]:
    """What the open blocks' registries have for it, which they are not told of."""
    scope = context.open_scope()
    stores = [x for x in scope.sources if isinstance(x, StoredSource)] if scope else []
    return _ask(task, stores, share=bool(scope and scope.share))


def _handled(sample: Sample, scope: context.Scope) -> Sample:
    if not sample.resolution.missed:
        return sample
    answer = context.after_miss(sample.resolution, scope.on_miss, scope.sources)
    scope.log([answer])
    return Sample(sample.sizes, answer)


def at_sizes(task: Task, workload: Workload, sizes: Sizes) -> Task:
    """The task for `workload`, which is the dynamic one of `task` bound to `sizes`."""
    named = task.name != task.workload.name
    name = f"{task.name}[{label(sizes).replace(' ', '')}]" if named else None
    return Task(workload, task.target, name=name, weight=task.weight, footprint=task.footprint)


def is_binding(workload: Workload, other: Workload) -> bool:
    """Whether `other` is `workload` at some sizes."""
    sizes = not other.dims and _fitting(workload, _extents(workload), other.sizes)
    with contextlib.suppress(WorkloadError):
        return bool(sizes and workload.bind(**sizes) == other)
    return False


def _ask(task: Task, sources: Sequence[Source], share: bool) -> list[Sample]:
    """A source that answers for the whole workload gets every size that none before it claims."""
    whole, failure = None, None
    for position, source in enumerate(sources):
        try:
            whole = source.answer(task, [])
        except DispatchError as error:
            failure = failure or error  # A function that needs numbers gets them below.
        if whole is not None:
            sources = sources[:position]
            break

    samples = []
    for sizes in variant_sizes(task.workload, _stored_sizes(task, sources, share)):
        with contextlib.suppress(WorkloadError):
            bound = at_sizes(task, task.workload.bind(**sizes), sizes)
            answer = context.ask(bound, sources, share and whole is None)
            samples.append(Sample(sizes, whole if whole and answer.missed else answer))

    if failure and not any(_is_by_function(task, sample.resolution) for sample in samples):
        raise failure
    if whole and all(sample.resolution is whole for sample in samples):
        return [Sample({}, whole)]
    if not samples:
        return [Sample({}, Resolution("default", task, context.default_for(task), missed=True))]
    return samples


def _is_by_function(task: Task, answer: Resolution) -> bool:
    """Whether a function scheduled this sample, with steps that hold for every size."""
    if answer.kind != "manual" or answer.record is not None or answer.task.workload.dims:
        return False
    try:
        replay(task.workload, task.target, answer.schedule.trace)
    except ScheduleError:
        return False
    return True


def _answers(samples: Sequence[Sample]) -> list[Resolution]:
    """Sizes that only fill the gaps between tuned ones are nothing that the caller asked for."""
    given = list(dict.fromkeys(s.resolution for s in samples if not s.resolution.missed))
    return [answer for answer in given if answer.kind != "shared"] or given


def _miss(task: Task, samples: Sequence[Sample]) -> Resolution:
    sizes, middle = samples[len(samples) // 2]
    example = {name: [s.sizes[name] for s in samples if s.sizes] for name in task.workload.dims}
    details = middle.explain_miss().split("\n  ")[1:]
    notes = (
        *([f"At {label(sizes)}:", *(f"  {line}" for line in details)] if sizes else []),
        f"Its sizes are dynamic, so tune it at samples, such as dims={example}.",
    )
    return Resolution("default", task, context.default_for(task), missed=True, notes=notes)


def _stored_sizes(task: Task, sources: Sequence[Source], share: bool) -> list[Sizes]:
    """A spread of the stored sizes: this workload's own on this target, before any other's."""
    matches = list(_matches(task, sources, share))
    hashes = {(match.tier, match.workload_hash) for match in matches}
    own: list[Sizes] = []
    borrowed: list[Sizes] = []
    for tier, anchor_only in sorted({(m.tier, m.anchor_only) for m in matches}):
        # Pins ignore the thread count, so tier 1 is always asked.
        if tier > 1 and (own or borrowed):
            break
        group = [m.sizes for m in matches if (m.tier, m.anchor_only) == (tier, anchor_only)]
        for sizes in _spread(group, selector_for(task.workload).distance):
            if len(own) == MOST_STORED:
                return own
            with contextlib.suppress(WorkloadError):
                found = own if (tier, task.workload.bind(**sizes).hash) in hashes else borrowed
                if sizes not in found:
                    found.append(sizes)
    return own or (borrowed[:MOST_BORROWED] if share else [])


def _spread(
    candidates: Sequence[Sizes], distance: Callable[[Sizes, Sizes], float]
) -> Iterator[Sizes]:
    """The largest, then each time the one that those before it cover worst."""
    gaps = dict.fromkeys(range(len(candidates)), math.inf)
    for _ in range(min(len(candidates), _MOST_BOUND)):
        chosen = max(gaps, key=lambda n: (gaps[n], math.prod(candidates[n].values())))
        yield candidates[chosen]
        del gaps[chosen]
        gaps = {n: min(gap, distance(candidates[chosen], candidates[n])) for n, gap in gaps.items()}


def _matches(task: Task, sources: Sequence[Source], share: bool) -> Iterator[_Match]:
    workload, extents = task.workload, _extents(task.workload)
    stores = [source for source in sources if isinstance(source, StoredSource)]
    member = _any_member(workload) if stores else None
    for near in neighbours(Task(member, task.target), stores) if member else ():
        tier, relative = near.tier, near.relative
        if tier == OTHER_KIND or (tier > 1 and not share):
            continue
        if sizes := _fitting(workload, extents, relative.sizes):
            yield _Match(tier, False, sizes, relative.workload_hash)
        elif sizes := _fitting(workload, workload.anchor.extents, relative.anchor_sizes):
            yield _Match(tier, True, sizes, relative.workload_hash)


def _any_member(workload: Workload) -> Workload | None:
    """Relatives are stored under the hashes of bound sizes."""
    for sizes in typical_sizes(workload)[1:]:
        with contextlib.suppress(WorkloadError):
            return workload.bind(**sizes)
    return None


def _fitting(workload: Workload, extents: Sequence[Extent], stored: Sequence[int]) -> Sizes | None:
    if len(extents) != len(stored) or not all(type(size) is int for size in stored):
        return None
    pairs = list(zip(extents, stored, strict=True))
    if any(isinstance(extent, int) and extent != size for extent, size in pairs):
        return None
    sizes = solve(pairs)
    if len(sizes) < len(workload.dims) or any(evaluate(e, sizes) != n for e, n in pairs):
        return None
    # What was made for no work at all is no schedule for the sizes beside it.
    is_empty = any(size == 0 for extent, size in pairs if not isinstance(extent, int))
    return None if is_empty else {name: sizes[name] for name in workload.dims}


def _extents(workload: Workload) -> list[Extent]:
    return [extent for stage in workload.stages for extent in stage.extents]
