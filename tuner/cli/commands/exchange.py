"""`tunebook import` and `export`: move records between registries, files and tuners."""

from __future__ import annotations

import sys
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

import typer

from registry.errors import RegistryError
from tuner.cli import options, output

if TYPE_CHECKING:
    from registry.exchange import ImportReport

Format = StrEnum("Format", "tunebook sqlite auto_scheduler meta_schedule t4 vllm")


def import_files(
    sources: Annotated[list[str], options.argument("FILE")],
    db: options.Db = options.DEFAULT_DB,
    name: Annotated[
        str | None, options.valued("NAME", "The kernel of another tuner's file.")
    ] = None,
    target: Annotated[
        str | None, options.valued("TARGET", "Its device, by any name.", "--target")
    ] = None,
    json: options.Json = False,
) -> None:
    """Merge records into the registry. Importing twice adds nothing.

    Good lines come in and bad ones are reported; the exit status is 1 if any was skipped.
    """
    from registry.exchange import import_records
    from registry.store.connection.location import without_password

    results: list[dict[str, Any]] = []
    for source in sources:
        try:
            report = import_records(db, source, name=name, target=target)
        except RegistryError as error:
            output.note(f"error: {error}")
            results.append({"source": without_password(source), "error": str(error)})
            continue
        problems = [problem._asdict() for problem in report.problems]
        results.append({**vars(report), "problems": problems, "error": None})
        if not json:
            _print_report(report)
    if json:
        output.print_json(results)
    if any(result["error"] or result["skipped"] for result in results):
        raise typer.Exit(1)


def _print_report(report: ImportReport) -> None:
    for problem in report.problems:
        output.note(str(problem))
    parts = [f"added {output.count(report.added, 'record')}"]
    if report.present:
        parts.append(f"{report.present:,} already here")
    if report.skipped:
        parts.append(f"skipped {output.count(report.skipped, 'bad line')}")
    if report.pins_declined:
        parts.append(f"{output.count(report.pins_declined, 'pin')} gave way to a later change")
    output.say(f"{report.source}: {', '.join(parts)}.")


def export(
    path: options.Output,
    workload: options.AnyWorkload = None,
    db: options.Db = options.DEFAULT_DB,
    at: options.At = None,
    target: options.AnyTarget = None,
    best: Annotated[
        bool,
        typer.Option("--best", help="Only each task's best record, and each model's frontier."),
    ] = False,
    format: Annotated[
        Format | None,
        options.valued("NAME", f"One of {', '.join(Format)}. Default: sqlite if FILE ends in .db."),
    ] = None,
    force: options.Force = False,
    json: options.Json = False,
) -> None:
    """Write records to a file, a small registry or other tuners' formats."""
    from registry.exchange import export_records

    piped = path == "-"
    if piped and (json or format not in (None, Format.tunebook, Format.auto_scheduler)):
        raise typer.BadParameter("only JSON Lines can go to standard output, and without --json")
    with options.reading(db, at) as registry:
        filters = options.selection(registry, workload, target)
        destination = sys.stdout if piped else path
        written = export_records(
            registry, destination, format=format, best=best, overwrite=force, **filters
        )
    if json:
        output.print_json({"path": path, "records": written})
    elif not piped:
        output.say(f"Wrote {output.count(written, 'record')} to {path}.")
