"""`tunebook explain`: say which schedule each workload would get from a registry, and why."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tuner.build import made_up
from tuner.cli import inputs, output
from tuner.cli.inputs import Dims, Fallback, OneTarget, Precision, Sources, read_sources
from tuner.cli.options import DEFAULT_DB, At, Db, Json, Strict, reading
from tuner.graph.wishes import Wishes

if TYPE_CHECKING:
    from registry.dispatch import Resolution
    from registry.dispatch.plans import PlanResolution
    from registry.store import Record
    from tuner.graph.model import Model


def explain(
    sources: Sources,
    db: Db = DEFAULT_DB,
    at: At = None,
    target: OneTarget = "cpu",
    dims: Dims = None,
    precision: Precision = None,
    max_error: inputs.MaxError = None,
    fallback: Fallback = False,
    outputs: inputs.Outputs = None,
    skip_padding: inputs.SkipPadding = False,
    last_logits: inputs.LastLogits = False,
    share: Annotated[bool, typer.Option(help="Borrow from related workloads.")] = True,
    strict: Strict = False,
    loops: Annotated[bool, typer.Option("--loops", help="Print the loop nest too.")] = False,
    graph: Annotated[bool, typer.Option("--graph", help="Print a model's graph instead.")] = False,
    after: Annotated[
        str | None,
        typer.Option(metavar="PASS", help="The graph after this pass, 'reading' or 'partition'."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Say which schedule a workload gets, and why."""
    from registry.dispatch import dispatch, resolve
    from tuner.build import plans

    wishes = Wishes(precision, fallback, outputs, skip_padding, max_error, last_logits)
    if graph or after:
        texts = {x: _graph(x, inputs.one_size_each(dims), wishes, after) for x in sources}
        output.print_json(texts) if as_json else output.say("\n\n".join(texts.values()))
        return
    read = read_sources(sources, dims, target, wishes)
    with reading(db, at) as registry, dispatch(registry, share=share, strict=strict):
        answers, subjects = read.served(strict)
        tasks = read.tasks(subjects)
        told = [
            _plan_as_json(x) for x in answers if max_error is not None or plans.chains_in(x.plan)
        ]
        steps = [
            step
            for given, served in zip(read.subjects, subjects, strict=True)
            for sizes in (served.sizes if fallback else ())
            for step in _external_steps(given.model, sizes, target)
        ]
        if as_json:
            output.print_json([*told, *(_as_json(resolve(task), loops) for task in tasks), *steps])
            return
        for each in told:
            output.say(each["explanation"] + "\n")
        for number, task in enumerate(tasks):
            resolution = resolve(task)
            output.say("\n" * bool(number) + resolution.explain())
            if loops:
                output.say(f"\n{resolution.schedule}")
        for step in steps:
            share_of_time = f"{step['share']:.1%} of the time"
            output.say(f"\n{step['workload']}: external, {share_of_time}\n  {step['explanation']}")


def _graph(path: str, sizes: Mapping[str, int], wishes: Wishes, after: str | None) -> str:
    from tuner.frontends.onnx.load import OnnxFile
    from tuner.graph.assemble import with_sizes
    from tuner.graph.passes.order import PASSES, run_passes
    from tuner.graph.printing import printed

    names = ["reading", *(each.__name__ for each in PASSES), "partition"]
    if (after := after or names[-2]) not in names:
        raise typer.BadParameter(f"it is one of {', '.join(names)}", param_hint="--after")
    if not inputs.is_model(path):
        raise typer.BadParameter(f"it applies to models, and {path} is none", param_hint="--graph")
    file = OnnxFile(path, wishes)
    if after == "partition":
        return "\n\n".join(f"# {x.name}\n{x.workload}" for x in file.model(sizes).layers)
    return printed(run_passes(with_sizes(file.graph(sizes)), PASSES[: names.index(after)]))


def _external_steps(model: Model, sizes: Mapping[str, int], target: str) -> list[dict[str, Any]]:
    """Each run of them, timed on made-up inputs."""
    from tuner.build.compile import compile
    from tuner.search.tasks import suffix

    run = compile(model, target)
    rows = run.profile(made_up.inputs(run, sizes), runs=3)
    total = sum(row.seconds for row in rows)
    return [
        {
            "workload": f"{model.name}:{row.name}{suffix(sizes)}",
            "kind": row.resolution.kind,
            "seconds": row.seconds,
            "share": row.seconds / total,
            "explanation": row.resolution.explain(),
        }
        for row in rows
        if row.resolution.kind == "external"
    ]


def _plan_as_json(answer: PlanResolution) -> dict[str, Any]:
    return {
        "model": answer.name,
        "kind": answer.kind,
        "record": answer.record and answer.record.id,
        "error": answer.error,
        "precisions": dict(answer.precisions),
        "explanation": answer.explain(),
    }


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
