"""What the tasks of one call share: its settings and, for each target, workers and a cost model."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from registry.rules import Rule
from registry.schedule import Schedule, Task
from registry.store import Registry
from registry.target import Target
from tuner.cpu.program import COMPILER
from tuner.measure.fleet import Fleet
from tuner.measure.measurer import Measurement
from tuner.measure.runner import Inputs
from tuner.search.model import Experience

_TRIALS_FOR_EACH_MACHINE = 4
_LARGEST_BATCH = 64  # The model learns only between rounds.


class Measuring(Protocol):
    """What the search needs of `tuner.measure.measurer.Measurer`."""

    def start(self) -> None: ...

    def close(self) -> None: ...

    def measure(
        self,
        schedules: Iterable[Schedule],
        *,
        incumbent: Schedule | None,
        inputs: Inputs | None,
        tolerance: float | None,
        deadline: float | None,
    ) -> Iterator[Measurement]: ...

    def race(
        self,
        schedules: Iterable[Schedule],
        *,
        inputs: Inputs | None,
        tolerance: float | None,
        deadline: float | None,
    ) -> list[Measurement]: ...


@dataclass(frozen=True)
class Settings:
    """The checked arguments of `tune`. At least one of `trials` and `seconds` is set."""

    measurer: Callable[[Target], Measuring]
    trials: int | None = None
    seconds: float | None = None
    seed: int = 0
    inputs: Inputs | Callable[[Task], Inputs | None] | None = None
    tolerance: float | None = None
    rules: Sequence[Rule] | None = None
    fleet: Fleet | None = None

    def inputs_for(self, task: Task) -> Inputs | None:
        return self.inputs(task) if callable(self.inputs) else self.inputs


class Station:
    """Nothing is started or written until a task has something to measure."""

    def __init__(self, db: Registry, target: Target, settings: Settings) -> None:
        self.db, self.target, self.settings = db, target, settings
        self.experience = Experience()
        self.has_studied = False
        self._measurer: Measuring | None = None

    @property
    def measurer(self) -> Measuring:
        if self._measurer is None:
            self._measurer = self.settings.measurer(self.target)
        return self._measurer

    def batch(self, usual: int) -> int:
        """The size of a round. It grows when several machines serve the task that asks."""
        machines = self.settings.fleet.share(self.target) if self.settings.fleet else 1
        return max(usual, min(_TRIALS_FOR_EACH_MACHINE * machines, _LARGEST_BATCH))

    @functools.cached_property
    def run(self) -> str:
        return self.db.start_run(self.target, compiler=COMPILER, seed=self.settings.seed)

    def close(self) -> None:
        if self._measurer is not None:
            self._measurer.close()
