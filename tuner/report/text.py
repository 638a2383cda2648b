"""How stored names and rates are shown, on the page and in a terminal."""

from __future__ import annotations

import contextlib
import math
import re
from typing import TYPE_CHECKING

from registry.errors import TunebookError

if TYPE_CHECKING:
    from registry.store import Record, Registry
    from registry.store.events import Event

# Control characters would let a stored name move the cursor or reorder the line.
_CONTROL = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_LONGEST_TEXT = 12_000


def plain(text: str) -> str:
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def clipped(text: str) -> str:
    """Plain, and short enough for the page."""
    return plain(text if len(text) <= _LONGEST_TEXT else text[:_LONGEST_TEXT] + "…")


def rounded(value: float | None) -> float | None:
    """To the digits that the page's charts and ratios need."""
    return float(f"{value:.4g}") if value is not None and math.isfinite(value) else None


def gflops(record: Record) -> float | None:
    try:
        return record.workload.flops / record.seconds / 1e9 if record.seconds else None
    except TunebookError:
        return None  # TVM's records and damaged ones do not say how much work they do.


def dialect_label(dialect: str) -> str:
    """A suffix for a target's name, which says whose records these are."""
    return {"tunebook": "", "custom": " (custom kernels)"}.get(dialect, f" (TVM {dialect})")


def described(event: Event, db: Registry) -> str:
    """What an entry of the log did."""

    def workload(digest: str) -> str:
        with contextlib.suppress(TunebookError):
            return next((x.name for x in db.definitions(workload=digest)), "") or digest[:12]
        return digest[:12]

    match event.kind:
        case "commit":
            more = "" if event.detail == "1" else f", {event.detail} records in all"
            return workload(event.subject) + more
        case "delete":
            return workload(event.subject)
        case "rename":
            return f"{event.subject[:12]} to {event.detail}"
        case "revert" | "restore":
            return event.subject[:8]
        case "pin" | "unpin" | "demote":
            with contextlib.suppress(TunebookError):  # It may have been pruned.
                return f"{event.subject[:8]} of {db.record(event.subject).workload_name}"
            return event.subject[:8]
    return event.subject
