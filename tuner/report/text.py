"""How stored names and speeds are shown, on the page and in a terminal."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from registry.errors import TunebookError

if TYPE_CHECKING:
    from registry.store import Record

# Control characters would let a stored name move the cursor or reorder the line.
_CONTROL = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def plain(text: str) -> str:
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def gflops(record: Record) -> float | None:
    try:
        return record.workload.flops / record.seconds / 1e9 if record.seconds else None
    except TunebookError:
        return None  # TVM's records and damaged ones do not say how much work they do.
