"""How the registry scales from a thousand records to a million, on SQLite.

Times leave out Python's start and its imports. A million records need about 4 GB under $TMPDIR.
"""

from __future__ import annotations

import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from scripts.benchmarks import harness
from scripts.benchmarks.children import store_steps as steps
from scripts.benchmarks.harness import Count, Sizes
from tuner.cli.output import duration


def main(records: Sizes = (1000, 1_000_000), rounds: Count = 7) -> None:
    for count in records:
        with tempfile.TemporaryDirectory(prefix="tunebook-bench-") as folder:
            _measure(count, Path(folder), rounds)


def _measure(count: int, folder: Path, rounds: int) -> None:
    path, file, peaks = folder / "records.db", folder / "export.jsonl", []

    def step(function: Callable[..., float], *arguments: Any) -> float:
        figure, peak = harness.in_new_process(steps.measured, function, *arguments)
        peaks.append(peak)
        return figure

    step(steps.fill, path, count)
    print(f"{count:,} records: a file of {path.stat().st_size / 1e6:.1f} MB")
    first = statistics.median(step(steps.look_up, path) for _ in range(rounds))
    print(f"  opening and the first lookup: {duration(first)}")
    print(f"  export: {duration(step(steps.copy, path, file, count))}")
    print(f"  import: {duration(step(steps.copy, folder / 'copy.db', file, count))}")
    print(f"  peak memory of any of these: {max(peaks):.0f} MB")
    ratio = step(steps.commit, path, rounds)
    print(f"  committing {steps.BATCH:,} records: {ratio:.2f}× the time of bare SQLAlchemy")
