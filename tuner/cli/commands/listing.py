"""`tunebook list`: the best records, a history, failures by cause, or the runs."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from datetime import date, datetime
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from tuner.cli import options, output
from tuner.cli.options import how_many, valued
from tuner.report.text import gflops

if TYPE_CHECKING:
    from registry.store import Record, Registry
    from registry.store.queries import Filters

TABLE_ROWS = 200
Origin = StrEnum("Origin", "tuned manual user imported")


def list_records(
    workload: options.AnyWorkload = None,
    db: options.Db = options.DEFAULT_DB,
    name: options.AnyName = None,
    hash: Annotated[str | None, valued("HASH", "By the start of a workload's hash.")] = None,
    family: Annotated[
        str | None, valued("WORKLOAD", "Every size of this workload: its name, spec or hash.")
    ] = None,
    target: options.AnyTarget = None,
    dialect: options.AnyDialect = None,
    origin: Annotated[Origin | None, Option(help="By how the record was made.")] = None,
    run: Annotated[str | None, valued("RUN", "By the start of a run's id.")] = None,
    since: Annotated[str | None, valued("DATE", "From this day or time, in UTC.")] = None,
    until: Annotated[str | None, valued("DATE", "Up to and including this one.")] = None,
    top: Annotated[
        int | None, how_many("The best so many of each workload and target. Default: 1.")
    ] = None,
    history: Annotated[
        bool, Option("--history", help="Every record in order, failed and retired ones too.")
    ] = False,
    failures: Annotated[bool, Option("--failures", help="Count the failures by cause.")] = False,
    runs: Annotated[bool, Option("--runs", help="List the tuning runs.")] = False,
    limit: Annotated[
        int | None, how_many(f"At most so many records. Default: {TABLE_ROWS} in a table.")
    ] = None,
    json: options.Json = False,
) -> None:
    """List the best record of each workload and target."""
    if history + failures + runs + (top is not None) > 1:
        raise typer.BadParameter("give only one of --top, --history, --failures and --runs")
    if workload is not None and (name is not None or hash is not None):
        raise typer.BadParameter("give either WORKLOAD, or --name and --hash")
    filters: Filters = {
        "name": name,
        "workload": hash and hash.lower(),
        "target": target,
        "dialect": dialect,
        "origin": origin,
        "run": run,
        "since": _moment(since, "--since"),
        "until": _moment(until, "--until"),
    }
    if runs and (workload or family or any(filters.values())):
        raise typer.BadParameter("--runs lists every run, and takes no filter")
    with options.reading(db) as registry:
        filters.update(options.selection(registry, workload, target))
        if family is not None:
            members = (w for n in options.names(family) for w in registry.definitions(name=n))
            named = next(members, None)
            filters["family"] = named.hash if named else family
        if runs:
            _print_runs(registry, json)
        elif failures:
            _print_failures(registry, filters, json)
        else:
            found = registry.find(top=None if history else top or 1, retired=history, **filters)
            if json:
                output.print_json_list(map(output.record_json, itertools.islice(found, limit)))
            else:
                _print_records(found, limit or TABLE_ROWS, history)


def _moment(text: str | None, option: str) -> date | None:
    if text is None:
        return None
    for kind in (date, datetime):
        with contextlib.suppress(ValueError):
            return kind.fromisoformat(text)
    raise typer.BadParameter(f"write {option} as 2030-01-31 or 2030-01-31T14:00, not {text!r}")


def _print_records(found: Iterator[Record], limit: int, history: bool) -> None:
    records = list(itertools.islice(found, limit))
    if not records:
        output.say("No records match." if history else "No good records match; try --history.")
        return
    # Times on different targets are not comparable, so each target gets a table of its own.
    by_target: dict[tuple[str, str], list[Record]] = {}
    for record in records:
        by_target.setdefault((record.dialect, record.target_name), []).append(record)
    labels = output.labels(records)
    headers = ["record", "workload", "time", "GFLOP/s", "origin", "created (UTC)"]
    for index, ((dialect, target), group) in enumerate(by_target.items()):
        if index:
            output.say()
        output.say(target if dialect == "tunebook" else f"{target}  (TVM {dialect})")
        rows = [_row(record, labels[record.workload_hash]) for record in group]
        output.print_table(headers, rows, right=("time", "GFLOP/s"), wrap=("workload",))
    if next(found, None):
        output.note(f"Only the first {limit:,} are shown: narrow the search or raise --limit.")


def _row(record: Record, label: str) -> list[str]:
    speed = gflops(record)
    state = "pinned" if record.pinned else "retired" if record.retired else None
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
        output.print_table(
            ("records", "status", "cause"), rows, right=("records",), wrap=("cause",)
        )
    else:
        output.say("No failures match.")


def _print_runs(registry: Registry, json: bool) -> None:
    runs = registry.runs()
    if json:
        output.print_json_list(map(vars, runs))
    elif runs:
        rows = [
            (run.id[:8], f"{run.created:%Y-%m-%d %H:%M}", run.target, run.compiler, run.seed or "-")
            for run in runs
        ]
        headers = "run", "started (UTC)", "target", "compiler", "seed"
        output.print_table(headers, rows, wrap=("target", "compiler"))
    else:
        output.say("No runs yet.")
