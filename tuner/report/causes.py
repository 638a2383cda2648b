"""Group failed trials by cause. Messages that differ only in their numbers are one cause."""

from __future__ import annotations

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from registry.store import Record
from registry.store.record import CUSTOM
from tuner.report.text import clipped

MOST_EXAMPLES = 8  # Records of one cause and workload that the page names
_NUMBER = re.compile(r"(?<![\w.])(0x[0-9a-f]{1,16}|-?[0-9]+(?:[.,][0-9]+)*(?:e[-+]?[0-9]+)?)")


class Cause(NamedTuple):
    status: str
    words: tuple[str, ...]  # A number stands between each and the next.


class Number(NamedTuple):
    value: float
    text: str


@dataclass
class Hits:
    """One workload's failures of one cause, with the least and the greatest of each number."""

    ranges: list[tuple[Number, Number]]
    trials: int = 0
    examples: list[dict[str, str]] = field(default_factory=list)


class Failures:
    """Those of one workload on one target."""

    def __init__(self) -> None:
        self.by_cause: dict[Cause, Hits] = {}

    def __len__(self) -> int:
        return sum(hits.trials for hits in self.by_cause.values())

    def add(self, record: Record) -> None:
        pieces = _NUMBER.split(clipped(record.error or ""))
        numbers = [Number(_value(text), text) for text in pieces[1::2]]
        cause = Cause(clipped(record.status), tuple(pieces[::2]))
        hits = self.by_cause.setdefault(cause, Hits([(x, x) for x in numbers]))
        pairs = zip(hits.ranges, numbers, strict=True)
        hits.ranges = [(min(low, x), max(high, x)) for (low, high), x in pairs]
        hits.trials += 1
        if len(hits.examples) < MOST_EXAMPLES:
            config = {"config": clipped(str(record.trace_json))} if record.dialect == CUSTOM else {}
            hits.examples.append({"id": clipped(record.id), **config})


def causes(rows: Iterable[Failures]) -> list[dict[str, Any]]:
    """Each cause, with its hits in each row. Its `id` is the same in every report."""
    found = defaultdict[Cause, list[dict[str, Any]]](list)
    for place, failures in enumerate(rows):
        for cause, hits in failures.by_cause.items():
            found[cause].append({"row": place, **vars(hits)})
    return [
        {"id": hashlib.sha256(ascii(x).encode()).hexdigest()[:12], **x._asdict(), "hits": hits}
        for x, hits in found.items()
    ]


def _value(text: str) -> float:
    """Only for putting numbers in order, so a version such as 1.2.3 may count as 1.2."""
    if text.startswith("0x"):
        return float(int(text, 16))
    value = float(".".join(text.replace(",", "").split(".")[:2]))
    return max(-1e308, min(value, 1e308))  # JSON has no infinity.
