"""The parts of the check that tune single kernels and race them."""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import tuner
from registry import Registry, Target, Task, TunebookError, Workload, dispatch
from registry.rules.space import default_schedule, derive
from registry.workload.files import read_workloads
from scripts.gpu import peers
from tuner.cli.commands.bench import device_timer, ready_to_call
from tuner.cli.output import duration
from tuner.measure.measurer import Measurer
from tuner.measure.race import race_on_device, speedup
from tuner.reference.compare import Expected, mismatch, tolerance_for
from tuner.reference.interpreter import evaluate
from tuner.reference.samples import sample_inputs

SUITE = Path(__file__).parents[1] / "suite.txt"
# Each with its aim, as a multiple of cuBLAS's speed.
PRODUCTS = {
    "f32_4096": ("matmul(f32[{n},{n}], f32[{n},{n}])", 0.9),
    "f16_4096": ("matmul(f16[{n},{n}], f16[{n},{n}])", 0.7),
}
FUSED = ("bert_ffn", "attention", "resnet_3x3", "softmax", "layer_norm", "bias_gelu")
NARROW = {
    "f16_ffn": "gelu(dense(f16[128,768], const.f16[3072,768]) + const.f16[3072])",
    "f16_3x3": "relu(conv2d(f16[8,64,56,56], const.f16[64,64,3,3], padding=1) + const.f16[64,1,1])",
    "f16_gemv": "dense(f16[1,4096], const.f16[4096,4096])",
}
# Each has a full size, then a tiny one.
BOUND = {
    "elementwise": ("gelu(f32[128,3072] + const.f32[3072])", "gelu(f32[16,64] + const.f32[64])"),
    "Winograd": (
        "relu(conv2d(f32[1,64,56,56], const.f32[64,64,3,3], padding=1) + const.f32[64,1,1])",
        "relu(conv2d(f32[1,8,4,4], const.f32[8,8,3,3], padding=1) + const.f32[8,1,1])",
    ),
}


def race_products(target: Target, args: argparse.Namespace) -> None:
    size = 32 if args.tiny else 4096
    workloads = [Workload.parse(spec.format(n=size), name) for name, (spec, _) in PRODUCTS.items()]
    for name, ratio in _tune_and_race(workloads, target, args).items():
        aim = PRODUCTS[name][1]
        print(f"Aim, {name} at {aim}× cuBLAS: {'met' if ratio >= aim else 'MISSED'}")


def race_suite(target: Target, args: argparse.Namespace) -> None:
    workloads = [*read_workloads(SUITE), *(Workload.parse(s, name) for name, s in NARROW.items())]
    workloads = [w for w in workloads if w.name == "tiny_add" or not args.tiny]
    if ratios := _tune_and_race(workloads, target, args):
        behind = [name for name in FUSED if ratios.get(name, 1) < 1]
        print(f"In geometric mean: {statistics.geometric_mean(ratios.values()):.2f}")
        print(f"Aim, ahead on the fused lines: {f'MISSED on {behind}' if behind else 'met'}")


def tune_for_part(workloads: Any, db: Registry, args: argparse.Namespace, share: float) -> None:
    """For this share of the time that the part has left."""
    left = args.deadline - time.monotonic()
    budget = {"trials": 2} if args.tiny else {"seconds": max(left * share, 1)}
    results = tuner.tune(workloads, db, target="cuda", seed=args.seed, progress=False, **budget)
    trials, failures = (sum(getattr(r, name) for r in results) for name in ("trials", "failures"))
    print(f"{trials} trials over {len(results)} tasks, {failures} failed")
    if errors := [f"{result.task.name}: {result.error}" for result in results if result.error]:
        raise TunebookError("; ".join(errors))


def _tune_and_race(
    workloads: Sequence[Workload], target: Target, args: argparse.Namespace
) -> dict[str, float]:
    """The speed of each beside PyTorch's, if that is here."""
    tasks = [Task(workload, target) for workload in workloads]
    peers.torch_has_gpu()  # Its import is not to come out of the time for racing.
    with Registry(args.db) as db:
        tune_for_part(tasks, db, args, 0.7)
        smallest = tuner.compile("relu(f32[1])", target).stopwatch(np.zeros(1, "float32"))
        print(f"The floor, a kernel of one element: {duration(smallest.run(1))}")
        row("", "default", "tuned", "PyTorch", "tuned ×", "TFLOP/s")
        ratios = {task.name: _race(task, db, args) for task in tasks}
    return {name: ratio for name, ratio in ratios.items() if ratio}


def _race(task: Task, db: Registry, args: argparse.Namespace) -> float | None:
    arrays, usual = sample_inputs(task.workload, seed=1), tolerance_for(task.workload)
    expected = Expected(evaluate(task.workload, arrays))
    ours = {"default": ready_to_call(task, arrays)}
    with dispatch(db):
        ours["tuned"] = ready_to_call(task, arrays)
    timers = {}
    for name, (kernel, call) in ours.items():
        if fault := mismatch(call(), expected, max(usual, kernel.schedule.tolerance or 0)):
            raise TunebookError(f"{task.name}: the {name} kernel is wrong: {fault}")
        timers[name] = device_timer(call)
    if peers.torch_has_gpu():
        timers["PyTorch"] = peers.torch_timer(task.workload, arrays, expected)
    times = race_on_device(timers, rounds=1 if args.tiny else 7)
    seconds = {name: statistics.median(turns) for name, turns in times.items()}
    ratio = speedup(times["tuned"], times["PyTorch"]) if "PyTorch" in times else None
    row(
        task.name,
        *(duration(seconds.get(name)) for name in ("default", "tuned", "PyTorch")),
        "-" if ratio is None else f"{ratio:.2f}",
        f"{task.workload.flops / seconds['tuned'] / 1e12:.1f}",
    )
    return ratio


def compare_block_sizes(target: Target, args: argparse.Namespace) -> None:
    """The same schedule, but for the block sizes that AutoBind chooses."""
    row("", "1024", "AutoBind", "speed-up", "blocks of")
    with Measurer(target) as measurer:
        for label, specs in BOUND.items():
            workload = Workload.parse(specs[args.tiny])
            choices = default_schedule(workload, target).choices
            form = {name: "tile 4" for name in choices if name.endswith(".winograd")}
            best = derive(workload, target, form)
            names = [name for name in best.choices if name.endswith(".block_size")]
            if not names or (label == "Winograd" and not form):
                raise TunebookError(f"the rules offer no {label} schedule with a block size")
            for name in names:
                sizes = best.choices[name][: 2 if args.tiny else None]
                field = [derive(workload, target, {**best.decisions, name: n}) for n in sizes]
                best = min(_raced(measurer, field), key=lambda m: m.ratio).schedule
            fixed = derive(workload, target, {**best.decisions, **dict.fromkeys(names, 1024)})
            slow, fast = _raced(measurer, [fixed, best])
            chosen = "/".join(str(best.decisions[name]) for name in names)
            row(
                label,
                duration(slow.seconds),
                duration(fast.seconds),
                f"{1 / fast.ratio:.2f}",
                chosen,
            )


def _raced(measurer: Measurer, schedules: list[Any]) -> list[Any]:
    results = measurer.race(schedules)
    for result in results:
        if result.status != "ok":
            raise TunebookError(f"{result.status}: {result.error}")
    return results


def row(name: str, *cells: str) -> None:
    print(name.ljust(17), *(cell.rjust(10) for cell in cells))
