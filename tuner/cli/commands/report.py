"""`tunebook report`: write the registry as one HTML page."""

from __future__ import annotations

import sys

import typer

from tuner.cli import options, output


def report(
    path: options.Output,
    workload: options.AnyWorkload = None,
    db: options.Db = options.DEFAULT_DB,
    at: options.At = None,
    name: options.AnyName = None,
    target: options.AnyTarget = None,
    force: options.Force = False,
    json: options.Json = False,
) -> None:
    """Write the registry as one HTML page that works offline."""
    from tuner.report.page import write_page

    piped = path == "-"
    if piped and json:
        raise typer.BadParameter("the page and --json cannot both go to standard output")
    if workload is not None and name is not None:
        raise typer.BadParameter("give either WORKLOAD or --name")
    with options.reading(db, at) as registry:
        filters = options.selection(registry, workload, target)
        filters.setdefault("name", name)
        destination = sys.stdout if piped else path
        models, rows = write_page(registry, destination, force, filters)
    if json:
        output.print_json(
            {"path": path, "workloads": rows} | ({"models": models} if models else {})
        )
    elif not piped:
        first = f"{output.count(models, 'model')} and " if models else ""
        output.say(f"Wrote a report of {first}{output.count(rows, 'workload')} to {path}.")
