"""An answer to dispatch's misses: tune briefly, and keep the result."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from registry.dispatch.resolution import CustomTask
from registry.schedule import Schedule, Task, replay
from registry.store import Registry
from registry.store.connection.location import Address
from tuner.measure.measurer import checked_number
from tuner.search.settings import Settings, checked_trials
from tuner.search.tune import search, writable

DEFAULT_TRIALS = 32

# Two searches at once would time each other's kernels.
_ONE_AT_A_TIME = threading.RLock()


def tune_on_miss(
    db: Registry | Address, *, trials: int | None = None, seconds: float | None = None
) -> Callable[[Task], Schedule | None]:
    """For `dispatch(db, on_miss=tune_on_miss(db))`. The budget is for each miss: 32 trials.

    If tuning fails, there is a warning and the default schedule is used.
    """
    seconds = checked_number(seconds, "seconds")
    trials = DEFAULT_TRIALS if trials is None and seconds is None else checked_trials(trials)
    with writable(db):
        pass  # A registry that cannot be written is better found now than at the first miss.

    def on_miss(task: Task | CustomTask) -> Any:
        if isinstance(task, CustomTask):
            with _ONE_AT_A_TIME:
                return task.tune and task.tune(db, trials=trials, seconds=seconds).config
        if task.workload.dims:
            return None
        settings = Settings(trials=trials, seconds=seconds, seed=None, progress=False)
        with _ONE_AT_A_TIME:
            (result,) = search(task, db, settings, depth=2)
        if result.best is None:
            return None
        return replay(task.workload, task.target, result.best.trace, result.best.decisions)

    return on_miss
