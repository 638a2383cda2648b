"""Runs a user's schedule function."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from registry.errors import DispatchError
from registry.rules.space import complete
from registry.schedule import Schedule, Task

ScheduleFn: TypeAlias = Callable[[Task, Schedule], bool]


def apply_manual(schedule_fn: ScheduleFn, task: Task) -> Schedule | None:
    """The function's schedule, with the rest by default; or None if it declines the task."""
    name = getattr(schedule_fn, "__name__", repr(schedule_fn))
    schedule = Schedule(task.workload, task.target)
    try:
        accepted: object = schedule_fn(task, schedule)
    except Exception as error:
        raise DispatchError(
            f"schedule function {name} failed on task {task.name!r}: "
            f"{type(error).__name__}: {error}"
        ) from error
    if not isinstance(accepted, bool):
        raise DispatchError(
            f"schedule function {name} returned {accepted!r:.60} for task {task.name!r}. "
            "It must return True once it has scheduled the task, or False to decline."
        )
    return complete(schedule) if accepted else None
