"""`tunebook verify`: compile, check and time the best records again."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tuner.cli import options, output, stored_models
from tuner.cli.options import how_many

if TYPE_CHECKING:
    from tuner.measure.verify import Verdict


def verify(
    workload: options.AnyWorkload = None,
    db: options.Db = options.DEFAULT_DB,
    target: options.AnyTarget = None,
    top: Annotated[int, how_many("How many of each workload and target to time side by side.")] = 1,
    tolerance: options.Tolerance = None,
    timeout: options.Timeout = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only report; store nothing.")] = False,
    json: options.Json = False,
) -> None:
    """Recompile, check and retime the best records. Bad ones are demoted.

    The exit status is 1 if any was bad.
    """
    from tuner.measure import verify as audit

    verdicts: list[Verdict] = []
    with (options.reading if dry_run else options.changing)(db) as registry:
        for digest in options.workload_hashes(registry, workload, target):
            verdicts += audit.verify(
                registry,
                digest,
                target,
                top=top,
                dry_run=dry_run,
                timeout=timeout,
                tolerance=tolerance,
                progress=None if json else _print_verdict,
            )
        if not json and stored_models.matching(
            registry, options.selection(registry, workload, target)
        ):
            output.note("Plans are not verified, since their samples are not stored.")
    counts = Counter(v.status if v.status in ("ok", "skipped") else "bad" for v in verdicts)
    if json:
        output.print_json_list(map(_as_json, verdicts))
    else:
        output.say(f"{counts['ok']} good, {counts['bad']} bad, {counts['skipped']} skipped.")
    if counts["bad"]:
        raise typer.Exit(1)


def _print_verdict(verdict: Verdict) -> None:
    record = verdict.record
    if verdict.status == "ok":
        before = f"was {output.duration(record.seconds)}" if record.seconds else "first measured"
        detail = f"{output.duration(verdict.seconds)} ({before})"
    else:
        detail = f"{verdict.error}{' (demoted)' if verdict.replacement else ''}"
    output.say(f"{record.id[:8]}  {verdict.status:<7}  {record.workload_name}: {detail}")


def _as_json(verdict: Verdict) -> dict[str, Any]:
    return {
        "record": output.record_json(verdict.record),
        "status": verdict.status,
        "error": verdict.error,
        "seconds": verdict.seconds,
        "replacement": verdict.replacement and verdict.replacement.id,
    }
