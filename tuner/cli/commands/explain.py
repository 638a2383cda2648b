"""`tunebook explain`: say which schedule each workload would get from a registry, and why."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tuner.build import made_up
from tuner.cli import inputs, output
from tuner.cli.inputs import Dims, Fallback, OneTarget, Precision, Sources, read_sources
from tuner.cli.options import DEFAULT_DB, At, Db, Json, Strict, reading

if TYPE_CHECKING:
    from registry.dispatch import Resolution
    from registry.store import Record
    from tuner.graph.model import Model


def explain(
    sources: Sources,
    db: Db = DEFAULT_DB,
    at: At = None,
    target: OneTarget = "cpu",
    dims: Dims = None,
    precision: Precision = None,
    fallback: Fallback = False,
    share: Annotated[bool, typer.Option(help="Borrow from related workloads.")] = True,
    strict: Strict = False,
    loops: Annotated[bool, typer.Option("--loops", help="Print the loop nest too.")] = False,
    as_json: Json = False,
) -> None:
    """Say which schedule a workload gets, and why."""
    from registry.dispatch import dispatch, resolve

    tasks, models = read_sources(sources, dims, target, precision, fallback)
    with reading(db, at) as registry, dispatch(registry, share=share, strict=strict):
        steps = [x for each in models if fallback for x in _external_steps(*each, target)]
        if as_json:
            output.print_json([*(_as_json(resolve(task), loops) for task in tasks), *steps])
            return
        for number, task in enumerate(tasks):
            resolution = resolve(task)
            output.say("\n" * bool(number) + resolution.explain())
            if loops:
                output.say(f"\n{resolution.schedule}")
        for step in steps:
            share_of_time = f"{step['share']:.1%} of the time"
            output.say(f"\n{step['workload']}: external, {share_of_time}\n  {step['explanation']}")


def _external_steps(model: Model, sizes: Mapping[str, int], target: str) -> list[dict[str, Any]]:
    """Each run of them, timed on made-up inputs."""
    from tuner.build.compile import compile

    run = compile(model, target)
    rows = run.profile(made_up.inputs(run, sizes), runs=3)
    total = sum(row.seconds for row in rows)
    return [
        {
            "workload": f"{model.name}:{row.name}{inputs.suffix(sizes)}",
            "kind": row.resolution.kind,
            "seconds": row.seconds,
            "share": row.seconds / total,
            "explanation": row.resolution.explain(),
        }
        for row in rows
        if row.resolution.kind == "external"
    ]


def _as_json(resolution: Resolution, loops: bool) -> dict[str, Any]:
    from registry.dispatch.differences import differences

    def described(record: Record | None) -> dict[str, Any] | None:
        if record is None:
            return None
        return {**output.record_json(record), "differences": differences(resolution.task, record)}

    task = resolution.task
    return {
        "workload": task.name,
        "workload_hash": task.workload.hash,
        "target": str(task.target),
        "kind": resolution.kind,
        "record": described(resolution.record),
        "nearest": described(resolution.nearest),
        "candidates": [
            {"record": c.record and c.record.id, "adaptation": c.adaptation, "cost": c.cost}
            for c in resolution.candidates
        ],
        "explanation": resolution.explain(),
        **({"loops": str(resolution.schedule)} if loops else {}),
    }
