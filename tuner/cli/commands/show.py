"""`tunebook show`: one record, as a loop nest, Python, generated code or its trace; or a model."""

from __future__ import annotations

from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from registry.errors import RegistryError
from tuner.cli import options, output, stored_models
from tuner.report.text import gflops

if TYPE_CHECKING:
    from registry.store import Check, Record
    from registry.store.frontier import StoredModel

View = StrEnum("View", "loops python code trace")


def show(
    reference: options.Reference,
    db: options.Db = options.DEFAULT_DB,
    at: options.At = None,
    target: options.AnyTarget = None,
    view: Annotated[
        View | None,
        typer.Option("--as", help="Print only the loop nest, Python, generated code or trace."),
    ] = None,
    json: options.Json = False,
) -> None:
    """Show a record, a workload's best record, or a model's plans."""
    with options.reading(db, at) as registry:
        if models := stored_models.named(registry, reference, target):
            return _show_models(reference, models, view, json)
        record = options.one_record(registry, reference, target)
    replays = record.dialect == "tunebook" and record.damage() is None
    if json:
        fields = output.record_json(record) | {"damage": record.damage()}
        if replays:
            fields |= {"spec": record.workload.spec, "trace": record.trace}
            fields |= {"loops": _render(record, View.loops), "python": _render(record, View.python)}
        else:
            fields["text"] = record.trace_json
        if view and view not in fields:
            fields[view] = _render(record, view)
        output.print_json(fields)
    elif view:
        output.say(_render(record, view))
    else:
        _print_facts(record)
        if replays:
            output.say(f"\n{record.workload}\n\n{_render(record, View.loops)}")
        elif record.dialect == "model" and not record.damage():
            output.say()
            stored_models.print_layers(record)
        elif record.dialect == "custom":
            output.say(f"\n{record.definition}\n\n{record.trace_json}")
        else:
            output.say("\nAdd `--as trace` to see what is stored.")


def _show_models(name: str, models: list[StoredModel], view: View | None, json: bool) -> None:
    if view:
        raise RegistryError(f"{name!r} is a model, and --as is for one record: give its id")
    if not json:
        stored_models.print_models(models)
    elif len(models) == 1:
        output.print_json(stored_models.as_json(models[0]))
    else:
        raise RegistryError(
            f"{name!r} stands for several models or targets: give a hash and --target, "
            "or use `tunebook list --models --json`"
        )


def _render(record: Record, view: View) -> str:
    match view:
        case View.python if record.dialect == "custom":
            return repr(record.config)
        case View.loops:
            return str(record.schedule).rstrip("\n")
        case View.python:
            return record.schedule.to_python().rstrip("\n")
        case View.trace:
            return str(record.trace_json)  # A damaged one may be no text.
        case View.code:
            from tuner.backends.choice import backend_for

            # Generating needs no such machine, so another one's code can be read here too.
            constants = [tensor.name for tensor in record.workload.inputs if tensor.constant]
            program = backend_for(record.target).render(record.schedule, constants, {})
            return program.source.rstrip("\n")


def _check_text(check: Check) -> str:
    bound = "tunebook's own bound" if check.tolerance is None else f"{check.tolerance:g}"
    return f"to {bound}, on {'the given' if check.user_inputs else 'generated'} inputs"


def _print_facts(record: Record) -> None:
    time = output.duration(record.seconds) if record.seconds else "never measured"
    if speed := gflops(record):
        time += f", {speed:,.1f} GFLOP/s"
    if record.score != record.seconds:
        time += f" (ranked as {output.duration(record.score)})"
    flags = [flag for flag in ("pinned", "retired") if getattr(record, flag)]
    is_plan = record.dialect == "model"
    facts = {
        "record": record.id,
        "model" if is_plan else "workload": f"{record.workload_name} ({record.workload_hash[:12]})",
        "target": record.target_name,
        "dialect": None if record.dialect in ("tunebook", "model") else record.dialect,
        "time": time if record.status == "ok" else None,
        **(stored_models.facts(record) if is_plan and not record.damage() else {}),
        "failed": None if record.status == "ok" else f"{record.status}: {record.error}",
        "origin": ", ".join([record.origin, *flags]),
        "created": f"{record.created:%Y-%m-%d %H:%M:%S} UTC",
        "run": record.run and f"{record.run[:8]}, compiler {record.compiler}",
        "checked": record.check and _check_text(record.check),
        "revises": record.original,
        "damaged": record.damage(),
    }
    for label, text in facts.items():
        if text:
            output.say(f"{label:<9} {text}")
