"""Check the CUDA back end on this machine's GPU, tune part of the suite, and race it with PyTorch.

The exit status is 1 if a result is wrong or a step fails. A missed aim is only reported.
"""

from __future__ import annotations

import argparse
import random
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import tuner
from registry import Registry, Target, Task, TunebookError, Workload, dispatch
from registry.errors import ScheduleError
from registry.rules.space import default_schedule, derive, sample
from registry.target.gpu import local_gpu
from scripts.gpu import peers
from tuner.backends.choice import backend_for
from tuner.cli.commands.bench import device_timer, ready_to_call
from tuner.cli.output import duration
from tuner.measure.measurer import Measurer
from tuner.measure.race import race_on_device, speedup
from tuner.reference.compare import mismatch, tolerance_for
from tuner.reference.interpreter import evaluate
from tuner.reference.samples import sample_inputs

# Each has a full size, then a tiny one.
LINES = {
    "matmul_4096": ("matmul(f32[4096,4096], f32[4096,4096])", "matmul(f32[16,16], f32[16,16])"),
    "bert_ffn": (
        "gelu(dense(f32[128,768], const.f32[3072,768]) + const.f32[3072])",
        "gelu(dense(f32[4,8], const.f32[12,8]) + const.f32[12])",
    ),
    "resnet_3x3": (
        "relu(conv2d(f32[1,64,56,56], const.f32[64,64,3,3], padding=1) + const.f32[64,1,1])",
        "relu(conv2d(f32[1,8,4,4], const.f32[8,8,3,3], padding=1) + const.f32[8,1,1])",
    ),
    "softmax": ("softmax(f32[1536,128])", "softmax(f32[3,40])"),
    "bias_gelu": ("gelu(f32[128,3072] + const.f32[3072])", "gelu(f32[16,64] + const.f32[64])"),
}
LARGE, FUSED = "matmul_4096", ("bert_ffn", "resnet_3x3", "bias_gelu")
ODD = (
    "matmul(f32[33,17], f32[17,29])",
    "layer_norm(f32[5,77], const.f32[77], const.f32[77])",
    "conv2d(f32[2,9,11,13], const.f32[10,9,3,3], padding=1)",
    "conv2d_transpose(f32[1,4,7,7], const.f32[4,6,2,2], stride=2)",
    "max_pool2d(f32[1,3,15,15], 3, stride=2, padding=1)",
    "matmul(softmax(matmul(f32[2,19,8], f32[2,8,19]) * 0.125), f32[2,19,8])",
    "sum(f32[301,257])",
    "take(const.f32[50,9], i64[7], axis=0)",
)


def check_results(target: Target, args: argparse.Namespace) -> None:
    """Default and random schedules at odd sizes, in workers, so that a fault ends no other."""
    rng, faults = random.Random(args.seed), 0
    with Measurer(target) as measurer:
        for spec in ODD[:2] if args.tiny else ODD:
            workload = Workload.parse(spec)
            schedules = [default_schedule(workload, target)]
            for _ in range(1 if args.tiny else 12):
                try:
                    schedules.append(sample(workload, target, rng))
                except ScheduleError:  # Past the device's limits
                    continue
            results = list(measurer.measure(schedules, incumbent=schedules[0]))
            # The compiler may refuse a random schedule for its registers, but not the default.
            refused = [m for m in results[1:] if "registers" in (m.error or "")]
            bad = [m for m in results if m.status != "ok" and m not in refused]
            print(f"{sum(m.status == 'ok' for m in results):3} right, {len(bad)} bad  {spec}")
            for m in bad:
                print(f"    {m.status}: {m.error}\n    decisions: {m.schedule.decisions}")
            faults += len(bad)
    if faults:
        raise TunebookError(f"{faults} schedules failed")


def check_arrays(target: Target, args: argparse.Namespace) -> None:
    kernel = tuner.compile("relu(f32[64,48] + f32[64,48])", target)
    a, b = sample_inputs(kernel.workload)
    for name, call in peers.array_libraries().items():
        np.testing.assert_array_equal(call(kernel, a, b), np.maximum(a + b, 0), err_msg=name)
        print(f"{name}: right")


