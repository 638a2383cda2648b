"""The public `tune`: it searches for each task, then confirms the winners inside their models."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import numbers
import sys
import time
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from registry.dispatch import Resolution, context, dispatch
from registry.errors import TunebookError
from registry.store import Record, Registry
from registry.store.record import compact_json
from registry.target import Target
from tuner.build import made_up
from tuner.build.compile import compile
from tuner.build.mistakes import refuse_unloaded
from tuner.graph.model import Model
from tuner.measure.workers.contention import Contention
from tuner.runtime.memory import Array
from tuner.search import tune as search
from tuner.search.progress import duration
from tuner.search.result import TuneResult
from tuner.serving.compiled import CompiledModel, LayerTime

Sized = tuple[Model, Mapping[str, int]]

_MOST_SIZES = 4  # Of one model
_ROUNDS, _ROUND_SECONDS = 7, 0.05
_MOST_SHARE = 0.25  # Of a time limit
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


@functools.wraps(search.tune)
def tune(workloads: Any, db: Any, **options: Any) -> list[TuneResult]:
    refuse_unloaded(workloads)
    many = isinstance(workloads, Iterable) and not isinstance(workloads, str | Model)
    given = list(workloads) if many else [workloads]
    for each in given:
        refuse_unloaded(each)
        if isinstance(each, context.Context) and not each.resolutions:
            warnings.warn(
                "nothing was compiled inside that block, so it has nothing to tune", stacklevel=2
            )
    dims = options.get("dims")
    if isinstance(dims, Mapping):
        dims = options["dims"] = {
            k: [*v] if isinstance(v, Iterator) else v for k, v in dims.items()
        }
    models = [each for x in given if isinstance(x, Model) for each in _sized(x, dims)]
    results, times = tune_models(given if many else workloads, models, db, **options)
    progress = options.get("progress")
    if progress is True or (progress is None and sys.stderr is not None and sys.stderr.isatty()):
        for each in times:
            print(each, file=sys.stderr)
    return results


def tune_models(
    workloads: Any, models: Sequence[Sized], db: Any, **options: Any
) -> tuple[list[TuneResult], list[ModelTime]]:
    """`models` are those whose tasks are among `workloads`. A time limit may leave them no time."""
    seconds, started = options.get("seconds"), time.monotonic()
    distinct = list(dict.fromkeys(model for model, _ in models))
    kernels = sum(len(x.tasks) * (3 if x.dims else 1) for x in distinct)
    reserve = kernels * _SECONDS_A_KERNEL + 3 * len(models) * _ROUNDS * _ROUND_SECONDS
    is_short = isinstance(seconds, numbers.Real) and 2 * reserve > _MOST_SHARE * float(seconds)
    if not models or options.get("ray") is not None or is_short:
        return search.tune(workloads, db, **options), []
    target = Target.parse(options.get("target", "cpu"))
    with search.writable(db) as registry:
        strict = options.get("strict") is True or context.is_strict_here()
        served = functools.partial(_served, registry=registry, target=target, strict=strict)
        try:
            before = {model: served(model) for model in distinct}
        except TunebookError:  # The search says what is wrong, task by task.
            return search.tune(workloads, registry, **options), []
        if isinstance(seconds, numbers.Real):
            left = float(seconds) - reserve - (time.monotonic() - started)
            options["seconds"] = max(left, float(seconds) / 2)
        results = search.tune(workloads, registry, **options)
        runs = {x.task.workload.hash: x.best.run for x in results if x.best and x.new_trials}
        times, after = [], functools.cache(served)
        for model, sizes in models if runs else ():
            try:
                race = _Race(before[model], after(model), sizes)
            except TunebookError:  # Made-up inputs do not suit it.
                continue
            totals = race.before, race.settle(registry, runs)
            times.append(ModelTime(model.name, sizes, *totals, race.is_changed, race.is_disturbed))
        return [_refreshed(result, registry) for result in results], times


class _Race:
    """Two compilations of one model take turns."""

    def __init__(self, old: CompiledModel, new: CompiledModel, sizes: Mapping[str, int]) -> None:
        inputs, start = made_up.inputs(old, sizes), time.perf_counter()
        new(inputs)
        count = min(int(_ROUND_SECONDS / (time.perf_counter() - start)) + 1, 50)
        taken: list[tuple[bool, list[list[LayerTime]]]] = []
        while sum(not spoiled for spoiled, _ in taken) < _ROUNDS and len(taken) < 2 * _ROUNDS:
            contention, start = Contention(), time.perf_counter()
            way = -1 if len(taken) % 2 else 1  # Whichever goes second finds the cores awake.
            rows = [x.profile(inputs, runs=count) for x in (old, new)[::way]][::way]
            taken.append((contention.spoils(time.perf_counter() - start), rows))
        kept = sorted(taken, key=lambda each: each[0])[:_ROUNDS]
        self.is_disturbed = sum(spoiled for spoiled, _ in kept) > _ROUNDS // 3
        self._answers: dict[object, tuple[Resolution, Resolution]] = {}
        # For each task: its layers' seconds in each round, before and now.
        self._seconds = defaultdict[object, Array](lambda: np.zeros((len(kept), 2)))
        self._layers = Counter[object]()
        for number, (_, rows) in enumerate(kept):
            for position, (a, b) in enumerate(zip(*rows, strict=True)):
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
            if (
                self.is_disturbed
                or not run
                or new.kind != "exact"
                or not winner
                or not winner.score
            ):
                continue
            ratio = float(np.median(self._seconds[key][:, 1] / self._seconds[key][:, 0]))
            then, now = (self._total(key, side) / self._layers[key] for side in (0, 1))
            db.retime(winner, seconds=now, score=winner.score, run=run)
            if ratio > 1 and (former := _stored(db, old, winner)):
                db.retime(former, seconds=then, score=winner.score / ratio, run=run)
                total += self._total(key, 0) - self._total(key, 1)
        return total

    def _total(self, key: object, side: int) -> float:
        """Of the quietest round, since interference only adds time."""
        return float(self._seconds[key][:, side].min())


def _served(model: Model, registry: Registry, target: Target, strict: bool) -> CompiledModel:
    with context.only(dispatch(registry, strict=strict)):
        return compile(model, target)


def _stored(db: Registry, answer: Resolution, winner: Record) -> Record | None:
    """The record of that schedule, unless it is the winner."""
    trace = compact_json(answer.schedule.steps.trace)
    found = (x for x in db.history(answer.task) if x.trace_json == trace and x.score)
    return None if trace == winner.trace_json else next(found, None)


def _refreshed(result: TuneResult, db: Registry) -> TuneResult:
    """With the record that leads now."""
    best = result.best
    if not best or not result.new_trials or not db.record(best.id).retired:
        return result
    timed = (x for x in db.history(result.task) if x.score and x.compiler == best.compiler)
    now = min((x for x in timed if x.is_strict or not best.is_strict), key=lambda x: x.score or 0)
    gain = (result.speedup or 0) if now.trace_json == best.trace_json else 0
    default = gain * now.seconds if gain and now.seconds else now.seconds
    return dataclasses.replace(result, best=now, default_seconds=default)


def _sized(model: Model, dims: Any) -> list[Sized]:
    """At a few of the sizes that it is tuned at. If those are wrong, the search says so."""
    if not model.dims:
        return [(model, {})]
    if not isinstance(dims, Mapping) or not all(name in dims for name in model.dims):
        return []
    axes = [dims[x] if isinstance(dims[x], Iterable) else [dims[x]] for x in model.dims]
    points = itertools.islice(
        itertools.product(*(itertools.islice(x, 64) for x in axes)), _MOST_SIZES
    )
    return [(model, dict(zip(model.dims, point, strict=True))) for point in points]
