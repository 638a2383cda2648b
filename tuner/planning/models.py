"""Tunes whole models: first the plan of each, and then the layers that this gives it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from registry.durations import duration
from registry.errors import ArgumentError, TunebookError, WorkloadError
from registry.schedule import Task
from registry.store import Registry
from registry.store.connection.location import Address
from registry.store.model_plan import ModelPlan
from registry.target import Target
from registry.workload.sampled import SampledWorkload
from tuner.build import made_up
from tuner.build.compiled import CompiledModel
from tuner.graph.model import Model
from tuner.graph.sites import precisions_in, sites_of
from tuner.graph.sizes import fixed
from tuner.planning.chains import choose_chains
from tuner.planning.earlier import earlier_work
from tuner.planning.errors import Accept
from tuner.planning.model_race import ROUNDS, ModelRace
from tuner.planning.model_search import ModelSearch
from tuner.planning.precisions import PrecisionSearch
from tuner.planning.samples import Sample, Samples
from tuner.planning.times import TURN_SECONDS, Shares, total
from tuner.search.progress import lines
from tuner.search.result import TuneResult
from tuner.search.settings import Settings
from tuner.search.tasks import Dims, checked_dims, suffix
from tuner.search.tune import TuningWarning, search, writable

_MOST_SHARE = 0.25  # Models are not raced if that would take more of the time limit.
_SECONDS_A_KERNEL = 0.08  # To compile it, on one core of several
_CHAINS_SHARE = 0.35  # The most of the time left that goes to fusing layers


class Subject(NamedTuple):
    """A model to tune, at some sizes of its dimensions. Without those, at its samples'."""

    model: Model
    sizes: Sequence[Mapping[str, int]]
    samples: Samples | None = None

    def tasks(self, target: Target) -> list[Task]:
        return [x for at in self.sizes for x in _tasks_at(self.model, at, target, self.samples)]


class ModelTime(NamedTuple):
    """The seconds of all its layers, with what was served before a run and with what is now."""

    name: str
    sizes: Mapping[str, int]
    before: float
    after: float
    is_changed: bool = True
    is_disturbed: bool = False
    error: float | None = None  # Of its plan, if that is lossy

    def __str__(self) -> str:
        at = "".join(f", {name}={size}" for name, size in self.sizes.items())
        if self.is_disturbed:
            same = "" if self.is_changed else "no schedule has changed, and "
            return f"{self.name}{at}: {same}the machine is too busy to time it"
        if not self.is_changed:
            return f"{self.name}{at}: {duration(self.after)}, as before: no schedule has changed"
        times = f"{duration(self.before)} before, {duration(self.after)} now"
        loss = "" if self.error is None else f", at an error of {self.error:.2g}"
        return f"{self.name}{at}: {times} ({self.before / self.after:.2f}×){loss}"


def tune_models(
    subjects: Sequence[Subject],
    workloads: Callable[[Mapping[Model, Subject]], object],
    db: Registry | Address,
    settings: Settings,
    accept: Accept | None = None,
) -> tuple[list[TuneResult], list[ModelTime]]:
    """Find the subjects' plans, and then tune `workloads(planned)`, where `planned` has each model
    as its plan makes it. A whole model is run on this machine, so a fleet tunes only its layers."""
    if settings.ray is not None and any(
        x.samples or x.model.max_error is not None for x in subjects
    ):
        raise ArgumentError(
            "a plan is searched for on this machine: leave out ray, or the samples and max_error"
        )
    if settings.ray is not None or not subjects:
        return search(workloads({x.model: x for x in subjects}), db, settings, depth=2), []
    with writable(db) as registry:
        tuning = ModelTuning(subjects, registry, settings)
        planned = dict(zip((x.model for x in subjects), tuning.plan(accept), strict=True))
        return tuning.search(workloads(planned), _swept(planned.values(), settings))


