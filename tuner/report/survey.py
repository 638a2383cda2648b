"""Gather everything that the report shows, as plain data for its script."""

from __future__ import annotations

import itertools
import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from registry.analysis.roofline import Roofline
from registry.errors import TunebookError
from registry.store import Record, Registry
from registry.store.queries import Filters
from registry.store.record import CUSTOM, NATIVE, OWN, parse_workload
from tuner.report import coverage
from tuner.report.history import History, Outcome, histories
from tuner.report.text import described, dialect_label, duration, gflops, plain

# These keep a row's share of the page to a few kilobytes, however long it was tuned.
MOST_DOTS = 96
MOST_CAUSES = 5
MOST_ENTRIES = 500
LONGEST_TEXT = 12_000
LONGEST_CAUSE = 400
_NUMBER = re.compile(r"(?<![\w.])(?:0x[0-9a-f]+|[0-9][0-9.,]*(?:e[-+]?[0-9]+)?)")


def survey(db: Registry, filters: Filters) -> dict[str, Any]:
    """A row is one workload on one target. Other lists refer to rows by their place."""
    found = histories(x for x in db.find(retired=True, **filters) if not x.withdrawn)
    runs = db.runs()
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
        row = {"target": target, **_row(db, history, rooflines.get(newest.target_name))}
        if newest.dialect == NATIVE:
            try:
                workload = parse_workload(newest.definition or "")
            except TunebookError as error:
                row["note"] = _text(f"The stored workload is damaged: {error}")
            else:
                row["spec"] = _text(coverage.describe(workload))
                if not workload.dims:
                    family = workload.family_hash
                    members.append(coverage.Member(place, family, target, row["spec"]))
        elif newest.dialect == CUSTOM:
            row["spec"] = _text(newest.definition or "")
        rows.append({key: value for key, value in row.items() if value is not None})
    return {
        # A page gets passed around, and need not say where on the disk its registry lies.
        "registry": _text(db.path.name if db.path else db.location),
        "written": f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
        "targets": [_text(name + dialect_label(dialect)) for dialect, name in targets],
        "filtered": (filtered := any(filters.values())),
        "rows": rows,
        "families": coverage.families(members),
        "causes": _causes(found),
        "log": _log(db, found, everything=not filtered),
    }


def _row(db: Registry, history: History, roofline: Roofline | None) -> dict[str, Any]:
    newest, trials = history.newest, history.trials
    row: dict[str, Any] = {
        "name": _text(newest.workload_name or newest.workload_hash[:12]),
        "hash": newest.workload_hash,
        "dialect": _text(newest.dialect),
        "updated": f"{newest.created:%Y-%m-%d %H:%M}",
        "trials": len(trials),
        "failed": history.failures.total(),
        "causes": _own_causes(history),
    }
    best = history.best
    if best and (damage := best.damage()):
        row["note"] = _text(f"Record {best.id[:8]} is damaged, and is passed over: {damage}")
        best = _next_best(db, best)
    # Scores compare fairly where times drift. Scaled, they agree with the time in the table.
    own = best if best and best.target_name == newest.target_name else None
    row |= _curve(trials, own.seconds / own.score if own and own.seconds and own.score else 1)
    if best is None:
        return row
    row |= {
        "record": best.id[:8],
        "id": _text(best.id),
        "run": best.run and _text(best.run),
        "time": duration(best.seconds),
        "score": duration(best.score) if best.score != best.seconds else None,
        "rate": None if (rate := gflops(best)) is None else f"{rate:,.1f}",
        "origin": _text(best.origin),
        "pinned": best.pinned or None,
        "seconds": _rounded(best.seconds),
        "gflops": _rounded(rate),
    }
    if best.dialect not in OWN:
        return row | {"note": "This record is TVM's. `tunebook export` hands it back to TVM."}
    if own is None:
        row["note"] = _text(f"This pin was made for {best.target_name}, and was timed there.")
    elif best.seconds and best.score and (default := history.default_score(best)):
        speedup = default / best.score
        row |= {"default": _rounded(best.seconds * speedup), "speedup": _rounded(speedup)}
    if best.dialect != NATIVE:
        config = best.config
        return row | {"loops": _text(json.dumps(config, indent=2)), "python": repr(config)}
    if roofline and own and best.seconds and not best.workload.dims:
        row["roofline"] = _rounded(roofline.seconds(best.schedule) / best.seconds)
    return row | {"loops": _text(str(best.schedule)), "python": best.schedule.to_python()}


def _log(db: Registry, found: Sequence[History], everything: bool) -> list[dict[str, Any]]:
    """The latest entries. `rows` are those that an entry bears on."""
    places = defaultdict[object, list[int]](list)
    for place, history in enumerate(found):
        for key in (history.newest.workload_hash, *history.touched):
            places[key].append(place)
    entries = db.log()
    for entry in reversed(entries):
        places[entry.id] = places.get(entry.id) or places.get(entry.subject, [])
    shown = (x for x in entries if everything or places[x.id] or x.kind == "tag")
    return [
        {
            "id": _text(x.id),
            "when": f"{x.created:%Y-%m-%d %H:%M}",
            "who": _text(f"{x.user}@{x.host}") if x.user else "",
            "what": _text(f"{x.kind} {described(x, db)}"),
            "note": _text(x.note or ""),
            "rows": places[x.id],
        }
        for x in itertools.islice(shown, MOST_ENTRIES)
    ]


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
            steps.append([number, _rounded(scale * least)])
    dots = [[n, _rounded(t.score and scale * t.score)] for n, t in enumerate(trials, 1)]
    return {"steps": _thinned(steps), "dots": _thinned(dots)}


def _thinned(points: list[list[Any]]) -> list[list[Any]]:
    if len(points) <= MOST_DOTS:
        return points
    return [points[i * (len(points) - 1) // (MOST_DOTS - 1)] for i in range(MOST_DOTS)]


def _causes(found: Sequence[History]) -> list[dict[str, Any]]:
    """Each cause, the commonest first. Each of its rows has a message of its own."""
    messages: dict[tuple[str, str], dict[int, str]] = defaultdict(dict)
    counts: dict[tuple[str, str], Counter[int]] = defaultdict(Counter)
    for place, history in enumerate(found):
        for (status, error), number in history.failures.items():
            key = _cause(status, error)
            messages[key].setdefault(place, _text(error))
            counts[key][place] += number
    return [
        {
            "status": _text(key[0]),
            "messages": messages[key],
            "records": rows.total(),
            "rows": rows.most_common(),
        }
        for key, rows in sorted(counts.items(), key=lambda item: -item[1].total())
    ]


def _own_causes(history: History) -> list[list[Any]]:
    found: dict[tuple[str, str], list[Any]] = {}
    for (status, error), number in history.failures.items():
        shown = [0, _text(status), _text(error)]
        found.setdefault(_cause(status, error), shown)[0] += number
    return sorted(found.values(), reverse=True)[:MOST_CAUSES]


def _cause(status: str, error: str) -> tuple[str, str]:
    """Messages that differ only in their numbers are one cause."""
    return status, _NUMBER.sub("0", error[:LONGEST_CAUSE])


def _text(text: str) -> str:
    return plain(text if len(text) <= LONGEST_TEXT else text[:LONGEST_TEXT] + "…")


def _rounded(value: float | None) -> float | None:
    return float(f"{value:.4g}") if value is not None and math.isfinite(value) else None
