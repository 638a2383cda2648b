"""What `tune` reports about a task, at the end and as it goes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, TypeAlias

if TYPE_CHECKING:
    from registry.schedule import Task
    from registry.store import Record

Stop: TypeAlias = Literal["trials", "seconds", "converged", "roofline", "exhausted", "failed"]

_REASONS: dict[Stop | None, str] = {
    None: "not finished",
    "trials": "its trials are spent",
    "seconds": "the time is spent",
    "converged": "converged: more trials brought no gain",
    "roofline": "it is at the roofline: this machine can do no better",
    "exhausted": "the space is exhausted: the rules offer no untried program",
    "failed": "failed",
}


@dataclass(frozen=True)
class TuneResult:
    """`best` is the fastest record, though dispatch serves `pinned` instead if there is one.

    `default_seconds` is the default schedule's time when `best` took `best.seconds`. `trials` and
    `failures` include those stored earlier, and `new_trials` counts this call's.
    """

    task: Task
    best: Record | None = None
    default_seconds: float | None = None
    trials: int = 0
    new_trials: int = 0
    failures: int = 0
    pinned: Record | None = None
    stop: Stop | None = None
    error: str | None = None

    @property
    def reason(self) -> str:
        """Why the search ended."""
        return self.error or _REASONS[self.stop]

    @property
    def is_unreached(self) -> bool:
        """Whether the time ran out before its first trial."""
        return self.stop == "seconds" and self.best is None and not self.failures

    @property
    def speedup(self) -> float | None:
        """How many times faster than the default schedule the best one is."""
        if self.best is None or not self.best.seconds or not self.default_seconds:
            return None
        return self.default_seconds / self.best.seconds


@dataclass(frozen=True)
class Progress:
    """`current` is the task that has just had a round of trials. `results` goes on changing."""

    current: TuneResult
    results: Sequence[TuneResult]
    elapsed: float
    remaining: float | None
