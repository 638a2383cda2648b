"""What a schedule is, where it is kept, and which one applies.

Each name is imported on first use, so that a program pays only for what it touches.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from registry import lazy
from registry.errors import ScheduleError, TunebookError

if TYPE_CHECKING:
    from registry.dispatch import Resolution, dispatch, resolve
    from registry.schedule import Schedule, Task
    from registry.store import Record, Registry
    from registry.target import Target
    from registry.workload import Workload, ops, te

__all__ = [
    "Record",
    "Registry",
    "Resolution",
    "Schedule",
    "ScheduleError",
    "Target",
    "Task",
    "TunebookError",
    "Workload",
    "dispatch",
    "ops",
    "resolve",
    "te",
]

_HOMES = {
    "Record": "store",
    "Registry": "store",
    "Resolution": "dispatch",
    "Schedule": "schedule",
    "Target": "target",
    "Task": "schedule",
    "Workload": "workload",
    "dispatch": "dispatch",
    "ops": "workload",
    "resolve": "dispatch",
    "te": "workload",
}

lazy.export(__name__, _HOMES)
