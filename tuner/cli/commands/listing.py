"""`tunebook list`: the best records, the models, a history, failures by cause, or the runs."""

from __future__ import annotations

import contextlib
import itertools
import re
from datetime import UTC, date, datetime, timedelta
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from tuner.cli import options, output, stored_models
from tuner.cli.options import how_many, valued
from tuner.report.text import dialect_label, gflops

if TYPE_CHECKING:
    from registry.store import Record, Registry
    from registry.store.frontier import StoredModel
    from registry.store.queries import Filters

TABLE_ROWS = 200
_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}
Origin = StrEnum("Origin", "tuned manual user imported")


def list_records(
    workload: options.AnyWorkload = None,
    db: options.Db = options.DEFAULT_DB,
    at: options.At = None,
    name: options.AnyName = None,
    hash: Annotated[str | None, valued("HASH", "By the start of a workload's hash.")] = None,
    family: Annotated[
        str | None, valued("WORKLOAD", "Every size of this workload: its name, spec or hash.")
    ] = None,
    target: options.AnyTarget = None,
    dialect: options.AnyDialect = None,
    origin: Annotated[Origin | None, Option(help="By how the record was made.")] = None,
    run: Annotated[str | None, valued("RUN", "By the start of a run's id.")] = None,
    since: options.Since = None,
    until: Annotated[str | None, valued("DATE", "Up to and including this one.")] = None,
    top: Annotated[
        int | None, how_many("The best so many of each workload and target. Default: 1.")
    ] = None,
    history: Annotated[
        bool, Option("--history", help="Every record in order, failed and retired ones too.")
    ] = False,
    failures: Annotated[bool, Option("--failures", help="Count the failures by cause.")] = False,
    runs: Annotated[bool, Option("--runs", help="List the tuning runs.")] = False,
    models: Annotated[
        bool, Option("--models", help="List the models, each with its frontier of plans.")
    ] = False,
    limit: Annotated[
        int | None, how_many(f"At most so many records. Default: {TABLE_ROWS} in a table.")
    ] = None,
    json: options.Json = False,
) -> None:
    """List the best record of each workload and target."""
    if history + failures + runs + (top is not None) > 1:
        raise typer.BadParameter("give only one of --top, --history, --failures and --runs")
    if models and (runs or top is not None or dialect is not None):
        raise typer.BadParameter("--models does not go with --top, --runs or --dialect")
    if workload is not None and (name is not None or hash is not None):
        raise typer.BadParameter("give either WORKLOAD, or --name and --hash")
    filters: Filters = {
        "name": name,
        "workload": hash and hash.lower(),
        "target": target,
        "dialect": "model" if models else dialect,
        "origin": origin,
        "run": run,
        "since": moment(since, "--since"),
        "until": moment(until, "--until"),
    }
    if runs and (workload or family or any(filters.values())):
        raise typer.BadParameter("--runs lists every run, and takes no filter")
    with options.reading(db, at) as registry:
        filters.update(options.selection(registry, workload, target))
        if family is not None:
            members = (w for n in options.names(family) for w in registry.definitions(name=n))
            named = next(members, None)
            filters["family"] = named.hash if named else family
        if runs:
            _print_runs(registry, json)
        elif failures:
            _print_failures(registry, filters, json)
        elif models and not history:
            _print_models(stored_models.matching(registry, filters)[:limit], json)
        else:
            # Whoever asks for no one thing, or for a pattern, expects schedules alone.
            is_named = bool(re.fullmatch(r"[^*?]+", workload or name or hash or ""))
            _list(registry, filters, None if history else top or 1, is_named, limit, json)


