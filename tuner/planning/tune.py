"""The public `tune`: it searches for each task, then confirms the winners inside their models."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import os
import sys
import time
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from registry.dispatch import Context, Resolution, context, dispatch
from registry.errors import TunebookError
from registry.rules import Rule
from registry.schedule import Task
from registry.store import Record, Registry
from registry.store.connection.location import Address
from registry.store.record import compact_json
from registry.target import Target
from registry.workload import Workload
from tuner.build import made_up
from tuner.build.compile import compile
from tuner.build.compiled import CompiledModel
from tuner.build.mistakes import refuse_unloaded
from tuner.graph.model import Model
from tuner.measure import scores
from tuner.measure.contention import NoiseGuard
from tuner.measure.race import alternate
from tuner.measure.timing import Timing
from tuner.measure.workers.timing_client import Inputs
from tuner.runtime.memory import Array
from tuner.search.progress import duration
from tuner.search.result import Progress, TuneResult
from tuner.search.settings import Settings
from tuner.search.tasks import Dims, HasTasks, checked_dims
from tuner.search.tune import search, writable

Tunable: TypeAlias = Workload | Task | str | os.PathLike[str] | Resolution | HasTasks
Sized = tuple[Model, Mapping[str, int]]

_MOST_SIZES = 4  # A dynamic model is raced at up to so many of its sizes.
_ROUNDS, _ROUND_SECONDS = 7, 0.05
_MOST_SHARE = 0.25  # Models are not raced if that would take more of the time limit.
_SECONDS_A_KERNEL = 0.08  # To compile it, on one core of several


class ModelTime(NamedTuple):
    """The seconds of all its layers, with what was served before a run and with what is now."""

    name: str
    sizes: Mapping[str, int]
    before: float
    after: float
    is_changed: bool = True
    is_disturbed: bool = False

    def __str__(self) -> str:
        at = "".join(f", {name}={size}" for name, size in self.sizes.items())
        if self.is_disturbed:
            same = "" if self.is_changed else "no schedule has changed, and "
            return f"{self.name}{at}: {same}the machine is too busy to time it"
        if not self.is_changed:
            return f"{self.name}{at}: {duration(self.after)}, as before: no schedule has changed"
        times = f"{duration(self.before)} before, {duration(self.after)} now"
        return f"{self.name}{at}: {times} ({self.before / self.after:.2f}×)"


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
    models = [each for x in given if isinstance(x, Model) for each in _sized(x, settings.dims)]
    # A block is passed on as it is, since the search asks whether it is strict.
    results, times = tune_models(
        workloads if isinstance(workloads, Context) else given, models, db, settings
    )
    if progress is True or (progress is None and sys.stderr is not None and sys.stderr.isatty()):
        for each in times:
            print(each, file=sys.stderr)
    return results


def tune_models(
    workloads: object, models: Sequence[Sized], db: Registry | Address, settings: Settings
) -> tuple[list[TuneResult], list[ModelTime]]:
    """`models` are those whose tasks are among `workloads`. A time limit may leave them no time."""
    seconds, started = settings.seconds, time.monotonic()
    distinct = list(dict.fromkeys(model for model, _ in models))
    kernels = sum(len(x.tasks) * (3 if x.dims else 1) for x in distinct)
    reserve = kernels * _SECONDS_A_KERNEL + 3 * len(models) * _ROUNDS * _ROUND_SECONDS
    is_short = seconds is not None and 2 * reserve > _MOST_SHARE * seconds
    if not models or settings.ray is not None or is_short:
        return search(workloads, db, settings), []
    with writable(db) as registry:
        served = functools.partial(_served, registry=registry, settings=settings)
        try:
            before = {model: served(model) for model in distinct}
        except TunebookError:  # The search says what is wrong, task by task.
            return search(workloads, registry, settings), []
        if seconds is not None:
            left = seconds - reserve - (time.monotonic() - started)
            settings = dataclasses.replace(settings, seconds=max(left, seconds / 2))
        results = search(workloads, registry, settings)
        runs = {x.task.workload.hash: x.best.run for x in results if x.best and x.new_trials}
        times, after = [], functools.cache(served)
        for model, sizes in models if runs else ():
            try:
                race = _ModelRace(before[model], after(model), sizes)
            except TunebookError:  # Made-up inputs do not suit it.
                continue
            totals = race.before, race.settle(registry, runs)
            times.append(ModelTime(model.name, sizes, *totals, race.is_changed, race.is_disturbed))
        return [_refreshed(result, registry) for result in results], times


class _ModelRace:
    """Two compilations of one model take turns."""

    def __init__(self, old: CompiledModel, new: CompiledModel, sizes: Mapping[str, int]) -> None:
        inputs, start = made_up.inputs(old, sizes), time.perf_counter()
        new(inputs)
        count = min(int(_ROUND_SECONDS / (time.perf_counter() - start)) + 1, 50)
        race = alternate([functools.partial(x.profile, inputs, runs=count) for x in (old, new)])
        guard = NoiseGuard()
        rounds = [guard.take(race.__next__) for _ in range(_ROUNDS)]
        self.is_disturbed = sum(disturbed for _, disturbed in rounds) > _ROUNDS // 3
        self._answers: dict[object, tuple[Resolution, Resolution]] = {}
        # For each task: its layers' seconds in each round, before and now.
        self._seconds = defaultdict[object, Array](lambda: np.zeros((_ROUNDS, 2)))
        self._layers = Counter[object]()
        for number, (takes, _) in enumerate(rounds):
            for position, (a, b) in enumerate(zip(*takes[-1], strict=True)):
                key: object = position
                if isinstance(a.resolution, Resolution) and isinstance(b.resolution, Resolution):
                    self._answers[key := b.resolution.task.workload] = a.resolution, b.resolution
                self._seconds[key][number] += max(a.seconds, 1e-9), max(b.seconds, 1e-9)
                self._layers[key] += number == 0
        changed = {
            key for key, (a, b) in self._answers.items() if a.schedule.trace != b.schedule.trace
        }
        for key in self._seconds.keys() - changed:  # Any difference there is noise.
            self._seconds[key][:] = self._seconds[key].min(axis=1, keepdims=True)
        self.is_changed = bool(changed)
        self.before = sum(self._total(key, 0) for key in self._seconds)

    def settle(self, db: Registry, runs: Mapping[str, str | None]) -> float:
        """Store each winner's time in the model, and put back what it does not beat there. Returns
        the model's seconds."""
        total = sum(self._total(key, 1) for key in self._seconds)
        for key, (old, new) in self._answers.items():
            winner, run = new.record, runs.get(new.task.workload.hash)
            if self.is_disturbed or new.kind != "exact" or not (run and winner and winner.score):
                continue
            ratio = float(np.median(self._seconds[key][:, 1] / self._seconds[key][:, 0]))
            then, now = (self._total(key, side) / self._layers[key] for side in (0, 1))
            raced = {winner: Timing(now, ratio)}
            if ratio > 1 and (former := _former_record(db, old, winner)):
                raced[former] = Timing(then, 1)
                total += self._total(key, 0) - self._total(key, 1)
            # As the anchor, the winner stays ahead of the records that were not in the model.
            for record, score in scores.race_scores(raced, [winner]).items():
                scores.store(db, run, record, raced[record], score)
        return total

    def _total(self, key: object, side: int) -> float:
        """The least time before (`side` 0) or now (1), since interference only adds time."""
        return float(self._seconds[key][:, side].min())


def _served(model: Model, registry: Registry, settings: Settings) -> CompiledModel:
    with context.only(dispatch(registry, strict=settings.strict)):
        return compile(model, settings.target)


def _former_record(db: Registry, answer: Resolution, winner: Record) -> Record | None:
    """The record of the schedule that was served before, unless that is the winner."""
    trace = compact_json(answer.schedule.steps.trace)
    found = (x for x in db.history(answer.task) if x.trace_json == trace and x.score)
    return None if trace == winner.trace_json else next(found, None)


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


def _sized(model: Model, dims: Dims | None) -> list[Sized]:
    """At a few of the sizes that it is tuned at. If any are missing, the search says so."""
    sizes = checked_dims(dims)
    points = itertools.product(*(sizes.get(name, ()) for name in model.dims))
    few = itertools.islice(points, _MOST_SIZES)
    return [(model, dict(zip(model.dims, point, strict=True))) for point in few]
