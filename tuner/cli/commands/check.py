"""`tunebook check`: a gate for builds."""

from __future__ import annotations

from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tuner.cli import inputs, options, output
from tuner.graph.wishes import Wishes

if TYPE_CHECKING:
    from registry.store import Record

Required = StrEnum("Required", "exact shared plan")


def check(
    sources: inputs.Sources,
    db: options.Db = options.DEFAULT_DB,
    at: options.At = None,
    require: Annotated[
        Required,
        typer.Option(help="The least that each must be served by. plan lets layers be untuned."),
    ] = Required.exact,
    max_slowdown: Annotated[
        float, options.valued("RATIO", "Beside the default, since then. inf times nothing.", min=1)
    ] = 1.1,
    target: inputs.OneTarget = "cpu",
    dim: inputs.Dims = None,
    precision: inputs.Precision = None,
    max_error: inputs.MaxError = None,
    fallback: inputs.Fallback = False,
    outputs: inputs.Outputs = None,
    skip_padding: inputs.SkipPadding = False,
    last_logits: inputs.LastLogits = False,
    strict: options.Strict = False,
    json: options.Json = False,
) -> None:
    """Fail unless everything is served as required.

    Each record must also be of this compiler version, right, and as fast beside the default
    schedule as it was recorded. Nothing is stored. The exit status is 1 on any fault.

    With --max-error and no --dim, a model is checked at the sizes that its plan was timed at.
    """
    from registry.dispatch import dispatch
    from tuner.measure import gate

    if require == "plan" and max_error is None:
        raise typer.BadParameter("plan goes with --max-error", param_hint="--require")
    wishes = Wishes(precision, fallback, outputs, skip_padding, max_error, last_logits)
    with options.reading(db) as whole, options.reading(db, at) as served:
        read = inputs.read_sources(sources, dim, target, wishes)
        with dispatch(served, strict=strict):
            answers, subjects = read.served(strict)
            tasks = read.tasks(subjects)
        findings = list(gate.check(tasks, served, whole, require, max_slowdown, strict))
    if require == "plan":
        findings = [x for x in findings if x.answer.kind != "default"]
    asked = (x for x in answers if x.max_error is not None)
    plans = [
        _row(
            x.name,
            x.record.workload_hash if x.record else None,
            x.kind,
            x.record,
            gate.plan_fault(x, "exact" if require == "plan" else require),
        )
        for x in {(x.name, x.record): x for x in asked}.values()
    ]
    layers = [
        _row(x.task.name, x.task.workload.hash, x.kind, x.record, fault, slowdown)
        for x, fault, slowdown in findings
    ]
    if json:
        output.print_json_list([*plans, *layers])
    else:
        _print(plans, "plan")
        _print(layers, "task")
    is_untuned = any(row["fault"] and row["kind"] in ("default", "shared") for row in layers)
    if dim and any(x.missed for x in answers):
        output.note(
            "One size in --dim fixes a dimension, and such a model has its own plans. "
            "For a plan of the dynamic model, leave --dim out."
        )
    elif plans and is_untuned:
        output.note("--require plan accepts layers that are not tuned.")
    if any(row["fault"] for row in (*plans, *layers)):
        raise typer.Exit(1)


def _row(
    name: str,
    digest: str | None,
    kind: str,
    record: Record | None,
    fault: str | None,
    slowdown: float | None = None,
) -> dict[str, Any]:
    served = {"kind": kind, "record": record and output.record_json(record)}
    return {
        "workload": name,
        "workload_hash": digest,
        **served,
        "fault": fault,
        "slowdown": slowdown,
    }


def _print(rows: list[dict[str, Any]], noun: str) -> None:
    faults = [row for row in rows if row["fault"]]
    for row in faults:
        record = row["record"]
        run = f", run {record['run'][:8]}" if record and record["run"] else ""
        origin = f" (record {record['id'][:8]}{run})" if record else ""
        output.say(f"{row['workload']}{origin}: {row['fault']}")
    if rows:
        output.say(f"{len(rows) - len(faults):,} of {output.count(len(rows), noun)} pass.")