def _list(
    db: Registry, filters: Filters, top: int | None, is_named: bool, limit: int | None, json: bool
) -> None:
    """Without `top`, the history."""
    found = db.find(top=top, retired=not top, plans=is_named and (json or not top), **filters)
    if json:
        return output.print_json_list(
            output.record_json(x) | {"beaten_by": (best := _faster_than_pin(db, x)) and best.id}
            for x in itertools.islice(found, limit)
        )
    records = list(itertools.islice(found, limit := limit or TABLE_ROWS))
    models = stored_models.matching(db, filters) if top else []
    _print_records(db, records)
    if models and (is_named or not records):
        if records:
            output.say()
        stored_models.print_models(models)
    elif models:
        count = output.count(len({model.key.hash for model in models}), "model")
        output.note(f"There are also plans of {count}: see --models.")
    elif not records:
        output.say("No good records match; try --history." if top else "No records match.")
    if next(found, None):
        output.note(f"Only the first {limit:,} are shown: narrow the search or raise --limit.")


def _print_models(models: list[StoredModel], json: bool) -> None:
    if json:
        output.print_json_list(map(stored_models.as_json, models))
    elif models:
        stored_models.print_models(models)
    else:
        output.say("No model with a plan matches.")


def moment(text: str | None, option: str) -> date | None:
    if text is None:
        return None
    if ago := re.fullmatch(r"([0-9]{1,4})([smhdw])", text):
        return datetime.now(UTC) - timedelta(**{_UNITS[ago[2]]: int(ago[1])})
    for kind in (date, datetime):
        with contextlib.suppress(ValueError):
            return kind.fromisoformat(text)
    raise typer.BadParameter(
        f"write {option} as 2030-01-31, 2030-01-31T14:00, 2h or 1d, not {text!r}"
    )


def _print_records(registry: Registry, records: list[Record]) -> None:
    # Times on different targets are not comparable, so each target gets a table of its own.
    by_target: dict[tuple[str, str], list[Record]] = {}
    for record in records:
        by_target.setdefault((record.dialect, record.target_name), []).append(record)
    labels = output.labels(records)
    headers = ["record", "workload", "time", "GFLOP/s", "origin", "created (UTC)"]
    for index, ((dialect, target), group) in enumerate(by_target.items()):
        if index:
            output.say()
        output.say(target + (" (plans)" if dialect == "model" else dialect_label(dialect)))
        rows = [_row(x, labels[x.workload_hash], _faster_than_pin(registry, x)) for x in group]
        output.print_table(headers, rows, right=("time", "GFLOP/s"), wrap=("workload", "origin"))


def _faster_than_pin(registry: Registry, record: Record) -> Record | None:
    """The record that would be served without this pin, if it is faster."""
    if not record.pinned or not record.score or record.dialect == "model":
        return None
    ranked = registry.find(top=2, workload=record.workload_hash, target=record.target_name)
    return next((x for x in ranked if x.score and x.score < record.score), None)


def _row(record: Record, label: str, better: Record | None) -> list[str]:
    speed = gflops(record)
    state = next((x for x in ("pinned", "withdrawn", "retired") if getattr(record, x)), None)
    if better and better.score and record.score:
        state = f"pinned; {better.id[:8]} is {record.score / better.score:.2f}× as fast"
    return [
        record.id[:8],
        label,
        output.duration(record.seconds) if record.status == "ok" else record.status,
        "-" if speed is None else f"{speed:,.1f}",
        f"{record.origin}, {state}" if state else record.origin,
        f"{record.created:%Y-%m-%d %H:%M}",
    ]


def _print_failures(registry: Registry, filters: Filters, json: bool) -> None:
    found = registry.failures(**filters)
    if json:
        output.print_json_list(failure._asdict() for failure in found)
    elif found:
        rows = [(f"{f.records:,}", f.status, f.error) for f in found]
        output.print_table(("records", "status", "cause"), rows, right=["records"], wrap=["cause"])
    else:
        output.say("No failures match.")


def _print_runs(registry: Registry, json: bool) -> None:
    runs = registry.runs()
    if json:
        output.print_json_list(map(vars, runs))
    elif runs:
        rows = [
            (
                run.id[:8],
                f"{run.created:%Y-%m-%d %H:%M}",
                run.target,
                run.compiler,
                run.seed or "-",
                run.user or "-",
                run.note or "",
            )
            for run in runs
        ]
        headers = "run", "started (UTC)", "target", "compiler", "seed", "user", "note"
        output.print_table(headers, rows, wrap=("target", "compiler", "note"))
    else:
        output.say("No runs yet.")
