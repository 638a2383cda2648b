"""`tunebook bench` on ONNX files: each layer's time, and the whole model against its peers."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import os
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import typer

from registry.errors import ArgumentError, TuningError
from tuner.cli import inputs, options, output

if TYPE_CHECKING:
    from registry.store import Registry
    from tuner.graph.execution.compiled import CompiledModel
    from tuner.graph.model import Model
    from tuner.runtime.memory import Array

TOLERANCE = 1e-3  # Of an output's largest value. Errors add up over the layers.
_PEERS = {"default": "default schedules", "onnxruntime": "ONNX Runtime"}


def bench_models(
    paths: Sequence[str],
    db: str,
    target: str,
    dims: list[str] | None,
    fixed: list[str] | None,
    rounds: int,
    json: bool,
) -> None:
    if not all(map(inputs.is_model, paths)):
        raise typer.BadParameter("models and single workloads are timed by separate commands")
    models = inputs.read_models(paths, dims, fixed)
    with contextlib.ExitStack() as stack:
        sources = options.sources(db, stack)
        reports = [_report(*each, sources, target, rounds) for each in models]
    if json:
        output.print_json_list(reports)
        return
    for report in reports:
        _print(report)


def onnx_runtime(path: str | os.PathLike[str], threads: int) -> Any:
    """A session with all of ONNX Runtime's optimisations."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # It reads this as it is imported.
    runtime = importlib.import_module("onnxruntime")
    settings = runtime.SessionOptions()
    settings.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_ENABLE_ALL
    settings.intra_op_num_threads = threads
    settings.log_severity_level = 4
    return runtime.InferenceSession(os.fspath(path), settings, ["CPUExecutionProvider"])


def _report(
    path: str,
    sizes: Mapping[str, int],
    model: Model,
    sources: Sequence[Registry],
    target: str,
    rounds: int,
) -> dict[str, Any]:
    from registry.dispatch import dispatch
    from registry.target import Target
    from tuner.graph.compile import compile
    from tuner.measure.race import race, speedup
    from tuner.reference.compare import mismatch

    default = compile(model, target)
    with dispatch(*sources):
        ours = compile(model, target)
    feeds = _made_up_inputs(default, sizes)
    contestants: dict[str, Callable[[], Any]] = {
        "dispatched": lambda: list(ours(feeds).values()),
        "default": lambda: list(default(feeds).values()),
    }
    machine = Target.parse(target)
    if machine.is_host and importlib.util.find_spec("onnxruntime"):
        try:
            peer = functools.partial(onnx_runtime(path, machine.threads).run, None, feeds)
            peer()
        except Exception as error:  # Its errors share no other base class.
            output.note(f"ONNX Runtime cannot run {path}: {error}")
        else:
            contestants["onnxruntime"] = peer
    result = contestants["dispatched"]()
    for name in _PEERS.keys() & contestants.keys():
        if fault := mismatch(result, contestants[name](), TOLERANCE):
            raise TuningError(f"{path} gives other results than with {_PEERS[name]}: {fault}")

    times = race(contestants, rounds=rounds)
    report = {
        "model": path,
        "dims": dict(sizes),
        "dynamic": list(model.dims),
        "target": str(machine),
    }
    numbers: dict[str, float | None] = {"seconds": statistics.median(times["dispatched"])}
    for name in _PEERS:
        turns = times.get(name)
        numbers[f"{name}_seconds"] = statistics.median(turns) if turns else None
        numbers[f"speedup_over_{name}"] = speedup(times["dispatched"], turns) if turns else None
    return {**report, **numbers, "layers": layer_rows(ours, feeds, rounds)}


def _made_up_inputs(run: CompiledModel, sizes: Mapping[str, int]) -> dict[str, Array]:
    """Integers are mostly indices or masks. Ones suit both, unless a table has a single row."""
    import numpy as np

    from tuner.graph.sizes import fixed

    rng = np.random.default_rng(0)

    def filled(whole: int) -> dict[str, Array]:
        return {
            name: np.array(
                rng.random(fixed(x.shape, sizes))
                if "float" in x.dtype
                else np.full(fixed(x.shape, sizes), whole),
                x.dtype,
            )
            for name, x in run.model.inputs.items()
        }

    try:
        run(feeds := filled(1))
    except ArgumentError:
        return filled(0)
    return feeds


def layer_rows(run: CompiledModel, feeds: Mapping[str, Array], runs: int) -> list[dict[str, Any]]:
    return [
        {
            "layer": name,
            "workload_hash": resolution.task.workload.hash,
            "kind": resolution.kind,
            "record": resolution.record.id if resolution.record else None,
            "seconds": seconds,
            "gflops": resolution.task.workload.flops / seconds / 1e9,
        }
        for name, seconds, resolution in run.profile(feeds, runs=runs)
    ]


def print_layers(layers: Sequence[Mapping[str, Any]]) -> None:
    total = sum(layer["seconds"] for layer in layers)
    headers = "layer", "schedule", "record", "time", "share", "GFLOP/s"
    rows = (
        [
            layer["layer"],
            layer["kind"],
            (layer["record"] or "-")[:8],
            output.duration(layer["seconds"]),
            f"{layer['seconds'] / total:.1%}",
            f"{layer['gflops']:.1f}",
        ]
        for layer in layers
    )
    output.print_table(headers, rows, right=headers[3:], wrap=("layer",))


def _print(report: Mapping[str, Any]) -> None:
    print_layers(report["layers"])
    parts = [output.duration(report["seconds"])]
    parts += [
        f"{gain:.2f}× the speed of {label} ({output.duration(report[f'{name}_seconds'])})"
        for name, label in _PEERS.items()
        if (gain := report[f"speedup_over_{name}"])
    ]
    output.say(f"{report['model']}{inputs.suffix(report['dims'])}: {', '.join(parts)}")
    if dynamic := report["dynamic"]:
        example = f"--fix {dynamic[0]}={report['dims'][dynamic[0]]}"
        output.say(f"Compiled with {', '.join(dynamic)} dynamic. {example} would fix one.\n")
    else:
        output.say("Compiled for these fixed sizes alone.\n")
