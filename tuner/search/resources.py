"""What the tasks of one call share: its settings and, for each target, workers and a cost model."""

from __future__ import annotations

import functools
import warnings
from collections import deque

from registry.analysis.roofline import Roofline
from registry.schedule import Task
from registry.store import Check, Registry
from registry.target import Target
from tuner.backends.choice import backend_for
from tuner.measure.standards import check_of
from tuner.search.learning.cost_model import Experience
from tuner.search.settings import Measuring, Settings
from tuner.search.space import Space

_TRIALS_FOR_EACH_MACHINE = 4
_LARGEST_BATCH = 64  # The model learns only between rounds.
_WATCHED = 12


class BusyWarning(UserWarning):
    """Something else keeps the machine busy while kernels are timed."""


class BusyWatch:
    def __init__(self) -> None:
        self._disturbed, self._has_warned = deque[bool](maxlen=_WATCHED), False

    def count(self, disturbed: bool) -> None:
        """Count a measurement, and warn once if many of the latest were disturbed."""
        self._disturbed.append(disturbed)
        if not self._has_warned and sum(self._disturbed) >= max(len(self._disturbed) / 2, 2):
            self._has_warned = True
            message = (
                "the machine is busy, so times are disturbed. None of those ranks ahead of what is "
                "served: tune again when nothing else runs"
            )
            warnings.warn(message, BusyWarning, stacklevel=1)


class Resources:
    """Nothing is started or written until a task has something to measure."""

    def __init__(self, db: Registry, target: Target, settings: Settings) -> None:
        self.db, self.target, self.settings = db, target, settings
        self.experience = Experience()
        self.has_studied = False
        self._checks: dict[Task, Check] = {}
        self._measurer: Measuring | None = None
        self.busy = BusyWatch()

    @property
    def measurer(self) -> Measuring:
        if self._measurer is None:
            self._measurer = self.settings.measurer(self.target)
        return self._measurer

    def space(self, task: Task) -> Space:
        return Space(task, self.settings.rules, self.settings.strict)

    def trial_count(self, task: Task) -> int:
        """The stored trials whose verdicts hold for this call."""
        if task not in self._checks:
            self._checks[task] = check_of(self.settings.tolerance, self.settings.inputs_for(task))
        return self.db.trial_count(
            task.workload, task.target, backend_for(task.target).compiler, self._checks[task]
        )

    def batch(self, usual: int) -> int:
        """The size of a round. It grows when several machines serve the task that asks."""
        machines = self.settings.fleet.share(self.target) if self.settings.fleet else 1
        return max(usual, min(_TRIALS_FOR_EACH_MACHINE * machines, _LARGEST_BATCH))

    @functools.cached_property
    def roofline(self) -> Roofline | None:
        return self.measurer.roofline()

    def measure_roofline_again(self) -> None:
        """The first measurement may have met a slow moment."""
        if self.roofline and (again := self.measurer.roofline()):
            pairs = zip(self.roofline.bandwidths, again.bandwidths, strict=True)
            self.roofline = Roofline(max(self.roofline.flops, again.flops), tuple(map(max, pairs)))

    @functools.cached_property
    def run(self) -> str:
        return self.db.start_run(
            self.target,
            compiler=backend_for(self.target).compiler,
            seed=self.settings.seed,
            note=self.settings.note,
            roofline=self.roofline.to_json() if self.roofline else None,
        )

    def close(self) -> None:
        if self._measurer is not None:
            self._measurer.close()
