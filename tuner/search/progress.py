"""Shows a run on standard error: a live table on a terminal, and plain lines anywhere else."""

from __future__ import annotations

import contextlib
import datetime
import sys
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, TypeAlias

from registry.durations import duration
from registry.errors import ArgumentError
from tuner.search.result import Progress, TuneResult

if TYPE_CHECKING:
    from rich.table import Table

Report: TypeAlias = Callable[[Progress], object]

_SECONDS_BETWEEN_LINES = 5.0
_SECONDS_BETWEEN_FRAMES = 0.2


@contextlib.contextmanager
def reporter(progress: Report | bool | None, trials: int | None) -> Iterator[Report | None]:
    """The function to call after each round, for the `progress` argument of `tune`."""
    terminal = sys.stderr is not None and sys.stderr.isatty()
    if callable(progress):
        yield progress
    elif progress is not None and not isinstance(progress, bool):
        raise ArgumentError(f"progress must be a function, True, False or None, not {progress!r}")
    elif terminal and progress is not False:
        with _table(trials) as show:
            yield show
    else:
        in_notebook = progress is None and "ipykernel" in sys.modules
        yield _lines(trials) if progress or in_notebook else None


def lines(progress: Report | bool | None, is_timed: bool = True) -> Callable[[str], object]:
    """A function that prints a line, if that argument of `tune` asks for any."""
    started, terminal = time.monotonic(), sys.stderr is not None and sys.stderr.isatty()

    def say(text: str) -> None:
        if progress is True or (progress is None and (terminal or "ipykernel" in sys.modules)):
            clock = f"[{_clock(time.monotonic() - started)}] " * is_timed
            print(clock + _printable(text), file=sys.stderr, flush=True)

    return say


def _lines(trials: int | None) -> Report:
    last = -_SECONDS_BETWEEN_LINES

    def show(update: Progress) -> None:
        nonlocal last
        result = update.current
        if result.is_unreached:  # There may be hundreds, and the caller counts them.
            return
        if result.stop is None and update.elapsed - last < _SECONDS_BETWEEN_LINES:
            return
        last = update.elapsed
        name, count, best, gain = _cells(result, trials)
        line = f"[{_clock(update.elapsed)}] {name}: {count} trials"
        line += f", best {best}" if best else ""
        line += f", {gain} the default" if gain else ""
        if result.stop:
            line += f"; {'failed: ' if result.error else ''}{_printable(result.reason)}"
        line += f"; {_clock(update.remaining)} left" if update.remaining else ""
        print(line, file=sys.stderr, flush=True)

    return show


@contextlib.contextmanager
def _table(trials: int | None) -> Iterator[Report]:
    from rich.console import Console
    from rich.live import Live

    console, last = Console(stderr=True), -_SECONDS_BETWEEN_FRAMES
    # No refreshing thread: it would run while kernels are being timed.
    with Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False) as live:

        def show(update: Progress) -> None:
            nonlocal last
            if update.elapsed - last >= _SECONDS_BETWEEN_FRAMES:
                last = update.elapsed
                live.update(_frame(update, trials, console.width, console.height), refresh=True)

        yield show


def _frame(update: Progress, trials: int | None, width: int, height: int) -> Table:
    from rich.table import Table
    from rich.text import Text

    results, rows = update.results, max(height - 5, 1)
    done = sum(result.stop is not None for result in results)
    caption = f"{done} of {len(results)} done, {_clock(update.elapsed)} gone"
    caption += f", about {_clock(update.remaining)} left" if update.remaining else ""
    table = Table(box=None, pad_edge=False, caption=caption, caption_justify="left")
    table.add_column("workload", no_wrap=True, max_width=max(width - 44, 8))
    for header in ("trials", "best", "vs default"):
        table.add_column(header, justify="right", no_wrap=True)
    table.add_column("state", no_wrap=True)
    position = next(n for n, result in enumerate(results) if result is update.current)
    first = max(min(position - rows // 2, len(results) - rows), 0)
    for result in results[first : first + rows]:
        waiting = "tuning" if result.trials else "waiting"
        state = {None: waiting, "trials": "done", "seconds": "done"}.get(result.stop, result.stop)
        has_failed = result.error and not result.is_unreached
        state = "failed" if has_failed else "no time" if result.is_unreached else state
        cells = (*_cells(result, trials), str(state))
        style = "red" if has_failed else "bold" if result is update.current else ""
        table.add_row(*map(Text, cells), style=style)
    return table


def _cells(result: TuneResult, trials: int | None) -> tuple[str, str, str, str]:
    seconds = result.best and result.best.seconds
    return (
        _printable(result.task.name),
        f"{result.trials}/{trials}" if trials else str(result.trials),
        duration(seconds) if seconds else "",
        f"{result.speedup:.2f}×" if result.speedup else "",
    )


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() else " " for c in text)


def _clock(seconds: float) -> str:
    return str(datetime.timedelta(seconds=round(min(seconds, 1e9)))).removeprefix("0:")
