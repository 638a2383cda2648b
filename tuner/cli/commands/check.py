"""`tunebook check`: a gate for builds."""

from __future__ import annotations

from enum import StrEnum
from typing import Annotated

import typer

from tuner.cli import inputs, options, output
from tuner.graph.wishes import Wishes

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
    from tuner.measure import gate

    wishes = Wishes(precision, fallback, outputs, skip_padding)
    tasks = inputs.read_tasks(sources, dim, target, wishes)
    with options.reading(db) as whole, options.reading(db, at) as served:
        findings = list(gate.check(tasks, served, whole, require, max_slowdown, strict))
    faults = [finding for finding in findings if finding.fault]
    if json:
        output.print_json_list(
            {
                "workload": answer.task.name,
                "workload_hash": answer.task.workload.hash,
                "kind": answer.kind,
                "record": answer.record and output.record_json(answer.record),
                "fault": fault,
                "slowdown": slowdown,
            }
            for answer, fault, slowdown in findings
        )
    else:
        for answer, fault, _ in faults:
            run = f", run {answer.record.run[:8]}" if answer.record and answer.record.run else ""
            origin = f" (record {answer.record.id[:8]}{run})" if answer.record else ""
            output.say(f"{answer.task.name}{origin}: {fault}")
        passed = len(findings) - len(faults)
        output.say(f"{passed:,} of {output.count(len(findings), 'task')} pass.")
    if faults:
        raise typer.Exit(1)