class ModelTuning:
    """`plan` comes first. It tells which model each subject now stands for, whose tasks are then
    among the workloads of `search`."""

    def __init__(self, subjects: Sequence[Subject], db: Registry, settings: Settings) -> None:
        self._subjects, self._db, self._settings = list(subjects), db, settings
        self._end = time.monotonic() + (settings.seconds or math.inf)
        say = lines(settings.progress)
        self._searches = {x.model: ModelSearch(x.model, db, settings, say) for x in subjects}
        self._served: dict[Model, Model] = {}
        self._chain_gains: dict[Model, float] = {}

    def plan(self, accept: Accept | None = None) -> list[Subject]:
        for n, subject in enumerate(self._subjects):
            search, now = self._searches[model := subject.model], time.monotonic()
            search.end = now + (self._end - now) / (len(self._subjects) - n)
            if not subject.sizes and subject.samples:
                subject = subject._replace(sizes=[x.sizes for x in subject.samples.usual])
            search.sizes = subject.sizes
            if model.max_error is not None:
                subject = self._choose_precisions(subject, search, accept)
            self._subjects[n], self._served[model] = subject, search.served_model()
            if subject.sizes and model.source:
                search.end = time.monotonic() + _CHAINS_SHARE * search.seconds_left
                self._choose_chains(subject, search)
        return [x._replace(model=self._served[x.model]) for x in self._subjects]

    def search(
        self, workloads: object, dims: Dims | None = None
    ) -> tuple[list[TuneResult], list[ModelTime]]:
        """A time limit may leave no time to race the models. `dims` are those left to sweep."""
        raced, left = [x for x in self._subjects if x.sizes], self._end - time.monotonic()
        reserve = sum(map(self._seconds_to_race, raced))
        try:
            before = [self._compiled(x) for x in raced if 2 * reserve <= _MOST_SHARE * left]
        except TunebookError:  # The search says what is wrong, task by task.
            before = []
        settings = dataclasses.replace(self._settings, dims=dims)
        if settings.seconds is not None:
            left = self._end - time.monotonic() - reserve * bool(before)
            settings = dataclasses.replace(settings, seconds=max(left, 1e-3))
        with warnings.catch_warnings():
            if any(map(self._planned_time, self._subjects)):  # The time was then well spent.
                warnings.filterwarnings("ignore", ".*the time ran out", TuningWarning)
            results = search(workloads, self._db, settings, depth=3)
        runs = {x.task.workload.hash: x.best.run for x in results if x.best and x.new_trials}
        pairs = zip(raced, before, strict=False)
        times = {x.model: self._raced(x, old, runs) for x, old in pairs if runs}
        found = [y for x in self._subjects for y in self._planned_time(x) or times.get(x.model, [])]
        return [_refreshed(result, self._db) for result in results] if times else results, found

    def _seconds_to_race(self, subject: Subject) -> float:
        model, search = self._served[subject.model], self._searches[subject.model]
        compiling = len(model.tasks) * len(subject.sizes) * _SECONDS_A_KERNEL
        return (
            max(compiling, search.compile_seconds) + 3 * len(subject.sizes) * ROUNDS * TURN_SECONDS
        )

    def _choose_chains(self, subject: Subject, search: ModelSearch) -> None:
        model, sizes = subject.model, subject.sizes[0]
        search.compile_seconds = search.compile_seconds or self._seconds_to_race(subject)
        with contextlib.suppress(ArgumentError, WorkloadError):  # Made-up inputs may not suit it.
            gain = choose_chains(
                search, self._served[model], sizes, functools.partial(_sample, subject, sizes)
            )
            if gain > 1:
                self._served[model], self._chain_gains[model] = search.served_model(), gain

    def _choose_precisions(
        self, subject: Subject, search: ModelSearch, accept: Accept | None
    ) -> Subject:
        model, sizes, samples = subject
        if (earlier := earlier_work(search, samples and samples.digest)) is None:
            raise ArgumentError(
                f"{model.name} has a max_error and no plan yet, so tuning it needs samples: "
                "a dozen or more real inputs, as samples=[...] or --samples FOLDER of .npz files"
            )
        if samples:
            usual = samples.usual
            search.sizes = [*(x.sizes for x in usual), *sizes]
        else:
            subject = subject._replace(sizes=sizes or [earlier.sizes])
            search.sizes = [earlier.sizes, *sizes]
            usual = [_made_up(search.compile(model), earlier.sizes)]
        PrecisionSearch(search, earlier, samples, usual, accept).run()
        if not search.served().plan.is_lossy:
            warnings.warn(_why_not(search), TuningWarning, stacklevel=5)
        return subject

    def _compiled(self, subject: Subject) -> CompiledModel:
        return self._searches[subject.model].compile(self._served[subject.model])

    def _raced(
        self, subject: Subject, old: CompiledModel, runs: Mapping[str, str | None]
    ) -> list[ModelTime]:
        found: list[ModelTime] = []
        with contextlib.suppress(TunebookError):  # Made-up inputs may not suit it.
            new = self._compiled(subject)
            for sizes in subject.sizes:
                (race := ModelRace(old, new, _sample(subject, sizes, old))).settle(self._db, runs)
                before, after = race.shares(False), race.shares(True)
                gain = 1 if found else self._chain_gains.get(subject.model, 1)
                times = gain * total(before), total(after), race.is_changed or gain > 1
                if not (found or race.is_disturbed) and subject.model.source:
                    _store_times(self._searches[subject.model], sizes, before, after, gain)
                found.append(ModelTime(subject.model.name, sizes, *times, race.is_disturbed))
        return found

    def _planned_time(self, subject: Subject) -> list[ModelTime]:
        answer = subject.model.source and self._searches[subject.model].served()
        if not answer or not answer.plan.is_lossy or not answer.record:
            return []
        plan, seconds = answer.plan, answer.record.seconds
        return (
            [ModelTime(answer.name, plan.sizes, plan.before, seconds, error=plan.error)]
            if plan.before and seconds
            else []
        )


