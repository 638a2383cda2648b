"""Print tables, JSON and messages. Stored text is always shown as text, never obeyed."""

from __future__ import annotations

import contextlib
import json
import re
import sys
from collections.abc import Collection, Iterable, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any

from registry.durations import duration as duration
from registry.errors import TunebookError
from tuner.report.text import gflops, plain

if TYPE_CHECKING:
    from registry.store import Record

_UNBOUNDED_WIDTH = 10_000
_WORD_END = re.compile(r"(?<= )|(?<=\w\()")
_GAP = 2  # Between columns.


def say(text: str = "") -> None:
    print(plain(text))


def note(text: str) -> None:
    """Print to standard error, which keeps results apart from remarks."""
    sys.stdout.flush()
    print(plain(text), file=sys.stderr)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2, default=_json_default))


def result(facts: Any, text: str, json: bool) -> None:
    """A command's result: the facts under `--json`, and else the text."""
    print_json(facts) if json else say(text)


def print_json_list(values: Iterable[Any]) -> None:
    """An array with an item a line, written as the items come."""
    opening = "["
    for value in values:
        print(opening, json.dumps(value, default=_json_default), sep="\n  ", end="")
        opening = ","
    print("[]" if opening == "[" else "\n]")


def _json_default(value: object) -> str:
    return value.isoformat() if isinstance(value, datetime) else str(value)


def print_table(
    headers: Sequence[str],
    rows: Iterable[Sequence[str]],
    *,
    right: Collection[str] = (),
    wrap: Collection[str] = (),
) -> None:
    """On a narrow terminal only the `wrap` columns give way. In a pipe, a row is one line."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    cells = [[" ".join(plain(cell).split()) for cell in row] for row in rows]
    room = Console().width if sys.stdout.isatty() else _UNBOUNDED_WIDTH
    widths = _widths(list(zip(headers, *cells, strict=True)), wrap, room)
    table = Table(box=None, pad_edge=False, header_style="bold")
    for header, width in zip(headers, widths, strict=True):
        table.add_column(
            header, justify="right" if header in right else "left", max_width=width, overflow="fold"
        )
    for row in cells:
        table.add_row(*map(Text, map(_wrapped, row, widths)))
    # A table that still does not fit runs over, since Rich would cut the ends off its numbers.
    Console(width=_UNBOUNDED_WIDTH).print(table)


def _widths(columns: Sequence[Sequence[str]], wrap: Collection[str], room: int) -> list[int]:
    """Narrow the widest `wrap` column, at first only where its words stay whole."""
    from rich.cells import cell_len

    widths = [max(map(cell_len, column)) for column in columns]
    floors = {
        place: (max(len(w.strip()) for c in column for w in _WORD_END.split(c)), len(column[0]))
        for place, column in enumerate(columns)
        if column[0] in wrap
    }
    for _ in range(sum(widths) + _GAP * (len(widths) - 1) - room):
        whole = [place for place, (word, _) in floors.items() if widths[place] > word]
        spare = whole or [place for place, (_, header) in floors.items() if widths[place] > header]
        if spare:
            widths[max(spare, key=widths.__getitem__)] -= 1
    return widths


def _wrapped(text: str, width: int) -> str:
    """Rich breaks lines only at spaces, and a spec has too few: it would cut sizes in two."""
    lines = [""]
    for word in _WORD_END.split(text):
        for piece in [word] if len(word.rstrip()) <= width else re.split(r"(?<=[,\[])", word):
            if lines[-1] and len((lines[-1] + piece).rstrip()) > width:
                lines.append("")
            lines[-1] += piece
    return "\n".join(filter(None, map(str.strip, lines)))


def labels(records: Iterable[Record]) -> dict[str, str]:
    """What to call each workload, by hash. Namesakes show the first input that tells them apart."""
    namesakes: dict[str, dict[str, Record]] = {}
    for record in records:
        name = record.workload_name or record.workload_hash[:12]
        namesakes.setdefault(name, {})[record.workload_hash] = record
    return {
        digest: f"{name} ({mark})" if len(group) > 1 else name
        for name, group in namesakes.items()
        for digest, mark in zip(group, _marks(list(group.values())), strict=True)
    }


def _marks(records: Sequence[Record]) -> list[str]:
    from registry.workload.custom import CustomWorkload

    with contextlib.suppress(TunebookError):
        keys = [CustomWorkload.from_json(x.definition or "").key for x in records]
        if len(set(keys)) == len(records):
            return [key.replace('"', "") for key in keys]
    with contextlib.suppress(TunebookError):  # TVM's records and damaged ones show no inputs.
        for tensors in zip(*(record.workload.inputs for record in records), strict=False):
            if len({tensor.shape for tensor in tensors}) == len(records):
                return [f"{t.name}[{','.join(map(str, t.shape))}]" for t in tensors]
    return [record.workload_hash[:8] for record in records]


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def record_json(record: Record) -> dict[str, Any]:
    outcome = "origin", "status", "error", "seconds", "score"
    history = "pinned", "retired", "withdrawn", "original", "run", "compiler", "created"
    return {
        "id": record.id,
        "dialect": record.dialect,
        "workload": record.workload_name,
        "workload_hash": record.workload_hash,
        "target": record.target_name,
        **{name: getattr(record, name) for name in (*outcome, *history)},
        "check": record.check and vars(record.check),
        "gflops": gflops(record),
        **_contents(record),
    }


def _contents(record: Record) -> dict[str, Any]:
    """A configuration or a plan. A schedule is too long, and `show` has it."""
    if record.dialect not in ("custom", "model") or record.damage():
        return {}
    if record.dialect == "custom":
        return {"config": record.config}
    layers = [layer._asdict() for layer in record.plan.layers]
    return {
        "plan": vars(record.plan) | {"calibration": record.outline.calibration, "layers": layers}
    }
