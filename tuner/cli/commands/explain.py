"""`tunebook explain`: say which schedule each workload would get from a registry, and why."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any

import typer

from tuner.cli import output
from tuner.cli.inputs import Dims, OneTarget, Precision, Sources, read_tasks
from tuner.cli.options import DEFAULT_DB, Db, Json, Strict, reading

if TYPE_CHECKING:
    from registry.dispatch import Resolution
    from registry.store import Record


def explain(
    sources: Sources,
    db: Db = DEFAULT_DB,
    target: OneTarget = "cpu",
    dims: Dims = None,
    precision: Precision = None,
    share: Annotated[bool, typer.Option(help="Borrow from related workloads.")] = True,
    strict: Strict = False,
    loops: Annotated[bool, typer.Option("--loops", help="Print the loop nest too.")] = False,
    as_json: Json = False,
) -> None:
    """Say which schedule a workload gets, and why."""
    from registry.dispatch import dispatch, resolve

    tasks = read_tasks(sources, dims, target, precision)
    with reading(db) as registry, dispatch(registry, share=share, strict=strict):
        if as_json:
            output.print_json([_as_json(resolve(task), loops) for task in tasks])
            return
        for number, task in enumerate(tasks):
            resolution = resolve(task)
            output.say("\n" * bool(number) + resolution.explain())
            if loops:
                output.say(f"\n{resolution.schedule}")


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
