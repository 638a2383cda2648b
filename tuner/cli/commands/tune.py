"""`tunebook tune`: search for fast schedules, and store them."""

from __future__ import annotations

import contextlib
import sys
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tuner.cli import inputs, options, output
from tuner.cli.options import how_many, valued
from tuner.graph.wishes import Wishes
from tuner.report.text import gflops

if TYPE_CHECKING:
    from registry.schedule import Task
    from tuner.search.result import TuneResult


def tune(
    sources: Annotated[list[str] | None, options.argument("SOURCE")] = None,
    db: options.Db = options.DEFAULT_DB,
    trials: Annotated[
        int | None, how_many("The total for each workload, counting those stored. Default: 256.")
    ] = None,
    seconds: Annotated[
        float | None, valued("SECONDS", "A time limit that all the workloads share.", min=0.001)
    ] = None,
    target: inputs.OneTarget = "cpu",
    dim: inputs.Dims = None,
    precision: inputs.Precision = None,
    max_error: inputs.MaxError = None,
    samples: inputs.Samples = None,
    fallback: inputs.Fallback = False,
    outputs: inputs.Outputs = None,
    skip_padding: inputs.SkipPadding = False,
    last_logits: inputs.LastLogits = False,
    seed: Annotated[int | None, valued("N", "Makes the proposals repeatable.")] = None,
    tolerance: options.Tolerance = None,
    timeout: options.Timeout = None,
    ray: Annotated[
        str | None, valued("ADDRESS", "Measure on this Ray cluster: HOST:PORT or 'auto'.")
    ] = None,
    strict: options.Strict = False,
    wanted: Annotated[
        bool, typer.Option("--wanted", help="Tune what production lacked, the heaviest first.")
    ] = False,
    note: options.Note = None,
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="Show no progress.")] = False,
    json: options.Json = False,
) -> None:
    """Search for fast schedules, and store every trial.

    The same command again resumes. The exit status is 1 if any workload failed.
    """
    from registry.target import Target
    from tuner.planning.models import Subject, tune_models
    from tuner.planning.samples import least_for, samples_by_phase
    from tuner.search.settings import Settings

    if not sources and not wanted:
        raise typer.BadParameter("give something to tune, or --wanted", param_hint="SOURCE")
    wishes = Wishes(precision, fallback, outputs, skip_padding, max_error, last_logits)
    sources, files = inputs.without_samples(sources or [], samples)
    machine = target if ray is None else "cpu"
    if files:
        model, arrays = inputs.sampled_model(sources, dim, wishes), map(inputs.read_sample, files)
        checked = samples_by_phase(model, arrays, least_for(max_error), files)
        subjects = [Subject(phase, [], each) for phase, each in checked.items()]
        read = inputs.Read(subjects, [], Target.parse(machine))
    elif sources:
        read = inputs.read_sources(sources, dim, machine, wishes)
    else:
        read = inputs.Read([], [], Target.parse(machine))
    others = _wanted(db, target, ray is not None) if wanted else []
    if not sources and not others:
        return output.print_json([]) if json else output.say("Nothing is wanted for this target.")
    settings = Settings(
        trials=trials,
        seconds=seconds,
        seed=seed,
        tolerance=tolerance,
        timeout=timeout,
        target=target,
        ray=ray,
        strict=strict,
        note=note,
        progress=not quiet,
    )
    warnings.filterwarnings("ignore", "cannot tune")  # Each failure is printed afterwards.
    try:
        with contextlib.redirect_stdout(sys.stderr):  # Ray prints its notices there.
            results, times = tune_models(
                read.subjects, lambda planned: read.tasks(planned.values()) + others, db, settings
            )
    except (KeyboardInterrupt, SystemExit) as stop:
        output.note("Stopped. Every finished trial is stored, and the same command resumes.")
        raise SystemExit(getattr(stop, "code", 130)) from None
    if json:
        output.print_json_list(map(_as_json, results))
    else:
        _print([result for result in results if not result.is_unreached])
    for each in times:
        (output.note if json else output.say)(str(each))
    failed = [result for result in results if result.error and not result.is_unreached]
    for result in failed:
        output.note(f"error: {result.task.name}: {result.error}")
    has_plan = any(x.error is not None for x in times)
    if unreached := sum(result.is_unreached for result in results):
        left = f"{unreached:,} of {output.count(len(results), 'workload')}"
        output.note(
            f"The plan is stored and can be used, but the time ran out before tuning {left}. "
            "The same command goes on from here."
            if has_plan
            else f"The heaviest went first, and the time ran out for {left}: allow more seconds."
        )
    if failed or (unreached == len(results) and not has_plan):
        raise typer.Exit(1)


def _wanted(db: str, target: str, anywhere: bool) -> list[Task]:
    from registry.target import Target

    with options.reading(db) as registry:
        wanted = registry.wanted()
    if anywhere:
        return wanted
    machine = Target.parse(target)
    own = [task for task in wanted if task.target == machine]
    if others := sorted({f"'{task.target}'" for task in wanted if task.target != machine}):
        output.note(f"More is wanted for {', '.join(others)}: name one as --target.")
    return own


def _print(results: Sequence[TuneResult]) -> None:
    headers = "workload", "trials", "default", "best", "gain", "GFLOP/s", "record", "note"
    targets = dict.fromkeys(result.task.target for result in results)
    for target in targets:  # A mixed fleet has several.
        if len(targets) > 1:
            print(f"\n{target}")
        rows = (_row(result) for result in results if result.task.target == target)
        output.print_table(headers, rows, right=headers[1:6], wrap=("workload", "note"))


def _row(result: TuneResult) -> list[str]:
    best = result.best
    rate = best and gflops(best)
    notes = [
        result.stop in ("converged", "roofline", "exhausted") and result.reason,
        result.error and "failed",
        result.stop == "trials" and not result.new_trials and "already tuned",
        result.failures and output.count(result.failures, "failed trial"),
        result.pinned not in (None, best) and "a pinned record is served instead",
    ]
    return [
        result.task.name,
        str(result.trials),
        output.duration(result.default_seconds),
        output.duration(best.seconds if best else None),
        f"{result.speedup:.2f}×" if result.speedup else "-",
        f"{rate:.1f}" if rate else "-",
        best.id[:8] if best else "-",
        "; ".join(note for note in notes if isinstance(note, str)),
    ]


def _as_json(result: TuneResult) -> dict[str, Any]:
    names = "trials", "new_trials", "failures", "default_seconds", "speedup", "stop", "error"
    return {
        "workload": result.task.name,
        "workload_hash": result.task.workload.hash,
        "target": str(result.task.target),
        **{name: getattr(result, name) for name in names},
        "reason": result.reason,
        "best": result.best and output.record_json(result.best),
        "pinned": result.pinned and result.pinned.id,
    }
