"""`tunebook bench`: race the dispatched kernel against the default schedule and NumPy."""

from __future__ import annotations

import contextlib
import functools
import statistics
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer

from registry.errors import TunebookError, TuningError
from tuner.cli import inputs, options, output
from tuner.cli.commands import bench_model
from tuner.graph.wishes import Wishes

if TYPE_CHECKING:
    from registry.schedule import Task
    from tuner.kernel.kernel import Kernel
    from tuner.runtime.memory import Array


@dataclass(frozen=True)
class Result:
    """A speed-up is the dispatched kernel's. Without a NumPy equivalent, NumPy's are None."""

    workload: str
    target: str
    kind: str | None = None
    record: str | None = None
    seconds: float | None = None
    gflops: float | None = None
    default_seconds: float | None = None
    speedup_over_default: float | None = None
    numpy_seconds: float | None = None
    speedup_over_numpy: float | None = None
    error: str | None = None


def bench(
    sources: inputs.Sources,
    db: options.Db = options.DEFAULT_DB,
    at: options.At = None,
    target: inputs.OneTarget = "cpu",
    dim: inputs.Dims = None,
    fix: Annotated[
        list[str] | None, options.valued("NAME=SIZES", "As --dim, but compile a model for each.")
    ] = None,
    precision: inputs.Precision = None,
    max_error: inputs.MaxError = None,
    samples: inputs.Samples = None,
    fallback: inputs.Fallback = False,
    outputs: inputs.Outputs = None,
    skip_padding: inputs.SkipPadding = False,
    last_logits: inputs.LastLogits = False,
    rounds: Annotated[int, options.how_many("How often each contestant is timed.")] = 7,
    json: options.Json = False,
) -> None:
    """Time the kernel that dispatch gives. It races the default schedule and NumPy.

    Every result is checked first. Nothing is stored. On a GPU the times are the device's, without
    copies, and NumPy is left out. A model stays dynamic, and is run at the sizes of --dim.
    """
    from registry.dispatch import dispatch

    wishes = Wishes(precision, fallback, outputs, skip_padding, max_error, last_logits)
    sources, files = inputs.without_samples(sources, samples)
    if files or any(map(inputs.is_model, sources)):
        return bench_model.bench_models(
            sources, files, db, at, target, dim, fix, wishes, rounds, json
        )
    tasks = inputs.read_tasks(sources, [*(dim or ()), *(fix or ())], target, wishes)
    with contextlib.ExitStack() as stack:
        stack.enter_context(dispatch(*options.sources(db, stack, at)))
        results = [_result(task, rounds) for task in tasks]
    if json:
        output.print_json_list(map(asdict, results))
    else:
        headers = "workload", "schedule", "time", "GFLOP/s", "vs default", "NumPy", "vs NumPy"
        output.print_table(headers, map(_row, results), right=headers[2:], wrap=("workload",))
    failed = [result for result in results if result.error]
    for result in failed:
        output.note(f"error: {result.workload}: {result.error}")
    if failed:
        raise typer.Exit(1)


def ready_to_call(
    task: Task, arrays: Sequence[Array], **keywords: Any
) -> tuple[Kernel, Callable[[], Any]]:
    """The kernel with its constants bound, and a function that calls it on the other arrays."""
    from tuner.kernel.compile import compile

    given = list(zip(task.workload.inputs, arrays, strict=True))
    kernel = compile(task, constants={t.name: a for t, a in given if t.constant}, **keywords)
    call = functools.partial(kernel, *(a for t, a in given if not t.constant))
    return cast("Kernel", kernel), call  # A task to time has fixed sizes.


def device_timer(call: Any) -> Callable[[int], float]:
    """Times on the GPU what a function from `ready_to_call` runs there."""
    run: Callable[[int], float] = call.func.stopwatch(*call.args).run
    return run


def _result(task: Task, rounds: int) -> Result:
    try:
        return _race(task, rounds)
    except (TunebookError, MemoryError) as error:
        return Result(task.name, str(task.target), error=str(error) or "out of memory")


def _race(task: Task, rounds: int) -> Result:
    import numpy as np

    from registry.rules import default_schedule
    from tuner.backends.choice import backend_for
    from tuner.cli.numpy_peer import numpy_equivalent
    from tuner.measure.race import race, race_on_device, speedup
    from tuner.reference.compare import Expected, mismatch, tolerance_for
    from tuner.reference.rounding import right_answers
    from tuner.reference.samples import sample_inputs

    backend = backend_for(task.target)
    backend.require_measurable(task.target)
    workload = task.workload
    arrays = sample_inputs(workload)
    usual = tolerance_for(workload)
    expected = Expected(*right_answers(workload, arrays))
    kernel, ours = ready_to_call(task, arrays)
    plain = ready_to_call(task, arrays, schedule=default_schedule(workload, task.target))
    contestants = {}
    for name, (compiled, call) in {"dispatched": (kernel, ours), "default": plain}.items():
        if fault := mismatch(call(), expected, max(usual, compiled.schedule.tolerance or 0)):
            raise TuningError(f"the {name} kernel is wrong: {fault}. Run `tunebook verify`.")
        contestants[name] = call
    if backend.address_of(np.empty(0)) is None:  # A call would be mostly copies.
        watches = {name: device_timer(call) for name, call in contestants.items()}
        times = race_on_device(watches, rounds=rounds)
    else:
        # NumPy's rules differ in corners, such as casts that overflow. It is then no equivalent.
        with contextlib.suppress(ValueError, TypeError, KeyError):
            peer = numpy_equivalent(workload, arrays)
            if peer and not mismatch(peer(), expected, usual):
                contestants["numpy"] = peer
        times = race(contestants, rounds=rounds)
    seconds = {name: statistics.median(turns) for name, turns in times.items()}
    gains = {name: speedup(times["dispatched"], turns) for name, turns in times.items()}
    resolution = kernel.resolution
    assert resolution is not None
    return Result(
        task.name,
        str(task.target),
        resolution.kind,
        resolution.record.id if resolution.record else None,
        seconds["dispatched"],
        workload.flops / seconds["dispatched"] / 1e9,
        seconds["default"],
        gains["default"],
        seconds.get("numpy"),
        gains.get("numpy"),
    )


def _row(result: Result) -> list[str]:
    def shown(number: float | None, form: str) -> str:
        return "-" if number is None else form.format(number)

    return [
        result.workload,
        result.kind or "failed",
        output.duration(result.seconds),
        shown(result.gflops, "{:.1f}"),
        shown(result.speedup_over_default, "{:.2f}×"),
        output.duration(result.numpy_seconds),
        shown(result.speedup_over_numpy, "{:.2f}×"),
    ]
