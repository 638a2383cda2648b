"""`tunebook bench` on ONNX files: each layer's time, and the whole model against its peers."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import itertools
import os
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from registry.errors import TuningError
from tuner.build import made_up
from tuner.cli import inputs, options, output
from tuner.graph.wishes import LOGITS, Wishes

if TYPE_CHECKING:
    from registry.store import Registry
    from tuner.build.compiled import CompiledModel
    from tuner.graph.model import Model
    from tuner.runtime.memory import Array

TOLERANCE = 1e-3  # Of an output's largest value. Errors add up over the layers.
_PEERS = {
    "default": "default schedules",
    "own_precision": "the file's own precision",
    "onnxruntime": "ONNX Runtime",
}


def bench_models(
    paths: Sequence[str],
    files: Sequence[str],
    db: str,
    at: str | None,
    target: str,
    dims: list[str] | None,
    fixed: list[str] | None,
    wishes: Wishes,
    rounds: int,
    json: bool,
) -> None:
    from tuner.planning.samples import checked_samples

    if not all(map(inputs.is_model, paths)):
        raise typer.BadParameter("models and single workloads are timed by separate commands")
    own, precision = replace(wishes, precision=None, max_error=None), wishes.precision
    feeds: list[Mapping[str, Array]] = []
    if files:
        sizes = [*(dims or ()), *(fixed or ())]
        model = inputs.sampled_model(paths, sizes, wishes)
        samples = checked_samples(model, map(inputs.read_sample, files), 1, files)
        usual, every = samples.usual[0], (*samples.seen, *samples.held_out)
        feeds = [usual.feeds, *(x.feeds for x in every if x is not usual)]
        models = [(paths[0], inputs.one_size_each(sizes) | dict(usual.sizes), model)]
        unlowered = [inputs.sampled_model(paths, sizes, own)] if wishes.is_lossy else []
    else:
        models = inputs.read_models(paths, dims, fixed, wishes)
        unlowered = (
            [x[2] for x in inputs.read_models(paths, dims, fixed, own)] if wishes.is_lossy else []
        )
    with contextlib.ExitStack() as stack:
        sources = options.sources(db, stack, at)
        reports = [
            _report(path, point, model, full, feeds, sources, target, rounds, wishes)
            | {"precision": precision, "max_error": wishes.max_error, "samples": len(feeds)}
            for (path, point, model), full in itertools.zip_longest(models, unlowered)
        ]
    if json:
        output.print_json_list(reports)
        return
    for report in reports:
        _print(report)


def onnx_runtime(path: str | os.PathLike[str], threads: int, *, fuse: bool = True) -> Any:
    """A session with all of ONNX Runtime's optimisations, or without `fuse` with none."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # It reads this as it is imported.
    runtime = importlib.import_module("onnxruntime")
    settings = runtime.SessionOptions()
    levels = runtime.GraphOptimizationLevel
    settings.graph_optimization_level = levels.ORT_ENABLE_ALL if fuse else levels.ORT_DISABLE_ALL
    settings.intra_op_num_threads = threads
    settings.log_severity_level = 4
    return runtime.InferenceSession(os.fspath(path), settings, ["CPUExecutionProvider"])


