"""What the benchmarks share: kinds of options, checking results, racing, and printing a row.

An engine is a contestant: a function of one input. Ours comes first among them.
"""

from __future__ import annotations

import contextlib
import functools
import multiprocessing
import platform
import re
import statistics
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any, TypeVar

import numpy as np
import typer

import tuner
from registry import Registry, Target, dispatch
from tuner.backends.cpu.backend import CpuBackend
from tuner.cli.commands.bench_model import TOLERANCE
from tuner.cli.output import duration
from tuner.measure.race import race, speedup, take_turns, wait_for_idle_threads
from tuner.reference.compare import mismatch

_T = TypeVar("_T")
Feeds = dict[str, np.ndarray]
Engine = Callable[[Any], Any]
Times = dict[str, list[float]]  # Each contestant's seconds, in each round

_PACKAGES = "llvmlite numpy onnxruntime openvino nncf ctranslate2 torch transformers"


def _with_commas(kind: type, metavar: str) -> Any:
    def parse(given: Any) -> Any:
        return [kind(x) for x in given.split(",") if x] if isinstance(given, str) else given

    return typer.Option(parser=parse, metavar=f"{metavar},...")


Names = Annotated[Sequence[str], _with_commas(str, "NAME")]
Sizes = Annotated[Sequence[int], _with_commas(int, "N")]
Errors = Annotated[Sequence[float], _with_commas(float, "ERROR")]
Count = Annotated[int, typer.Option(min=1)]
Seconds = Annotated[float, typer.Option(min=0, help="Of tuning, for each; 0 only reads --db.")]
Db = Annotated[str, typer.Option(help="Keep the records in this file, and reuse them.")]


def chosen(names: Sequence[str], known: Mapping[str, _T]) -> dict[str, _T]:
    if not names or set(names) - known.keys():
        raise typer.BadParameter(f"{','.join(names)!r}: choose from {', '.join(known)}")
    return {name: known[name] for name in names}


def describe_machine() -> str:
    """The CPU, the target, and the versions of the peers that are installed."""
    cpus, versions = Path("/proc/cpuinfo"), []
    model = re.search(r"model name\s*: (.*)", cpus.read_text() if cpus.exists() else "")
    for name in _PACKAGES.split():
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions.append(f"{name} {metadata.version(name)}")
    return (
        f"{model[1] if model else platform.machine()} ({Target.host()})\n"
        f"Python {platform.python_version()}, compiler {CpuBackend.compiler}, {', '.join(versions)}"
    )


def tuned(model: Any, db: Registry, seconds: float, **options: Any) -> Any:
    """The compiled model, after `tuner.tune` has had these seconds and options."""
    if seconds:
        tuner.tune(model, db, seconds=seconds, seed=0, **options)
    with dispatch(db):
        return tuner.compile(model)


def arrays(result: Any) -> list[np.ndarray]:
    """All that a result holds, however its library wraps them."""
    if isinstance(result, dict):
        result = list(result.values())
    if isinstance(result, list | tuple):
        return [x for each in result for x in arrays(each)]
    return [np.asarray(result)]


def require_same(results: Mapping[str, Any], judge: str) -> None:
    """End the run unless every contestant's results are those of `judge`."""
    for name, result in results.items():
        if fault := mismatch(arrays(result), arrays(results[judge]), TOLERANCE):
            raise SystemExit(f"error: {name} differs from {judge}: {fault}")


def timed(
    engines: Mapping[str, Engine], stream: Sequence[Any], rounds: int, turn: float = 0.04
) -> Times:
    """The seconds for one input, as a mean over the `stream`."""
    calls = {name: lambda x=x: list(map(x, stream)) for name, x in engines.items()}
    times = race(calls, rounds=rounds, turn=turn)
    return {name: [x / len(stream) for x in each] for name, each in times.items()}


def self_timed(turns: Mapping[str, Callable[[], float]], rounds: int) -> Times:
    """A race of contestants that return their own seconds."""

    def when_idle(turn: Callable[[], float]) -> float:
        wait_for_idle_threads()
        return turn()

    return take_turns({name: functools.partial(when_idle, x) for name, x in turns.items()}, rounds)


def report(label: str, times: Times, notes: Mapping[str, str] | None = None) -> dict[str, float]:
    """Print and return the speed of the first contestant against each of the others."""

    def about(name: str) -> str:
        return duration(statistics.median(times[name])) + (f", {notes[name]}" if notes else "")

    ours, *others = times
    gains = {name: speedup(times[ours], times[name]) for name in others}
    cells = (f"{gain:.2f}× {name} ({about(name)})" for name, gain in gains.items())
    print(f"{label}: {about(ours)}", *cells, sep="; ", flush=True)
    return gains


def compare(
    label: str,
    engines: Mapping[str, Engine],
    stream: Sequence[Any],
    rounds: int,
    turn: float = 0.04,
) -> dict[str, float]:
    """Check all results against those of the second engine, then race and report."""
    require_same({name: list(map(x, stream)) for name, x in engines.items()}, list(engines)[1])
    return report(label, timed(engines, stream, rounds, turn))


def in_new_process(function: Callable[..., _T], *arguments: Any) -> _T:
    """That process imports the function's module, and holds nothing else of this one's."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()
