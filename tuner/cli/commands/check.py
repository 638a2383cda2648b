"""`tunebook check`: a gate for builds."""

from __future__ import annotations

import functools
import warnings
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tuner.cli import inputs, options, output
from tuner.graph.wishes import Wishes

if TYPE_CHECKING:
    from registry.store import Record

Required = StrEnum("Required", "exact shared")


def check(
    sources: inputs.Sources,
    db: options.Db = options.DEFAULT_DB,
    at: options.At = None,
    require: Annotated[
        Required, typer.Option(help="The least that each must be served by.")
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
    strict: options.Strict = False,
    json: options.Json = False,
) -> None:
    """Fail unless everything is served as required.

    Each record must also be of this compiler version, right, and as fast beside the default
    schedule as it was recorded. Nothing is stored. The exit status is 1 on any fault.
    """
    from registry.dispatch.context import MissWarning, dispatch
    from tuner.build.plans import served as with_plan
    from tuner.measure import gate

    wishes = Wishes(precision, fallback, outputs, skip_padding, max_error)
    with options.reading(db) as whole, options.reading(db, at) as served:
        # A model's tasks are those of the plan that it gets. A miss is a fault, and is told below.
        quiet = warnings.catch_warnings(action="ignore", category=MissWarning)
        with quiet, dispatch(served, strict=strict) as block:
            read = inputs.read_sources(sources, dim, target, wishes)
            tasks = read.tasks(functools.cache(lambda x: with_plan(x, read.target)[0]))
        findings = list(gate.check(tasks, served, whole, require, max_slowdown, strict))
    asked = (x for x in block.plans if x.max_error is not None)
    plans = [
        _row(
            x.name,
            x.record.workload_hash if x.record else None,
            x.kind,
            x.record,
            gate.plan_fault(x, require),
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