def _report(
    path: str,
    sizes: Mapping[str, int],
    model: Model,
    unlowered: Model | None,
    samples: Sequence[Mapping[str, Array]],
    sources: Sequence[Registry],
    target: str,
    rounds: int,
    wishes: Wishes,
) -> dict[str, Any]:
    from registry.dispatch import dispatch
    from registry.target import Target
    from tuner.build.compile import compile
    from tuner.frontends.onnx.load import OnnxFile
    from tuner.measure.race import race, speedup
    from tuner.planning.errors import error_of

    with dispatch(*sources):
        ours = compile(model, target)
        full = None if unlowered is None else compile(unlowered, target)
    default = compile(replace(ours.model, source=None), target)
    feeds = samples[0] if samples else made_up.inputs(default, sizes)

    def as_wished(session: Any) -> list[Array]:
        names = wishes.outputs or [x.name for x in session.get_outputs()]
        results = zip(names, session.run(names, feeds), strict=True)
        return [x[:, -1:] if wishes.last_logits and name == LOGITS else x for name, x in results]

    contestants: dict[str, Callable[[], Any]] = {
        "dispatched": lambda: list(ours(feeds).values()),
        "default": lambda: list(default(feeds).values()),
    }
    if full is not None:
        contestants["own_precision"] = lambda: list(full(feeds).values())
    machine = Target.parse(target)
    if machine.is_host and not importlib.util.find_spec("onnxruntime"):
        output.note("To race ONNX Runtime too: pip install onnxruntime")
    elif machine.is_host:
        try:
            peer = functools.partial(as_wished, onnx_runtime(path, machine.threads))
            peer()
        except Exception as error:  # Its errors share no other base class.
            output.note(f"ONNX Runtime cannot run {path}: {error}")
        else:
            contestants["onnxruntime"] = peer

    def run_file(other: Path) -> list[Array]:
        if "onnxruntime" in contestants:
            return as_wished(onnx_runtime(other, machine.threads, fuse=False))
        same = OnnxFile(other, replace(wishes, precision=None, max_error=None)).model(sizes)
        return list(compile(same, target)(feeds).values())

    results = {name: call() for name, call in contestants.items()}
    errors = _errors(path, results, model, unlowered, run_file)

    if full and samples:
        errors["dispatched"] = errors["default"] = max(error_of(full(x), ours(x)) for x in samples)

    times = race(contestants, rounds=rounds)
    report = {
        "model": path,
        "dims": dict(sizes),
        "dynamic": list(model.dims),
        "target": str(machine),
        "plan": ours.plan.kind,
    }
    numbers: dict[str, float | None] = {"seconds": statistics.median(times["dispatched"])}
    for name in _PEERS:
        turns = times.get(name)
        numbers[f"{name}_seconds"] = statistics.median(turns) if turns else None
        numbers[f"speedup_over_{name}"] = speedup(times["dispatched"], turns) if turns else None
        numbers[f"{name}_error"] = errors.get(name)
    numbers["error"] = errors.get("dispatched")
    return {**report, **numbers, "layers": layer_rows(ours, feeds, rounds)}


def _errors(
    path: str,
    results: Mapping[str, list[Array]],
    model: Model,
    unlowered: Model | None,
    run_file: Callable[[Path], list[Array]],
) -> dict[str, float]:
    """The error of each contestant that rounds to a few bits. Raises if one of ours is wrong."""
    from tuner.cli import model_errors
    from tuner.reference.compare import mismatch, relative_error, tolerance_for
    from tuner.reference.rounding import quantises

    def require(fault: str | None, peer: str) -> None:
        if fault:
            raise TuningError(f"{path} gives other results than with {peer}: {fault}")

    # These run the file as it is.
    names = ("dispatched", "default") if unlowered is None else ("own_precision",)
    workloads = [task.workload for task in (unlowered or model).tasks]
    truth: Sequence[Array] = results[names[0]]
    lossy = [name for name in ("dispatched", "default") if name not in names]
    if any(quantises(x) or tolerance_for(x) >= TOLERANCE for x in workloads):
        truth, right = model_errors.truth_of(path, run_file)
        for name in names:
            require(model_errors.excess(results[name], truth, right), "its roundings averaged out")
        lossy = list(results)
    else:
        for peer in (x for x in (*names[1:], "onnxruntime") if x in results):
            require(mismatch(truth, results[peer], TOLERANCE), _PEERS[peer])
    if unlowered is not None:
        fault = model_errors.excess(results["dispatched"], truth, [results["default"]])
        require(fault, _PEERS["default"])
    return {name: relative_error(results[name], truth) for name in lossy}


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
    from tuner.search.tasks import suffix

    print_layers(report["layers"])

    def cost(prefix: str) -> str:
        error = report[f"{prefix}error"]
        beside = "" if error is None else f", error {error:.2%}"
        return output.duration(report[f"{prefix}seconds"]) + beside

    output.say(f"{report['model']}{suffix(report['dims'])}: {cost('')}")
    for name, label in _PEERS.items():
        if gain := report[f"speedup_over_{name}"]:
            output.say(f"  {gain:.2f}× the speed of {label} ({cost(f'{name}_')})")
    if report["error"] is not None:
        is_exact = (
            bool(report["precision"] or report["max_error"] is not None)
            and report["own_precision_error"] is None
        )
        truth = "in the file's own precision" if is_exact else "with its roundings averaged out"
        count = report["samples"]
        on = (
            f"{output.count(count, 'sample')}, its outputs are {'at most ' * is_exact}"
            if count
            else "made-up inputs, its outputs are "
        )
        output.say(f"On {on}{report['error']:.2%} from those {truth}.")
    if dynamic := report["dynamic"]:
        example = f"--fix {dynamic[0]}={report['dims'][dynamic[0]]}"
        output.say(f"Compiled with {', '.join(dynamic)} dynamic. {example} would fix one.\n")
    else:
        output.say("Compiled for these fixed sizes alone.\n")
