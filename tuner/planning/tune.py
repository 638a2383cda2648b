"""The public `tune`: it checks its arguments, and sorts models from other workloads."""

from __future__ import annotations

import itertools
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

from registry.dispatch import Context, Resolution
from registry.errors import ArgumentError
from registry.rules import Rule
from registry.schedule import Task
from registry.store import Registry
from registry.store.connection.location import Address
from registry.target import Target
from registry.workload import Workload
from tuner.build.arena import requirements_of
from tuner.build.mistakes import refuse_unloaded
from tuner.graph.model import Model
from tuner.graph.phases import PhasedModel, phases_of, with_sources
from tuner.measure.workers.timing_client import Inputs
from tuner.planning.errors import Accept
from tuner.planning.models import Subject, tune_models
from tuner.planning.recording import recorded
from tuner.planning.samples import least_for, samples_by_phase
from tuner.search.progress import lines
from tuner.search.result import Progress, TuneResult
from tuner.search.settings import Settings
from tuner.search.tasks import Dims, HasTasks, checked_dims

Tunable: TypeAlias = Workload | Task | str | os.PathLike[str] | Resolution | HasTasks

_MOST_SIZES = 4  # A dynamic model is raced at up to so many of its sizes.


def tune(
    workloads: Tunable | Iterable[Tunable] | Context,
    db: Registry | Address,
    *,
    trials: int | None = None,
    seconds: float | None = None,
    target: Target | str = "cpu",
    dims: Dims | None = None,
    seed: int | None = None,
    progress: Callable[[Progress], object] | bool | None = None,
    inputs: Inputs | Callable[[Task], Inputs | None] | None = None,
    tolerance: float | None = None,
    timeout: float | None = None,
    rules: Sequence[Rule] | None = None,
    ray: str | None = None,
    strict: bool = False,
    note: str | None = None,
    samples: Iterable[Mapping[str, object]] | Callable[[], object] | None = None,
    accept: Accept | None = None,
) -> list[TuneResult]:
    """Search for fast schedules, store every trial in `db`, and return a result for each task.

    `trials` is the total for each task, counting those that this compiler version has stored, and
    `seconds` bounds the call. With neither, each task gets 256 trials. A task that fails has an
    `error` in its result, and the others go on; if all fail, there is a `TuningWarning`.

    `dims` gives sizes for dynamic workloads: `{"n": [1, 13]}`. `progress` is a function to call
    after each round, or whether to print; by default a terminal shows a table. `inputs` are sample
    arrays, in order or by name, or a function from a task to them. `tolerance` is the error allowed
    relative to the largest output, `timeout` the seconds allowed for one call of a candidate, and
    `rules` replaces the built-in list. `strict` forbids rewrites that mix elements, as does a
    strict dispatch block that is open or whose tasks these are. `note` goes into the log.

    `samples` are real inputs of a model, by name; for a block around `torch.compile`, a function
    that calls the model. They give the sizes to tune at, and with a `max_error` a plan is found
    first. `accept(want, got)` sees both results of each held-out sample, and may veto a plan.

    `ray` is the address of a Ray cluster to measure on. Each node then reads `target` as its own,
    and a task has a result for each kind of machine that fits.
    """
    settings = Settings(
        trials=trials,
        seconds=seconds,
        target=target,
        dims=dims,
        seed=seed,
        progress=progress,
        inputs=inputs,
        tolerance=tolerance,
        timeout=timeout,
        rules=rules,
        ray=ray,
        strict=strict,
        note=note,
    )
    refuse_unloaded(workloads)
    given: list[object] = [workloads]
    if isinstance(workloads, Iterable) and not isinstance(workloads, str | Model):
        given = list(workloads)
    for each in given:
        refuse_unloaded(each)
        if isinstance(each, Context) and not each.resolutions:
            warnings.warn(
                "nothing was compiled inside that block, so it has nothing to tune", stacklevel=2
            )
    for model in (x for x in given if isinstance(x, PhasedModel) and settings.dims):
        settings = replace(settings, dims=with_sources(model.later, checked_dims(settings.dims)))
    subjects = _subjects(given, settings.dims, samples, accept)

    def layers(planned: Mapping[Model, Subject]) -> object:
        if callable(samples):
            return [task for each in planned.values() for task in _tasks(each, settings)]
        if isinstance(workloads, Context):  # As it is, since the search asks whether it is strict.
            return workloads
        found: list[object] = []
        for x in given:
            if isinstance(x, Model):  # A phase of a decoder that has no samples is left out.
                found += (
                    y for z in phases_of(x) if z in planned for y in _tasks(planned[z], settings)
                )
            else:
                found.append(x)
        return found

    results, times = tune_models(subjects, layers, db, settings, accept)
    for each in times:
        lines(progress, is_timed=False)(str(each))
    return results


def _subjects(
    given: Sequence[object], dims: Dims | None, samples: object, accept: object
) -> list[Subject]:
    models = list(dict.fromkeys(x for x in given if isinstance(x, Model)))
    if accept is not None and (not callable(accept) or samples is None):
        raise ArgumentError(
            "accept is a function of the right and the planned results, and needs samples"
        )
    if samples is None:
        return [Subject(x, _sizes(x, dims)) for model in models for x in phases_of(model)]
    found: Mapping[Model, object]
    if callable(samples):
        found = recorded(samples)
    elif len(models) == 1:
        found = {models[0]: samples}
    else:
        raise ArgumentError(
            f"a list of samples is for one model, and {len(models)} are given. With torch.compile, "
            "samples is a function that calls the model"
        )
    return [
        Subject(x, _sizes(x, dims) if dims else [], checked)
        for model, each in found.items()
        for x, checked in samples_by_phase(model, each, least_for(model.max_error)).items()
    ]


def _sizes(model: Model, dims: Dims | None) -> list[Mapping[str, int]]:
    """A few of those that it is tuned at. If any are missing, the search says so."""
    sizes = checked_dims(dims)
    points = itertools.product(*(sizes.get(name, ()) for name in model.dims))
    each = (dict(zip(model.dims, x, strict=True)) for x in points)
    fitting = (x for x in each if all(need.holds(x) for need in requirements_of(model)))
    return list(itertools.islice(fitting, _MOST_SIZES))


def _tasks(subject: Subject, settings: Settings) -> Sequence[object]:
    """The model itself, wherever the search can give its tasks their sizes."""
    model = subject.model
    is_dynamic = any(x.workload.dims for x in model.tasks)
    if settings.dims or settings.ray is not None or not (subject.sizes and is_dynamic):
        return [model]
    return subject.tasks(Target.parse(settings.target))
