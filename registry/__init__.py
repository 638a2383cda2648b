"""What a schedule is, where it is kept, and which one applies.

Each name is imported on first use, so that a program pays only for what it touches.
"""

from __future__ import annotations

import importlib
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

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


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"registry.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


class _Package(ModuleType):
    """Importing the subpackage `dispatch` would otherwise put it in the function's place."""

    def __setattr__(self, name: str, value: object) -> None:
        if not (name in _HOMES and value is sys.modules.get(f"{__name__}.{name}")):
            super().__setattr__(name, value)


sys.modules[__name__].__class__ = _Package
