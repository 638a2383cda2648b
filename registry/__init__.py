"""What a schedule is, where it is kept, and which one applies.

Each name is imported on first use, so that a program pays only for what it touches.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from registry.errors import ScheduleError, TunebookError

if TYPE_CHECKING:
    from registry.schedule import Schedule, Task
    from registry.store import Record, Registry
    from registry.target import Target
    from registry.workload import Workload, ops, te

__all__ = [
    "Record",
    "Registry",
    "Schedule",
    "ScheduleError",
    "Target",
    "Task",
    "TunebookError",
    "Workload",
    "ops",
    "te",
]

_HOMES = {
    "Record": "store",
    "Registry": "store",
    "Schedule": "schedule",
    "Target": "target",
    "Task": "schedule",
    "Workload": "workload",
    "ops": "workload",
    "te": "workload",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"registry.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