def _swept(subjects: Iterable[Subject], settings: Settings) -> Dims | None:
    """The sizes that were given, and beside them those that data gives at the first of these."""
    if not settings.dims:
        return None
    dims = checked_dims(settings.dims)
    for model, sizes, _ in subjects:
        missing = {name for x in model.tasks for name in x.workload.dims} - dims.keys()
        if missing and sizes:
            found = made_up.all_sizes(model, sizes[0], Target.parse(settings.target))
            dims |= {name: [max(found[name], 1)] for name in missing}
    return dims


def _tasks_at(
    model: Model, sizes: Mapping[str, int], target: Target, samples: Samples | None
) -> list[Task]:
    """Each at these sizes, which its name then shows. The sample that has them, or else a made-up
    one, tells the sizes from data. A task that those give nothing to do is left out."""
    given = _given(samples, sizes)
    known, tasks = made_up.all_sizes(model, sizes, target, given and given.feeds), []
    for x in model.tasks:
        extents = (n for stage in x.workload.stages for n in stage.extents)
        if sizes.keys() >= {*x.workload.dims} or min(fixed([*extents, 1], known)) > 0:
            workload = SampledWorkload(x.workload, known) if x.workload.dims else x.workload
            name = x.name + suffix(sizes)
            tasks.append(Task(workload, target, name=name, weight=x.weight, footprint=x.footprint))
    return tasks


def _given(samples: Samples | None, sizes: Mapping[str, int]) -> Sample | None:
    return next((x for x in (samples.usual if samples else []) if x.sizes == sizes), None)


def _sample(subject: Subject, sizes: Mapping[str, int], run: CompiledModel) -> Sample:
    return _given(subject.samples, sizes) or _made_up(run, sizes)


def _made_up(run: CompiledModel, sizes: Mapping[str, int]) -> Sample:
    return Sample("made-up inputs", made_up.inputs(run, sizes), sizes)


def _why_not(search: ModelSearch) -> str:
    lossy = [x.plan for x in search.db.plans.frontier(search.key, search.target) if x.plan.is_lossy]
    reason = "no narrower arithmetic was both faster and accepted"
    if search.model.graph and not sites_of(search.model.graph):
        reason = "it has no product in floats with weights, and no attention"
    elif search.seconds_left <= 0:
        reason = "the time ran out: allow more seconds, and the search goes on from here"
    elif lossy:
        reason = f"the most accurate plan that is faster has an error of {lossy[0].error:.2g}"
    return (
        f"{search.key.name} keeps its own precision at max_error={search.model.max_error:g}, "
        f"since {reason}"
    )


def _store_times(
    search: ModelSearch, sizes: Mapping[str, int], before: Shares, after: Shares, gain: float
) -> None:
    """The plans of a frontier must stay comparable, so each takes the gains of its own layers.
    `gain` is what fusing had brought before these times were taken."""
    stored = search.stored()
    if not any("samples" in x.plan.choices for x in stored):
        if before != after or not stored:
            own = precisions_in(search.model.graph) if search.model.graph else {}
            after = tuple(x._replace(precision=own.get(x.name, x.precision)) for x in after)
            plan = ModelPlan(
                {}, search.served().plan.choices, 0.0, None, sizes, gain * total(before), after
            )
            search.commit(plan, stored)
        return
    gains = {
        a.workload: b.seconds / a.seconds for a, b in zip(before, after, strict=True) if a != b
    }
    for record in (x for x in stored if any(y.workload in gains for y in x.plan.layers)):
        plan = search.db.plans.plan(record)
        layers = (x._replace(seconds=x.seconds * gains.get(x.workload, 1)) for x in plan.layers)
        search.commit(dataclasses.replace(plan, layers=tuple(layers)), [record])


def _refreshed(result: TuneResult, db: Registry) -> TuneResult:
    """The result with the record that leads after the race inside its model."""
    best = result.best
    if not best or not result.new_trials or not db.record(best.id).retired:
        return result
    timed = (x for x in db.history(result.task) if x.score and x.compiler == best.compiler)
    now = min((x for x in timed if x.is_strict or not best.is_strict), key=lambda x: x.score or 0)
    gain = (result.speedup or 0) if now.trace_json == best.trace_json else 0
    default = gain * now.seconds if gain and now.seconds else now.seconds
    return dataclasses.replace(result, best=now, default_seconds=default)
