"""`tune`: check the arguments, then search for each task's fastest schedule."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import numbers
import os
import secrets
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

from registry.dispatch.context import Context, is_strict_here
from registry.errors import ArgumentError, RegistryError, TunebookError
from registry.rules import Rule
from registry.schedule import Task
from registry.store import Registry
from registry.store.connection.location import Address, Location
from registry.store.events import checked_note
from registry.target import Target, host
from registry.workload import Workload
from tuner.backends.choice import backend_for
from tuner.measure.measurer import Measurer, checked_number
from tuner.measure.workers.timing_client import Inputs, SampleData
from tuner.search.driver import Driver
from tuner.search.fleet import on_ray
from tuner.search.progress import reporter
from tuner.search.resources import Settings
from tuner.search.result import Progress, TuneResult
from tuner.search.tasks import Dims, HasTasks, gather, require_memory, sweep

if TYPE_CHECKING:
    from registry.dispatch import Resolution

    Tunable = Workload | Task | str | os.PathLike[str] | Resolution | HasTasks

DEFAULT_TRIALS = 256


class TuningWarning(UserWarning):
    """No task of a call could be tuned."""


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

    `ray` is the address of a Ray cluster to measure on. Each node then reads `target` as its own,
    and a task has a result for each kind of machine that fits.
    """
    started = time.monotonic()
    host.require_linux()
    if not isinstance(strict, bool):
        raise ArgumentError(f"strict must be True or False, not {strict!r}")
    settings = Settings(
        measurer=functools.partial(Measurer, timeout=checked_number(timeout, "timeout")),
        trials=DEFAULT_TRIALS if trials is None and seconds is None else checked_trials(trials),
        seconds=checked_number(seconds, "seconds"),
        seed=secrets.randbits(32) if seed is None else checked_seed(seed),
        inputs=inputs,
        tolerance=checked_number(tolerance, "tolerance", zero=True),
        rules=None if rules is None else _checked_rules(rules),
        strict=strict or is_strict_here() or (isinstance(workloads, Context) and workloads.strict),
        note=checked_note(note),
    )
    tasks = sweep(gather(workloads, target if ray is None else "cpu", dims), dims)
    if inputs is not None and not callable(inputs):
        for task in tasks:
            SampleData.of(task.workload, inputs)
    if ray is None:
        return _search(tasks, db, settings, progress, started)
    with on_ray(ray, tasks, target, settings, timeout) as (theirs, settings):
        return _search(theirs, db, settings, progress, started)


def _search(
    tasks: Sequence[Task],
    db: Registry | Address,
    settings: Settings,
    progress: Callable[[Progress], object] | bool | None,
    started: float,
) -> list[TuneResult]:
    merged = _merged(tasks)
    if settings.fleet is None and _is_new_file(db) and tasks and all(map(_is_hopeless, tasks)):
        db = ":memory:"  # Each task still gets its error, and no empty registry is left behind.
    with reporter(progress, settings.trials) as report, writable(db) as registry:
        results = Driver(list(merged.values()), registry, settings, report, started).run()
    if results and all(result.error for result in results):
        others = f" The other {len(results) - 1:,} failed too." * (len(results) > 1)
        message = f"cannot tune {results[0].task.name!r}: {results[0].error}{'.' * bool(others)}"
        warnings.warn(message + others, TuningWarning, stacklevel=5)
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


def checked_trials(trials: int | None) -> int | None:
    if trials is None:
        return None
    if isinstance(trials, bool) or not isinstance(trials, numbers.Integral | int) or trials < 1:
        raise ArgumentError(f"trials must be a whole number from 1 up, not {trials!r}")
    return int(trials)


def checked_seed(seed: int) -> int:
    if not isinstance(seed, numbers.Integral | int):
        raise ArgumentError(f"seed must be a whole number, not {seed!r}")
    return int(seed)


def _checked_rules(rules: Sequence[Rule]) -> tuple[Rule, ...]:
    if not isinstance(rules, Sequence) or not all(map(callable, rules)):
        raise ArgumentError(f"rules must be functions, as in (my_rule, *RULES), not {rules!r}")
    return tuple(rules)


def _merged(tasks: Iterable[Task]) -> dict[tuple[Workload, Target], Task]:
    """A task that is asked for twice is searched once, with both weights."""
    merged: dict[tuple[Workload, Target], Task] = {}
    for task in tasks:
        key = task.workload, task.target
        if first := merged.get(key):
            footprint = max(first.footprint, task.footprint)
            task = dataclasses.replace(
                first, weight=first.weight + task.weight, footprint=footprint
            )
        merged[key] = task
    return merged
