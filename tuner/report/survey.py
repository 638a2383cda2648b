"""Gather everything that the report shows, as plain data for its script."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from registry.analysis.roofline import Roofline
from registry.durations import duration
from registry.errors import TunebookError
from registry.store import Record, Registry
from registry.store.events import INVENTORY
from registry.store.frontier import StoredModel
from registry.store.outcomes import Outcome
from registry.store.queries import Filters
from registry.store.record import CUSTOM, MODEL, NATIVE, OWN, parse_workload
from tuner.report import coverage, models
from tuner.report.causes import causes
from tuner.report.history import History, histories
from tuner.report.log import Log
from tuner.report.text import clipped, dialect_label, gflops, rounded

MOST_DOTS = 96  # This keeps a row's share of the page small, however long it was tuned.


def survey(db: Registry, filters: Filters) -> dict[str, Any]:
    """A row is one workload on one target. Other lists refer to rows by their place, and the log
    counts the models after them."""
    stored = models.matching(db, filters)
    found = _workloads(db, filters, [model for model, _ in stored])
    runs, log = db.runs(), Log(db)
    rooflines = {run.target: own for run in runs if (own := Roofline.from_json(run.roofline))}
    pinned = {h.best.workload_hash for h in found if h.best and h.best.pinned}
    targets: dict[tuple[str, str], int] = {}
    rows, members = [], []
    for place, history in enumerate(found):
        newest = history.newest
        target = targets.setdefault((newest.dialect, newest.target_name), len(targets))
        if newest.workload_hash in pinned:  # It may be pinned at another thread count.
            served = db.find(top=1, workload=newest.workload_hash, target=newest.target_name)
            history.best = next(served, history.best)
        row = {"target": target, **_row(db, log, history, rooflines.get(newest.target_name))}
        if newest.dialect == NATIVE:
            try:
                workload = parse_workload(newest.definition or "")
            except TunebookError as error:
                row["note"] = clipped(f"The stored workload is damaged: {error}")
            else:
                row["spec"] = clipped(coverage.describe(workload))
                if not workload.dims:
                    family = workload.family_hash
                    members.append(coverage.Member(place, family, target, row["spec"]))
        elif newest.dialect == CUSTOM:
            row["spec"] = clipped(newest.definition or "")
        rows.append({key: value for key, value in row.items() if value is not None})
    places = {x.task: place for place, x in enumerate(found) if x.newest.dialect == NATIVE}
    shown = [
        models.described(x, log, places)
        | {"target": targets.setdefault((NATIVE, x.target), len(targets))}
        for x, _ in stored
    ]
    return {
        # A page gets passed around, and need not say where on the disk its registry lies.
        "registry": clipped(db.path.name if db.path else db.location),
        "written": f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
        "targets": [clipped(name + dialect_label(dialect)) for dialect, name in targets],
        "filtered": (filtered := any(filters.values())),
        "models": shown,
        "rows": rows,
        "families": coverage.families(members),
        "causes": causes(history.failures for history in found),
        "log": log.entries([*found, *(history for _, history in stored)], everything=not filtered),
    }


def _workloads(db: Registry, filters: Filters, chosen: Sequence[StoredModel]) -> list[History]:
    """Those that match, and the layers of the models that were asked for by what they are."""
    inventories = db.events(INVENTORY)
    records = () if filters.get("dialect") == MODEL else db.find(retired=True, **filters)
    found = histories(records, inventories)
    if any(map(filters.get, ("name", "workload", "family", "dialect"))):
        known = {history.task for history in found}
        found += histories(models.layers_records(db, chosen, known), inventories)
    return found


def _row(db: Registry, log: Log, history: History, roofline: Roofline | None) -> dict[str, Any]:
    """The time is that of the record which is served, and the gain is the default's score over its
    score. The default's time follows from those two, as if it had been measured beside the record.

    There is no gain without a timed default, nor for a pin that was made for another thread count.
    """
    newest, trials = history.newest, history.outcomes.trials
    row: dict[str, Any] = {
        "name": clipped(newest.workload_name or newest.workload_hash[:12]),
        "hash": newest.workload_hash,
        "dialect": clipped(newest.dialect),
        "updated": f"{newest.created:%Y-%m-%d %H:%M}",
        "trials": len(trials),
        "failed": len(history.failures),
    }
    best = history.best
    if best and (damage := best.damage()):
        row["note"] = clipped(f"Record {best.id[:8]} is damaged, and is passed over: {damage}")
        best = _next_best(db, best)
    # Scores compare fairly where times drift. Scaled, they agree with the time in the table.
    own = best if best and best.target_name == newest.target_name else None
    row |= _curve(trials, own.seconds / own.score if own and own.seconds and own.score else 1)
    if best is None:
        return row
    row |= {
        **log.provenance(best),
        "time": duration(best.seconds),
        "rate": None if (rate := gflops(best)) is None else f"{rate:,.1f}",
        "seconds": rounded(best.seconds),
        "gflops": rounded(rate),
    }
    if best.dialect not in OWN:
        return row | {"note": "This record is TVM's. `tunebook export` hands it back to TVM."}
    if own is None:
        row["note"] = clipped(f"This pin was made for {best.target_name}, and was timed there.")
    elif best.seconds and best.score and (default := history.outcomes.default(best).score):
        speedup = default / best.score
        row |= {"default": rounded(best.seconds * speedup), "speedup": rounded(speedup)}
        if duration(best.score) != row["time"]:
            row["scores"] = [duration(best.score), duration(default)]
    if best.dialect != NATIVE:
        config = best.config
        return row | {"loops": clipped(json.dumps(config, indent=2)), "python": repr(config)}
    if roofline and own and best.seconds and not best.workload.dims:
        row["roofline"] = rounded(roofline.seconds(best.schedule) / best.seconds)
    return row | {"loops": clipped(str(best.schedule)), "python": best.schedule.to_python()}


def _next_best(db: Registry, damaged: Record) -> Record | None:
    try:
        ranked = db.records(damaged.workload.hash, damaged.target)
    except TunebookError:
        return None
    return next((record for record in ranked if record.damage() is None), None)


def _curve(trials: Sequence[Outcome], scale: float) -> dict[str, Any]:
    """Each improvement, and an even sample of all trials, as `[trial, score or None]`."""
    steps: list[list[Any]] = []
    least = math.inf
    for number, trial in enumerate(trials, 1):
        if trial.score and trial.score < least:
            least = trial.score
            steps.append([number, rounded(scale * least)])
    dots = [[n, rounded(t.score and scale * t.score)] for n, t in enumerate(trials, 1)]
    return {"steps": _thinned(steps), "dots": _thinned(dots)}


def _thinned(points: list[list[Any]]) -> list[list[Any]]:
    if len(points) <= MOST_DOTS:
        return points
    return [points[i * (len(points) - 1) // (MOST_DOTS - 1)] for i in range(MOST_DOTS)]
