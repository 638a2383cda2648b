"""`tunebook prune`: drop all but the best records."""

from __future__ import annotations

from typing import Annotated

import typer

from tuner.cli import options, output
from tuner.cli.options import how_many


def prune(
    keep: Annotated[int, how_many("How many to keep for each workload and target.", "--keep")],
    workload: options.AnyWorkload = None,
    db: options.Db = options.DEFAULT_DB,
    target: options.AnyTarget = None,
    dialect: options.AnyDialect = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only count; remove nothing.")] = False,
    json: options.Json = False,
) -> None:
    """Delete all but the best records. Pins, frontiers and what tags serve stay."""
    with (options.reading if dry_run else options.changing)(db) as registry:
        results = [
            registry.prune(keep, dry_run=dry_run, workload=digest, target=target, dialect=dialect)
            for digest in options.workload_hashes(registry, workload, target)
        ]
    removed, kept = sum(r.removed for r in results), sum(r.kept for r in results)
    form = "Would remove {} and keep {:,}." if dry_run else "Removed {} and kept {:,}."
    text = form.format(output.count(removed, "record"), kept)
    output.result({"removed": removed, "kept": kept, "dry_run": dry_run}, text, json)
