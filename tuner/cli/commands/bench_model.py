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

from registry.errors import TuningError
from tuner.cli import inputs, options, output
from tuner.graph import made_up

if TYPE_CHECKING:
    from registry.store import Registry
    from tuner.graph.execution.compiled import CompiledModel
    from tuner.graph.model import Model
    from tuner.runtime.memory import Array

TOLERANCE = 1e-3  # Of an output's largest value. Errors add up over the layers.
# Where values are rounded to a few bits, the order of a sum moves some by a whole step, and every
# later layer multiplies those. Right results then differ as much as each does from float32.
ROUNDED_TOLERANCE = 0.25
_PEERS = {
    "default": "default schedules",
    "own_precision": "the file's own precision",
    "onnxruntime": "ONNX Runtime",
}


def bench_models(
    paths: Sequence[str],
    db: str,
    at: str | None,
    target: str,
    dims: list[str] | None,
    fixed: list[str] | None,
    precision: str | None,
    fallback: bool,
    rounds: int,
    json: bool,
) -> None:
    if not all(map(inputs.is_model, paths)):
        raise typer.BadParameter("models and single workloads are timed by separate commands")
    models = inputs.read_models(paths, dims, fixed, precision, fallback)
    own = inputs.read_models(paths, dims, fixed, None, fallback) if precision else models
    with contextlib.ExitStack() as stack:
        sources = options.sources(db, stack, at)
        reports = [
            _report(*each, full if precision else None, sources, target, rounds)
            | {"precision": precision}
            for each, (_, _, full) in zip(models, own, strict=True)
        ]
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
    unlowered: Model | None,
    sources: Sequence[Registry],
    target: str,
    rounds: int,
) -> dict[str, Any]:
    from registry.dispatch import dispatch
    from registry.target import Target
    from tuner.graph.compile import compile
    from tuner.measure.race import race, speedup
    from tuner.reference.compare import relative_error

    default = compile(model, target)
    with dispatch(*sources):
        ours = compile(model, target)
        full = None if unlowered is None else compile(unlowered, target)
    feeds = made_up.inputs(default, sizes)
    contestants: dict[str, Callable[[], Any]] = {
        "dispatched": lambda: list(ours(feeds).values()),
        "default": lambda: list(default(feeds).values()),
    }
    if full is not None:
        contestants["own_precision"] = lambda: list(full(feeds).values())
    machine = Target.parse(target)
    if machine.is_host and importlib.util.find_spec("onnxruntime"):
        try:
            peer = functools.partial(onnx_runtime(path, machine.threads).run, None, feeds)
            peer()
        except Exception as error:  # Its errors share no other base class.
            output.note(f"ONNX Runtime cannot run {path}: {error}")
        else:
            contestants["onnxruntime"] = peer
    results = {name: call() for name, call in contestants.items()}
    _check(path, results, model, unlowered)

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
    exact = results.get("own_precision")
    numbers["error"] = None if exact is None else relative_error(results["dispatched"], exact)
    return {**report, **numbers, "layers": layer_rows(ours, feeds, rounds)}


def _check(
    path: str, results: Mapping[str, list[Array]], model: Model, unlowered: Model | None
) -> None:
    """ONNX Runtime runs the file as it is, so it is compared with what does the same."""
    from tuner.reference.compare import mismatch, relative_error
    from tuner.reference.rounding import quantises

    own = ("dispatched", model) if unlowered is None else ("own_precision", unlowered)
    for peer, (name, judged) in {"default": ("dispatched", model), "onnxruntime": own}.items():
        if peer not in results:
            continue
        fault = mismatch(results[name], results[peer], TOLERANCE)
        if fault and any(quantises(task.workload) for task in judged.tasks):
            error = relative_error(results[name], results[peer])
            fault = None if error <= ROUNDED_TOLERANCE else f"they are {error:.0%} apart"
        if fault:
            raise TuningError(f"{path} gives other results than with {_PEERS[peer]}: {fault}")


def layer_rows(run: CompiledModel, feeds: Mapping[str, Array], runs: int) -> list[dict[str, Any]]:
    rows = []
    for name, seconds, resolution in run.profile(feeds, runs=runs):
        workload = None if resolution.kind == "external" else resolution.task.workload
        rows.append(
            {
                "layer": name,
                "workload_hash": workload and workload.hash,
                "kind": resolution.kind,
                "record": resolution.record.id if resolution.record else None,
                "seconds": seconds,
                "gflops": workload and workload.flops / seconds / 1e9,
            }
        )
    return rows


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
            "-" if layer["gflops"] is None else f"{layer['gflops']:.1f}",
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
    if report["precision"]:
        output.say(
            f"With {report['precision']}, its outputs on made-up inputs are {report['error']:.2%} "
            "from those of the file's own precision."
        )
    if dynamic := report["dynamic"]:
        example = f"--fix {dynamic[0]}={report['dims'][dynamic[0]]}"
        output.say(f"Compiled with {', '.join(dynamic)} dynamic. {example} would fix one.\n")
    else:
        output.say("Compiled for these fixed sizes alone.\n")