def race_lines(target: Target, args: argparse.Namespace) -> None:
    tasks = [Task(Workload.parse(specs[args.tiny], name), target) for name, specs in LINES.items()]
    with Registry(args.db) as db:
        # The large matmul gets half of the time, and the others share the rest.
        for group in (tasks[:1], tasks[1:]):
            budget = {"trials": 2} if args.tiny else {"seconds": args.seconds / 2}
            for result in tuner.tune(group, db, seed=args.seed, progress=False, **budget):
                print(f"{result.task.name}: {result.trials} trials, {result.failures} failed")
                if result.error:
                    raise TunebookError(f"{result.task.name}: {result.error}")
        smallest = tuner.compile("relu(f32[1])", target).stopwatch(np.zeros(1, "float32"))
        print(f"\nThe floor, a kernel of one element: {duration(smallest.run(1))}")
        _row("", "default", "tuned", "PyTorch", "tuned ×", "GFLOP/s")
        ratios = {task.name: _race(task, db, args) for task in tasks}
    if None not in ratios.values() and not target.emulated:
        aims = {
            "0.9× cuBLAS on the large matmul": ratios[LARGE] >= 0.9,
            "ahead of PyTorch on fused kernels": all(ratios[name] > 1 for name in FUSED),
        }
        for aim, met in aims.items():
            print(f"Aim, {aim}: {'met' if met else 'MISSED'}")


def _race(task: Task, db: Registry, args: argparse.Namespace) -> Any:
    arrays, usual = sample_inputs(task.workload, seed=1), tolerance_for(task.workload)
    expected = evaluate(task.workload, arrays)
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
    times = race_on_device(timers, rounds=1 if args.tiny else 9)
    seconds = {name: statistics.median(turns) for name, turns in times.items()}
    ratio = speedup(times["tuned"], times["PyTorch"]) if "PyTorch" in times else None
    _row(
        task.name,
        *(duration(seconds.get(name)) for name in ("default", "tuned", "PyTorch")),
        "-" if ratio is None else f"{ratio:.2f}",
        f"{task.workload.flops / seconds['tuned'] / 1e9:.0f}",
    )
    return ratio


def compare_block_sizes(target: Target, args: argparse.Namespace) -> None:
    """The same schedule, but for the block sizes that AutoBind chooses."""
    _row("", "1024", "AutoBind", "speed-up", "blocks of")
    with Measurer(target) as measurer:
        for label, line in (("elementwise", "bias_gelu"), ("Winograd", "resnet_3x3")):
            workload = Workload.parse(LINES[line][args.tiny])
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
            _row(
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


def _row(name: str, *cells: str) -> None:
    print(name.ljust(12), *(cell.rjust(10) for cell in cells))


STEPS: dict[str, Callable[[Target, argparse.Namespace], None]] = {
    "Results at odd sizes": check_results,
    "Host and device arrays": check_arrays,
    "Tuned kernels beside PyTorch (TF32 off)": race_lines,
    "AutoBind beside a fixed 1024 threads": compare_block_sizes,
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/gpu-check", description=__doc__)
    parser.add_argument("--stand-in", action="store_true", help="as the first option: no GPU")
    parser.add_argument("--tiny", action="store_true", help="tiny sizes and budgets")
    parser.add_argument("--seconds", type=float, default=240, help="for all of the tuning")
    parser.add_argument("--db", help="keep the records in this registry")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    try:
        target = Target.parse("cuda")
        backend_for(target).require_measurable(target)
    except TunebookError as error:
        sys.exit(f"error: {error}")
    print(f"{local_gpu().name}, '{target}'")
    if target.emulated:
        print("This is the stand-in driver: its times are made up.")
    if not peers.torch_has_gpu():
        print("There is no PyTorch with CUDA here, so its columns are empty.")
    failed, started = [], time.monotonic()
    with tempfile.TemporaryDirectory(prefix="tunebook-gpu-check-") as folder:
        args.db = args.db or Path(folder, "gpu.db")
        for title, step in STEPS.items():
            print(f"\n== {title} (at {time.monotonic() - started:.0f} s)")
            try:
                step(target, args)
            except Exception:  # A GPU is rarely at hand, so learn all that this run can tell.
                traceback.print_exc()
                failed.append(title)
    verdict = f"FAILED: {'; '.join(failed)}" if failed else "All checks passed"
    print(f"\n{verdict}, in {time.monotonic() - started:.0f} s.")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
