"""The search for users' own kernels on recorded times, beside other tuners; and a call's cost.

FILE is a CSV with a row for each configuration: its parameters, then its milliseconds on each of
the last --devices, empty where it failed. A share is the optimum over the best time found. Optuna
and Kernel Tuner race if they are installed, and only a new configuration counts as their trial.
--alone leaves them out. Without FILE, only a call is timed.
"""

from __future__ import annotations

import contextlib
import csv
import functools
import gzip
import importlib.util
import io
import json
import random
import statistics
import tempfile
import timeit
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

import tuner
from registry import Registry, dispatch
from scripts.benchmarks.harness import Count
from tuner.custom.tunable import Tunable

Times = dict[tuple[int, ...], float | None]

COLD, WARM, STORED = 64, 16, 200
STRATEGIES = "genetic_algorithm", "dual_annealing", "pso", "greedy_ils", "bayes_opt"


class _SpentError(BaseException):
    """Ends another tuner's search from within."""


class Trials:
    def __init__(self, names: list[str], times: Times, most: int) -> None:
        self.names, self._times, self._most = names, times, most
        self._seen: Times = {}
        self.points, self.known = list(times), times.keys()

    def __call__(self, config: dict[str, int]) -> float:
        point = tuple(config[name] for name in self.names)
        if len(self._seen) >= self._most:
            raise _SpentError
        if point in self._times:
            self._seen[point] = self._times[point]
        if self._times.get(point) is None:
            raise RuntimeError("it fails on this device")
        return self._times[point] * 1e-3

    def as_cache(self) -> str:
        """For Kernel Tuner's simulation."""
        parts = "compile", "verification", "benchmark", "strategy", "framework"
        costs = {f"{part}_time": 0 for part in parts}
        cache = {
            ",".join(map(str, point)): dict(zip(self.names, point, strict=True))
            | costs
            | {"time": time or "RuntimeFailedConfig"}
            for point, time in self._times.items()
        }
        about = {"device_name": "recorded", "kernel_name": "recorded", "problem_size": 1}
        space = {"tune_params_keys": self.names, "tune_params": self.values}
        return json.dumps(about | space | {"objective": "time", "cache": cache})

    @property
    def values(self) -> dict[str, list[int]]:
        return {name: sorted({x[n] for x in self.points}) for n, name in enumerate(self.names)}

    @property
    def share(self) -> float:
        best = min(filter(None, self._seen.values()), default=np.inf)
        return min(filter(None, self._times.values())) / best


def _kernel(trials: Trials) -> Tunable:
    space = [dict(zip(trials.names, point, strict=True)) for point in trials.points]
    return tuner.tunable(space, name="recorded", version=1)(lambda **config: None)


def _at_random(trials: Trials, seed: int) -> None:
    for point in random.Random(seed).sample(trials.points, len(trials.points)):
        with contextlib.suppress(RuntimeError):
            trials(dict(zip(trials.names, point, strict=True)))


def _tpe(trials: Trials, seed: int) -> None:
    import optuna

    def objective(trial: optuna.Trial) -> float:
        places = {name: trial.suggest_int(name, 0, len(x) - 1) for name, x in values.items()}
        try:
            return trials({name: values[name][n] for name, n in places.items()})
        except RuntimeError:
            return 1.0

    optuna.logging.set_verbosity(optuna.logging.CRITICAL)
    values = trials.values
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))
    study.optimize(objective, n_trials=4 * COLD)


def _kernel_tuner(strategy: str) -> Callable[[Trials, int], None]:
    def search(trials: Trials, seed: int) -> None:
        import kernel_tuner
        from constraint import FunctionConstraint

        random.seed(seed)
        np.random.seed(seed)
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
            Path(cache := f"{folder}/cache.json").write_text(trials.as_cache())
            results, _ = kernel_tuner.tune_kernel(
                "recorded", "__global__ void recorded() {}", 1, [], trials.values, lang="CUDA",
                restrictions=[FunctionConstraint(lambda *point: point in trials.known)],
                strategy=strategy, strategy_options={"max_fevals": COLD}, cache=cache,
                simulation_mode=True, quiet=True, block_size_names=["unused_x"],
            )  # fmt: skip
        for result in results:
            with contextlib.suppress(RuntimeError):
                trials(result)

    return search


def main(
    file: Annotated[Path | None, typer.Argument(exists=True, dir_okay=False)] = None,
    devices: Count = 6,
    seeds: Count = 10,
    alone: bool = False,
) -> None:
    warnings.filterwarnings("ignore", module="kernel_tuner")
    _time_a_call()
    if file:
        with (gzip.open if file.suffix == ".gz" else open)(file, "rt") as lines:
            header, *rows = csv.reader(lines)
        count = len(header) - devices
        times = {
            name: {tuple(map(int, row[:count])): float(row[n]) if row[n] else None for row in rows}
            for n, name in enumerate(header[count:], count)
        }
        _compare(header[:count], times, seeds, alone)


def _compare(names: list[str], devices: dict[str, Times], seeds: int, alone: bool) -> None:
    def show(label: str, most: int, search: Callable[[Trials, str, int], object]) -> None:
        shares = []
        for device, times in devices.items():
            for seed in range(seeds):
                with contextlib.suppress(_SpentError):
                    search(trials := Trials(names, times, most), device, seed)
                shares.append(trials.share)
        print(f"{label:36}{most:3} trials: {statistics.fmean(shares):.3f}", flush=True)

    kernel = _kernel(Trials(names, next(iter(devices.values())), 0))

    def ours(trials: Trials, device: str, seed: int, stocks: dict[str, Registry]) -> None:
        with Registry(":memory:") as db:
            for other in (x for name, x in stocks.items() if name != device):
                db.merge([*other.definitions()], other.runs(), [*other.find()])
            kernel.tune(
                db, trials=WARM if stocks else COLD, seed=seed, target=device, measure=trials
            )

    show("tunebook", COLD, functools.partial(ours, stocks={}))
    # Each of these searched alone, so that none knows anything of the device that is left out.
    stocks = {device: Registry(":memory:") for device in devices}
    for device, db in stocks.items():
        measure = Trials(names, devices[device], STORED)
        kernel.tune(db, trials=STORED, seed=-1, target=device, measure=measure)
    show("tunebook, with the others stored", WARM, functools.partial(ours, stocks=stocks))
    peers = {"random": _at_random}
    if importlib.util.find_spec("optuna") and not alone:
        peers["Optuna's TPE"] = _tpe
    if importlib.util.find_spec("kernel_tuner") and not alone:
        peers |= {f"Kernel Tuner's {name}": _kernel_tuner(name) for name in STRATEGIES}
    for label, search in peers.items():
        show(label, COLD, lambda trials, _, seed, search=search: search(trials, seed))
    show("random", WARM, lambda trials, _, seed: _at_random(trials, seed))


def _time_a_call() -> None:
    def plain(a: np.ndarray, b: np.ndarray, scale: float, *, block: int) -> None:
        pass

    kernel, a = tuner.tunable({"block": [1, 2]})(plain), np.zeros((8, 8), "float32")
    with Registry(":memory:") as db, dispatch(db):
        kernel.commit(db, {"block": 2}, a, a, 0.5)
        calls = lambda: kernel(a, a, 0.5), lambda: plain(a, a, 0.5, block=2)
        ours, theirs = (min(timeit.repeat(call, number=10_000)) * 100 for call in calls)
    print(f"A call through a warm block costs {ours - theirs:.2f} µs more than a plain one")
