"""Search for the fastest schedule of each task, on this machine or on a fleet."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import time
import warnings
from collections.abc import Iterable, Sequence

from registry.dispatch.context import Context
from registry.errors import RegistryError, TunebookError
from registry.schedule import Task
from registry.store import Registry
from registry.store.connection.location import Address, Location
from registry.target import Target, host
from registry.workload import Workload
from tuner.backends.choice import backend_for
from tuner.measure.measurer import Measurer
from tuner.measure.workers.timing_client import SampleData
from tuner.search.driver import Driver
from tuner.search.fleet import on_ray
from tuner.search.progress import reporter
from tuner.search.result import TuneResult
from tuner.search.settings import Settings
from tuner.search.tasks import gather, require_memory, sweep


class TuningWarning(UserWarning):
    """No task of a call could be tuned."""


def search(
    workloads: object, db: Registry | Address, settings: Settings, depth: int = 1
) -> list[TuneResult]:
    """A result for each task of `workloads`, which are as `tune` takes them. The user's call is
    `depth` calls above this one's caller."""
    started, ray, dims = time.monotonic(), settings.ray, settings.dims
    host.require_linux()
    settings = dataclasses.replace(
        settings,
        measurer=functools.partial(Measurer, timeout=settings.timeout),
        strict=settings.strict or (isinstance(workloads, Context) and workloads.strict),
    )
    tasks = sweep(gather(workloads, settings.target if ray is None else "cpu", dims), dims)
    if settings.inputs is not None and not callable(settings.inputs):
        for task in tasks:
            SampleData.of(task.workload, settings.inputs)
    if ray is None:
        return _search(tasks, db, settings, started, depth)
    with on_ray(ray, tasks, settings) as (theirs, settings):
        return _search(theirs, db, settings, started, depth)


def _search(
    tasks: Sequence[Task], db: Registry | Address, settings: Settings, started: float, depth: int
) -> list[TuneResult]:
    merged = _merged(tasks)
    if settings.fleet is None and _is_new_file(db) and tasks and all(map(_is_hopeless, tasks)):
        db = ":memory:"  # Each task still gets its error, and no empty registry is left behind.
    with reporter(settings.progress, settings.trials) as report, writable(db) as registry:
        results = Driver(list(merged.values()), registry, settings, report, started).run()
    if results and all(result.error for result in results):
        others = f" The other {len(results) - 1:,} failed too." * (len(results) > 1)
        message = f"cannot tune {results[0].task.name!r}: {results[0].error}{'.' * bool(others)}"
        warnings.warn(message + others, TuningWarning, stacklevel=3 + depth)
    by_key = dict(zip(merged, results, strict=True))
    return [dataclasses.replace(by_key[task.workload, task.target], task=task) for task in tasks]


def _is_new_file(db: Registry | Address) -> bool:
    path = None if isinstance(db, Registry) else Location.parse(db).path
    return path is not None and not os.path.exists(path)


def _is_hopeless(task: Task) -> bool:
    try:
        require_memory(task)
        backend_for(task.target).require_measurable(task.target)
    except TunebookError:
        return True
    return False


def writable(db: Registry | Address) -> contextlib.AbstractContextManager[Registry]:
    """The registry, to be closed afterwards only if it is opened here."""
    if not isinstance(db, Registry):
        return Registry(db)
    if db.readonly:
        raise RegistryError(f"cannot tune into {db.location}: it was opened with readonly=True")
    return contextlib.nullcontext(db)


def _merged(tasks: Iterable[Task]) -> dict[tuple[Workload, Target], Task]:
    """A task that is asked for twice is searched once, with both weights."""
    merged: dict[tuple[Workload, Target], Task] = {}
    for task in tasks:
        key = task.workload, task.target
        if first := merged.get(key):
            footprint = max(first.footprint, task.footprint)
            weight = first.weight + task.weight
            task = dataclasses.replace(first, weight=weight, footprint=footprint)
        merged[key] = task
    return merged
